"""What evaluate.py prints and saves."""

import json
import re
from pathlib import Path

from PIL import Image

import figures
import metrics
from cli.records import trained_on
from comparison import Result
from console import note, printable
from files import open_photo, to_image, write_image
from files.outputs import mark, write_records
from run_folder import Run

_ON_SHEET = 12  # the first photos of the split, unpicked
_CAPTIONS_FILE = re.compile(r"captions-[1-9][0-9]*\.jsonl")


def count_training_photos(runs: list[Run], results: list[Result], records: list[dict]) -> None:
    """Say how many of the photos each run has learned from, and add that to its record."""
    for run, result, record in zip(runs, results, records, strict=True):
        count = trained_on(run.folder, result.photos)
        if count is not None:
            record["trained_on"] = count
            note(f"{run.folder} trained on {count} of these {len(result.photos)} photos")


def print_records(records: list[dict], as_json: bool) -> None:
    if as_json:
        print(*map(json.dumps, records), sep="\n")
    else:
        print_table(records)


def print_table(records: list[dict]) -> None:
    """A column for each run, and after each but the first, one for its differences."""
    keys = [key for key in metrics.LABELS if any(key in record for record in records)]
    if len(records) == 1:
        metrics.print_scores({key: records[0][key] for key in keys}, as_json=False)
        return
    columns = []
    for record in records:
        scores = (metrics.as_text(key, record.get(key, "")) for key in keys)
        columns.append([printable(record["run"]), *scores])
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


def sheet(results: list[Result], photos: int = _ON_SHEET) -> Image.Image:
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


def files_to_replace(folder: Path, runs: list[Run]) -> list[Path]:
    """All that `save` will write or remove."""
    numbers = [number for number, run in enumerate(runs, 1) if run.config.task != "t2i"]
    names = ["scores.jsonl", "references.jsonl", "sheet.png", *map(_captions_name, numbers)]
    return [folder / name for name in names] + _earlier_captions(folder)


def save(folder: Path, results: list[Result], records: list[dict]) -> None:
    references = [photo.captions for photo in results[0].photos]
    tables = {"scores.jsonl": records, "references.jsonl": _rows(results[0], references)}
    for number, result in enumerate(results, 1):
        if result.captions:
            tables[_captions_name(number)] = _rows(result, result.captions)

    for path in _earlier_captions(folder):
        path.unlink()
    for name, rows in tables.items():
        write_records(folder / name, rows)
        mark(folder / name)
    write_image(folder / "sheet.png", sheet(results))
    mark(folder / "sheet.png")
    note(f"wrote the scores, the captions and sheet.png to {folder}")


def _rows(result: Result, captions: list[list[str]]) -> list[dict]:
    pairs = zip(result.photos, captions, strict=True)
    return [{"image": photo.name, "captions": texts} for photo, texts in pairs]


def _captions_name(number: int) -> str:
    return f"captions-{number}.jsonl"


def _earlier_captions(folder: Path) -> list[Path]:
    """An earlier comparison may have had more runs."""
    names = sorted(path.name for path in folder.resolve().glob("*.jsonl"))
    return [folder / name for name in names if _CAPTIONS_FILE.fullmatch(name)]
