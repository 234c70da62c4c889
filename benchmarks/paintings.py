"""Each stage of painting alone (tokens, generator, Transformer), with the floors, and a sheet.

python -m benchmarks.paintings --data flickr8k/
"""

from pathlib import Path

import torch
from torch import Tensor

import evaluate
import figures
import sample
from benchmarks.common import header, row, tuned
from config import CAPTIONS, PLAIN, PRESETS, Config
from console import Parser, command
from data import load_dataset
from features import cached, extract
from files import to_image, write_image
from gan import mosaic
from metrics import FeatureExtractor, frechet_distance
from noise import Noise
from run_folder import SHIPPED, load_run

_ON_SHEET = 16  # the first photos, unpicked


def nearer(painted: Tensor, real: Tensor) -> float:
    """How often, in percent, a painting is nearer its own photo than another. Chance is 50."""
    return float(evaluate.nearer(painted, real).mean())


@command()
def main() -> None:
    parser = Parser(__doc__)
    add = parser.add_argument
    add("--data", required=True, help="a dataset's folder")
    add("--run", type=Path, default=SHIPPED, help="(default: the shipped model)")
    add("--limit", type=int, default=0, help="photos of each split (default: all)")
    add("--out", type=Path, default=Path("sheet.png"), help="the sheet (default: sheet.png)")
    args = parser.parse_args()
    run = load_run(args.run, "cpu")
    size = run.config.picture_size
    dataset = load_dataset(Config(data=args.data, limit=args.limit))
    photos, files = extract(dataset["test"], run.config, run.device)
    cells = run.codebook.tokens(files, run.device)
    extractor = FeatureExtractor("resnet50", run.device, len(files))
    rows = [255 * cached(files, "pixels")]
    real = extractor.features(rows[0])

    def score(name: str, pictures: Tensor) -> None:
        features = extractor.features(pictures)
        row(name, frechet_distance(real, features), nearer(features, real))
        rows.append(pictures)

    header(f"{len(photos)} pictures", extractor.name, "nearer its own photo, %")
    others = extractor.of_files([photo.path for photo in dataset["train"][: len(photos)]], size)
    row("other real photos", frechet_distance(real, others), "")
    score("true tokens, mean patches", 255 * mosaic(run.codebook.patches, cells, size))
    rendered = [sample.render(run, part, Noise(0, part)) for part in cells.split(evaluate.BATCH)]
    score("true tokens, generator", 255 * torch.cat(rendered))
    score(
        "five captions, no guidance", evaluate.paint_all(tuned(run, guidance=0), photos, CAPTIONS)
    )
    authors = tuned(run, paint_steps=PRESETS["paper"].paint_steps, **PLAIN)
    for how, painter in {"": run, ", the authors' 4 arg-max steps": authors}.items():
        score(f"one caption{how}", evaluate.paint_all(painter, photos, 1))
        score(f"five captions{how}", evaluate.paint_all(painter, photos, CAPTIONS))

    strips = [figures.row([to_image(x / 255) for x in each[:_ON_SHEET]], 2) for each in rows]
    write_image(args.out, figures.column(strips, 2))


if __name__ == "__main__":
    main()
