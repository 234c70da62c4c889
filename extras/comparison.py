"""Not in the paper: whether two sets of runs really differ.

A difference has two sources of luck. One is the photos that happened to be scored, which a paired
bootstrap measures. The other is the seed of training, which only several seeds can show.
"""

import math
from dataclasses import dataclass, field
from functools import cache
from statistics import fmean, stdev

import numpy as np
from torch import Tensor

from metrics import frechet_distance
from support.readers.records import Photo
from support.tables import LABELS

_RESAMPLES = 2000  # of the photos, for a standard error that is steady to a few percent
_DISTANCE_RESAMPLES = 20  # for a Frechet distance, where each costs a matrix decomposition
_CONFIDENCE = 0.95
_Z = 1.96  # standard errors on each side of such an interval
_T_DRAWS = 1_000_000  # which give Student's quantile to two digits, and save needing SciPy
_FEWEST_TO_COMPARE = 30  # with fewer photos, a bootstrap interval comes out too narrow


@dataclass
class Result:
    """What one run made of the photos, and its scores."""

    photos: list[Photo]
    per_photo: dict[str, np.ndarray] = field(default_factory=dict)  # scores that are means
    overall: dict[str, float | str] = field(default_factory=dict)  # and those that are not
    captions: list[list[str]] = field(default_factory=list)
    paintings: dict[int, Tensor] = field(default_factory=dict)  # by the captions in a prompt
    features: dict[str, Tensor] = field(default_factory=dict)  # of real and painted pictures

    @property
    def scores(self) -> dict:
        means = {key: float(values.mean()) for key, values in self.per_photo.items()}
        scores = {"images": len(self.photos), **means, **self.overall}
        return {key: scores[key] for key in LABELS if key in scores}


def compare(rows: list[tuple[str, list[Result]]]) -> list[dict]:
    """A record for each name and its seeds' results. Later ones differ from the first."""
    records = [_summary(name, seeds) for name, seeds in rows]
    first = records[0]
    for record, (_, seeds) in zip(records[1:], rows[1:], strict=True):
        record["differences"] = {}
        for key in [*seeds[0].per_photo, *seeds[0].features]:
            if key in first and key in record:
                value = record[key] - first[key]
                interval = None
                if record["images"] >= _FEWEST_TO_COMPARE:
                    half = margin(_redrawn(rows[0][1], key), _redrawn(seeds, key))
                    interval = (value - half, value + half)
                record["differences"][key] = {"value": value, "interval": interval}
    return records


def _summary(name: str, seeds: list[Result]) -> dict:
    scores = [result.scores for result in seeds]
    shared = {key: x for key, x in scores[0].items() if all(key in each for each in scores)}
    values = {key: [each[key] for each in scores] for key in shared if type(shared[key]) is float}
    record = {"run": name, "seeds": len(seeds), **shared}
    if len(seeds) > 1:
        record |= {key: fmean(numbers) for key, numbers in values.items()}
        record["std"] = {key: stdev(numbers) for key, numbers in values.items()}
    return record


def _redrawn(seeds: list[Result], key: str) -> np.ndarray:
    """Each seed's score on the photos, then on draws of them with replacement: (seeds, 1 + draws).

    Every run gets the same draws. This pairing takes out how hard the photos happen to be.
    """
    count = len(seeds[0].photos)
    draws = np.random.default_rng(0).integers(count, size=(_RESAMPLES, count))
    draws = np.vstack([np.arange(count), draws])
    if key in seeds[0].per_photo:
        return np.stack([result.per_photo[key][draws].mean(1) for result in seeds])
    sets = [(result.features["real"], result.features[key]) for result in seeds]
    few = draws[: 1 + _DISTANCE_RESAMPLES]
    return np.array([[frechet_distance(a[draw], b[draw]) for draw in few] for a, b in sets])


def margin(a: np.ndarray, b: np.ndarray) -> float:
    """Half of the 95% interval of the difference between two results of `_redrawn`."""
    of_photos = (b.mean(0) - a.mean(0))[1:].var(ddof=1)
    freedom = len(a) + len(b) - 2
    if freedom == 0:  # two single runs
        return _Z * math.sqrt(of_photos)

    deviations = np.vstack([a - a.mean(0), b - b.mean(0)])  # of each seed from its row's mean
    to_difference = (1 / len(a) + 1 / len(b)) / freedom
    of_seeds = to_difference * np.square(deviations[:, 0]).sum()
    # One seed's luck with one photo is in both variances, and must count once.
    in_both = to_difference * deviations[:, 1:].var(1, ddof=1).sum()
    return math.sqrt(_students_t(freedom) ** 2 * of_seeds + _Z**2 * max(0, of_photos - in_both))


@cache
def _students_t(freedom: int) -> float:
    draws = np.random.default_rng(0).standard_t(freedom, _T_DRAWS)
    return float(np.quantile(abs(draws), _CONFIDENCE))
