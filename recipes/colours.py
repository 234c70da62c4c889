"""Lessons in colour, for painting: photos that plainly show one, and copies dyed another.

In most photos of "a man in a red shirt" the shirt is a cell or two, and a short training never
finds out that the word matters. Two copies that differ in that word alone leave it no other way.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from data import Examples
from run_folder import Run
from support.cache import cached
from support.photos import to_image

_Captions = list[list[int]]


class _Colour(NamedTuple):
    """Which pixels count as it, from and to; and what cloth of that colour looks like."""

    hue: tuple[int, int]  # in degrees, and the next two in percent
    saturation: tuple[int, int]
    brightness: tuple[int, int]
    dye: tuple[int, int, int]


_COLOURS = {
    "red": _Colour((345, 372), (55, 100), (30, 100), (190, 30, 40)),
    "orange": _Colour((13, 40), (65, 100), (65, 100), (235, 115, 30)),
    "yellow": _Colour((42, 65), (50, 100), (55, 100), (230, 205, 45)),
    "green": _Colour((75, 170), (35, 100), (25, 100), (45, 150, 70)),
    "blue": _Colour((195, 250), (45, 100), (30, 100), (35, 85, 185)),
    "purple": _Colour((252, 305), (25, 100), (25, 100), (115, 60, 160)),
    "pink": _Colour((305, 350), (20, 70), (50, 100), (230, 120, 175)),
    "brown": _Colour((15, 40), (35, 75), (25, 70), (125, 80, 45)),
    "white": _Colour((0, 360), (0, 18), (70, 100), (225, 225, 225)),
    "black": _Colour((0, 360), (0, 100), (0, 18), (25, 25, 28)),
}
_DYED = ("red", "yellow", "pink")  # the others are too often grass, sky, skin or shadow
_RIM = 1 / 8  # of a picture's side. A colour that is there too is the background's
_LEAST_AREA = 0.04  # of the middle, over the rim's: two cells
_PLAINEST = 300  # pictures of a colour at most, mirror images included


def with_colour_lessons(run: Run, examples: Examples) -> Examples:
    """For the Transformer alone: a dyed copy has tokens of its own, and its photo's file."""
    rows, captions, cells = zip(*_lessons(run, examples), strict=True)
    return Examples(
        examples.photos + [examples.photos[row] for row in rows],
        examples.files + [examples.files[row] for row in rows],
        examples.captions + list(captions),
        torch.cat([examples.cells, torch.stack(cells)]),
    )


def _lessons(run: Run, examples: Examples) -> Iterator[tuple[int, _Captions, Tensor]]:
    """Each one's photo, those of its captions that name the colour, and its visual tokens."""
    ids = {name: run.vocabulary.ids[name] for name in _COLOURS if name in run.vocabulary.ids}
    for name, word in ids.items():
        naming = [[caption for caption in each if word in caption] for each in examples.captions]
        named = [row for row, captions in enumerate(naming) if captions]
        others = [other for other in ids if other != name] if name in _DYED else []
        for row in _plainest(examples, named, name):
            yield row, naming[row], examples.cells[row]
            features = cached([examples.files[row]], "features")
            picture = _picture(examples, row)
            for other in others:
                renamed = [[ids[other] if w == word else w for w in ws] for ws in naming[row]]
                copy = dyed(picture, name, other)
                yield row, renamed, run.codebook.quantize(features, copy[None])[0]


def _picture(examples: Examples, row: int) -> Tensor:
    return cached([examples.files[row]], "pixels")[0]


def _plainest(examples: Examples, rows: list[int], name: str) -> list[int]:
    areas = {row: standing_out(_picture(examples, row), name) for row in rows}
    plain = [row for row in rows if areas[row] > _LEAST_AREA]
    return sorted(plain, key=lambda row: -areas[row])[:_PLAINEST]


def standing_out(picture: Tensor, name: str) -> float:
    """How much more of the middle of a picture, (3, S, S), has this colour than of its rim."""
    has_it = _has_colour(picture, name).float()
    rim = round(_RIM * len(has_it))
    middle = has_it[rim:-rim, rim:-rim]
    of_rim = (has_it.sum() - middle.sum()) / (has_it.numel() - middle.numel())
    return float(middle.mean() - of_rim)


def dyed(picture: Tensor, name: str, other: str) -> Tensor:
    """What has one colour gets the other, and keeps its light and shade."""
    has_it = _has_colour(picture, name)
    brightness = picture.amax(0)
    shade = brightness / brightness[has_it].mean()
    dye = torch.tensor(_COLOURS[other].dye)[:, None, None] / 255
    return torch.where(has_it, (shade * dye).clamp(max=1), picture)


def _has_colour(picture: Tensor, name: str) -> Tensor:
    colour = _COLOURS[name]
    low, high = torch.tensor([colour.hue, colour.saturation, colour.brightness]).T
    hsv = torch.from_numpy(np.array(to_image(picture).convert("HSV"))) / 255
    hsv = hsv * torch.tensor([360, 100, 100])
    hsv[..., 0] = low[0] + (hsv[..., 0] - low[0]) % 360  # red lies on both sides of 0
    return ((low <= hsv) & (hsv <= high)).all(2)
