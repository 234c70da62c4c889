"""Words <-> token ids, with BERT's embeddings to start from.

    "A snowboarder!"  ->  a, snowboarder  ->  3, 4
                   split_words       Vocabulary.encode

The paper's tokens are all of BERT's word pieces. Ours are the training captions' commonest words,
whole: the output layer is small, and blanks that are filled at once cannot make half a word.
Languages other than English are not in the paper either: what they need is at the foot.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable

import torch
from safetensors import safe_open
from torch import Tensor

from config import MASK, PAD, SPECIAL
from config import SEP as SEP
from config import UNK as UNK
from files.downloads import downloaded, hub_file

# Each BERT's repository on the Hugging Face hub, and the name of its table of word embeddings.
BERTS = {
    "minilm": ("sentence-transformers/all-MiniLM-L6-v2", "embeddings.word_embeddings.weight"),
    "bert-base": ("google-bert/bert-base-uncased", "bert.embeddings.word_embeddings.weight"),
}
_RANDOM_WIDTH = 384  # random embeddings stand in for MiniLM's, so they are as wide
_LONGEST_WORD = 100  # as in BERT: the search for pieces is quadratic, so longer words stay whole


def split_words(caption: str) -> list[str]:
    """Lower-case words without punctuation, so that no caption can spell a special token."""
    caption = space_characters(_normalize(caption))
    return _WORD.findall(caption)


def _normalize(caption: str) -> str:
    """One spelling for what can be typed in several ways."""
    caption = unicodedata.normalize("NFC", caption).lower()
    caption = caption.replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")
    return re.sub(r" (?='s\b|n't\b)", "", caption)  # Flickr writes "man 's"


def word_pieces(word: str, known: dict[str, int]) -> list[str]:
    """WordPiece: take the longest known piece, again and again. "snowy" -> snow ##y."""
    if len(word) > _LONGEST_WORD:
        return [word]
    pieces = []
    start = 0
    while start < len(word):
        prefix = "##" if start else ""  # marks a piece that goes on with a word
        end = len(word)
        while end > start and prefix + word[start:end] not in known:
            end -= 1
        if end == start:
            return [word]  # it cannot be spelled, so it becomes a token of its own
        pieces.append(prefix + word[start:end])
        start = end
    return pieces


def bert_pieces(word: str, known: dict[str, int]) -> list[str]:
    """How BERT reads one of our words: it drops accents, and splits "t-shirt" and "man's"."""
    letters = unicodedata.normalize("NFD", word)
    plain = "".join(letter for letter in letters if unicodedata.category(letter) != "Mn")
    return [piece for part in re.split("['-]", plain) for piece in word_pieces(part, known)]


def bert_ids(bert: str) -> dict[str, int]:
    """Each of BERT's pieces, with its row in BERT's embeddings. "random" knows no pieces."""
    text = ""
    if bert in BERTS:
        repository, _ = BERTS[bert]
        with downloaded(hub_file(repository, "vocab.txt")) as path:
            text = path.read_text(encoding="utf-8")
    return {piece: index for index, piece in enumerate(text.split("\n"))}


