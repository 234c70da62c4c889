"""Redraw the docs' figures from real runs. Those that are not in runs/ yet are trained first.

python -m benchmarks.illustrate
"""

import colorsys
from pathlib import Path

import skimage.data
import torch
from PIL import Image, ImageDraw
from torch import Tensor

import evaluate
import figures
import sample
import scenes
from benchmarks.common import ROOT, captioning_steps, trained
from cli.evaluate_output import sheet
from config import CAPTIONS, GRID, MASK
from console import Parser, command
from data import Photo, load_dataset
from features import cached, extract
from figures import enlarged, titled
from files import open_photo, to_image, write_image
from gan import mosaic
from noise import Noise
from run_folder import SHIPPED, Run, load_run

SIZE = (192, 192)
PROMPTS = (
    "a dog runs on the grass",
    "a skier in the snow",
    "a surfer rides a wave in the ocean",
    "people walk down a city street",
    "a crowd of people at night",
    "a black dog",
    "a white dog",
)
_PHOTOS = ("cat", "coffee", "astronaut", "rocket")  # scikit-image's, all in the public domain
_EDITS = (
    ("rocket", (0, 0.7, 1, 1), "a grassy field"),
    ("rocket", (0.6, 0.5, 0.95, 1), "a white dog"),
    ("rocket", (0.1, 0.45, 0.4, 1), "a man in a red shirt"),
    ("coffee", (0.35, 0.2, 0.62, 0.48), "blue water"),
)
_EDIT_SEEDS = 4
_SEEDS = 8  # paintings of each prompt
_TILE = (96, 96)
_EDITED = (156, 156)  # five of them are as wide as eight paintings
_CROP = 48  # pixels of a cell, in the figure of clusters
_CROPS = 14  # in a row of it
_INSIDE_SHAPES = [9, 14, 49, 54]  # a cell near the middle of each quarter
_GOLDEN = 0.618  # a turn of the colour wheel that keeps neighbouring ids apart
_BAR = 240  # pixels of a probability of 1


def tokens(run: Run, scene: Image.Image, cells: Tensor) -> Image.Image:
    """A scene, its grid coloured by token, and two ways back to pixels."""
    grid = Image.new("RGB", SIZE)
    side = SIZE[0] // GRID
    pen = ImageDraw.Draw(grid)
    for place, token in enumerate(cells[0].tolist()):
        y, x = (side * number for number in divmod(place, GRID))
        pastel = colorsys.hsv_to_rgb(token * _GOLDEN % 1, 0.45, 1)
        pen.rectangle((x, y, x + side, y + side), tuple(int(255 * c) for c in pastel), "white")
        pen.text((x + side / 2, y + side / 2), str(token), "black", figures.SMALL, "mm")
    panels = {
        "scene": scene,
        "visual tokens": grid,
        "mean patches": to_image(mosaic(run.codebook.patches, cells, run.config.picture_size)[0]),
        "generator": to_image(sample.render(run, cells, Noise(0, cells))[0]),
    }
    return figures.row([titled(name, image.resize(SIZE)) for name, image in panels.items()])


def clusters(chosen: Tensor, paths: list[Path], cells: Tensor) -> Image.Image:
    """For each chosen token, cells of other scenes that have it."""
    rows = []
    for token in chosen.tolist():
        crops = []
        for photo, place in (cells == token).nonzero()[:_CROPS].tolist():
            y, x = (_CROP * number for number in divmod(place, GRID))
            enlarged = open_photo(paths[photo]).resize((_CROP * GRID, _CROP * GRID))
            crops.append(enlarged.crop((x, y, x + _CROP, y + _CROP)))
        rows.append(titled(f"token {token}", figures.row(crops, 4)))
    return figures.column(rows)


@torch.inference_mode()
def probabilities(run: Run, features: Tensor, history: str, words: list[str]) -> Image.Image:
    """What the model would put in the first blank of a second caption."""
    text = sample.encode(run, [history, "a [MASK] [MASK] in the [MASK] [MASK]"], blanks=True)
    chances = run.transformer.predict_words(features, text[None])[0].softmax(0)
    chart = Image.new("RGB", (_BAR + 100, 26 * len(words)), "white")
    pen = ImageDraw.Draw(chart)
    for index, word in enumerate(words):
        p = float(chances[run.vocabulary.ids[word]])
        y = 26 * index
        pen.text((0, y), word, "black", figures.FONT)
        pen.rectangle((60, y, 60 + _BAR * p, y + 18), scenes.COLOURS[word])
        pen.text((66 + _BAR * p, y), f"{p:.2f}", "black", figures.FONT)
    return titled(f"--unlikelihood {run.config.unlikelihood:g}", chart)


