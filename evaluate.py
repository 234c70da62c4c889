"""Runs -> the paper's table: captions' diversity and accuracy, and paintings from one and five.

python evaluate.py --run runs/scenes                             one run
python evaluate.py --run runs/baseline runs/scenes --plain       did it help? With intervals
python evaluate.py --run runs/baseline runs/scenes --out shown   also the captions, and a sheet
"""

import argparse
import json
import sys
import zlib
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from tqdm import tqdm

import figures
import metrics
import sample
from cli.decoding import add_decoding_flags, with_decoding_flags
from config import CAPTIONS, CELLS, MASK, Config
from console import InputError, Parser, command, note, number, shell_line
from data import SPLITS, Photo, load_dataset
from features import cached, extract
from files import open_photo, to_image, write_image
from files import outputs as _outputs
from noise import Noise
from run_folder import SHIPPED, Run, load_run
from scenes import make_scene
from text import pad

BATCH = 32
_RESAMPLES = 2000  # of the photos, for a 95% interval that is steady to a tenth of its width
_DISTANCE_RESAMPLES = 20  # each costs a matrix decomposition, so they give only a standard error
_Z_95 = 1.96  # standard errors on each side of a 95% interval
_FEWEST_TO_COMPARE = 30  # with fewer photos, a bootstrap interval comes out too narrow
_ON_SHEET = 12  # the first photos of the split, unpicked
_REPORTED = 100  # photos that training ends by scoring, which takes under a minute
_PROMPT_SIZES = (1, CAPTIONS)
_DANGLING = frozenset(
    "a an the of in on at to with and is are his her their its for from while into".split()  # noqa: SIM905
)


@dataclass
class _Result:
    """What one run made of the photos, and its scores."""

    name: str
    photos: list[Photo]
    per_photo: dict[str, np.ndarray] = field(default_factory=dict)  # scores that are means
    overall: dict[str, float | str] = field(default_factory=dict)  # and those that are not
    captions: list[list[str]] = field(default_factory=list)
    paintings: dict[int, Tensor] = field(default_factory=dict)  # by the captions in a prompt
    features: dict[str, Tensor] = field(default_factory=dict)  # of real and painted pictures

    @property
    def scores(self) -> dict[str, float | str]:
        means = {key: float(values.mean()) for key, values in self.per_photo.items()}
        scores = {"images": len(self.photos), **means, **self.overall}
        return {key: scores[key] for key in metrics.LABELS if key in scores}


def evaluate(run: Run, photos: list[Photo], network: str | None = None) -> dict[str, float | str]:
    return _measure(run, photos, network).scores


def _measure(run: Run, photos: list[Photo], network: str | None = None, seed: int = 0) -> _Result:
    photos, files = extract(photos, run.config, run.device, run.download_advice)
    if not photos:
        raise InputError(f"{run.config.data}: no readable photo is in this split")
    result = _Result(str(run.folder), photos)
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


def _score_captions(run: Run, files: list[Path], seed: int, result: _Result) -> None:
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
        flaws = [[_is_flawed(run, text) for text in five] for five in captions]
        scores["flawed"] = 100 * np.mean(flaws, axis=1)
        result.overall |= _check_confidence(run, files, captions, cider)
    else:
        scenes = [make_scene(int(photo.name)) for photo in result.photos]
        pairs = list(zip(scenes, captions, strict=True))
        scores["true_captions"] = [100 * fmean(map(scene.is_true, five)) for scene, five in pairs]
        scores["objects_named"] = [scene.objects_named(five) for scene, five in pairs]
    result.per_photo |= {key: np.array(values) for key, values in scores.items()}


def _check_confidence(
    run: Run, files: list[Path], captions: list[list[str]], cider: np.ndarray
) -> dict[str, float]:
    """How well the confidence that sample.py prints tracks CIDEr-D: Pearson's r, over captions."""
    batches = []
    for start in range(0, len(files), BATCH):
        features = cached(files[start : start + BATCH], "features").to(run.device)
        batches.append(sample.confidence_of(run, features, captions[start : start + BATCH]))
    confidence = torch.cat(batches).numpy()
    if not (confidence.std() and cider.std()):  # what never varies has no correlation
        return {}
    return {"confidence_r": float(np.corrcoef(confidence.flatten(), cider.flatten())[0, 1])}


def _is_flawed(run: Run, caption: str) -> bool:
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
        # Each photo has noise of its own, or those with one prompt would get one picture.
        keys = text.new_tensor([zlib.crc32(ascii(photo.name).encode()) for photo in batch])
        start = text.new_full((len(batch), CELLS), MASK)
        _, painted = sample.paint_batch(run, start, text, Noise(seed, keys))
        pictures.append((255 * painted).round().byte().cpu())
    return torch.cat(pictures)


def _default_network(config: Config) -> str:
    return "random" if config.weights == "random" else "resnet50"