class Vocabulary:
    """The words of the training captions, commonest first, each with the tokens that spell it.

    In a new run that is one token. Older runs spell in pieces, and `format_1` splits as they did.
    """

    def __init__(self, spelling: dict[str, list[str]], format_1: bool = False) -> None:
        self.spelling = spelling
        self.format_1 = format_1
        pieces = [piece for pieces in spelling.values() for piece in pieces]
        self.tokens = list(dict.fromkeys([*SPECIAL, *pieces]))  # each once, in order
        self.ids = {token: index for index, token in enumerate(self.tokens)}

    def split(self, caption: str) -> list[str]:
        """A caption's words, as this vocabulary splits them."""
        if self.format_1:
            return _FORMAT_1_WORD.findall(_normalize(caption))
        return split_words(caption)

    def extended(self, captions: Iterable[str], words: int, bert: str = "") -> "Vocabulary":
        """This vocabulary and the commonest `words` of `captions`. Old tokens keep their ids.

        Each new word is one token, unless it is to be spelled in the pieces of a `bert`.
        """
        counts = Counter(word for caption in captions for word in self.split(caption))
        known = bert_ids(bert)
        spelling = dict(self.spelling)
        for word, _ in counts.most_common(words):
            if word in spelling:
                continue
            if word.isascii() or self.format_1:
                spelling[word] = word_pieces(word, known)
            else:
                # BERT spells other alphabets letter by letter: three words would fill a caption.
                spelling[word] = [word]
        return Vocabulary(spelling, self.format_1)

    def encode(self, caption: str) -> list[int]:
        """A caption -> ids. A word that training never saw becomes [UNK]."""
        ids = []
        for word in self.split(caption):
            pieces = self.spelling.get(word, ["[UNK]"])
            ids += [self.ids[piece] for piece in pieces]
        return ids

    def decode(self, ids: Iterable[int]) -> str:
        """Ids -> a caption, without its padding."""
        tokens = ["[MASK]" if i == MASK else self.tokens[i] for i in ids if i != PAD]
        caption = " ".join(tokens).replace(" ##", "")
        return caption if self.format_1 else _join_characters(caption)

    def is_word(self) -> Tensor:
        """Which tokens are words, and so may fill a blank: (V,)."""
        return torch.tensor([token in self.spelling for token in self.tokens])

    def embeddings(self, bert: str) -> Tensor:
        """Each token's vector, (V, BERT's width): the mean of its pieces' in BERT, or random."""
        if bert == "random":
            return torch.randn(len(self.tokens), _RANDOM_WIDTH)
        repository, name = BERTS[bert]
        known = bert_ids(bert)
        with downloaded(hub_file(repository, "model.safetensors")) as path:
            table = safe_open(path, "pt").get_tensor(name)
        noise = torch.randn(len(self.tokens), table.shape[1])
        vectors = table.mean(0) + table.std(0) * noise  # spread as BERT's own are
        for index, token in enumerate(self.tokens):
            pieces = [token] if token in known else bert_pieces(token, known)
            if all(piece in known for piece in pieces):
                vectors[index] = table[[known[piece] for piece in pieces]].mean(0)
        return vectors


def pad(captions: list[list[int]], length: int, rows: int = 0) -> Tensor:
    """Cut or pad each caption to `length`, and add empty captions up to `rows`: (N, L)."""
    captions = captions + [[]] * (rows - len(captions))
    padded = [(ids + [PAD] * length)[:length] for ids in captions]
    return torch.tensor(padded, dtype=torch.long).view(-1, length)


# Not in the paper: what a word is in any script.


def _mark_ranges() -> str:
    """Unicode's combining marks, as ranges for a character class. `re` has no name for them."""
    characters = map(chr, range(0x20000))  # every alphabet lies in these first two planes
    kinds = "".join(unicodedata.category(character)[0] for character in characters)
    return "".join(f"{chr(run.start())}-{chr(run.end() - 1)}" for run in re.finditer("M+", kinds))


# `\w` leaves out what belongs to the letter before it: marks, such as the vowel signs of Hindi and
# Thai, and the two joiners, which shape letters in Persian and in the Indic scripts.
MARKS = _mark_ranges()
MARKS += "\N{ZERO WIDTH NON-JOINER}\N{ZERO WIDTH JOINER}"
MARKS += "\U000e0100-\U000e01ef"  # these choose among the forms of a Chinese character

_WORD = re.compile(rf"\w[\w{MARKS}]*(?:['-]\w[\w{MARKS}]*)*")  # "t-shirt" and "man's" are one
_FORMAT_1_WORD = re.compile(r"\w+(?:['-]\w+)*")

# These scripts put no spaces between words. Finding the words would take a dictionary, so each
# character, with its marks, counts as one.
UNSPACED = (
    "\u0e00-\u0eff"  # Thai and Lao
    "\u1000-\u109f\ua9e0-\ua9ff\uaa60-\uaa7f"  # Myanmar
    "\u1780-\u17ff"  # Khmer
    "\u3040-\u30ff\u31f0-\u31ff\uff66-\uff9f"  # Japanese kana
    "\u3005-\u3007\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"  # Chinese characters
)
CHARACTER = re.compile(f"[{UNSPACED}][{MARKS}]*")
_SPACED_CHARACTER = re.compile(f" ?({CHARACTER.pattern}) ?")


def space_characters(caption: str) -> str:
    """Put spaces around each character of an unspaced script, which makes it a word."""
    return CHARACTER.sub(r" \g<0> ", caption)


def _join_characters(caption: str) -> str:
    """Take those spaces out again: "一 只 dog 在 跑" -> "一只dog在跑"."""
    return _SPACED_CHARACTER.sub(r"\1", caption)
