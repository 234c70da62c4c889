"""Each stage of painting alone (tokens, generator, Transformer), with the floors, and a contact sheet.

python -m benchmarks.paintings --data flickr8k/
"""

from dataclasses import replace
from pathlib import Path

import torch
import torch.nn.functional as F

import figures
from benchmarks.common import header, row, tuned
from console import Parser
from data import load_dataset
from decode import Dice, render
from evaluate import paint_all
from features import cached, extract
from files import to_image, write_image
from gan import mosaic
from metrics import Judge, frechet_distance
from run_folder import SHIPPED, load_run


def nearer(painted: torch.Tensor, real: torch.Tensor) -> float:
    """How often, in percent, a painting's features are nearer its own photo's than another photo's. Chance is 50."""
    similarity = F.normalize(painted) @ F.normalize(real).T
    return (
        100 * int((similarity < similarity.diag()[:, None]).sum()) / (len(real) * (len(real) - 1))
    )


def main() -> None:
    parser = Parser(__doc__)
    parser.add_argument("--data", required=True, help="a dataset's folder")
    parser.add_argument("--run", type=Path, default=SHIPPED, help="(default: the shipped model)")
    parser.add_argument("--limit", type=int, default=0, help="photos of each split (default: all)")
    parser.add_argument(
        "--out", type=Path, default=Path("sheet.png"), help="the contact sheet (default: sheet.png)"
    )
    args = parser.parse_args()
    run = load_run(args.run, "cpu")
    dataset = load_dataset(replace(run.config, data=args.data, limit=args.limit))
    photos, files = extract(dataset["test"], run.config, run.device)
    others = extract(dataset["train"][: len(photos)], run.config, run.device)[1]
    judge, cells = Judge("resnet50", run.device, len(files)), run.codebook.tokens(files, run.device)
    rows = [255 * cached(files, "pixels")]
    real = judge.features(rows[0])

    def score(name: str, pictures: torch.Tensor) -> None:
        features = judge.features(pictures)
        row(name, frechet_distance(real, features), nearer(features, real))
        rows.append(pictures)

    header(f"{len(photos)} pictures", judge.name, "nearer its own photo, %")
    score("other real photos", 255 * cached(others, "pixels"))
    score(
        "true tokens, mean patches",
        255 * mosaic(run.codebook.patches, cells, run.config.picture_size),
    )
    score(
        "true tokens, generator",
        255 * torch.cat([render(run, part, Dice(0, part)) for part in cells.split(32)]),
    )
    score("one caption", paint_all(run, photos, 1))
    score("five captions", paint_all(run, photos, 5))
    authors = tuned(run, guidance=0, paint_temperature=0, paint_steps=4)
    score("one caption, the authors' 4 arg-max steps", paint_all(authors, photos, 1))
    score("five captions, the authors' 4 arg-max steps", paint_all(authors, photos, 5))
    write_image(
        args.out,
        figures.column(
            [figures.row([to_image(x / 255) for x in each[:16]], 2) for each in rows], 2
        ),
    )


if __name__ == "__main__":
    main()
