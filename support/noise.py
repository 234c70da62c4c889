"""Seeded noise for sampling, so that a result depends on its input and the seed alone."""

import zlib

import torch
from torch import Tensor

_KEY_CHANNELS = 8  # a photo's noise is chosen by where this many of its features peak


class Noise:
    """Randomness of its own for each row of a batch, so that no result depends on the others."""

    def __init__(self, seed: int | tuple[int, ...], rows: Tensor) -> None:
        """`rows` holds, for each row, any numbers that should choose its noise with `seed`."""
        self.seed = seed
        self.rows = rows
        self.device = rows.device
        seeds = [zlib.crc32(str((seed, row)).encode()) for row in rows.tolist()]
        self.generators = [torch.Generator().manual_seed(seed) for seed in seeds]

    def normal(self, *shape: int) -> Tensor:
        rows = [torch.randn(shape, generator=generator) for generator in self.generators]
        return torch.stack(rows).to(self.device)

    def gumbel(self, *shape: int) -> Tensor:
        """The arg-max of logits + t * this is a sample of softmax(logits / t)."""
        return _to_gumbel(self._uniform(*shape))

    def gumbel_at(self, masked: Tensor, size: int) -> Tensor:
        """(M, size), for the M places where `masked` is true. It may have several rows for each.

        Every place draws, masked or not, so that a changed prompt keeps much of a layout.
        """
        places = masked.numel() // len(self.rows)
        return _to_gumbel(self._uniform(places, size).view(*masked.shape, size)[masked])

    def _uniform(self, *shape: int) -> Tensor:
        rows = [torch.rand(shape, generator=generator) for generator in self.generators]
        return torch.stack(rows).to(self.device)


def _to_gumbel(uniform: Tensor) -> Tensor:
    return -torch.log(-torch.log(uniform.clamp(min=1e-20)))  # whose logarithm is finite


def name_key(name: str) -> int:
    """Noise of its own for each of many paintings, or those with one prompt would be one."""
    return zlib.crc32(ascii(name).encode())


def photo_keys(features: Tensor) -> Tensor:
    """Numbers that differ from photo to photo, and that rounding does not change."""
    return features[:, :, :_KEY_CHANNELS].argmax(1)
