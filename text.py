"""Words <-> token ids, with BERT's word pieces and BERT's embeddings to start from."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from files import hub_file

SPECIAL = ("[PAD]", "[SEP]", "[UNK]")
PAD, SEP, UNK = range(3)
MASK = -1  # a hidden word or cell. It is in neither vocabulary, so it can never be predicted
BERTS = {"minilm": ("sentence-transformers/all-MiniLM-L6-v2", "embeddings.word_embeddings.weight"),
         "bert-base": ("google-bert/bert-base-uncased", "bert.embeddings.word_embeddings.weight")}


def split_words(caption: str) -> list[str]:
    """Lower-case words without punctuation. Brackets go too, so a caption cannot spell a special token."""
    caption = unicodedata.normalize("NFC", caption).lower().replace("\u2019", "'")
    caption = re.sub(r" (?='s\b|n't\b)", "", caption)  # Flickr writes "man 's"
    return re.findall(r"\w+(?:['-]\w+)*", caption)


def word_pieces(word: str, known: dict[str, int]) -> list[str]:
    """WordPiece: take the longest known piece, again and again. "snowboarder" -> snow ##board ##er."""
    pieces, start = [], 0
    while start < len(word):
        prefix = "##" if start else ""
        end = next((end for end in range(len(word), start, -1) if prefix + word[start:end] in known), None)
        if end is None:
            return [word]  # it cannot be spelled, so it becomes a token of its own
        pieces.append(prefix + word[start:end])
        start = end
    return pieces


def bert_ids(bert: str) -> dict[str, int]:
    text = Path(hub_file(BERTS[bert][0], "vocab.txt")).read_text(encoding="utf-8") if bert in BERTS else ""
    return {piece: index for index, piece in enumerate(text.split("\n"))}


class Vocabulary:
    """The words of the training captions, commonest first, each with the pieces that spell it."""

    def __init__(self, spelling: dict[str, list[str]]) -> None:
        self.spelling = spelling
        self.tokens = list(dict.fromkeys([*SPECIAL, *(piece for pieces in spelling.values() for piece in pieces)]))
        self.ids = {token: index for index, token in enumerate(self.tokens)}

    def extended(self, captions: Iterable[str], words: int, bert: str) -> "Vocabulary":
        """This vocabulary with the commonest `words` of `captions` added. Old tokens keep their ids."""
        counts, known = Counter(word for caption in captions for word in split_words(caption)), bert_ids(bert)
        new = {word: word_pieces(word, known) for word, _ in counts.most_common(words) if word not in self.spelling}
        return Vocabulary(self.spelling | new)

    def encode(self, caption: str) -> list[int]:
        return [self.ids[piece] for word in split_words(caption) for piece in self.spelling.get(word, ["[UNK]"])]

    def decode(self, ids: Iterable[int]) -> str:
        return " ".join("[MASK]" if i == MASK else self.tokens[i] for i in ids if i != PAD).replace(" ##", "")

    def embeddings(self, bert: str) -> Tensor:
        """BERT's vector for each token, and a random one where BERT has none: (V, BERT's width)."""
        if bert == "random":
            return torch.randn(len(self.tokens), 384)
        (repository, name), known = BERTS[bert], bert_ids(bert)
        table = safe_open(hub_file(repository, "model.safetensors"), "pt").get_tensor(name)
        fresh = table.mean(0) + table.std(0) * torch.randn(len(self.tokens), table.shape[1])
        return torch.stack([table[known[token]] if token in known else fresh[i] for i, token in enumerate(self.tokens)])


def pad(captions: list[list[int]], length: int, rows: int = 0) -> Tensor:
    """Cut or pad each caption to `length`, and add empty captions up to `rows`: (N, L)."""
    captions = captions + [[]] * (rows - len(captions))
    return torch.tensor([(ids + [PAD] * length)[:length] for ids in captions], dtype=torch.long).view(-1, length)