def _score_paintings(run: Run, network: str, seed: int, result: _Result) -> None:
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
            result.per_photo[f"nearer_{count}"] = _nearer(painted, real).numpy()
        else:
            scenes = [make_scene(int(photo.name)) for photo in photos]
            pairs = zip(scenes, pictures / 255, strict=True)
            shown = [scene.objects_shown(picture) for scene, picture in pairs]
            result.per_photo[f"objects_{count}"] = 100 * np.array(shown)


def _nearer(painted: Tensor, real: Tensor) -> Tensor:
    """For each painting, the percentage of the other photos that are less like it than its own.

    Chance is 50. A Frechet distance compares two sets, and cannot tell whose painting is whose.
    """
    similarity = F.normalize(painted) @ F.normalize(real).T  # (paintings, photos)
    beaten = similarity < similarity.diag()[:, None]
    return 100 * beaten.sum(1).double() / (len(real) - 1)


# Comparing runs


def _intervals(first: _Result, other: _Result) -> dict[str, tuple[float, float]]:
    """The 95% interval of each difference, by a paired bootstrap.

    Draw the photos again with replacement, score both runs on that same draw, and repeat. Pairing
    takes out how hard the photos happen to be. It does not cover another seed of training.
    """
    count = len(first.photos)
    if count < _FEWEST_TO_COMPARE:
        return {}
    draws = np.random.default_rng(0).integers(count, size=(_RESAMPLES, count))
    intervals = {}
    for key in first.per_photo.keys() & other.per_photo.keys():
        differences = other.per_photo[key] - first.per_photo[key]
        low, high = np.percentile(differences[draws].mean(1), [2.5, 97.5])
        intervals[key] = (float(low), float(high))
    for key in (first.features.keys() & other.features.keys()) - {"real"}:
        few = draws[:_DISTANCE_RESAMPLES]
        redrawn = [_distance(other, key, draw) - _distance(first, key, draw) for draw in few]
        margin = _Z_95 * float(np.std(redrawn, ddof=1))
        difference = float(other.overall[key]) - float(first.overall[key])
        intervals[key] = (difference - margin, difference + margin)
    return intervals


def _distance(result: _Result, key: str, draw: np.ndarray) -> float:
    return metrics.frechet_distance(result.features["real"][draw], result.features[key][draw])


def _records(results: list[_Result]) -> list[dict]:
    """Each run's scores. Those after the first also have their differences from it."""
    first = results[0]
    records: list[dict] = [{"run": result.name, **result.scores} for result in results]
    for record, result in zip(records[1:], results[1:], strict=True):
        intervals = _intervals(first, result)
        record["differences"] = {
            key: {"value": record[key] - records[0][key], "interval": intervals.get(key)}
            for key, value in first.scores.items()
            if isinstance(value, float) and key in record and key != "confidence_r"
        }
    if len(results) > 1 and len(first.photos) < _FEWEST_TO_COMPARE:
        note(
            f"{len(first.photos)} photos are too few to tell the runs apart: "
            f"an interval needs {_FEWEST_TO_COMPARE}"
        )
    return records


def _print_table(records: list[dict]) -> None:
    """A column for each run, and after each but the first, one for its differences."""
    keys = [key for key in metrics.LABELS if any(key in record for record in records)]
    if len(records) == 1:
        metrics.print_scores({key: records[0][key] for key in keys}, as_json=False)
        return
    columns = []
    for record in records:
        columns.append(
            [record["run"], *(metrics.as_text(key, record.get(key, "")) for key in keys)]
        )
        if "differences" in record:
            cells = (_difference_cell(key, record["differences"].get(key)) for key in keys)
            columns.append(["difference [95% interval]", *cells])
    labels = ["", *(metrics.LABELS[key] for key in keys)]
    for row, label in enumerate(labels):
        aligned = [column[row].rjust(max(map(len, column))) for column in columns]
        print(label.ljust(max(map(len, labels))), *aligned, sep="  ")
    if any("?" in cell for column in columns for cell in column[1:]):
        print("?: the interval holds 0, so these photos cannot tell which run is ahead")


def _difference_cell(key: str, difference: dict | None) -> str:
    if difference is None:
        return ""
    value = metrics.as_text(key, difference["value"], sign="+")
    if difference["interval"] is None:
        return f"{value} [too few photos]"
    low, high = difference["interval"]
    ends = ", ".join(metrics.as_text(key, end, sign="+") for end in (low, high))
    doubt = "?" if low <= 0 <= high else " "
    return f"{value} [{ends}]{doubt}"


def _sheet(results: list[_Result], photos: int = _ON_SHEET) -> Image.Image:
    """The first photos, with each run's captions and then each run's paintings."""
    shown = results[0].photos[:photos]
    columns: list[list] = [[open_photo(photo.path) for photo in shown]]
    headings = ["photo"]
    for result in results:
        if result.captions:
            columns.append(result.captions[:photos])
            headings.append(f"{result.name} writes")
    for result in results:
        for count, pictures in result.paintings.items():
            columns.append([to_image(picture / 255) for picture in pictures[:photos]])
            headings.append(f"{result.name} paints, from {count} of the true captions")
    return figures.sheet([list(row) for row in zip(*columns, strict=True)], headings)


