"""How time and memory grow from Flickr8k's size to ten times that, on made-up data.

python -m benchmarks.scale        needs 17 GB of free disk in the working directory
"""

import json
import random
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from config import CAPTIONS, CELLS, PRESETS

import torch

import train
from benchmarks.common import header, peak_gigabytes, row, seconds
from data import Examples
from features import kmeans
from metrics import frechet_distance, score_captions
from support.console import Parser, command
from support.readers.layouts import read_captions
from support.readers.records import Photo
from support.tensors import write_tensors

_CONFIG = replace(PRESETS["laptop"], bert="random", transformer_steps=60)  # enough to time a step
_GROWTH = 10  # times as many photos in the larger dataset
_FEATURES = 2048  # of a cell, as a ResNet-50 gives
_CLUSTERS = 64  # few, so that the time shows the points and not the centroids
_COCO_PHOTOS = 123_000
_CAPTION_WORDS = 11  # as in COCO's
_VOCABULARY = 5000
_PARETO = 0.3  # a heavy tail, as real words' frequencies have


def _made_up_captions() -> list[str]:
    def word() -> str:
        return f"w{int(random.paretovariate(_PARETO)) % _VOCABULARY}"

    return [" ".join(word() for _ in range(_CAPTION_WORDS)) for _ in range(CAPTIONS)]


def _made_up_cache(folder: Path, photos: int) -> list[Path]:
    files = [folder / f"{number}.safetensors" for number in range(photos)]
    side = _CONFIG.picture_size
    for file in files:
        features = torch.rand(CELLS, _FEATURES, dtype=torch.half)
        pixels = torch.randint(256, (3, side, side), dtype=torch.uint8)
        write_tensors(file, {"features": features, "pixels": pixels}, durable=False)
    return files


def _measure(folder: Path, files: list[Path]) -> dict[str, float]:
    sets = [_made_up_captions() for _ in files]
    photos = [Photo(str(number), captions) for number, captions in enumerate(sets)]
    start = time.perf_counter()
    run = train.new_run(folder, _CONFIG, photos, files, torch.device("cpu"))
    preparing = time.perf_counter() - start

    encoded = [[run.vocabulary.encode(caption) for caption in each] for each in sets]
    cells = torch.randint(len(run.codebook.centroids), (len(files), CELLS))
    examples = dict.fromkeys(("i2t", "t2i"), Examples([], files, encoded, cells))
    no_photos = train.tokenize(run, [], [])
    points = torch.rand(len(files), _FEATURES)
    scored = sets[: len(files) // 6]
    real, painted, _ = points.tensor_split(3)
    work = {
        "training steps": lambda: train.train_transformer(run, examples, no_photos),
        "k-means on a point a photo": lambda: kmeans(points, _CLUSTERS),
        "Div-n and CIDEr-D of a sixth of the photos": lambda: score_captions(scored, scored[::-1]),
        "Frechet distance of a third of the photos": lambda: frechet_distance(real, painted),
    }
    times = {name: seconds(each) for name, each in work.items()}
    return {"vocabulary and codebook": preparing, **times, "peak memory, GB": peak_gigabytes()}


def _write_annotations(file: Path) -> None:
    numbers = range(_COCO_PHOTOS)
    images = [{"id": n, "file_name": f"{n:012}.jpg"} for n in numbers]
    annotations = [{"image_id": n, "caption": c} for n in numbers for c in _made_up_captions()]
    file.write_text(json.dumps({"images": images, "annotations": annotations}))


@command()
def main() -> None:
    parser = Parser(__doc__)
    parser.add_argument("--photos", type=int, default=6000, help="the smaller size (default: 6000)")
    size = parser.parse_args().photos
    random.seed(0)
    with tempfile.TemporaryDirectory(dir=".") as scratch:
        files = _made_up_cache(Path(scratch), _GROWTH * size)
        small = _measure(Path(scratch, "small"), files[:size])
        large = _measure(Path(scratch, "large"), files)
        header("seconds", f"{size:,} photos", f"{len(files):,} photos", "ratio")
        for name in small:
            row(name, small[name], large[name], large[name] / small[name])

        annotations = Path(scratch, "captions.json")
        _write_annotations(annotations)
        taken = seconds(lambda: read_captions(annotations))
        print(f"\nAn annotation file of {_COCO_PHOTOS:,} photos loads in {taken:.1f} s.")


if __name__ == "__main__":
    main()
