"""A run's dataset.json: each photo's split, and digests of its file and of its captions.

By it a run resumes on the very photos that it began on, and is scored on its own splits.
"""

import hashlib
import json
from collections.abc import Iterator
from pathlib import Path

from support.cache import DIGEST_LENGTH, digest
from support.console import InputError, failing_as
from support.copies import Dataset
from support.readers.records import Photo
from support.readers.splits import SPLITS, strictest
from support.writes import write

Record = dict[str, dict[str, str]]  # a photo's name -> its _PARTS
_FILE = "dataset.json"
_PARTS = ("picture", "captions", "split")
_AGAIN = " (again)"  # two datasets may both have a photo of one name


def _record(dataset: Dataset) -> Record:
    record: Record = {}
    for split, photos in dataset.items():
        for photo in photos:
            name = photo.name
            while name in record:
                name += _AGAIN
            captions = hashlib.sha256(json.dumps(photo.captions).encode()).hexdigest()
            record[name] = {
                "split": split,
                "picture": digest(photo.path),
                "captions": captions[:DIGEST_LENGTH],
            }
    return record


def write_record(folder: Path, dataset: Dataset) -> None:
    write(folder / _FILE, json.dumps(_record(dataset)).encode())


def read_record(folder: Path) -> Record:
    """Empty if the run has none, as an export does not."""
    path = folder / _FILE
    if not path.exists():
        return {}
    with failing_as(f"{path}: damaged ({{cause}})"):
        entries = json.loads(path.read_bytes()).items()
        return {name: {part: entry[part] for part in _PARTS} for name, entry in entries}


def as_recorded(record: Record, dataset: Dataset) -> tuple[Dataset, Dataset]:
    """The photos that the record knows, in its splits and its order, and the other photos.

    A photo is known by its bytes. Only a dataset that now declares another split overrules it.
    """
    declared = {photo.split for photos in dataset.values() for photo in photos}
    known: Dataset = {split: [] for split in SPLITS}
    others: Dataset = {split: [] for split in SPLITS}
    found = sorted(_look_up(record, dataset), key=lambda entry: entry[0])
    for _, recorded, split, photo in found:
        if not recorded:
            others[split].append(photo)
            continue
        was_held_out = recorded not in declared and recorded == strictest([recorded, photo.split])
        holds = photo.split in ("", recorded) or was_held_out
        known[recorded if holds else split].append(photo)
    return known, others


def _look_up(record: Record, dataset: Dataset) -> Iterator[tuple[int, str, str, Photo]]:
    """For each photo: its place and its split in the record, if any, and its split today."""
    places = {}
    for place, (name, entry) in enumerate(record.items()):
        places[name.replace(_AGAIN, ""), entry["picture"]] = (place, entry["split"])
        places.setdefault(("", entry["picture"]), (place, entry["split"]))  # under any name
    for split, photos in dataset.items():
        for photo in photos:
            picture = digest(photo.path) if record else ""
            found = places.get((photo.name, picture)) or places.get(("", picture))
            place, recorded = found or (len(record), "")
            yield place, recorded, split, photo


def resumed_dataset(folder: Path, dataset: Dataset, is_limited: bool) -> Dataset:
    """A run's vocabulary, visual tokens and batches all follow from the photos that it began on.

    `dataset` is whole. A run that `is_limited` took only some of it.
    """
    record = read_record(folder)
    known, others = as_recorded(record, dataset)
    today = {split: known[split] + others[split] for split in SPLITS}
    if is_limited:
        today = {split: [p for p in known[split] if p.name in record] for split in SPLITS}
    changes = _changes(record, _record(today))
    if changes:
        raise InputError(
            f"{folder}: the dataset has changed since this run began ({'; '.join(changes)}); "
            f"restore it, or fine-tune with --init {folder}"
        )
    return today


def _changes(old: Record, new: Record) -> list[str]:
    changed = {
        "photos added": [name for name in new if name not in old],
        "photos gone": [name for name in old if name not in new],
    }
    both = [name for name in old if name in new]
    for part in _PARTS:
        names = [name for name in both if old[name][part] != new[name][part]]
        changed[f"photos whose {part} changed"] = names
    return [f"{what}: {len(names)}, such as {names[0]}" for what, names in changed.items() if names]
