"""Pictures for people to look at, drawn with Pillow alone."""

import json
import textwrap
from pathlib import Path

import torch.nn.functional as F
from PIL import Image, ImageDraw, ImageFont, ImageOps
from torch import Tensor

from config import GRID
from files import to_image
from gan import mosaic
from text import MASK

SIDE = 256
INKS = ("#1f77b4", "#d62728", "#2ca02c", "#9467bd", "#e08214", "#17a2b8", "#555555")
FONT, SMALL = ImageFont.load_default(16), ImageFont.load_default(12)


def row(images: list[Image.Image], gap: int = 16) -> Image.Image:
    height = max(image.height for image in images)
    sheet, x = Image.new("RGB", (sum(image.width + gap for image in images) - gap, height), "white"), 0
    for image in images:
        sheet.paste(image, (x, (height - image.height) // 2))
        x += image.width + gap
    return sheet


def column(images: list[Image.Image], gap: int = 8) -> Image.Image:
    flip = Image.Transpose.TRANSPOSE
    return row([image.transpose(flip) for image in images], gap).transpose(flip)


def text_box(lines: list[str], width: int = 420) -> Image.Image:
    text = "\n".join(textwrap.fill(line, width // 8, subsequent_indent="     ") for line in lines)
    image = Image.new("RGB", (width, 26 * (text.count("\n") + 1)), "white")
    ImageDraw.Draw(image).multiline_text((0, 0), text, "black", FONT, spacing=10)
    return image


def paper_figure(photo: Image.Image, captions: list[str], painting: Image.Image | None) -> Image.Image:
    """The paper's first figure: a photo -> its captions -> what they paint."""
    arrow = Image.new("RGB", (24, 17), "white")
    ImageDraw.Draw(arrow).polygon([(0, 6), (13, 6), (13, 0), (23, 8), (13, 16), (13, 10), (0, 10)], "grey")
    pictures = [ImageOps.expand(ImageOps.contain(x, (SIDE, SIDE)), 1, "grey") for x in (photo, painting) if x]
    panels = [pictures[0], arrow, text_box([f"{index}.  {text}" for index, text in enumerate(captions, 1)])]
    return row(panels + ([arrow, pictures[1]] if painting else []))


def filling_in(patches: Tensor, steps: Tensor, picture: Tensor) -> Image.Image:
    """The grid after each step, (steps, 64), with masked cells in grey, and then the generator's picture."""
    size = SIDE // 2
    hidden = F.interpolate((steps.cpu() == MASK).view(-1, 1, GRID, GRID).float(), size).bool()
    grids = mosaic(patches, steps.cpu(), size).masked_fill(hidden, 0.5)
    return row([*map(to_image, grids), to_image(picture).resize((size, size))], gap=4)


def plot(title: str, lines: dict[str, list[tuple[float, float]]]) -> Image.Image:
    """A line chart, with the range of each axis at its ends and the legend at the right."""
    pen = ImageDraw.Draw(image := Image.new("RGB", (400, SIDE), "white"))
    left, top, right, bottom = 36, 24, 290, SIDE - 20
    xs, ys = zip(*(point for line in lines.values() for point in line), strict=True)
    pen.text((left, 4), title, "black", SMALL)
    pen.rectangle((left, top, right, bottom), outline="grey")
    for x, anchor, value in [(left, "lt", min(xs)), (right, "rt", max(xs))]:
        pen.text((x, bottom + 4), f"{value:.0f}", "black", SMALL, anchor)
    for y, anchor, value in [(bottom, "rb", min(ys)), (top, "rt", max(ys))]:
        pen.text((left - 4, y), f"{value:.1f}", "black", SMALL, anchor)
    across, up = (right - left) / (max(xs) - min(xs) or 1), (bottom - top) / (max(ys) - min(ys) or 1)
    for index, ((name, line), ink) in enumerate(zip(lines.items(), INKS, strict=False)):
        pen.line([(left + (x - min(xs)) * across, bottom - (y - min(ys)) * up) for x, y in line], ink, 2)
        pen.text((right + 8, top + 16 * index), name, ink, SMALL)
    return image


def curves(log: Path) -> Image.Image:
    """A stage's losses against its steps."""
    lines: dict[str, list[tuple[float, float]]] = {}
    for entry in map(json.loads, log.read_bytes().splitlines()):
        for name in sorted(entry.keys() - {"step"}):
            lines.setdefault(name, []).append((entry["step"], entry[name]))
    return plot(log.name.split(".")[0] + " losses by step", lines)
