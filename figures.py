"""Pictures for people to look at, drawn with Pillow alone. None of this is the method.

Each function returns a picture, and `row` and `column` put pictures together.
"""

import json
import math
import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import zip_longest
from pathlib import Path

import torch.nn.functional as F
from PIL import Image, ImageDraw, ImageFont, ImageOps
from torch import Tensor

from config import GRID, MASK
from files import to_image
from files.fonts import font_runs
from gan import mosaic
from text import CHARACTER, MARKS, UNSPACED

# All sizes are in pixels.
SIDE = 256  # of a photo in a figure
_THUMBNAIL = 160  # of a picture in a sheet, which holds many
_TEXT_WIDTH = 420  # most captions fit on one line
_TEXT_SIZE = 16
_SMALL_SIZE = 12
LINE_HEIGHT = 26
_BASELINE = 18  # within a line: it leaves room above for the stacked marks of Thai and Hindi
_GAP = 16  # between panels
HAIRLINE = 2  # between paintings, which are small

FONT = ImageFont.load_default(_TEXT_SIZE)
SMALL = ImageFont.load_default(_SMALL_SIZE)
INKS = ("#1f77b4", "#d62728", "#2ca02c", "#9467bd", "#e08214", "#17a2b8", "#555555")

_INDENT = "     "  # shows that a line goes on with the caption above
# A line may break after a character of an unspaced script, after a word, and within a word that
# is too long for the narrowest column.
_LONGEST_UNBROKEN = 16
_UNBROKEN = re.compile(
    rf"(?:{CHARACTER.pattern}|(?:[^ {UNSPACED}][{MARKS}]*){{1,{_LONGEST_UNBROKEN}}}) *"
)


