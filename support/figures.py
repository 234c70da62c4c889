"""Pictures for people to look at, drawn by Matplotlib, and how any picture is saved."""

import io
import json
import os
import textwrap
import warnings
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from support import files, photos

_SIDE = 160  # pixels of a picture in a sheet


def encode(image: Image.Image, path: Path) -> bytes:
    """In the format that the suffix names, and with as little loss as that format allows."""
    kind = Image.registered_extensions()[path.suffix.lower()]
    image = photos.on_white(image) if kind in ("JPEG", "BMP") else image
    if max(image.size) > {"JPEG": 65_500, "WEBP": 16_383}.get(kind, max(image.size)):
        raise files.InputError(f"{path}: {max(image.size)} pixels are too many; save it as .png")
    image.save(buffer := io.BytesIO(), kind, quality=100, subsampling=0, lossless=True, exact=True)
    return buffer.getvalue()


def save(image: Image.Image, path: Path) -> None:
    content = encode(image, path)
    with files.output(path) as file:
        file.write(content)


def row(images: list[Image.Image], gap: int = 2) -> Image.Image:
    """Pictures side by side, with every pixel as it is."""
    width = sum(image.width + gap for image in images) - gap
    joined = Image.new(images[0].mode, (width, max(image.height for image in images)), "white")
    x = 0
    for image in images:
        joined.paste(image, (x, 0))
        x += image.width + gap
    return joined


def column(images: list[Image.Image]) -> Image.Image:
    mirror = Image.Transpose.TRANSPOSE
    return row([image.transpose(mirror) for image in images]).transpose(mirror)


def new_figure(width: float, height: float, **options: Any) -> Any:
    """Sizes are in pixels."""
    from matplotlib.backends.backend_agg import FigureCanvasAgg  # a slow import
    from matplotlib.figure import Figure

    return FigureCanvasAgg(Figure((width / 100, height / 100), dpi=100, **options)).figure


def as_image(figure: Any) -> Image.Image:
    """All its text stays text, dollar signs too, in the user's font if there is one."""
    from matplotlib.text import Text

    font = os.environ.get("THOUSAND_WORDS_FONT")
    for text in figure.findobj(Text):
        text.set_parse_math(False)
        text.get_fontproperties().set_file(font)
    with warnings.catch_warnings(record=True) as missing:  # it warns of each character
        figure.canvas.draw()
    if missing:
        files.note_once("the font lacks some of a figure's text; name one in THOUSAND_WORDS_FONT")
    return Image.fromarray(np.asarray(figure.canvas.buffer_rgba())).convert("RGB")


def sheet(rows: Sequence[Sequence], headings: Sequence[str]) -> Image.Image:
    """A table in which each cell is a picture, or a list of lines."""
    table: list[list] = [[textwrap.wrap(files.printable(text), 22) for text in headings]]
    for cells in rows:
        table.append([cell if isinstance(cell, Image.Image) else _wrapped(cell) for cell in cells])
    table = table if any(headings) else table[1:]
    sizes = np.array([[_size(cell) for cell in cells] for cells in table]) + 12
    lefts = np.cumsum([6, *sizes[..., 0].max(0)])
    tops = np.cumsum([6, *sizes[..., 1].max(1)])
    figure = new_figure(lefts[-1], tops[-1])
    for top, cells in zip(tops[-1] - tops, table, strict=False):
        for left, cell in zip(lefts, cells, strict=False):
            if isinstance(cell, Image.Image):
                picture = ImageOps.expand(ImageOps.contain(cell, (_SIDE, _SIDE)), 1, "grey")
                figure.figimage(picture, left, top - picture.height)
            else:
                figure.text(left, top, "\n".join(cell), va="top", linespacing=1.5, transform=None)
    return as_image(figure)


def _wrapped(lines: list[str]) -> list[str]:
    wrapper = textwrap.TextWrapper(60, subsequent_indent="    ")
    return [part for line in lines for part in wrapper.wrap(files.printable(line))]


def _size(cell: Image.Image | list[str]) -> tuple[int, int]:
    """In pixels. A Latin letter takes about 8, and a Chinese character twice that."""
    if isinstance(cell, Image.Image):
        return _SIDE, _SIDE
    widths = [sum(8 if c < "\u0400" else 15 for c in line) for line in cell]
    return max(widths, default=0), 22 * len(cell)


def curves(methods: dict[str, list[Path]]) -> Image.Image:
    """A panel for each logged loss, and a colour for each method's runs. Validation is dashed."""
    panels: dict[str, dict] = defaultdict(lambda: defaultdict(list))
    for colour, (method, runs) in enumerate(methods.items()):
        for log in (log for run in runs for log in sorted(run.glob("*.log.jsonl"), reverse=True)):
            for line in map(json.loads, log.read_bytes().splitlines()):
                for loss in sorted(line.keys() - {"step"}):
                    style = f"C{colour}--o" if loss.startswith("val_") else f"C{colour}-"
                    points = panels[loss.removeprefix("val_")][method, style, log]
                    points.append((line["step"], line[loss]))
    down = (len(panels) + 3) // 4
    figure = new_figure(300 * min(4, len(panels)), 220 * down + 40, layout="constrained")
    legend = {}
    for index, (loss, lines) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(down, min(4, len(panels)), index, title=loss, xlabel="step")
        for (method, style, _), points in lines.items():
            label = files.printable(method) + ", validation" * ("--" in style)
            (legend[label],) = axes.plot(*zip(*points, strict=True), style, lw=1, markersize=3)
    figure.legend(legend.values(), legend, loc="outside upper left", ncols=2)
    return as_image(figure)
