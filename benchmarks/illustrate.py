"""Redraw the docs' figures from real runs. Those that are not in runs/ yet are trained first.

python -m benchmarks.illustrate
"""

import colorsys
from pathlib import Path

import torch
from PIL import Image, ImageDraw

import figures
import scenes
from benchmarks.common import ROOT, trained
from config import CAPTIONS, GRID
from console import Parser
from data import load_dataset
from decode import Dice, render, write_captions
from features import cached, extract
from files import open_photo, to_image, write_image
from gan import mosaic
from run_folder import Run, load_run
from sample import caption, encode, paint, paint_steps
from text import MASK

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


def titled(title: str, image: Image.Image) -> Image.Image:
    heading = Image.new("RGB", (image.width, 20), "white")
    ImageDraw.Draw(heading).text((0, 0), title, "black", figures.FONT)
    return figures.column([heading, image], 2)


def tokens(run: Run, scene: Image.Image, cells: torch.Tensor) -> Image.Image:
    """A scene, its grid coloured by token, and two ways back to pixels."""
    grid, side = Image.new("RGB", SIZE), SIZE[0] // GRID
    pen = ImageDraw.Draw(grid)
    for place, token in enumerate(cells[0].tolist()):
        x, y = side * (place % GRID), side * (place // GRID)
        colour = tuple(int(255 * part) for part in colorsys.hsv_to_rgb(token * 0.618 % 1, 0.45, 1))
        pen.rectangle((x, y, x + side, y + side), colour, "white")
        pen.text((x + side / 2, y + side / 2), str(token), "black", figures.SMALL, "mm")
    panels = {
        "scene": scene,
        "visual tokens": grid,
        "mean patches": to_image(mosaic(run.codebook.patches, cells, 64)[0]),
        "generator": to_image(render(run, cells, Dice(0, cells))[0]),
    }
    return figures.row([titled(name, image.resize(SIZE)) for name, image in panels.items()])


def clusters(chosen: torch.Tensor, paths: list[Path], cells: torch.Tensor) -> Image.Image:
    """For each chosen token, cells of other scenes that have it."""
    rows = []
    for token in chosen.tolist():
        crops = []
        for photo, place in (cells == token).nonzero()[:14].tolist():
            x, y = 48 * (place % GRID), 48 * (place // GRID)
            crops.append(
                open_photo(paths[photo]).resize((48 * GRID, 48 * GRID)).crop((x, y, x + 48, y + 48))
            )
        rows.append(titled(f"token {token}", figures.row(crops, 4)))
    return figures.column(rows)


@torch.inference_mode()
def probabilities(run: Run, features: torch.Tensor, history: str, words: list[str]) -> Image.Image:
    """What the model would put in the first blank of a second caption."""
    text = encode(run, [history, "a [MASK] [MASK] in the [MASK] [MASK]"], blanks=True)[None]
    chances = run.transformer(features, text)[0].softmax(0)
    chart = Image.new("RGB", (340, 26 * len(words)), "white")
    pen = ImageDraw.Draw(chart)
    for index, word in enumerate(words):
        p, y = float(chances[run.vocabulary.ids[word]]), 26 * index
        pen.text((0, y), word, "black", figures.FONT)
        pen.rectangle((60, y, 60 + 240 * p, y + 18), scenes.COLOURS[word])
        pen.text((66 + 240 * p, y), f"{p:.2f}", "black", figures.FONT)
    return titled(f"--unlikelihood {run.config.unlikelihood:g}", chart)


def main() -> None:
    parser = Parser(__doc__)
    parser.add_argument(
        "--out", type=Path, default=ROOT / "docs" / "figures", help="(default: docs/figures)"
    )
    out = parser.parse_args().out
    run, shipped = trained(Path("runs/scenes"), "--task", "both"), load_run(device="cpu")
    short = ["--init", run.folder, "--task", "i2t", "--transformer-steps", 400, "--diversity", 0]
    pair = [trained(Path(f"runs/unlikelihood-{x}"), *short, "--unlikelihood", x) for x in (0, 5)]
    photos, files = extract(load_dataset(run.config)["val"], run.config, run.device)
    scene, features = open_photo(photos[0].path), cached(files[:1], "features")
    cells, captions = run.codebook.tokens(files, run.device), caption(run, scene)

    masks = torch.full((1, CAPTIONS, run.config.length), MASK)
    steps = write_captions(run, features, masks[:, :0], masks, 0)[0, 0].tolist()
    lines = [
        f"step {k}:  {run.vocabulary.decode(ids).replace('[MASK]', '_')}"
        for k, ids in enumerate(steps, 1)
    ]
    truth = scenes.make_scene(int(photos[0].name))
    history = truth.describe(next(iter(truth.objects)), scenes.PHRASES[0])
    charts = [probabilities(each, features, history, list(scenes.COLOURS)) for each in pair]
    samples = [
        [paint(shipped, text, seed=seed).resize((96, 96)) for seed in range(8)] for text in PROMPTS
    ]
    drawn = {
        "overview": figures.paper_figure(scene, captions, paint(run, captions)),
        "tokens": tokens(run, scene, cells[:1]),
        "clusters": clusters(
            cells[0, [9, 14, 49, 54]].unique(), [photo.path for photo in photos[1:]], cells[1:]
        ),
        "caption-steps": figures.text_box(lines, 560),
        "picture-steps": figures.filling_in(run.codebook.patches, *paint_steps(run, captions, 0)),
        "unlikelihood": titled(
            f'After "{history}", the second word of "a _ _ in the _ _"', figures.row(charts)
        ),
        "paintings": figures.column(
            [titled(t, figures.row(r, 4)) for t, r in zip(PROMPTS, samples, strict=True)]
        ),
    }
    for name, image in drawn.items():
        write_image(out / f"{name}.png", image)


if __name__ == "__main__":
    main()
