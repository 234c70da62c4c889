"""Runs -> the paper's table: captions' diversity and accuracy, and paintings from one and five.

python evaluate.py --run runs/scenes                             one run
python evaluate.py --run runs/baseline runs/scenes --plain       did it help? With intervals
python evaluate.py --run runs/baseline runs/scenes --out shown   also the captions, and a sheet
"""

from itertools import pairwise
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

import metrics
import sample
from cli import evaluate_input, evaluate_output, training_report
from comparison import Result, compare
from confidence import confidence_against_cider
from config import CAPTIONS, CELLS, MASK, Config
from console import InputError, command
from data import Photo
from features import cached, extract
from noise import Noise
from run_folder import SHIPPED, Run, load_run
from scenes import make_scene
from text import pad

BATCH = 32  # photos decoded at once, which keeps a CPU's multipliers busy
_REPORTED = 100  # photos that training ends by scoring, which takes under a minute
_PROMPT_SIZES = (1, CAPTIONS)  # the paper's comparison
_DANGLING = frozenset(
    "a an the of in on at to with and is are his her their its for from while into".split()  # noqa: SIM905
)


def evaluate(run: Run, photos: list[Photo], network: str | None = None) -> dict[str, float | str]:
    """A run's scores on these photos, under the keys of `metrics.LABELS`."""
    return measure(run, photos, network).scores


def measure(run: Run, photos: list[Photo], network: str | None = None, seed: int = 0) -> Result:
    """The same, with each photo's captions, paintings and scores."""
    photos, files = extract(photos, run.config, run.device, run.download_advice)
    if not photos:
        raise InputError(f"{run.config.data}: no readable photo is in this split")
    result = Result(str(run.folder), photos)
    if run.config.task != "t2i":
        _score_captions(run, files, seed, result)
    if run.config.task != "i2t" and len(photos) > 1:
        _score_paintings(run, network or _default_network(run.config), seed, result)
    return result


# Image to text


def caption_all(run: Run, files: list[Path], seed: int = 0) -> list[list[str]]:
    """Five captions for each cached photo."""
    captions = []
    for start in tqdm(range(0, len(files), BATCH), "captions", delay=2, leave=False):
        features = cached(files[start : start + BATCH], "features").to(run.device)
        captions += sample.caption_features(run, features, CAPTIONS, given=(), seed=seed)
    return captions


def _score_captions(run: Run, files: list[Path], seed: int, result: Result) -> None:
    captions = result.captions = caption_all(run, files, seed)
    ours = [[metrics.ptb_tokenize(text) for text in photo] for photo in captions]
    theirs = [[metrics.ptb_tokenize(text) for text in photo.captions] for photo in result.photos]
    cider = np.array(metrics.cider_d(ours, theirs))  # (photos, 5)
    scores = {
        "words": [fmean(map(len, photo)) for photo in ours],
        "div1": [metrics.div_n(photo, 1) for photo in ours],
        "div2": [metrics.div_n(photo, 2) for photo in ours],
        "cider_best": cider[:, cider.mean(0).argmax()],
        "cider_avg": cider.mean(1),
        "cider_oracle": cider.max(1),
    }
    if run.config.data:
        flaws = [[is_flawed(run, text) for text in five] for five in captions]
        scores["flawed"] = 100 * np.mean(flaws, axis=1)
        result.overall |= confidence_against_cider(run, files, captions, cider)
    else:
        scenes = [make_scene(int(photo.name)) for photo in result.photos]
        pairs = list(zip(scenes, captions, strict=True))
        scores["true_captions"] = [100 * fmean(map(scene.is_true, five)) for scene, five in pairs]
        scores["objects_named"] = [scene.objects_named(five) for scene, five in pairs]
    result.per_photo |= {key: np.array(values) for key, values in scores.items()}


def is_flawed(run: Run, caption: str) -> bool:
    """A doubled word, a loop ("a room with a room"), a broken word, or an ending such as "on a".

    Reading finds more: this knows nothing of grammar.
    """
    words = run.vocabulary.split(caption)
    doubled = any(first == second for first, second in pairwise(words))
    pairs = [pair for pair in pairwise(words) if pair[1] not in _DANGLING]
    loops = len(set(pairs)) < len(pairs)
    broken = any(word not in run.vocabulary.spelling for word in words)
    return not words or doubled or loops or broken or words[-1] in _DANGLING


