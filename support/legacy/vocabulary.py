"""The words of formats 1 and 2, which are spelled in BERT's pieces: "snowy" -> snow ##y."""

import re
import unicodedata
from collections.abc import Iterable

from config import MASK, PAD, SPECIAL

import torch
from torch import Tensor

from support.scripts import WORD, join_characters, space_characters

_FORMAT_1_WORD = re.compile(r"\w+(?:['-]\w+)*")  # it knows neither marks nor unspaced scripts


class Vocabulary:
    """As `data.Vocabulary`. `words` holds each word's pieces, and those are the tokens."""

    def __init__(self, spelling: dict[str, list[str]], format_1: bool) -> None:
        self.words = spelling
        self.format_1 = format_1
        pieces = [piece for pieces in spelling.values() for piece in pieces]
        self.tokens = list(dict.fromkeys([*SPECIAL, *pieces]))  # each once, in order
        self.ids = {token: index for index, token in enumerate(self.tokens)}

    def split(self, caption: str) -> list[str]:
        caption = unicodedata.normalize("NFC", caption).lower()
        caption = caption.replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")
        caption = re.sub(r" (?='s\b|n't\b)", "", caption)  # Flickr writes "man 's"
        if self.format_1:
            return _FORMAT_1_WORD.findall(caption)
        return WORD.findall(space_characters(caption))

    def encode(self, caption: str) -> list[int]:
        spellings = [self.words.get(word, ["[UNK]"]) for word in self.split(caption)]
        return [self.ids[piece] for pieces in spellings for piece in pieces]

    def decode(self, ids: Iterable[int]) -> str:
        tokens = ["[MASK]" if i == MASK else self.tokens[i] for i in ids if i != PAD]
        caption = " ".join(tokens).replace(" ##", "")
        return caption if self.format_1 else join_characters(caption)

    def is_word(self) -> Tensor:
        """Which tokens are whole words: (V,)."""
        return torch.tensor([token in self.words for token in self.tokens])
