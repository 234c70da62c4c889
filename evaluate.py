"""Runs -> the paper's table: captions' diversity and accuracy, and paintings from one and five.

python evaluate.py --run runs/scenes                       one run
python evaluate.py --run runs/base runs/idea               did it help? Each may hold many seeds
python evaluate.py --run runs/base runs/idea --out shown   also the captions, a sheet and curves
"""

import itertools
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from config import CAPTIONS, Config

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

import metrics
import sample
from data import pad
from extras.comparison import Result, compare
from extras.confidence import confidence_of
from extras.scenes import make_scene
from features import extract
from gan import mosaic
from run_folder import Run, load_run, seen_by
from support import evaluate_cli, reports
from support.cache import cached
from support.checkpoints import Checkpoint
from support.console import RANK, InputError, command, note
from support.copies import Dataset
from support.distance_networks import FeatureExtractor
from support.fingerprints import unseen
from support.noise import name_key
from support.prompts import decode_captions
from support.ptb import ptb_tokenize
from support.readers.records import Photo
from support.sample_cli import BATCH

_REPORTED = 100  # photos that training ends by scoring, which takes under a minute
_WATCHED = 3  # validation photos in a training's figure
_PROMPT_SIZES = (1, CAPTIONS)  # the paper's comparison
_DANGLING = frozenset(
    "a an the of in on at to with and is are his her their its for from while into".split()  # noqa: SIM905
)


def measure(run: Run, photos: list[Photo], network: str | None = None, seed: int = 0) -> Result:
    """Caption and paint these photos, and score both. `network` compares the pictures."""
    photos, files = extract(photos, run.config, run.device, run.download_advice)
    if not photos:
        raise InputError(f"{run.config.data}: no readable photo is in this split")
    result = Result(photos)
    if run.config.task != "t2i":
        _score_captions(run, files, seed, result)
    if run.config.task != "i2t" and len(photos) > 1:
        _score_paintings(run, network or _default_network(run.config), seed, result)
    return result


# Image to text


def caption_all(run: Run, files: list[Path], seed: int = 0) -> tuple[list[list[str]], Tensor]:
    """Five captions for each cached photo, and their confidence, (photos, 5)."""
    captions = []
    confidence = []
    for start in tqdm(range(0, len(files), BATCH), "captions", delay=5, leave=False):
        features = cached(files[start : start + BATCH], "features").to(run.device)
        batch = decode_captions(run, sample.write_captions(run, features, seed=seed))
        captions += batch
        confidence.append(confidence_of(run, features, batch))
    return captions, torch.cat(confidence)


def _score_captions(run: Run, files: list[Path], seed: int, result: Result) -> None:
    captions, confidence = caption_all(run, files, seed)
    ours = [[ptb_tokenize(text) for text in photo] for photo in captions]
    theirs = [[ptb_tokenize(text) for text in photo.captions] for photo in result.photos]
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
        degenerate = [[is_degenerate(run, text) for text in five] for five in captions]
        scores["flawed"] = 100 * np.mean(degenerate, axis=1)
        if confidence.std() and cider.std():  # what never varies has no correlation
            correlations = np.corrcoef(confidence.flatten(), cider.flatten())
            result.overall["confidence_r"] = float(correlations[0, 1])
    else:
        scenes = [make_scene(int(photo.name)) for photo in result.photos]
        pairs = list(zip(scenes, captions, strict=True))
        scores["true_captions"] = [100 * fmean(map(scene.is_true, five)) for scene, five in pairs]
        scores["objects_named"] = [scene.objects_named(five) for scene, five in pairs]
    result.captions = captions
    result.per_photo |= {key: np.array(values) for key, values in scores.items()}


def is_degenerate(run: Run, caption: str) -> bool:
    """A doubled word, a loop ("a room with a room"), a broken word, or an ending such as "on a".

    Reading finds more: this knows nothing of grammar.
    """
    words = run.vocabulary.split(caption)
    neighbours = list(itertools.pairwise(words))
    doubled = any(first == second for first, second in neighbours)
    pairs = [pair for pair in neighbours if pair[1] not in _DANGLING]
    loops = len(set(pairs)) < len(pairs)
    broken = any(word not in run.vocabulary.words for word in words)
    return not words or doubled or loops or broken or words[-1] in _DANGLING


# Text to image


