"""python -m benchmarks.illustrate [FIGURE ...]: redraw docs/figures by the users' own commands."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import skimage.data
from PIL import Image

from support.figures import cell, column, table

_ROOT = Path(__file__).parent.parent
_TRAINING = {"scenes": "", "baseline": "--task i2t --transformer-steps 1920 --unlikelihood 0"}
_FLOWERS = "sample.py --run pretrained/flowers --text"
_KINDS = ["a sunflower", "a red rose", "a water lily", "an oxeye daisy"]
_FIVE = ["a flower with large petals", "this flower is purple", "its petals have dark veins"]
_FIVE += ["a light purple flower with a white center", "it has five round purple petals"]
_PROMPTS = ["a zebra in a field", "a skier in the snow", "a pizza on a plate", "a red bus"]
_SCENE = "'a red circle in the top left' 'a blue square in the bottom right'"
_EDIT = "'this flower has purple petals' --edit cache/previous.png --box 0.5 0 1 1 --n 3"
_FIGURES = {  # each is rows of commands
    "flowers": [
        [f"{_FLOWERS} '{kind}'" for kind in _KINDS],
        [f"{_FLOWERS} {shlex.join(_FIVE[:count])} --n 2" for count in (1, 5)],
    ],
    "cat": [["sample.py --image cache/four/cat.png"]],
    "captions": [["sample.py --image cache/four"]],
    "paintings": [[f"sample.py --text '{prompt}' --n 8"] for prompt in _PROMPTS],
    "edits": [[f"{_FLOWERS} 'an oxeye daisy'", f"{_FLOWERS} {_EDIT}"]],
    "experiment": [["evaluate.py --run runs/baseline runs/scenes --plain --limit 2"]],
    "tokens": [["sample.py --trace --edit cache/four/coffee.png"]],
    "caption-trace": [["sample.py --trace --image cache/four/cat.png --n 2 --steps 8"]],
    "painting-trace": [[f"sample.py --trace --run runs/scenes --text {_SCENE}"]],
}


def drawn(line: str) -> Image.Image:
    """What a command draws, over its prompt. The runs that it names are trained if need be."""
    missing = [run for run in _TRAINING if f"runs/{run}" in line and not Path("runs", run).exists()]
    lines = [f"train.py --out runs/{run} {_TRAINING[run]}" for run in missing]
    out = "cache" if line.startswith("evaluate") else "cache/sheet.png"
    for script, *args in map(shlex.split, [*lines, f"{line} --out {out}"]):
        subprocess.run([sys.executable, _ROOT / script, *args], check=True)
    picture = Image.open("cache/sheet-trace.png" if "--trace" in line else "cache/sheet.png")
    picture.save("cache/previous.png")
    return column([picture, cell(re.findall("'(.*?)'", line))])


if __name__ == "__main__":
    names = sys.argv[1:] or list(_FIGURES)
    if not set(names) <= _FIGURES.keys():
        sys.exit(f"{__doc__}\nThe figures are {', '.join(_FIGURES)}.")
    Path("cache/four").mkdir(parents=True, exist_ok=True)
    for name in ("cat", "coffee", "astronaut", "rocket"):  # scikit-image's are free to publish
        Image.fromarray(getattr(skimage.data, name)()).save(f"cache/four/{name}.png")
    for name in names:
        rows = [table([list(map(drawn, row))]) for row in _FIGURES[name]]
        column(rows).save(_ROOT / "docs" / "figures" / f"{name}.png")