def _caption_steps(run: Run, features: Tensor) -> Image.Image:
    masks = torch.full((1, CAPTIONS, run.config.length), MASK)
    steps = sample.write(run, features, masks[:, :0], masks, seed=0)[0, 0].tolist()
    states = [run.vocabulary.decode(ids).replace("[MASK]", "_") for ids in steps]
    return figures.text_box([f"step {k}:  {text}" for k, text in enumerate(states, 1)], 560)


def _is_clear(photo: Photo) -> bool:
    """With three colours, a colour's word stands for one object."""
    objects = scenes.make_scene(int(photo.name)).objects
    return len({colour for colour, _ in objects.values()}) == len(objects)


def _experiment(baseline: Run, run: Run, photos: list[Photo]) -> Image.Image:
    """The top of the sheet that the README's evaluate.py draws."""
    results = [evaluate.measure(each, photos) for each in (baseline, run)]
    return sheet(results)


def _sample_photo(name: str) -> Image.Image:
    return Image.fromarray(getattr(skimage.data, name)())


def _captions(baseline: Run, run: Run) -> Image.Image:
    rows: list[list[Image.Image | list[str]]] = []
    for photo in map(_sample_photo, _PHOTOS):
        rows.append([photo, sample.caption(baseline, photo), sample.caption(run, photo)])
    return figures.sheet(rows, ["", "pretrained/baseline", "pretrained"])


def _paintings(run: Run) -> Image.Image:
    rows = []
    for text in PROMPTS:
        tiles = [sample.paint(run, text, seed=seed).resize(_TILE) for seed in range(_SEEDS)]
        rows.append(titled(text, figures.row(tiles, 4)))
    return figures.column(rows)


def _edits(run: Run) -> Image.Image:
    rows = []
    for name, box, text in _EDITS:
        photo = _sample_photo(name)
        tiles = [photo.resize(_EDITED)]
        ImageDraw.Draw(tiles[0]).rectangle([share * _EDITED[0] for share in box], outline="red")
        for seed in range(_EDIT_SEEDS):
            _, picture = sample.repaint(run, photo, box, [text], seed)
            tiles.append(sample.paste_box(run, enlarged(picture, _EDITED[0]), photo, box))
        rows.append(titled(text, figures.row(tiles, 4)))
    return figures.column(rows)


@command()
def main() -> None:
    parser = Parser(__doc__)
    folder = ROOT / "docs" / "figures"
    parser.add_argument("--out", type=Path, default=folder, help="(default: docs/figures)")
    out = parser.parse_args().out
    run = trained(Path("runs/scenes"), "--task", "both")
    flags = ["--task", "i2t", "--transformer-steps", captioning_steps(run.config)]
    baseline = trained(Path("runs/baseline"), *flags, "--unlikelihood", 0)

    dataset = load_dataset(run.config)
    photos, files = extract(list(filter(_is_clear, dataset["val"])), run.config, run.device)
    scene = open_photo(photos[0].path)
    features = cached(files[:1], "features")
    cells = run.codebook.tokens(files, run.device)
    captions = sample.caption(run, scene)
    history = sample.caption(baseline, scene, n=1)[0]
    charts = [
        probabilities(each, features, history, list(scenes.COLOURS)) for each in (baseline, run)
    ]
    others = [photo.path for photo in photos[1:]]
    shipped = load_run(SHIPPED, "cpu")
    drawn = {
        "overview": figures.paper_figure(scene, captions, sample.paint(run, captions)),
        "experiment": _experiment(baseline, run, dataset["test"][:2]),
        "tokens": tokens(run, scene, cells[:1]),
        "clusters": clusters(cells[0, _INSIDE_SHAPES].unique(), others, cells[1:]),
        "caption-steps": _caption_steps(run, features),
        "picture-steps": figures.filling_in(
            run.codebook.patches, *sample.paint_steps(run, captions, seed=0)
        ),
        "unlikelihood": titled(
            f'After "{history}", the second word of "a _ _ in the _ _"', figures.row(charts)
        ),
        "captions": _captions(load_run(SHIPPED / "baseline", "cpu"), shipped),
        "paintings": _paintings(shipped),
        "edits": _edits(shipped),
    }
    for name, image in drawn.items():
        write_image(out / f"{name}.png", image)


if __name__ == "__main__":
    main()
