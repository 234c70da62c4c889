"""The setting `fluency`: a trigram model chooses among the Transformer's likeliest tokens."""

from config import PAD, SEP

import numpy as np
import torch
from torch import Tensor

UNCOMMON = 0.02  # a word rarer than this should not stand twice ("a baby holds a baby") ...
REPEAT_PENALTY = 3  # ... and loses this much if it does
_BITS = 20  # of a token's id; no vocabulary is larger
_ANY = np.array(2**_BITS - 1, dtype=np.int64)  # stands for any token
_UNSEEN = -30.0  # the score of a token that may follow only as a last resort
_BACK_OFF = 0.5  # a pair seen about this often leans as much on its last token alone
_ENDING_WEIGHT = 4  # stopping is the easy way out of any phrase, so an ending must earn it
_RARE_ENDING = 0.03  # a word that ends captions less often than this ("on a") may not
_TINY = 1e-9  # keeps a logarithm finite


class Trigrams:
    def __init__(self, triples: Tensor, tokens: int) -> None:
        """Rows of (a, b, c, how often). A caption starts after two [SEP]s and ends in [PAD]."""
        a, b, c, count = triples.long().numpy().T
        patterns = [_key(a, b, c), _key(a, b, _ANY), _key(_ANY, b, c), _key(_ANY, b, _ANY)]
        self.keys, index = np.unique(np.concatenate(patterns), return_inverse=True)
        self.counts = np.bincount(index, np.tile(count, len(patterns)))
        self.unigrams = np.bincount(c, count, tokens)  # (V,)
        self.frequency = (1 + self.unigrams) / count.sum()

    def viterbi(
        self, ids: Tensor, scores: Tensor, weight: float, history: Tensor, diversity: float
    ) -> Tensor:
        """Take one of the C candidates `ids` at each position: (B, L, C) -> (B, L).

        `scores` are their own. A pair of tokens that the `history` used loses `diversity`.
        """
        candidates = ids.cpu().numpy()  # NumPy is quicker at this size
        own = scores.cpu().numpy()
        repeats = _repeated_pairs(candidates, history.cpu().numpy())
        photo = np.arange(len(candidates))

        # From the left, keep for each candidate the best row of tokens that ends in it.
        rows = np.full((len(candidates), 1, 2), SEP)  # (B, C, 2 + position)
        totals = np.zeros((len(candidates), 1))  # (B, C)
        for position in range(candidates.shape[1]):
            c = candidates[:, position, None]  # (B, 1, C)
            fit = self._score(rows[..., -2:-1], rows[..., -1:], c, weight)
            joined = totals[..., None] + fit  # (B, C, C): each row with each candidate
            if position:
                joined -= diversity * repeats[:, position - 1]
            in_row = (rows[:, :, None] == c[..., None]).any(3)
            joined -= REPEAT_PENALTY * (in_row & (c != PAD) & (self.frequency[c] < UNCOMMON))
            best = rows[photo[:, None], joined.argmax(1)]
            rows = np.concatenate([best, c.swapaxes(1, 2)], axis=2)
            totals = joined.max(1) + own[:, position]
        totals += self._score(rows[..., -2], rows[..., -1], np.array(PAD), weight)
        return torch.from_numpy(rows[photo, totals.argmax(1), 2:]).to(ids.device)

    def _score(self, a: np.ndarray, b: np.ndarray, c: np.ndarray, weight: float) -> np.ndarray:
        """weight * log p(c | a b) / p(c): what the two tokens before add to one's own chance."""
        after_b = self._count(_ANY, b, c) / self._count(_ANY, b, _ANY).clip(min=1)
        after_b = after_b * (b != c)  # "a a" is a typing slip
        p = (self._count(a, b, c) + _BACK_OFF * after_b) / (self._count(a, b, _ANY) + _BACK_OFF)
        is_ending = c == PAD
        weights = weight * np.where(is_ending, _ENDING_WEIGHT, 1)
        scores = weights * np.log(p / self.frequency[c] + _TINY)
        scores = np.where(after_b > _RARE_ENDING * is_ending, scores, _UNSEEN)
        return np.where((b == PAD) & is_ending, 0, scores)

    def _count(self, a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
        keys = _key(a, b, c)
        index = self.keys.searchsorted(keys).clip(max=len(self.keys) - 1)
        return self.counts[index] * (self.keys[index] == keys)


def _repeated_pairs(candidates: np.ndarray, history: np.ndarray) -> np.ndarray:
    """Which candidates of neighbouring positions stood together in `history`: (B, L - 1, C, C)."""
    photo = np.arange(len(candidates))[:, None, None]
    used = _key(photo, history[..., :-1], history[..., 1:])[history[..., 1:] != PAD]
    pairs = _key(photo[..., None], candidates[:, :-1, :, None], candidates[:, 1:, None])
    return np.isin(pairs, used)


def _key(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    """Three ids as one number, which a sorted table can look up."""
    a, b = (np.asarray(ids, np.int64) for ids in (a, b))  # NumPy's own integers may have 32 bits
    return a << 2 * _BITS | b << _BITS | c
