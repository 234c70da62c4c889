"""python -m benchmarks.illustrate [FIGURE ...]: redraw docs/figures by the users' own commands."""

import shlex
import subprocess
import sys
from pathlib import Path

import skimage.data
from PIL import Image

import sample
from support.figures import column, row, sheet

_ROOT = Path(sample.__file__).parent
_FLOWERS = ["a sunflower", "a red rose", "a water lily", "an oxeye daisy"]
_FIVE = ["a flower with large petals", "this flower is purple", "its petals have dark veins"]
_FIVE += ["a light purple flower with a white center", "it has five round purple petals"]
_PHOTOS = ["cat", "coffee", "astronaut", "rocket"]  # scikit-image's, which are free to publish
_PROMPTS = ["a zebra in a field", "a skier in the snow", "a pizza on a plate", "a red bus"]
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
    return column([pictures, sheet([[prompt]], [""])])


def traced(options: str) -> Image.Image:
    return drawn(f"sample.py --trace {options}", shown="x-trace.png")


def flowers() -> Image.Image:
    named = [painted([name], "--run pretrained/flowers") for name in _FLOWERS]
    described = [painted(_FIVE[:count], "--run pretrained/flowers --n 2") for count in (1, 5)]
    return column([row(named), row(described)])


def captions(names: list[str], runs: list[str]) -> Image.Image:
    loaded = list(map(sample.load_run, runs))
    photos = [Image.open(f"cache/{name}.png") for name in names]
    rows = [[photo, *(sample.caption(run, photo) for run in loaded)] for photo in photos]
    return sheet(rows, ["photo", *(f"{run} writes" for run in runs)])


def edits() -> Image.Image:
    daisy = drawn("sample.py --run pretrained/flowers --text 'an oxeye daisy'")
    daisy.save("cache/daisy.png")
    options = "--run pretrained/flowers --edit cache/daisy.png --box 0.5 0 1 1 --n 3"
    return row([daisy, drawn(f"sample.py --text 'this flower has purple petals' {options}")])


_EXPERIMENT = "evaluate.py --run runs/baseline runs/scenes --plain --limit 2"
_FIGURES = {
    "flowers": flowers,
    "coffee": lambda: captions(["coffee"], ["pretrained"]),
    "captions": lambda: captions(_PHOTOS, ["pretrained/baseline", "pretrained"]),
    "paintings": lambda: column([painted([text], "--n 8") for text in _PROMPTS]),
    "edits": edits,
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
