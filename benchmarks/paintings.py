"""Each stage of painting alone (tokens, generator, Transformer), with the floors, and a sheet.

python -m benchmarks.paintings --data flickr8k/
"""

from pathlib import Path

from config import CAPTIONS, PLAIN, PRESETS, Config

import torch
from torch import Tensor

import sample
from benchmarks.common import header, row, tuned
from data import load_dataset
from evaluate import paint_all, pairwise_retrieval
from features import extract
from gan import mosaic
from metrics import frechet_distance
from run_folder import SHIPPED, Run, load_run
from support import figures
from support.cache import cached
from support.console import Parser, command
from support.distance_networks import FeatureExtractor
from support.noise import Noise
from support.photos import to_image
from support.readers.records import Photo
from support.sample_cli import BATCH
from support.writes import require_writable, save

_ON_SHEET = 16  # the first photos, unpicked
_GAP = 2  # pixels between them


def _stages(run: Run, photos: list[Photo], files: list[Path]) -> dict[str, Tensor]:
    """Each row's pictures, (photos, 3, S, S) from 0 to 255."""
    cells = run.codebook.tokens(files, run.device)
    patches = mosaic(run.codebook.patches, cells, run.config.picture_size)
    rendered = [sample.render(run, batch, Noise(0, batch)) for batch in cells.split(BATCH)]
    authors = tuned(run, paint_steps=PRESETS["paper"].paint_steps, **PLAIN)
    return {
        "true tokens, as mean patches": 255 * patches,
        "true tokens, by the generator": 255 * torch.cat(rendered),
        "five captions": paint_all(run, photos, CAPTIONS),
        "one caption": paint_all(run, photos, 1),
        "five captions, no guidance": paint_all(tuned(run, guidance=0), photos, CAPTIONS),
        "five captions, the authors' 4 arg-max steps": paint_all(authors, photos, CAPTIONS),
    }


@command()
def main() -> None:
    parser = Parser(__doc__)
    add = parser.add_argument
    add("--data", required=True, help="a dataset's folder")
    add("--run", type=Path, default=SHIPPED, help="(default: the shipped model)")
    add("--limit", type=int, default=0, help="photos of each split (default: all)")
    add("--out", type=Path, default=Path("sheet.png"), help="the sheet (default: sheet.png)")
    args = parser.parse_args()
    require_writable([args.out])
    run = load_run(args.run, "cpu")
    dataset = load_dataset(Config(data=args.data, limit=args.limit))
    photos, files = extract(dataset["test"], run.config, run.device)
    originals = 255 * cached(files, "pixels")
    stages = _stages(run, photos, files)

    extractor = FeatureExtractor("resnet50", run.device, len(files))
    real = extractor.features(originals)
    stride = max(1, len(dataset["train"]) // len(photos))  # a dataset may be sorted by kind
    other_paths = [photo.path for photo in dataset["train"][::stride][: len(photos)]]
    others = extractor.of_files(other_paths, run.config.picture_size)
    header(f"{len(photos)} pictures", extractor.name, "pairwise retrieval (percent)")
    row("other real photos", frechet_distance(real, others), "")
    for name, pictures in stages.items():
        painted = extractor.features(pictures)
        row(name, frechet_distance(real, painted), float(pairwise_retrieval(painted, real).mean()))

    strips = []
    for pictures in (originals, *stages.values()):
        strips.append(figures.row([to_image(x / 255) for x in pictures[:_ON_SHEET]], _GAP))
    save(args.out, figures.column(strips, _GAP))


if __name__ == "__main__":
    main()
