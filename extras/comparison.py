"""Not in the paper: a table of scores, and whether two sets of runs really differ.

A difference has two sources of luck. One is the photos that happened to be scored, which a paired
bootstrap measures. The other is the seed of training, which only several seeds can show.
"""

import math
from dataclasses import dataclass, field
from functools import cache
from statistics import fmean, stdev
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from data import Photo
from metrics import frechet_distance
from support.files import printable

LABELS = {
    "run": "",
    "seeds": "seeds",
    "images": "photos",
    "words": "words in a caption",
    "div1": "Div-1 (percent)",
    "div2": "Div-2 (percent)",
    "cider_best": "CIDEr-D, best position (percent)",
    "cider_avg": "CIDEr-D, average (percent)",
    "cider_oracle": "CIDEr-D, best of each photo (percent)",
    "true_captions": "true captions (percent)",
    "objects_named": "objects named, of three",
    "flawed": "degenerate captions (percent)",
    "seconds": "seconds to caption a photo's features",
    "fid": "Frechet distance",
    "fid_1": "Frechet distance, one caption",
    "fid_5": "Frechet distance, five captions",
    "nearer_1": "pairwise retrieval, one caption (percent)",
    "nearer_5": "pairwise retrieval, five captions (percent)",
    "objects_1": "right objects, one caption (percent)",
    "objects_5": "right objects, five captions (percent)",
    "paint_seconds": "seconds to paint a picture",
    "network": "pictures compared in",
}


@dataclass
class Result:
    """What one run made of the photos, and its scores."""

    photos: list[Photo]
    per_photo: dict[str, list[float]] = field(default_factory=dict)  # scores that are means
    overall: dict[str, Any] = field(default_factory=dict)  # and those that are not
    captions: list[list[str]] = field(default_factory=list)
    confidence: list[list[float]] = field(default_factory=list)
    paintings: dict[int, list[Image.Image]] = field(default_factory=dict)  # by a prompt's captions
    features: dict[str, tuple[Tensor, Tensor]] = field(default_factory=dict)  # real and painted


def compare(columns: dict[str, list[Result]], timed: bool = False) -> list[dict]:
    """A record for each name and its seeds' results. Later ones differ from the first."""
    first, *others = (_summary(name, seeds, timed) for name, seeds in columns.items())
    for record in others:
        base, seeds = columns[first["run"]], columns[record["run"]]
        record["differences"] = {}
        for key in (key for key in seeds[0].per_photo | seeds[0].features if key in first):
            value = record[key] - first[key]
            interval = None
            if record["images"] >= 30:  # with fewer, a bootstrap interval is too narrow
                half = margin(_redrawn(base, key), _redrawn(seeds, key))
                interval = (value - half, value + half)
            record["differences"][key] = {"value": value, "interval": interval}
    return [first, *others]


def _summary(name: str, seeds: list[Result], timed: bool) -> dict:
    """Times are left out unless they are asked for, since no two are the same."""
    record: dict = {"run": name, "seeds": len(seeds), "images": len(seeds[0].photos)}
    scores = [{key: fmean(x) for key, x in r.per_photo.items()} | r.overall for r in seeds]
    for key in LABELS:
        if all(key in each for each in scores) and (timed or "seconds" not in key):
            values = [each[key] for each in scores]
            record[key] = values[0] if key == "network" else fmean(values)
            if len(seeds) > 1 and key != "network":
                record.setdefault("std", {})[key] = stdev(values)
    return record


def _redrawn(seeds: list[Result], key: str) -> np.ndarray:
    """Each seed's score on the photos, then on draws of them with replacement: (seeds, 1 + draws).

    Every run gets the same draws. This pairing takes out how hard the photos happen to be.
    """
    count = len(seeds[0].photos)
    draws = np.random.default_rng(0).integers(count, size=(2000, count))
    draws = np.vstack([np.arange(count), draws])
    if key in seeds[0].per_photo:
        return np.stack([np.array(result.per_photo[key])[draws].mean(1) for result in seeds])
    sets = [result.features[key] for result in seeds]
    few = draws[:21]  # since each costs a matrix decomposition
    return np.array([[frechet_distance(a[draw], b[draw]) for draw in few] for a, b in sets])


def margin(a: np.ndarray, b: np.ndarray) -> float:
    """Half of the 95% interval of the difference between two results of `_redrawn`."""
    of_photos = (b.mean(0) - a.mean(0))[1:].var(ddof=1)
    freedom = len(a) + len(b) - 2
    if freedom == 0:  # two single runs
        return 1.96 * math.sqrt(of_photos)

    deviations = np.vstack([a - a.mean(0), b - b.mean(0)])  # of each seed from its row's mean
    to_difference = (1 / len(a) + 1 / len(b)) / freedom
    of_seeds = to_difference * np.square(deviations[:, 0]).sum()
    # One seed's luck with one photo is in both variances, and must count once.
    in_both = to_difference * deviations[:, 1:].var(1, ddof=1).sum()
    return math.sqrt(_students_t(freedom) ** 2 * of_seeds + 1.96**2 * max(0, of_photos - in_both))


@cache
def _students_t(freedom: int) -> float:
    """A million draws give the quantile to two digits, and save needing SciPy."""
    draws = np.random.default_rng(0).standard_t(freedom, 1_000_000)
    return float(np.quantile(abs(draws), 0.95))


def print_table(records: list[dict]) -> None:
    """A column for each record, and one more if it has differences from the first."""
    columns = []  # each has its cells by key
    for record in records:
        cells = {key: _as_text(key, record[key]) for key in LABELS if key in record}
        for key, std in record.get("std", {}).items():
            cells[key] += f" ± {_as_text(key, std)}"
        columns.append(cells)
        if differences := record.get("differences"):
            compared = "methods" if "std" in record or "std" in records[0] else "two models"
            cells = {key: _difference_cell(key, **each) for key, each in differences.items()}
            columns.append({"run": f"difference of {compared} [95%]", **cells})
    widths = [max(map(len, column.values())) for column in columns]
    width = max(map(len, LABELS.values()))
    for key, label in LABELS.items():
        if any(row := [column.get(key, "") for column in columns]):
            print(label.ljust(width), *map(str.rjust, row, widths), sep="  ")

    legend = {
        "±": "the standard deviation over seeds",
        "?": "the interval holds 0, so it cannot tell which is ahead",
        "two models": "another seed alone can differ as much; to compare methods, use --seed 0 1 2",
    }
    for mark, meaning in legend.items():
        if any(mark in cell for column in columns for cell in column.values()):
            print(f"{mark}: {meaning}")


def _as_text(key: str, value: object, sign: str = "") -> str:
    decimals = 3 if "seconds" in key else 2 if key == "objects_named" else 1
    return f"{value:{sign}.{decimals}f}" if isinstance(value, float) else printable(value)


def _difference_cell(key: str, value: float, interval: tuple[float, float] | None) -> str:
    if interval is None:
        return f"{_as_text(key, value, '+')} [too few photos]"
    middle, low, high = (_as_text(key, x, "+") for x in (value, *interval))
    return f"{middle} [{low}, {high}]" + ("?" if interval[0] <= 0 <= interval[1] else " ")