def paint_all(run: Run, photos: list[Photo], count: int, seed: int = 0) -> Tensor:
    """A painting from each photo's first `count` captions: (photos, 3, S, S), from 0 to 255."""
    pictures = []
    for first in tqdm(range(0, len(photos), BATCH), "paintings", delay=5, leave=False):
        batch = photos[first : first + BATCH]
        prompts = [[run.vocabulary.encode(text) for text in p.captions[:count]] for p in batch]
        text = torch.stack([pad(prompt, run.config.length, count) for prompt in prompts])
        keys = [name_key(photo.name) for photo in batch]
        _, painted = sample.paint_pictures(run, text.to(run.device), seed, keys)
        pictures.append((255 * painted).round().byte().cpu())
    return torch.cat(pictures)


def _default_network(config: Config) -> str:
    return "random" if config.weights == "random" else "resnet50"


def _score_paintings(run: Run, network: str, seed: int, result: Result) -> None:
    photos = result.photos
    extractor = FeatureExtractor(network, run.device, len(photos))
    real = extractor.of_files([photo.path for photo in photos], run.config.picture_size)
    result.features["real"] = real
    result.overall["network"] = extractor.name
    for count in _PROMPT_SIZES:
        pictures = result.paintings[count] = paint_all(run, photos, count, seed)
        painted = result.features[f"fid_{count}"] = extractor.features(pictures)
        result.overall[f"fid_{count}"] = metrics.frechet_distance(real, painted)
        if run.config.data:
            result.per_photo[f"nearer_{count}"] = pairwise_retrieval(painted, real).numpy()
        else:
            scenes = [make_scene(int(photo.name)) for photo in photos]
            pairs = zip(scenes, pictures / 255, strict=True)
            shown = [scene.objects_shown(picture) for scene, picture in pairs]
            result.per_photo[f"objects_{count}"] = 100 * np.array(shown)


def pairwise_retrieval(painted: Tensor, real: Tensor) -> Tensor:
    """For each painting, the percentage of the other photos that are less like it than its own.

    Chance is 50. A Frechet distance compares two sets, and cannot tell whose painting is whose.
    """
    similarity = F.normalize(painted) @ F.normalize(real).T  # (paintings, photos)
    beaten = similarity < similarity.diag()[:, None]
    return 100 * beaten.sum(1).double() / (len(real) - 1)


# During training, and at its end


def draw_progress(run: Run, photos: list[Photo], files: list[Path], checkpoint: Checkpoint) -> None:
    """Redraw figure.png: the losses so far, and the same few validation photos."""
    if RANK > 0:
        return
    checkpoint.write_log(with_this_step=True)
    result = Result(photos[:_WATCHED])
    if run.config.task != "t2i":
        result.captions, _ = caption_all(run, files[:_WATCHED])
    if run.config.task != "i2t":
        patches = run.codebook.patches.to(run.device)
        before_gan = lambda cells, noise: mosaic(patches, cells, noise.shape[-1])  # noqa: E731
        painter = replace(run, generator=run.generator or before_gan)  # type: ignore[arg-type]
        result.paintings[CAPTIONS] = paint_all(painter, result.photos, CAPTIONS)
    reports.save_figure(run, result)


def report(run: Run, dataset: Dataset) -> None:
    """What was learned. A fine-tuned run stands beside the one that it began from."""
    held_out = unseen(dataset["val"], seen_by(run.folder))[:_REPORTED]
    if not held_out:
        note("no validation photo is new to this run, so these scores flatter it")
    result = measure(run, held_out or dataset["train"][:_REPORTED])
    rows = [(str(run.folder), [result])]
    if run.config.init and Path(run.config.init, "config.json").exists():
        parent = load_run(run.config.init, str(run.device))
        task = run.config.task if parent.config.task == "both" else parent.config.task
        task = task if parent.generator else "i2t"
        parent.config = replace(parent.config, task=task, data=run.config.data)
        rows = [("before", [measure(parent, result.photos)]), ("after", [result])]
    reports.save_figure(run, replace(result, photos=result.photos[:_WATCHED]))
    reports.print_report(run, result, compare(rows), "held-out" if held_out else "training")


@command()
def main() -> None:
    args = evaluate_cli.parse_arguments(__doc__)
    rows, photos = evaluate_cli.plan(args)  # each row is a name, and a run for each seed
    network = args.network or _default_network(rows[0][1][0].config)  # the same for all
    results = []
    for name, runs in rows:
        results.append((name, [measure(run, photos, network, args.seed or 0) for run in runs]))
    evaluate_cli.finish(args, rows, results, compare(results))


if __name__ == "__main__":
    main()
