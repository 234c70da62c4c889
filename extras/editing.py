"""Not in the paper: painting a box of a photo again.

    a close-up -> its visual tokens -> the box's are masked -> mask-predict -> pasted back

Among all of a photo's cells, a box's few are outvoted by their neighbours, whatever the prompt
says. In a close-up the box is most of the picture, with a rim of the photo to blend into.

A box is its left, top, right and bottom, as fractions of the photo.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from config import GRID, MASK

import torch
from PIL import Image
from torch import Tensor

from run_folder import Run
from support.console import InputError, note
from support.photos import to_pixels

_Box = Sequence[float]

_MORE_GUIDANCE = 2  # times a painting's: with less, a new colour comes out patchy
_SEAM = 1 / 32  # of the picture's side, which hides the edge, and costs little box
_WIDEST_SEAM = 1 / 4  # of the box's side, so that the middle of a small box is still all painting


def photo_tokens(run: Run, photo: Image.Image) -> Tensor:
    """A photo's own visual tokens, (1, 64)."""
    features = run.backbone.grid(to_pixels(photo, run.config.side)[None]).float().cpu()
    picture = to_pixels(photo, run.config.picture_size)[None] / 255
    return run.codebook.quantize(features, picture).to(run.device)


def masked_close_up(run: Run, photo: Image.Image, box: _Box) -> Tensor:
    """The close-up's visual tokens, (1, 64), with a mask in every cell that the box touches."""
    x0, y0, x1, y1 = _around(run, box, photo.size)
    left, right = (GRID * (x * photo.width - x0) / (x1 - x0) for x in box[0::2])
    top, bottom = (GRID * (y * photo.height - y0) / (y1 - y0) for y in box[1::2])
    grid = photo_tokens(run, photo.crop((x0, y0, x1, y1))).view(GRID, GRID)
    grid[math.floor(top) : math.ceil(bottom), math.floor(left) : math.ceil(right)] = MASK
    return grid.view(1, -1)


def _around(run: Run, box: _Box, size: tuple[int, int]) -> tuple[int, int, int, int]:
    """The box and its rim, in the pixels of a photo of this size."""
    left, top, right, bottom = box
    x0, x1 = _with_rim(left, right, run.config.close_up, size[0])
    y0, y1 = _with_rim(top, bottom, run.config.close_up, size[1])
    return x0, y0, x1, y1


def _with_rim(low: float, high: float, fraction: float, pixels: int) -> tuple[int, int]:
    """The span of which `low` to `high` is the middle `fraction`, as far as the photo goes."""
    rim = (high - low) * (1 / fraction - 1) / 2 if fraction else math.inf
    return math.floor(max(0, low - rim) * pixels), math.ceil(min(1, high + rim) * pixels)


def with_more_guidance(run: Run) -> Run:
    """The run for a close-up, whose prompt has the rim to outvote."""
    factor = _MORE_GUIDANCE if run.config.close_up else 1
    return replace(run, config=replace(run.config, guidance=factor * run.config.guidance))


def paste_box(run: Run, painting: Image.Image, photo: Image.Image, box: _Box) -> Image.Image:
    """Inside the box the painted close-up, and outside it the photo's own pixels."""
    left, top, right, bottom = box
    x0, y0, x1, y1 = _around(run, box, photo.size)
    weight = _ramp(top, bottom, photo.height)[y0:y1, None] * _ramp(left, right, photo.width)[x0:x1]
    alpha = Image.fromarray((255 * weight).round().byte().numpy())
    edited = photo.copy()
    edited.paste(painting.resize(alpha.size), (x0, y0), alpha)
    return edited


def _ramp(low: float, high: float, size: int) -> Tensor:
    """The painting's weight along one side, (size,): 0 outside the box, rising to 1 within it."""
    first = math.ceil(low * size)  # of the pixels that lie wholly in the box
    end = math.floor(high * size)
    seam = min(_SEAM, _WIDEST_SEAM * (high - low)) * size
    pixel = torch.arange(size)
    depth = torch.full((size,), math.inf)  # at the photo's own edge there is nothing to join
    if low > 0:
        depth = depth.minimum(pixel - first + 1)
    if high < 1:
        depth = depth.minimum(end - pixel)
    return (depth / (seam + 1)).clamp(0, 1)


def require_pixels(run: Run, box: _Box, size: tuple[int, int]) -> None:
    """A box that is too small would change nothing, or nothing that the prompt could steer."""
    left, top, right, bottom = box
    width, height = size
    if not (_ramp(left, right, width).any() and _ramp(top, bottom, height).any()):
        raise InputError(f"--box is too small: it holds no whole pixel of {width} x {height}")
    if not run.config.close_up and min(right - left, bottom - top) < 1 / GRID:
        note(f"--box is smaller than a cell, 1/{GRID} of the photo, so little will change")
