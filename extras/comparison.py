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
    "confidence_r": "confidence against CIDEr-D (correlation)",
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


def compare(rows: list[tuple[str, list[Result]]], timed: bool = False) -> list[dict]:
    """A record for each name and its seeds' results. Later ones differ from the first."""
    records = [_summary(name, seeds, timed) for name, seeds in rows]
    first = records[0]
    for record, (_, seeds) in zip(records[1:], rows[1:], strict=True):
        record["differences"] = {}
        for key in [*seeds[0].per_photo, *seeds[0].features]:
            if key in first and key in record:
                value = record[key] - first[key]
                interval = None
                if record["images"] >= 30:  # with fewer, a bootstrap interval is too narrow
                    half = margin(_redrawn(rows[0][1], key), _redrawn(seeds, key))
                    interval = (value - half, value + half)
                record["differences"][key] = {"value": value, "interval": interval}
    return records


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
    keys = [key for key in LABELS if any(key in record for record in records)]
    columns = []
    for record in records:
        seeds = record.get("seeds", 1)
        heading = printable(record.get("run", "")) + f", {seeds} seeds" * (seeds > 1)
        columns.append([heading, *(_score_cell(key, record) for key in keys)])
        if "differences" in record:
            compared = "methods" if seeds + records[0]["seeds"] > 2 else "two models"
            cells = (_difference_cell(key, record["differences"].get(key)) for key in keys)
            columns.append([f"difference of {compared} [95%]", *cells])
    labels = ["", *(LABELS[key] for key in keys)]
    rows = slice(0 if len(records) > 1 or "std" in records[0] else 1, None)
    widths = [max(map(len, column[rows])) for column in columns]
    for label, *row in list(zip(labels, *columns, strict=True))[rows]:
        print(label.ljust(max(map(len, labels))), *map(str.rjust, row, widths), sep="  ")

    legend = {
        "±": "the standard deviation over seeds",
        "?": "the interval holds 0, so it cannot tell which is ahead",
        "two models": "another seed alone can differ as much; to compare methods, use --seed 0 1 2",
    }
    for mark, meaning in legend.items():
        if any(mark in cell for column in columns for cell in column):
            print(f"{mark}: {meaning}")


def _as_text(key: str, value: object, sign: str = "") -> str:
    decimals = 3 if "seconds" in key else 2 if key in ("objects_named", "confidence_r") else 1
    return f"{value:{sign}.{decimals}f}" if isinstance(value, float) else str(value)


def _score_cell(key: str, record: dict) -> str:
    score = _as_text(key, record.get(key, ""))
    std = record.get("std", {}).get(key)
    return score if std is None else f"{score} ± {_as_text(key, std)}"


def _difference_cell(key: str, difference: dict | None) -> str:
    if difference is None:
        return ""
    value = _as_text(key, difference["value"], "+")
    if difference["interval"] is None:
        return f"{value} [too few photos]"
    low, high = difference["interval"]
    doubt = "?" if low <= 0 <= high else " "
    return f"{value} [{_as_text(key, low, '+')}, {_as_text(key, high, '+')}]{doubt}"
