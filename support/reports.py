"""What runs made of some photos, and how their losses fell: as pictures, and at training's end."""

import json
import math
import warnings
from collections import defaultdict
from pathlib import Path

from config import CAPTIONS

import numpy as np
from PIL import Image

from extras.comparison import Result
from run_folder import Run
from support import figures
from support.checkpoints import reading
from support.console import command_line, printable
from support.photos import open_photo, to_image
from support.tables import print_table
from support.writes import image_bytes, write

_ON_SHEET = 12  # the first photos of the split, unpicked
_SUGGESTED_PROMPTS = 3  # enough to paint most of a scene, in a command that fits a line or two
_PANELS_ACROSS = 4
_PANEL_WIDTH = 3.0  # inches, of 100 pixels
_PANEL_HEIGHT = 2.2
_LEGEND_HEIGHT = 0.4


def sheet(results: list[tuple[str, Result]]) -> Image.Image:
    """The first photos, with each run's captions and then each run's paintings."""
    shown = results[0][1].photos[:_ON_SHEET]
    columns: list[list] = [[open_photo(photo.path) for photo in shown]]
    headings = ["photo"]
    for name, result in results:
        if result.captions:
            columns.append(result.captions[: len(shown)])
            headings.append(f"{name} writes")
    for name, result in results:
        for count, pictures in result.paintings.items():
            columns.append([to_image(picture / 255) for picture in pictures[: len(shown)]])
            headings.append(f"{name} paints, from {count} of the true captions")
    return figures.sheet([list(row) for row in zip(*columns, strict=True)], headings)


def logs(folder: Path) -> dict[str, list[tuple[int, float]]]:
    """Each loss that the run has logged, with its steps."""
    points = defaultdict(list)
    for path in sorted(folder.glob("*.log.jsonl"), reverse=True):  # the Transformer's first
        with reading(path):
            for losses in map(json.loads, path.read_bytes().splitlines()):
                for name in sorted(losses.keys() - {"step"}):
                    points[name].append((losses["step"], losses[name]))
    return points


def curves(rows: list[tuple[str, list[Path]]]) -> Image.Image:
    """A panel for each loss, and a colour for each name's runs. Validation is dashed."""
    from matplotlib.backends.backend_agg import FigureCanvasAgg  # a slow import
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

    panels = defaultdict(list)
    for index, (_, folders) in enumerate(rows):
        for folder in folders:
            for name, points in logs(folder).items():
                style = "--o" if name.startswith("val_") else "-"
                panels[name.removeprefix("val_")].append((points, f"C{index}{style}"))

    across = min(len(panels), _PANELS_ACROSS)
    down = math.ceil(len(panels) / across)
    size = (across * _PANEL_WIDTH, down * _PANEL_HEIGHT + _LEGEND_HEIGHT)
    figure = Figure(size, layout="constrained")
    for index, (loss, lines) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(down, across, index, title=loss, xlabel="step")
        axes.grid(alpha=0.3)
        for points, style in lines:
            axes.plot(*zip(*points, strict=True), style, linewidth=1, markersize=3)
    keys = [Line2D([], [], color=f"C{index}") for index in range(len(rows))]
    keys.append(Line2D([], [], color="grey", linestyle="--", marker="o", markersize=3))
    # A path need not be UTF-8.
    names = [printable(name).encode(errors="replace").decode() for name, _ in rows]
    legend = figure.legend(keys, [*names, "validation"], loc="outside upper left", ncols=across)
    for text in legend.get_texts():
        text.set_parse_math(False)  # a folder's name may hold dollar signs
    canvas = FigureCanvasAgg(figure)
    with warnings.catch_warnings():  # the sheet beside it has the same names, and gives one note
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        canvas.draw()
    return Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")


def save_figure(run: Run, result: Result) -> None:
    panels = [sheet([("it", result)])]
    if logs(run.folder):
        panels.append(curves([("training", [run.folder])]))
    path = run.folder / "figure.png"
    write(path, image_bytes(path, figures.column(panels)))


def print_report(run: Run, result: Result, records: list[dict], kind: str) -> None:
    print(printable(f"Saved {run.folder}. Its scores on {kind} photos:"))
    print_table(records)

    photo = result.photos[0]
    true = [" ".join(run.vocabulary.split(text)) for text in photo.captions[:CAPTIONS]]
    lines = ["", f"{'Its' if result.captions else 'The'} captions for {photo.path}:"]
    lines += [f"  {text}" for text in (result.captions[0] if result.captions else true)]
    lines += ["", f"Look at {run.folder / 'figure.png'}, then try:"]
    if run.config.task != "t2i":
        lines.append("  " + command_line("sample", "--run", run.folder, "--image", photo.path))
    if run.config.task != "i2t":
        painting = ["--text", *true[:_SUGGESTED_PROMPTS], "--out", "painting.png"]
        lines.append("  " + command_line("sample", "--run", run.folder, *painting))
    print(*map(printable, lines), sep="\n")
