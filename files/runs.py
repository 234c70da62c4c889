"""Guards on a run's folder: one training at a time, and the same photos when it goes on."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from console import InputError, failing_as, note
from files.cache import DIGEST_LENGTH, digest
from files.datasets import Dataset
from files.writes import write

RECORD = "dataset.json"
_PARTS = ("picture", "captions", "split")


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """The system holds the lock, so a killed training leaves none behind."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(folder / ".lock").acquire(blocking=False)
    except Timeout:
        message = f"{folder}: another training is writing here; name another --out"
        raise InputError(message) from None
    with held:
        yield


def fingerprint(dataset: Dataset) -> dict[str, dict[str, str]]:
    """For each photo's name: its split, and digests of its file and of its captions."""
    record: dict[str, dict[str, str]] = {}
    for split, photos in dataset.items():
        for photo in photos:
            name = photo.name
            while name in record:  # two datasets may both have a photo of this name
                name += " (again)"
            captions = hashlib.sha256(json.dumps(photo.captions).encode()).hexdigest()
            record[name] = {
                "split": split,
                "picture": digest(photo.path),
                "captions": captions[:DIGEST_LENGTH],
            }
    return record


def record_dataset(folder: Path, dataset: Dataset) -> None:
    write(folder / RECORD, json.dumps(fingerprint(dataset)).encode())


def read_record(folder: Path) -> dict[str, dict[str, str]] | None:
    path = folder / RECORD
    if not path.exists():
        return None
    with failing_as(f"{path}: damaged ({{cause}})"):
        entries = json.loads(path.read_bytes()).items()
        return {name: {part: entry[part] for part in _PARTS} for name, entry in entries}


def require_same_dataset(folder: Path, dataset: Dataset) -> None:
    """A run's vocabulary, visual tokens and batches all follow from the photos that it began on."""
    record = read_record(folder)
    if record is None:
        note(f"{folder} has no {RECORD}, so a change in its photos or captions would go unseen")
        return
    changes = differences(record, fingerprint(dataset))
    if changes:
        raise InputError(
            f"{folder}: the dataset has changed since this run began ({'; '.join(changes)}); "
            f"restore it, or fine-tune with --init {folder}"
        )


def differences(old: dict[str, dict[str, str]], new: dict[str, dict[str, str]]) -> list[str]:
    changed = {
        "photos added": [name for name in new if name not in old],
        "photos gone": [name for name in old if name not in new],
    }
    both = [name for name in old if name in new]
    for part in _PARTS:
        names = [name for name in both if old[name][part] != new[name][part]]
        changed[f"photos whose {part} changed"] = names
    return [f"{what}: {len(names)}, such as {names[0]}" for what, names in changed.items() if names]