def row(images: list[Image.Image], gap: int = _GAP) -> Image.Image:
    """Pictures side by side, centred on one line."""
    width = sum(image.width for image in images) + gap * (len(images) - 1)
    height = max(image.height for image in images)
    sheet = Image.new("RGB", (width, height), "white")
    x = 0
    for image in images:
        sheet.paste(image, (x, (height - image.height) // 2))
        x += image.width + gap
    return sheet


def column(images: list[Image.Image], gap: int = _GAP // 2) -> Image.Image:
    """Pictures one above another: a row, mirrored about the diagonal."""
    mirror = Image.Transpose.TRANSPOSE
    mirrored = [image.transpose(mirror) for image in images]
    return row(mirrored, gap).transpose(mirror)


def enlarged(picture: Tensor, size: int) -> Image.Image:
    """A painting, (3, S, S) from 0 to 1, at another size. That adds pixels, and no detail."""
    return to_image(picture).resize((size, size), Image.Resampling.BICUBIC)


def text_box(lines: list[str], width: int = _TEXT_WIDTH) -> Image.Image:
    """Lines of text, wrapped to `width`."""
    wrapped = [part for line in lines for part in wrap(line, width, _INDENT)]
    return draw_lines(wrapped, width)


def paper_figure(
    photo: Image.Image, captions: list[str], painting: Image.Image | None
) -> Image.Image:
    """The paper's first figure: a photo -> its captions -> what they paint."""
    numbered = [f"{number}.  {caption}" for number, caption in enumerate(captions, 1)]
    panels = [_framed(photo, SIDE), _arrow(), text_box(numbered)]
    if painting is not None:
        panels += [_arrow(), _framed(painting, SIDE)]
    return row(panels)


def filling_in(patches: Tensor, steps: Tensor, picture: Tensor) -> Image.Image:
    """The grid after each step, (steps, 64), grey where masked, and the generator's picture."""
    size = SIDE // 2
    grey = 0.5
    steps = steps.cpu()
    masked_cells = (steps == MASK).view(-1, 1, GRID, GRID)
    masked_pixels = F.interpolate(masked_cells.float(), size).bool()
    grids = mosaic(patches, steps, size).masked_fill(masked_pixels, grey)
    panels = [to_image(grid) for grid in grids]
    panels.append(to_image(picture).resize((size, size)))
    return row(panels, gap=_GAP // 4)


def plot(title: str, lines: dict[str, list[tuple[float, float]]]) -> Image.Image:
    """A line chart, with the range of each axis at its ends and the legend at the right."""
    image = Image.new("RGB", (400, SIDE), "white")
    pen = ImageDraw.Draw(image)
    # The frame leaves room for numbers at the left and below, and for the title and the legend.
    left = 36
    top = 24
    right = image.width - 110
    bottom = image.height - 20
    margin = 4
    pen.rectangle((left, top, right, bottom), outline="grey")
    _write(pen, left, margin + _SMALL_SIZE, title, _SMALL_SIZE)

    xs = [x for line in lines.values() for x, _ in line]
    ys = [y for line in lines.values() for _, y in line]
    pen.text((left, bottom + margin), f"{min(xs):.0f}", "black", SMALL, anchor="lt")
    pen.text((right, bottom + margin), f"{max(xs):.0f}", "black", SMALL, anchor="rt")
    pen.text((left - margin, bottom), f"{min(ys):.1f}", "black", SMALL, anchor="rb")
    pen.text((left - margin, top), f"{max(ys):.1f}", "black", SMALL, anchor="rt")

    x_start = min(xs)
    y_start = min(ys)
    x_scale = (right - left) / (max(xs) - x_start or 1)  # a single point has no range
    y_scale = (bottom - top) / (max(ys) - y_start or 1)
    baseline = top + _SMALL_SIZE
    for (name, line), ink in zip(lines.items(), INKS, strict=False):
        points = [
            (left + (x - x_start) * x_scale, bottom - (y - y_start) * y_scale) for x, y in line
        ]
        pen.line(points, ink, width=2)
        _write(pen, right + 2 * margin, baseline, name, _SMALL_SIZE, ink)
        baseline += _SMALL_SIZE + margin
    return image


def curves(log: Path) -> Image.Image:
    """A stage's losses against its steps."""
    lines = defaultdict(list)
    for line in log.read_bytes().splitlines():
        losses = json.loads(line)
        step = losses.pop("step")
        for name in sorted(losses):
            lines[name].append((step, losses[name]))
    stage = log.name.split(".")[0]
    return plot(f"{stage} losses by step", lines)


def titled(title: str, image: Image.Image) -> Image.Image:
    """A heading over a picture."""
    heading = _heading(title, image.width)
    return _table([[heading], [image.convert("RGB")]], gap=0)


def sheet(rows: list[list[Image.Image | list[str]]], headings: Sequence[str] = ()) -> Image.Image:
    """A table in which each cell is a picture or some lines of text."""
    cells = [[_cell(content) for content in contents] for contents in rows]
    if headings:
        widths = _column_widths(cells) + [0] * len(headings)  # a heading may have no cells below
        pairs = zip(headings, widths, strict=False)
        cells.insert(0, [_heading(text, width) for text, width in pairs])
    return ImageOps.expand(_table(cells, _GAP), _GAP, "white")


def _cell(content: Image.Image | list[str]) -> Image.Image:
    if isinstance(content, Image.Image):
        return _framed(content, _THUMBNAIL)
    longest = max((_width(_on_one_line(line)) for line in content), default=0)
    return text_box(content, min(longest + 1, _TEXT_WIDTH))


def _table(cells: list[list[Image.Image]], gap: int) -> Image.Image:
    """Rows of pictures, whose left edges line up in columns."""
    widths = _column_widths(cells)
    rows = []
    for images in cells:
        padded = [Image.new("RGB", (width, 1), "white") for width in widths]
        for index, image in enumerate(images):
            padded[index] = ImageOps.expand(image, (0, 0, widths[index] - image.width, 0), "white")
        rows.append(row(padded, gap))
    return column(rows, gap)


def _column_widths(cells: list[list[Image.Image]]) -> list[int]:
    widths = [[image.width for image in images] for images in cells]
    return [max(its_widths) for its_widths in zip_longest(*widths, fillvalue=0)]


def _framed(image: Image.Image, side: int) -> Image.Image:
    """A picture shrunk or enlarged until its longer side is `side`, with a thin frame."""
    scale = side / max(image.size)
    width = max(1, round(image.width * scale))
    height = max(1, round(image.height * scale))
    fitted = image.convert("RGB").resize((width, height))
    return ImageOps.expand(fitted, 1, "grey")


def _arrow() -> Image.Image:
    image = Image.new("RGB", (24, 17), "white")
    outline = [(0, 6), (13, 6), (13, 0), (23, 8), (13, 16), (13, 10), (0, 10)]
    ImageDraw.Draw(image).polygon(outline, "grey")
    return image


def _heading(text: str, width: int) -> Image.Image:
    width = max(width, _THUMBNAIL)  # any narrower, and words would be cut off
    return draw_lines(wrap(text, width, indent=""), width)


def wrap(text: str, width: int, indent: str) -> list[str]:
    """Break `text` into lines no wider than `width`. It is measured, since scripts differ."""
    lines = [""]
    for piece in _UNBROKEN.findall(_on_one_line(text)):
        if lines[-1] and _width(lines[-1] + piece.rstrip()) > width:
            lines.append(indent)
        lines[-1] += piece
    return lines


def _on_one_line(text: str) -> str:
    return re.sub(r"\s", " ", text)


def draw_lines(lines: list[str], width: int) -> Image.Image:
    image = Image.new("RGB", (width, LINE_HEIGHT * max(1, len(lines))), "white")
    pen = ImageDraw.Draw(image)
    for index, line in enumerate(lines):
        _write(pen, 0, index * LINE_HEIGHT + _BASELINE, line, _TEXT_SIZE)
    return image


def _width(text: str) -> int:
    return math.ceil(sum(font.getlength(run) for run, font in font_runs(text, _TEXT_SIZE)))


def _write(
    pen: ImageDraw.ImageDraw, x: float, baseline: int, text: str, size: int, ink: str = "black"
) -> None:
    """One line of text, each stretch in a font that has its characters."""
    for run, font in font_runs(text, size):
        pen.text((x, baseline), run, ink, font, anchor="ls")
        x += font.getlength(run)
