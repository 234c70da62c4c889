"""Not in the paper: what it takes to paint a box of a photo again. `sample.repaint` does that.

    a close-up -> its visual tokens -> the box's are masked -> mask-predict -> pasted back

Among all of a photo's cells, a box's few are outvoted by their neighbours, whatever the prompt
says. In a close-up the box is most of the picture, with a rim of the photo to blend into.

A box is its left, top, right and bottom, in shares of the photo.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from PIL import Image
from torch import Tensor

from config import GRID, MASK
from files import to_image, to_pixels
from run_folder import Run

Box = Sequence[float]

_INSISTENCE = 2  # times a painting's guidance: with less, a new colour comes out patchy
_SEAM = 1 / 32  # of the picture's side, which hides the edge, and costs little box
_WIDEST_SEAM = 1 / 4  # of the box's side, so that the middle of a small box is still all painting


def close_up(run: Run, photo: Image.Image, box: Box) -> tuple[Image.Image, Box]:
    """The part of the photo around the box, and the box in that part."""
    x0, y0, x1, y1 = _around(run, box, photo.size)
    left, top, right, bottom = box
    left, right = ((share * photo.width - x0) / (x1 - x0) for share in (left, right))
    top, bottom = ((share * photo.height - y0) / (y1 - y0) for share in (top, bottom))
    return photo.crop((x0, y0, x1, y1)), (left, top, right, bottom)


def _around(run: Run, box: Box, size: tuple[int, int]) -> tuple[int, int, int, int]:
    """The box and its rim, in the pixels of a photo of this size."""
    left, top, right, bottom = box
    x0, x1 = _with_rim(left, right, run.config.close_up, size[0])
    y0, y1 = _with_rim(top, bottom, run.config.close_up, size[1])
    return x0, y0, x1, y1


def _with_rim(low: float, high: float, share: float, pixels: int) -> tuple[int, int]:
    """The span of which `low` to `high` is the middle `share`, as far as the photo goes."""
    rim = (high - low) * (1 / share - 1) / 2 if share else math.inf
    return math.floor(max(0, low - rim) * pixels), math.ceil(min(1, high + rim) * pixels)


def insisting(run: Run) -> Run:
    """The run with a close-up's guidance, which has the rim to outvote."""
    if not run.config.close_up:
        return run
    guidance = _INSISTENCE * run.config.guidance
    config = replace(run.config, guidance=guidance)
    return replace(run, config=config)


def photo_tokens(run: Run, photo: Image.Image) -> Tensor:
    """A photo's own visual tokens, (1, 64)."""
    features = run.backbone.grid(to_pixels(photo, run.config.side)[None]).float().cpu()
    picture = to_pixels(photo, run.config.picture_size)[None] / 255
    return run.codebook.quantize(features, picture).to(run.device)


def mask_box(cells: Tensor, box: Box) -> Tensor:
    """Mask every cell that the box touches."""
    left, top, right, bottom = (GRID * share for share in box)
    grid = cells.view(-1, GRID, GRID).clone()
    grid[:, math.floor(top) : math.ceil(bottom), math.floor(left) : math.ceil(right)] = MASK
    return grid.flatten(1)


def paste_box(run: Run, painting: Image.Image, photo: Image.Image, box: Box) -> Image.Image:
    """Inside the box the painted close-up, and outside it the photo, at the painting's size."""
    left, top, right, bottom = box
    size = painting.width
    x0, y0, x1, y1 = _around(run, box, painting.size)
    placed = Image.new("RGB", painting.size)
    placed.paste(painting.resize((x1 - x0, y1 - y0)), (x0, y0))
    weight = _ramp(top, bottom, size)[:, None] * _ramp(left, right, size)  # (S, S)
    blend = torch.lerp(to_pixels(photo, size).float(), to_pixels(placed, size).float(), weight)
    return to_image(blend / 255)


def _ramp(low: float, high: float, size: int) -> Tensor:
    """The painting's share along one side, (size,): 0 outside the box, rising to 1 within it."""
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
