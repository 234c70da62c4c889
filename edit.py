"""Not in the paper: what it takes to paint a box of a photo again. `sample.repaint` does that.

    photo -> its visual tokens -> the box's are masked -> mask-predict -> the box is pasted back

A box is its left, top, right and bottom, in shares of the photo.
"""

import math
from collections.abc import Sequence

import torch
from PIL import Image
from torch import Tensor

from config import GRID, MASK
from files import to_image, to_pixels
from run_folder import Run

Box = Sequence[float]

_SEAM = 1 / 32  # of the picture's side: a quarter of a cell hides the edge, and costs little box
_WIDEST_SEAM = 1 / 4  # of the box's side, so that the middle of a small box is still all painting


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
    """The painting inside the box, and outside it the photo's own pixels at the painting's size."""
    left, top, right, bottom = box
    size = painting.width
    weight = _ramp(top, bottom, size)[:, None] * _ramp(left, right, size)  # (S, S)
    blend = torch.lerp(to_pixels(photo, size).float(), to_pixels(painting, size).float(), weight)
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