# Text to image


def paint_all(run: Run, photos: list[Photo], count: int, seed: int = 0) -> Tensor:
    """A painting from each photo's first `count` captions: (photos, 3, S, S), from 0 to 255."""
    pictures = []
    for first in tqdm(range(0, len(photos), BATCH), "paintings", delay=2, leave=False):
        batch = photos[first : first + BATCH]
        prompts = [[run.vocabulary.encode(text) for text in p.captions[:count]] for p in batch]
        text = torch.stack([pad(prompt, run.config.length, count) for prompt in prompts])
        text = text.to(run.device)
        keys = text.new_tensor([sample.name_key(photo.name) for photo in batch])
        noise = Noise(seed, text if run.config.format_1 else keys)
        start = text.new_full((len(batch), CELLS), MASK)
        _, painted = sample.paint_batch(run, start, text, noise)
        pictures.append((255 * painted).round().byte().cpu())
    return torch.cat(pictures)


def _default_network(config: Config) -> str:
    return "random" if config.weights == "random" else "resnet50"


def _score_paintings(run: Run, network: str, seed: int, result: Result) -> None:
    photos = result.photos
    extractor = metrics.FeatureExtractor(network, run.device, len(photos))
    real = extractor.of_files([photo.path for photo in photos], run.config.picture_size)
    result.features["real"] = real
    result.overall["network"] = extractor.name
    for count in _PROMPT_SIZES:
        pictures = result.paintings[count] = paint_all(run, photos, count, seed)
        painted = result.features[f"fid_{count}"] = extractor.features(pictures)
        result.overall[f"fid_{count}"] = metrics.frechet_distance(real, painted)
        if run.config.data:
            result.per_photo[f"nearer_{count}"] = nearer(painted, real).numpy()
        else:
            scenes = [make_scene(int(photo.name)) for photo in photos]
            pairs = zip(scenes, pictures / 255, strict=True)
            shown = [scene.objects_shown(picture) for scene, picture in pairs]
            result.per_photo[f"objects_{count}"] = 100 * np.array(shown)


def nearer(painted: Tensor, real: Tensor) -> Tensor:
    """For each painting, the percentage of the other photos that are less like it than its own.

    Chance is 50. A Frechet distance compares two sets, and cannot tell whose painting is whose.
    """
    similarity = F.normalize(painted) @ F.normalize(real).T  # (paintings, photos)
    beaten = similarity < similarity.diag()[:, None]
    return 100 * beaten.sum(1).double() / (len(real) - 1)


# The commands


def report(run: Run, photos: list[Photo], kind: str) -> None:
    """How training ends: what was learned. A fine-tuned run stands beside its parent."""
    result = measure(run, photos[:_REPORTED])
    captions = training_report.example_captions(run, result)
    picture = None
    if run.config.task != "i2t":
        _, picture = sample.paint_steps(run, captions, seed=0)
    training_report.save_figure(run, result, picture)

    parent = training_report.parent_of(run)
    before = measure(parent, result.photos) if parent else None
    training_report.print_report(run, result, before, kind)


@command()
def main() -> None:
    args = evaluate_input.parse_arguments(__doc__)
    runs = [load_run(folder, args.device) for folder in args.run or [SHIPPED]]
    photos = evaluate_input.plan(runs, args)
    network = args.network or _default_network(runs[0].config)  # one judge for all
    results = [measure(run, photos, network, args.seed) for run in runs]

    records = compare(results)
    evaluate_output.count_training_photos(runs, results, records)
    evaluate_output.print_records(records, args.json)
    if args.out:
        evaluate_output.save(args.out, results, records)


__all__ = [
    "evaluate", "measure", "caption_all", "is_flawed", "paint_all", "nearer",
    "report", "main", "BATCH",
]  # fmt: skip

if __name__ == "__main__":
    main()
