"""BERT's word embeddings, and how it spells a word in pieces."""

import re
import unicodedata

from safetensors import safe_open
from torch import Tensor

from support.downloads import downloaded, hub_file

# Each BERT's repository on the Hugging Face hub, and the name of its table of word embeddings.
_BERTS = {
    "minilm": ("sentence-transformers/all-MiniLM-L6-v2", "embeddings.word_embeddings.weight"),
    "bert-base": ("google-bert/bert-base-uncased", "bert.embeddings.word_embeddings.weight"),
}
_LONGEST_WORD = 100  # as in BERT: the search for pieces is quadratic, so longer words stay whole


def load_bert(name: str) -> tuple[dict[str, int], Tensor]:
    """Each of BERT's pieces with its row, and the table of embeddings."""
    repository, tensor = _BERTS[name]
    with downloaded(hub_file(repository, "vocab.txt")) as path:
        pieces = path.read_text(encoding="utf-8").split("\n")
    with downloaded(hub_file(repository, "model.safetensors")) as path:
        table = safe_open(path, "pt").get_tensor(tensor)
    return {piece: row for row, piece in enumerate(pieces)}, table


def bert_pieces(word: str, known: dict[str, int]) -> list[str]:
    """How BERT reads one of our words: it drops accents, and splits "t-shirt" and "man's"."""
    letters = unicodedata.normalize("NFD", word)
    plain = "".join(letter for letter in letters if unicodedata.category(letter) != "Mn")
    return [piece for part in re.split("['-]", plain) for piece in _word_pieces(part, known)]


def _word_pieces(word: str, known: dict[str, int]) -> list[str]:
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
            return [word]  # it cannot be spelled, so it stays whole
        pieces.append(prefix + word[start:end])
        start = end
    return pieces
