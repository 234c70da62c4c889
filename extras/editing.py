"""Not in the paper: painting a box of a photo again.

    a close-up -> its visual tokens -> the box's are masked -> mask-predict -> pasted back

Among all of a photo's cells, a box's few are outvoted by their neighbours, whatever the prompt
says. In a close-up the box is most of the picture, with a rim of the photo to blend into.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from PIL import Image
from torch import Tensor

from config import GRID, MASK
from run_folder import Run
from sample import Noise, paint_all
from support import photos
from support.files import InputError


def photo_tokens(run: Run, photo: Image.Image) -> Tensor:
    """A photo's own visual tokens, (1, 64)."""
    photo = photos.on_white(photo)
    return run.codebook.quantize(run.read(photo), photos.to_pixels(photo, run.config.side)[None])


def edit(
    run: Run, photo: Image.Image, box: Sequence[float], prompt: list[str], noise: Noise
) -> Image.Image:
    """`box` is left, top, right and bottom, from 0 to 1. Outside it the photo's pixels stay."""
    left, top, right, bottom = box
    x0, x1, columns, across = _along(left, right, photo.width, run.config.close_up)
    y0, y1, rows, down = _along(top, bottom, photo.height, run.config.close_up)
    cells = photo_tokens(run, photo.crop((x0, y0, x1, y1)))
    cells.view(GRID, GRID)[rows, columns] = MASK
    if run.config.close_up:  # the prompt has the rim to outvote, or a new colour comes out patchy
        run = replace(run, config=replace(run.config, guidance=2 * run.config.guidance))
    [painting] = paint_all(run, [prompt], noise, cells)

    alpha = Image.fromarray((255 * down[:, None] * across).round().byte().numpy())
    edited = photo.copy()
    edited.paste(painting.resize(alpha.size), (x0, y0), alpha)
    return edited


def _along(low: float, high: float, size: int, close_up: float) -> tuple[int, int, slice, Tensor]:
    """On one axis: the close-up's first and last pixel, the box's cells, the painting's weight."""
    first, end = math.ceil(low * size), math.floor(high * size)  # the pixels wholly in the box
    if first >= end:
        raise InputError("--box holds no whole pixel; it needs LEFT < RIGHT and TOP < BOTTOM")
    rim = (high - low) * (1 / close_up - 1) / 2 if close_up else math.inf
    start = math.floor(max(0, low - rim) * size)
    stop = math.ceil(min(1, high + rim) * size)
    cell = (stop - start) / GRID
    cells = slice(math.floor((first - start) / cell), math.ceil((end - start) / cell))

    # The weight rises from 0 to 1 over a seam, but at the photo's own edge there is none to hide.
    seam = min(1 / 32, (high - low) / 4) * size
    pixel = torch.arange(start, stop)
    from_first = pixel - first + 1 if low > 0 else pixel + size
    from_end = end - pixel if high < 1 else pixel + size
    return start, stop, cells, (from_first.minimum(from_end) / (seam + 1)).clamp(0, 1)
