"""Redraw the docs' figures with the commands that users have. The scenes are trained if need be.

python -m benchmarks.illustrate
"""

import shlex
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import skimage.data
from PIL import Image, ImageDraw

import sample
from benchmarks.common import trained
from benchmarks.directions import BASELINE
from extras.scenes import scene_file
from run_folder import SHIPPED, load_run
from support import figures
from support.console import Parser, command

_SCENE = 3000  # the first that training holds out
_SCENE_PROMPT = "'a red circle in the top left' 'a blue square in the bottom right'"
# A figure's command, and the file that it is among those written to OUT.
_COMMANDS = {
    "overview": ("sample --run runs/scenes --image {scene} --out OUT/x.png", "x.png"),
    "experiment": ("evaluate --run runs/baseline runs/scenes --limit 2 --out OUT", "sheet.png"),
    "tokens": ("sample --run runs/scenes --edit {scene} --trace --out OUT/x.png", "x-trace.png"),
    "caption-trace": (
        "sample --run runs/scenes --image {scene} --n 2 --trace --out OUT/x.png",
        "x-trace.png",
    ),
    "painting-trace": (
        f"sample --run runs/scenes --text {_SCENE_PROMPT} --trace --out OUT/x.png",
        "x-trace.png",
    ),
}
_PROMPTS = (
    "a dog runs on the grass",
    "a skier in the snow",
    "a surfer rides a wave in the ocean",
    "people walk down a city street",
    "a crowd of people at night",
    "a black dog",
    "a white dog",
)
_FLOWERS = (  # each alone, and then with the others of its flower
    (
        "a flower with yellow petals",
        "this flower has many long thin petals",
        "the center of the flower is large and dark brown",
        "the petals are bright yellow and pointed",
        "a yellow flower with a round brown center",
    ),
    (
        "a flower with large petals",
        "this flower is purple",
        "the petals are wide and smooth with dark veins",
        "a light purple flower with a white center",
        "it has five round purple petals",
    ),
    (
        "a flower with many layers of petals",
        "the petals are bright red",
        "this red flower is shaped like a ball",
        "its red petals are ruffled and overlapping",
        "a dark red flower with green leaves",
    ),
    (
        "a flower with a yellow center",
        "the petals are white and thin",
        "this flower has a ring of long white petals",
        "its stamen are short and yellow",
        "a white flower with many narrow petals",
    ),
)
_PHOTOS = ("cat", "coffee", "astronaut", "rocket")  # scikit-image's, all in the public domain
_EDITS = (
    ("rocket", (0, 0.7, 1, 1), "a grassy field"),
    ("rocket", (0.6, 0.5, 0.95, 1), "a white dog"),
    ("rocket", (0.1, 0.45, 0.4, 1), "a man in a red shirt"),
    ("coffee", (0.35, 0.2, 0.62, 0.48), "blue water"),
)
_PROMPT_WIDTH = 400  # pixels, which hold the longest
_EDITED = 192  # pixels wide: four edits and their photo are then about as wide as eight paintings


def _drawn_by(line: str, file: str = "x.png") -> Image.Image:
    with TemporaryDirectory() as folder:
        script, *flags = (word.replace("OUT", folder) for word in shlex.split(line))
        with patch("sys.argv", [script, *flags]):
            import_module(script).main()
        return Image.open(Path(folder, file)).convert("RGB")


def _sample_photo(name: str) -> Path:
    path = Path("cache", f"{name}.png")
    Image.fromarray(getattr(skimage.data, name)()).save(path)
    return path


def _captions() -> Image.Image:
    runs = {name: load_run(name, "cpu") for name in ("pretrained/baseline", "pretrained")}
    rows: list[list] = []
    for path in map(_sample_photo, _PHOTOS):
        rows.append([Image.open(path), *(sample.caption(run, path) for run in runs.values())])
    return figures.sheet(rows, ["", *runs])


def _paintings() -> Image.Image:
    lines = {text: f"sample --text '{text}' --n 8 --size 96 --out OUT/x.png" for text in _PROMPTS}
    return figures.column([figures.titled(text, _drawn_by(lines[text])) for text in _PROMPTS])


def _flowers() -> Image.Image:
    rows = []
    for five in _FLOWERS:
        panels = []
        for prompt in (five[:1], five):
            flags = f"--text {shlex.join(prompt)} --n 3 --out OUT/x.png"
            panels.append(_drawn_by(f"sample --run pretrained/flowers {flags}"))
        rows.append(
            figures.row([panels[0], figures.text_box(list(five), _PROMPT_WIDTH), panels[1]])
        )
    headings = ("from the first caption", "", "from all five")
    widths = (panels[0].width, _PROMPT_WIDTH, panels[1].width)
    rows.insert(
        0, figures.row([figures.label(h, width=w) for h, w in zip(headings, widths, strict=True)])
    )
    return figures.column(rows)


def _edits() -> Image.Image:
    rows = []
    for name, box, text in _EDITS:
        path = _sample_photo(name)
        flags = f"--box {' '.join(map(str, box))} --text '{text}' --n 4 --size {_EDITED}"
        edits = _drawn_by(f"sample --edit {path} {flags} --out OUT/x.png")
        photo = Image.open(path).resize((_EDITED, edits.height))
        corners = [fraction * side for fraction, side in zip(box, 2 * photo.size, strict=True)]
        ImageDraw.Draw(photo).rectangle(corners, outline="red")
        rows.append(figures.titled(text, figures.row([photo, edits])))
    return figures.column(rows)


@command()
def main() -> None:
    parser = Parser(__doc__)
    folder = SHIPPED.parent / "docs" / "figures"
    parser.add_argument("--out", type=Path, default=folder, help="(default: docs/figures)")
    out = parser.parse_args().out
    trained(Path("runs/scenes"), "--task", "both")
    trained(Path("runs/baseline"), *BASELINE)

    drawn = {"captions": _captions(), "paintings": _paintings(), "edits": _edits()}
    drawn["flowers"] = _flowers()
    for name, (line, file) in _COMMANDS.items():
        drawn[name] = _drawn_by(line.format(scene=scene_file(_SCENE)), file)
    out.mkdir(parents=True, exist_ok=True)
    for name, image in drawn.items():
        image.save(out / f"{name}.png")


if __name__ == "__main__":
    main()
