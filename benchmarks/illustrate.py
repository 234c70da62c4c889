"""python -m benchmarks.illustrate [FIGURE ...]: redraw docs/figures by the users' own commands."""

import shlex
import subprocess
import sys
from pathlib import Path

import skimage.data
from PIL import Image, ImageDraw

import sample
from support.figures import column, row, sheet

_ROOT = Path(sample.__file__).parent
_FLOWERS = ["a sunflower", "a red rose", "a water lily", "an oxeye daisy"]
_FIVE = ["a flower with large petals", "this flower is purple", "its petals have dark veins"]
_FIVE += ["a light purple flower with a white center", "it has five round purple petals"]
_PHOTOS = ["cat", "coffee", "astronaut", "rocket"]  # scikit-image's, which are free to publish
_PROMPTS = ["a zebra in a field", "a skier in the snow", "a pizza on a plate", "a red bus"]
_EDITS = [("rocket", (0, 0.7, 1, 1), "a grassy field"), ("coffee", (0.3, 0.1, 0.7, 0.5), "a pizza")]
_SCENE = "'a red circle in the top left' 'a blue square in the bottom right'"
_TRAINING = {"scenes": "", "baseline": "--task i2t --transformer-steps 1920 --unlikelihood 0"}


def drawn(line: str, out: str = "x.png", shown: str = "x.png") -> Image.Image:
    """A picture that a command writes. The runs that it names are trained first, if need be."""
    missing = [run for run in _TRAINING if f"runs/{run}" in line and not Path("runs", run).exists()]
    lines = [f"train.py --out runs/{run} {_TRAINING[run]}" for run in missing]
    for script, *args in map(shlex.split, [*lines, f"{line} --out cache/drawn/{out}"]):
        subprocess.run([sys.executable, _ROOT / script, *args], check=True)
    return Image.open(f"cache/drawn/{shown}").convert("RGB")


def painted(prompt: list[str], options: str) -> Image.Image:
    pictures = drawn(f"sample.py --text {shlex.join(prompt)} {options}")
    return column([sheet([[prompt]], [""]), pictures])


def traced(options: str) -> Image.Image:
    return drawn(f"sample.py --trace {options}", shown="x-trace.png")


def flowers() -> Image.Image:
    named = [painted([name], "--run pretrained/flowers") for name in _FLOWERS]
    described = [painted(_FIVE[:count], "--run pretrained/flowers --n 4") for count in (1, 5)]
    return column([row(named), *described])


def captions() -> Image.Image:
    runs = {name: sample.load_run(name) for name in ("pretrained/baseline", "pretrained")}
    photos = [Image.open(f"cache/{name}.png") for name in _PHOTOS]
    rows = [[photo, *(sample.caption(run, photo) for run in runs.values())] for photo in photos]
    return sheet(rows, ["", *runs])


def edited(name: str, box: tuple[float, ...], prompt: str) -> Image.Image:
    photo = Image.open(f"cache/{name}.png")
    photo.thumbnail((256, 256))
    corners = [ratio * side for ratio, side in zip(box, 2 * photo.size, strict=True)]
    ImageDraw.Draw(photo).rectangle(corners, outline="red")
    options = f"--edit cache/{name}.png --box {' '.join(map(str, box))} --n 3 --size 256"
    return row([column([sheet([[[name]]], [""]), photo]), painted([prompt], options)])


_EXPERIMENT = "evaluate.py --run runs/baseline runs/scenes --plain --limit 2"
_FIGURES = {
    "flowers": flowers,
    "captions": captions,
    "paintings": lambda: column([painted([text], "--n 8 --size 128") for text in _PROMPTS]),
    "edits": lambda: column([edited(*edit) for edit in _EDITS]),
    "experiment": lambda: drawn(_EXPERIMENT, out="", shown="sheet.png"),
    "tokens": lambda: traced("--edit cache/coffee.png"),
    "caption-trace": lambda: traced("--image cache/coffee.png --n 2"),
    "painting-trace": lambda: traced(f"--run runs/scenes --text {_SCENE}"),
}

if __name__ == "__main__":
    names = sys.argv[1:] or list(_FIGURES)
    if not set(names) <= _FIGURES.keys():
        sys.exit(f"{__doc__}\nThe figures are {', '.join(_FIGURES)}.")
    Path("cache").mkdir(exist_ok=True)
    for name in _PHOTOS:
        Image.fromarray(getattr(skimage.data, name)()).save(f"cache/{name}.png")
    for name in names:
        _FIGURES[name]().save(_ROOT / "docs" / "figures" / f"{name}.png")