def _save(folder: Path, results: list[_Result], records: list[dict]) -> None:
    _outputs.write_records(folder / "scores.jsonl", records)
    for index, result in enumerate(results, 1):
        if result.captions:
            pairs = zip(result.photos, result.captions, strict=True)
            rows = [{"image": photo.name, "captions": five} for photo, five in pairs]
            _outputs.write_records(folder / f"captions-{index}.jsonl", rows)
    rows = [{"image": photo.name, "captions": photo.captions} for photo in results[0].photos]
    _outputs.write_records(folder / "references.jsonl", rows)
    write_image(folder / "sheet.png", _sheet(results))
    note(f"wrote the scores, the captions and sheet.png to {folder}")


# How training ends


def report(run: Run, photos: list[Photo], kind: str) -> None:
    """What was learned, and what to try next. A fine-tuned run stands beside its parent."""
    task = run.config.task
    result = _measure(run, photos[:_REPORTED])
    photo = result.photos[0]
    prompts = [" ".join(run.vocabulary.split(text)) for text in photo.captions[:CAPTIONS]]
    captions = prompts if task == "t2i" else result.captions[0]
    painting = None if task == "i2t" else sample.paint(run, captions)
    figure = figures.paper_figure(open_photo(photo.path), captions, painting)
    curves = [figures.curves(log) for log in sorted(run.folder.glob("*.log.jsonl"))]
    write_image(run.folder / "figure.png", figures.row([figure, *curves]))

    results = [result]
    if run.config.init and Path(run.config.init, "config.json").exists():
        before = _measure(_parent_as_child(run), result.photos)
        results = [replace(before, name="before"), replace(result, name="after")]
    print(f"Saved {run.folder}. Its scores on {kind} photos:")
    _print_table(_records(results))
    print(
        f"\n{'The' if task == 't2i' else 'Its'} captions for {photo.path}:", *captions, sep="\n  "
    )

    print(f"\nLook at {run.folder / 'figure.png'}, then try:")
    installed = "thousand-words" in Path(sys.argv[0]).name
    script = ["thousand-words-sample"] if installed else ["python", "sample.py"]
    script += ["--run", str(run.folder)]
    if task != "t2i":
        print(" ", shell_line([*script, "--image", str(photo.path)]))
    if task != "i2t":
        print(" ", shell_line([*script, "--text", *prompts[:3], "--out", "painting.png"]))


def _parent_as_child(run: Run) -> Run:
    """The weights that fine-tuning began from, decoded and scored just as `run` is."""
    parent = load_run(run.config.init, str(run.device))
    task = run.config.task if parent.config.task == "both" else parent.config.task
    parent.config = replace(run.config, task=task if parent.generator else "i2t")
    return parent


def _chosen_data(config: Config, args: argparse.Namespace) -> Config:
    if args.data:
        config = replace(config, data=args.data, more_data=(), images="", limit=0)
    for path in (config.data, *config.more_data):
        if path and not Path(path).exists():
            raise InputError(f"{path}: the dataset is not here; name it with --data")
    return replace(config, images=args.images or config.images, limit=args.limit or config.limit)


@command()
def main() -> None:
    parser = Parser(__doc__)
    add = parser.add_argument
    add("--run", type=Path, nargs="+", help="runs to compare (default: the shipped model)")
    add("--data", help="a caption file or a dataset's folder (default: the first run's)")
    add("--images", help="the photos' folder (default: the run's, or beside --data)")
    add("--split", choices=SPLITS, default="test", help="which photos (default: test)")
    add("--limit", type=number(int, 1), help="photos to take of the split (default: the run's)")
    add("--task", choices=("i2t", "t2i"), help="score one direction (default: all that a run has)")
    add("--network", help=metrics.NETWORK_HELP)
    add("--json", action="store_true", help="print a JSON line for each run (default: a table)")
    add("--out", type=Path, metavar="DIR", help="save the scores, the captions and a sheet here")
    add_decoding_flags(parser)
    args = parser.parse_args()
    if args.out:
        _outputs.require_own_folder(args.out, "scores.jsonl")

    runs = [load_run(folder, args.device) for folder in args.run or [SHIPPED]]
    data = _chosen_data(runs[0].config, args)
    for run in runs:
        task = args.task or run.config.task
        run.require("i2t" if task == "i2t" else "t2i")
        run.config = with_decoding_flags(replace(run.config, data=data.data, task=task), args, task)
    photos = load_dataset(data)[args.split]
    network = args.network or _default_network(data)
    results = [_measure(run, photos, network, args.seed) for run in runs]

    records = _records(results)
    if args.json:
        print(*map(json.dumps, records), sep="\n")
    else:
        _print_table(records)
    if args.out:
        _save(args.out, results, records)


if __name__ == "__main__":
    main()
