"""Not in the paper: whether two runs really differ, by a paired bootstrap over the photos."""

from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

import metrics
from console import note
from data import Photo

_RESAMPLES = 2000  # of the photos, for a 95% interval that is steady to a tenth of its width
_DISTANCE_RESAMPLES = 20  # each costs a matrix decomposition, so they give only a standard error
_ENDS_95 = (2.5, 97.5)  # the percentiles that hold 95% between them
_Z_95 = 1.96  # standard errors on each side of a 95% interval
_FEWEST_TO_COMPARE = 30  # with fewer photos, a bootstrap interval comes out too narrow


@dataclass
class Result:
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


def compare(results: list[Result]) -> list[dict]:
    """Each run's scores. Those after the first also have their differences from it."""
    first = results[0]
    records: list[dict] = [{"run": result.name, **result.scores} for result in results]
    for record, result in zip(records[1:], results[1:], strict=True):
        ends = intervals(first, result)
        record["differences"] = {
            key: {"value": record[key] - value, "interval": ends.get(key)}
            for key, value in first.scores.items()
            if isinstance(value, float) and key in record and key != "confidence_r"
        }
    if len(results) > 1 and len(first.photos) < _FEWEST_TO_COMPARE:
        note(
            f"{len(first.photos)} photos are too few to tell the runs apart: "
            f"an interval needs {_FEWEST_TO_COMPARE}"
        )
    return records


def intervals(first: Result, other: Result) -> dict[str, tuple[float, float]]:
    """The 95% interval of each difference.

    Draw the photos again with replacement, score both runs on that same draw, and repeat. Pairing
    takes out how hard the photos happen to be. It does not cover another seed of training.
    """
    count = len(first.photos)
    if count < _FEWEST_TO_COMPARE:
        return {}
    draws = np.random.default_rng(0).integers(count, size=(_RESAMPLES, count))
    ends = {}
    for key in first.per_photo.keys() & other.per_photo.keys():
        differences = other.per_photo[key] - first.per_photo[key]
        low, high = np.percentile(differences[draws].mean(1), _ENDS_95)
        ends[key] = (float(low), float(high))
    for key in (first.features.keys() & other.features.keys()) - {"real"}:
        few = draws[:_DISTANCE_RESAMPLES]
        redrawn = [_distance(other, key, draw) - _distance(first, key, draw) for draw in few]
        margin = _Z_95 * float(np.std(redrawn, ddof=1))
        difference = float(other.overall[key]) - float(first.overall[key])
        ends[key] = (difference - margin, difference + margin)
    return ends


def _distance(result: Result, key: str, draw: np.ndarray) -> float:
    return metrics.frechet_distance(result.features["real"][draw], result.features[key][draw])
