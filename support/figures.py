"""Pictures for people to look at. Each function returns one; `row` and `column` join them."""

import math
import os
import re
from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from itertools import zip_longest
from pathlib import Path

from PIL import Image, ImageChops, ImageDraw, ImageFont, ImageOps

from support.console import failing_as, note, printable
from support.scripts import CHARACTER, MARKS, UNSPACED

_FONT_VARIABLE = "THOUSAND_WORDS_FONT"

# All sizes are in pixels.
SIDE = 256  # of a photo in a figure
_THUMBNAIL = 160  # of a picture in a sheet, which holds many
_TEXT_WIDTH = 420  # most captions fit on one line
_TEXT_SIZE = 15
LINE_HEIGHT = 26
_BASELINE = 18  # within a line: it leaves room above for the stacked marks of Thai and Hindi
_GAP = 16  # between panels
HAIRLINE = 2  # between paintings, which are small
_ACROSS = 12  # tiles in a row
_SHADE = "cornflowerblue"  # as dark as black text can be read on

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


def stack(images: list[Image.Image]) -> Image.Image:
    """Pictures one above another, flush left."""
    return _table([[image] for image in images], HAIRLINE)


def tiles(titles: list[str], images: list[Image.Image]) -> Image.Image:
    """Small pictures in rows, each under its title."""
    panels = [stack([label(title), image]) for title, image in zip(titles, images, strict=True)]
    rows = [panels[first : first + _ACROSS] for first in range(0, len(panels), _ACROSS)]
    return _table(rows, 2 * HAIRLINE)


def label(text: str, shade: float = 0.0, width: int = 0) -> Image.Image:
    """One line of text, on a ground that darkens as `shade` goes from 0 to 1."""
    text = f" {_on_one_line(text)} "
    image = draw_lines([text], width or _width(text))
    white = Image.new("RGB", image.size, "white")
    ground = Image.blend(white, Image.new("RGB", image.size, _SHADE), shade)
    return ImageChops.multiply(image, ground)


def numbered(image: Image.Image, numbers: list[list[int]]) -> Image.Image:
    """A square picture, paled, with a number in each cell of a grid."""
    paled = Image.blend(image, Image.new("RGB", image.size, "white"), alpha=0.6)
    pen = ImageDraw.Draw(paled)
    side = image.width / len(numbers)
    for y, line in enumerate(numbers):
        for x, number in enumerate(line):
            pen.rectangle((x * side, y * side, (x + 1) * side, (y + 1) * side), outline="silver")
            pen.text(((x + 0.5) * side, (y + 0.5) * side), str(number), "black", _font(), "mm")
    return paled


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
    return printable(re.sub(r"\s", " ", text))


def draw_lines(lines: list[str], width: int) -> Image.Image:
    image = Image.new("RGB", (width, LINE_HEIGHT * max(1, len(lines))), "white")
    pen = ImageDraw.Draw(image)
    for index, line in enumerate(lines):
        pen.text((0, index * LINE_HEIGHT + _BASELINE), line, "black", _font(), anchor="ls")
    if not "".join(lines).isascii() and not all(map(_can_draw, "".join(lines))):
        _note_missing_font()
    return image


def _width(text: str) -> int:
    return math.ceil(_font().getlength(text))


@cache
def _font() -> ImageFont.FreeTypeFont:
    """The user's, or else the one that comes with Matplotlib."""
    matplotlib = Path(str(getattr(find_spec("matplotlib"), "origin", ""))).parent
    path = os.environ.get(_FONT_VARIABLE) or matplotlib / "mpl-data/fonts/ttf/DejaVuSans.ttf"
    with failing_as(f"{path}: not a font that can be read; name one in {_FONT_VARIABLE}"):
        return ImageFont.truetype(path, _TEXT_SIZE)


@cache
def _can_draw(character: str) -> bool:
    from matplotlib.font_manager import get_font  # a slow import

    return get_font(str(_font().path)).get_char_index(ord(character)) > 0


@cache  # so that it is said once
def _note_missing_font() -> None:
    note(f"the font lacks some characters of the figure; name another in {_FONT_VARIABLE}")
