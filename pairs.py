"""Choosing words that fit their neighbours. This is not in the paper; `--fluency 0` turns it off.

Mask-predict fills many blanks at once, each unaware of the others, so the best word for each gives
"a dog dog running on a". Here the best *row* of words is chosen instead: each word's log-probability,
plus a score for each pair of neighbours, from how often that pair occurs in the training captions.
"""

from collections import Counter

import numpy as np
import torch
from torch import Tensor

from text import PAD, SEP

UNSEEN = -30.0  # the score of a pair that training never showed: allowed only as a last resort
STRIDE = 1 << 20  # more than any vocabulary holds, so that a pair (a, b) is the one number a * STRIDE + b


def count_pairs(captions: list[list[int]]) -> Tensor:
    """Rows of (token, next token, count). A caption starts after [SEP] and ends before [PAD]."""
    counts = Counter(pair for ids in captions for pair in zip([SEP, *ids], [*ids, PAD], strict=True))
    return torch.tensor([(a, b, count) for (a, b), count in counts.items()])


class WordPairs:
    def __init__(self, counts: Tensor) -> None:
        self.counts = counts
        first, second, count = counts[counts[:, 0] != counts[:, 1]].numpy().T  # "a a" is a typing slip
        keys, index = np.unique(first * STRIDE + second, return_inverse=True)
        count, first, second = np.bincount(index, count), keys // STRIDE, keys % STRIDE
        # Pointwise mutual information, log p(a, b) / (p(a) p(b)): what the pair adds to its two words alone.
        pmi = np.log(count * count.sum() / np.bincount(first, count)[first] / np.bincount(second, count)[second])
        keep = (second != PAD) | (pmi > -1)  # people do end on "on" or "a" now and then, but the model may not
        # Only padding follows padding.
        self.keys, self.pmi = np.r_[PAD * STRIDE + PAD, keys[keep]], np.r_[0.0, pmi[keep]]

    def score(self, first: np.ndarray, second: np.ndarray, weight: float) -> np.ndarray:
        keys = first * STRIDE + second
        index = self.keys.searchsorted(keys).clip(max=len(self.keys) - 1)
        return np.where(self.keys[index] == keys, weight * self.pmi[index], UNSEEN)

    def best_row(self, ids: Tensor, scores: Tensor, weight: float, earlier: Tensor, penalty: float) -> Tensor:
        """Viterbi's algorithm: which of the C candidates `ids` to take at each place, (B, L).

        `ids` and their `scores` are (B, L, C). A pair that the `earlier` captions, (B, N, L), have
        used loses `penalty`.
        """
        words, alone, used = (x.cpu().numpy() for x in (ids, scores, earlier))  # NumPy is quicker at this size
        first, second = words[:, :-1, :, None], words[:, 1:, None, :]
        links = self.score(first, second, weight)  # (B, L - 1, C, C)
        for row, captions in enumerate(used):
            pairs = (captions[:, :-1] * STRIDE + captions[:, 1:])[captions[:, 1:] != PAD]
            links[row] -= penalty * np.isin(first[row] * STRIDE + second[row], pairs)

        best = self.score(np.array(SEP), words[:, 0], weight) + alone[:, 0]  # the best row that ends in each word
        came_from = []
        for place in range(1, words.shape[1]):
            rows = best[:, :, None] + links[:, place - 1]
            came_from.append(rows.argmax(1))
            best = rows.max(1) + alone[:, place]
        path = [(best + self.score(words[:, -1], np.array(PAD), weight)).argmax(1)]
        for previous in reversed(came_from):
            path.append(previous[np.arange(len(words)), path[-1]])
        return torch.from_numpy(np.stack(path[::-1], axis=1)).to(ids.device)
