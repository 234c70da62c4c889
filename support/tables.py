"""Scores as text."""

import json

from support.console import printable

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
    "fid": "Frechet distance",
    "fid_1": "Frechet distance, one caption",
    "fid_5": "Frechet distance, five captions",
    "nearer_1": "pairwise retrieval, one caption (percent)",
    "nearer_5": "pairwise retrieval, five captions (percent)",
    "objects_1": "right objects, one caption (percent)",
    "objects_5": "right objects, five captions (percent)",
    "network": "pictures compared in",
}
_SMALL_SCORES = ("objects_named", "confidence_r")  # their range is too narrow for one decimal


def as_text(key: str, value: float | str, sign: str = "") -> str:
    decimals = 2 if key in _SMALL_SCORES else 1
    return f"{value:{sign}.{decimals}f}" if isinstance(value, float) else printable(str(value))


def print_scores(scores: dict, as_json: bool) -> None:
    if as_json:
        print(json.dumps(scores))
    else:
        print_table([scores])


def print_table(records: list[dict]) -> None:
    """A column for each record, and after each but the first, one for its differences."""
    keys = [key for key in LABELS if any(key in record for record in records)]
    columns = []
    for record in records:
        seeds = record.get("seeds", 1)
        heading = printable(record.get("run", "")) + f", {seeds} seeds" * (seeds > 1)
        columns.append([heading, *(_score_cell(key, record) for key in keys)])
        if "differences" in record:
            compared = "methods" if _covers_seeds(records[0], record) else "two models"
            cells = (_difference_cell(key, record["differences"].get(key)) for key in keys)
            columns.append([f"difference of {compared} [95%]", *cells])
    labels = ["", *(LABELS[key] for key in keys)]
    needs_heading = len(records) > 1 or "std" in records[0]
    rows = slice(0 if needs_heading else 1, None)
    widths = [max(map(len, column[rows])) for column in columns]
    for label, *row in list(zip(labels, *columns, strict=True))[rows]:
        print(label.ljust(max(map(len, labels))), *map(str.rjust, row, widths), sep="  ")

    if any("std" in record for record in records):
        print("a ± b: the mean over seeds, and the standard deviation")
    if any("?" in cell for column in columns for cell in column[1:]):
        print("?: the interval holds 0, so it cannot tell which is ahead")
    if not all(_covers_seeds(records[0], record) for record in records[1:]):
        print(
            "two models, and not two methods: another seed alone can differ as much. "
            "To compare methods, train each with --seed 0 1 2"
        )


def _covers_seeds(first: dict, other: dict) -> bool:
    return first["seeds"] > 1 or other["seeds"] > 1


def _score_cell(key: str, record: dict) -> str:
    score = as_text(key, record.get(key, ""))
    std = record.get("std", {}).get(key)
    return score if std is None else f"{score} ± {as_text(key, std)}"


def _difference_cell(key: str, difference: dict | None) -> str:
    if difference is None:
        return ""
    value = as_text(key, difference["value"], sign="+")
    if difference["interval"] is None:
        return f"{value} [too few photos]"
    low, high = difference["interval"]
    ends = ", ".join(as_text(key, end, sign="+") for end in (low, high))
    doubt = "?" if low <= 0 <= high else " "
    return f"{value} [{ends}]{doubt}"
