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


def table(rows: list[list[Image.Image]], gap: int = 2) -> Image.Image:
    """Pictures in rows and columns, with every pixel as it is."""
    sizes = np.array([[image.size for image in row] for row in rows]) + gap
    lefts = np.cumsum([0, *sizes[..., 0].max(0)]).tolist()
    tops = np.cumsum([0, *sizes[..., 1].max(1)]).tolist()
    joined = Image.new(rows[0][0].mode, (lefts[-1] - gap, tops[-1] - gap), "white")
    for y, x in np.ndindex(sizes.shape[:2]):
        joined.paste(rows[y][x], (lefts[x], tops[y]))
    return joined


def column(images: list[Image.Image]) -> Image.Image:
    return table([[image] for image in images])


def sheet(rows: Sequence[Sequence], headings: Sequence[str]) -> Image.Image:
    """A table in which each cell is a picture, or a list of lines."""
    top = [cell([heading], letters=22) for heading in headings]
    return table([top, *(list(map(cell, row)) for row in rows)], gap=10)


def cell(content: Image.Image | list[str], letters: int = 60) -> Image.Image:
    """A picture in a frame, or lines of text in a picture that just holds them."""
    from matplotlib.figure import Figure  # a slow import

    if isinstance(content, Image.Image):
        return ImageOps.expand(ImageOps.contain(content, (_SIDE, _SIDE)), 1, "grey")
    lines = [textwrap.fill(files.printable(x), letters, subsequent_indent="   ") for x in content]
    figure = Figure((0.1, 0.1))
    figure.text(0, 0, "\n".join(lines), linespacing=1.5)
    return _as_image(figure, bbox_inches="tight", pad_inches=0.02)


def _as_image(figure: Any, **options: Any) -> Image.Image:
    """All its text stays text, dollar signs too, in the user's font if there is one."""
    for text in figure.findobj(lambda artist: hasattr(artist, "set_parse_math")):
        text.set_parse_math(False)
        text.get_fontproperties().set_file(os.environ.get("THOUSAND_WORDS_FONT"))
    with warnings.catch_warnings(record=True) as missing:  # it warns of each character
        figure.savefig(png := io.BytesIO(), format="png", dpi=100, **options)
    if missing:
        files.note_once("the font lacks some of a figure's text; name one in THOUSAND_WORDS_FONT")
    return Image.open(png).convert("RGB")


def curves(methods: dict[str, list[Path]]) -> Image.Image:
    """A panel for each logged loss, and a colour for each method's runs. Validation is dashed."""
    from matplotlib.figure import Figure

    panels: dict[str, dict] = defaultdict(lambda: defaultdict(list))
    for colour, (method, runs) in enumerate(methods.items()):
        for log in (log for run in runs for log in sorted(run.glob("*.log.jsonl"), reverse=True)):
            for line in map(json.loads, log.read_bytes().splitlines()):
                for loss in sorted(line.keys() - {"step"}):
                    style = f"C{colour}--o" if loss.startswith("val_") else f"C{colour}-"
                    points = panels[loss.removeprefix("val_")][method, style, log]
                    points.append((line["step"], line[loss]))
    down = (len(panels) + 3) // 4
    figure = Figure((3 * min(4, len(panels)), 2.2 * down + 0.4), layout="constrained")
    legend = {}
    for index, (loss, lines) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(down, min(4, len(panels)), index, title=loss, xlabel="step")
        for (method, style, _), points in lines.items():
            label = files.printable(method) + ", validation" * ("--" in style)
            (legend[label],) = axes.plot(*zip(*points, strict=True), style, lw=1, markersize=3)
    figure.legend(legend.values(), legend, loc="outside upper left", ncols=2)
    return _as_image(figure)
