"""Captions without photos: imagine the pooled feature that each one's photo would have had.

After CapDec (Nukrai et al. 2022). SigLIP puts a text near its photo, but not on it. A linear map
closes most of the gap. What is left is added back as noise, drawn from real pairs, so that imagined
features scatter about their texts as real ones do.
"""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

_RIDGES = [2.0**power for power in range(-6, 7)]  # the one with the least held-out error is taken


@dataclass
class TextToPhoto:
    text_mean: Tensor  # (F,)
    photo_mean: Tensor  # (F,)
    matrix: Tensor  # (F, F)
    residuals: Tensor  # (pairs, F): each real photo, less what a map fitted without it gives

    @staticmethod
    def fit(texts: Tensor, photos: Tensor) -> "TextToPhoto":
        """A scaled identity, plus a ridge regression on what that leaves. Both are (pairs, F)."""
        texts = F.normalize(texts)
        x = texts - texts.mean(0)
        y = photos - photos.mean(0)
        scale = (x * y).sum() / x.square().sum()
        fits = [_ridge(x, y - scale * x, strength) for strength in _RIDGES]
        weights, residuals = min(fits, key=lambda fit: float(fit[1].square().sum()))
        matrix = scale * torch.eye(len(weights)) + weights
        return TextToPhoto(texts.mean(0), photos.mean(0), matrix, residuals)

    def expected(self, texts: Tensor) -> Tensor:
        """Text vectors (B, F) -> pooled features (B, F)."""
        return self.photo_mean + (F.normalize(texts) - self.text_mean) @ self.matrix

    def noise(self, count: int, generator: torch.Generator) -> Tensor:
        """What a photo adds to what is expected of it, (count, F).

        It blends two residuals: a long run could learn each single one, and take it away.
        """
        drawn = torch.randint(len(self.residuals), (2, count), generator=generator)
        first, second = self.residuals[drawn]
        return (first + second) / math.sqrt(2)


def _ridge(x: Tensor, y: Tensor, strength: float) -> tuple[Tensor, Tensor]:
    """The weights, and each pair's residual if it were left out, which needs no second fit."""
    inverse = torch.linalg.inv(x.T @ x + strength * torch.eye(x.shape[1]))
    weights = inverse @ x.T @ y
    leverage = (x @ inverse * x).sum(1, keepdim=True)  # how far a pair pulls its own prediction
    return weights, (y - x @ weights) / (1 - leverage)
