"""How time and memory grow from Flickr8k's size to ten times that, on made-up data.

python -m benchmarks.scale        needs 17 GB of free disk in the working directory
"""

import json
import random
import tempfile
from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import save

import train
from benchmarks.common import header, peak_gigabytes, row, seconds
from config import PRESETS
from console import Parser
from data import Photo, read_captions
from features import kmeans
from metrics import frechet_distance, score_captions
from run_folder import load_run

STEPS = 60


def sentences(count: int) -> list[str]:
    return [
        " ".join(f"w{int(random.paretovariate(0.3)) % 5000}" for _ in range(11))
        for _ in range(count)
    ]


def measure(folder: Path, size: int) -> dict[str, float]:
    config = replace(PRESETS["laptop"], bert="random", transformer_steps=STEPS)
    photos = [Photo(str(number), sentences(5)) for number in range(size)]
    files = [folder / f"{number}.safetensors" for number in range(size)]
    for file in files:
        if not file.exists():
            pixels = torch.randint(256, (3, 64, 64), dtype=torch.uint8)
            file.write_bytes(
                save({"features": torch.rand(64, 2048, dtype=torch.half), "pixels": pixels})
            )
    run_folder, cpu = folder / f"run-{size}", torch.device("cpu")
    times = {
        "vocabulary and codebook": seconds(
            lambda: train.start_run(run_folder, config, photos, files, cpu)
        )
    }
    run = load_run(run_folder, "cpu")
    captions = [[run.vocabulary.encode(text) for text in photo.captions] for photo in photos]
    examples = train.Examples(
        files, captions, torch.randint(len(run.codebook.centroids), (size, 64))
    )
    none = train.Examples([], [], torch.empty(0))
    times[f"{STEPS} training steps"] = seconds(lambda: train.train_transformer(run, examples, none))
    points, texts = torch.rand(size, 2048), [photo.captions for photo in photos[: size // 6]]
    times["k-means on a point a photo"] = seconds(lambda: kmeans(points, 64))
    times["Div-n and CIDEr-D of a sixth of the photos"] = seconds(
        lambda: score_captions(texts, texts[::-1])
    )
    times["Frechet distance of a third of the photos"] = seconds(
        lambda: frechet_distance(*points.chunk(3)[:2])
    )
    return times | {"peak memory, GB": peak_gigabytes()}


def main() -> None:
    parser = Parser(__doc__)
    parser.add_argument("--photos", type=int, default=6000, help="the smaller size (default: 6000)")
    size = parser.parse_args().photos
    random.seed(0)
    with tempfile.TemporaryDirectory(dir=".") as scratch:
        small, large = measure(Path(scratch), size), measure(Path(scratch), 10 * size)
        header("seconds", f"{size:,} photos", f"{10 * size:,} photos", "ratio")
        for name in small:
            row(name, small[name], large[name], large[name] / small[name])

        images = [{"id": id, "file_name": f"{id:012}.jpg"} for id in range(123_000)]
        annotations = [
            {"image_id": id, "caption": text} for id in range(123_000) for text in sentences(5)
        ]
        file = Path(scratch, "captions.json")
        file.write_text(json.dumps({"images": images, "annotations": annotations}))
        taken = seconds(lambda: read_captions(file))
        print(f"\nAn annotation file of 123,000 photos loads in {taken:.1f} s.")


if __name__ == "__main__":
    main()
