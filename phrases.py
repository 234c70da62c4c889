"""Choosing words that fit their neighbours. This is not in the paper; `--fluency 0` turns it off.

Mask-predict fills many blanks at once, each unaware of the others, so the best word for each gives
"a dog dog running on a". Here the best *row* of words is chosen instead: each word's log-probability,
plus a score for following the two words before it, from how often it did so in the training captions.
"""

from collections import Counter

import numpy as np
import torch
from torch import Tensor

from text import PAD, SEP

BARRED = -30.0  # the score of a word that may follow only as a last resort
ANY = np.array(2**20 - 1)  # stands for any word; no vocabulary is that large


def count_triples(captions: list[list[int]]) -> Tensor:
    """Rows of (a, b, c, how often). A caption starts after two [SEP]s and ends before [PAD]."""
    counts = Counter(abc for ids in captions for abc in zip([SEP, SEP, *ids], [SEP, *ids], [*ids, PAD], strict=False))
    return torch.tensor([(*triple, count) for triple, count in counts.items()])


def key(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    """Three words as one number, which a sorted table can look up."""
    return a << 40 | b << 20 | c


class Phrases:
    def __init__(self, triples: Tensor, vocabulary_size: int) -> None:
        self.triples = triples
        a, b, c, count = triples.numpy().T
        keys = np.concatenate([key(a, b, c), key(a, b, ANY), key(ANY, b, c), key(ANY, b, ANY)])
        self.keys, index = np.unique(keys, return_inverse=True)
        self.counts = np.bincount(index, np.tile(count, 4))
        self.frequency = (1 + np.bincount(c, count, vocabulary_size)) / count.sum()

    def count(self, a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
        index = self.keys.searchsorted(keys := key(a, b, c)).clip(max=len(self.keys) - 1)
        return self.counts[index] * (self.keys[index] == keys)

    def score(self, a: np.ndarray, b: np.ndarray, c: np.ndarray, weight: float) -> np.ndarray:
        """weight * log p(c | a b) / p(c): what the two words before add to a word's own chance."""
        after_b = self.count(ANY, b, c) / self.count(ANY, b, ANY).clip(min=1) * (b != c)  # "a a" is a typing slip
        p = (self.count(a, b, c) + 0.5 * after_b) / (self.count(a, b, ANY) + 0.5)  # a rare "a b" leans on "b" alone
        # Stopping is the easy way out of any phrase, so an ending counts fourfold, and a rare one ("on a") is barred.
        scores = weight * np.where(c == PAD, 4, 1) * np.log(p / self.frequency[c] + 1e-9)
        scores = np.where(after_b > 0.03 * (c == PAD), scores, BARRED)
        return np.where((b == PAD) & (c == PAD), 0, scores)

    def best_row(self, ids: Tensor, scores: Tensor, weight: float, earlier: Tensor, penalty: float) -> Tensor:
        """Take one of the C candidates `ids` at each place: (B, L, C) -> (B, L). `scores` are their own.

        A pair of words that the `earlier` captions, (B, N, L), used loses `penalty`.
        An uncommon word that the row already holds loses too ("a baby holds a baby").
        """
        words, alone, used = (x.cpu().numpy() for x in (ids, scores, earlier))  # NumPy is quicker at this size
        photo = np.arange(len(words))[:, None, None]
        pairs = key(photo, used[..., :-1], used[..., 1:])[used[..., 1:] != PAD]
        repeats = np.isin(key(photo[..., None], words[:, :-1, :, None], words[:, 1:, None]), pairs)
        # As in Viterbi's algorithm, go left to right and keep, for each candidate, the best row that ends in it.
        rows, totals = np.full((len(words), 1, 2), SEP), np.zeros((len(words), 1))  # (B, C, 2 + place) and (B, C)
        for place, c in enumerate(words.swapaxes(0, 1)[:, :, None]):  # (B, 1, C)
            joined = totals[..., None] + self.score(rows[..., -2:-1], rows[..., -1:], c, weight)  # (B, C, C)
            joined -= penalty * repeats[:, place - 1] if place else 0
            joined -= 3 * (rows[:, :, None] == c[..., None]).any(3) * (c != PAD) * (self.frequency[c] < 0.02)
            rows = np.concatenate([rows[photo[..., 0], joined.argmax(1)], c.swapaxes(1, 2)], axis=2)
            totals = joined.max(1) + alone[:, place]
        totals += self.score(rows[..., -2], rows[..., -1], np.array(PAD), weight)
        return torch.from_numpy(rows[photo.ravel(), totals.argmax(1), 2:]).to(ids.device)
