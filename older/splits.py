"""A run of format 1 or 2 goes on with the splits that it began with."""

import json
from pathlib import Path

from files.datasets import Dataset
from files.runs import RECORD
from run_folder import reading


def as_recorded(folder: Path, dataset: Dataset) -> Dataset:
    """Release 0.2 split differently if a few photos shared a file name. Its record has the rest."""
    path = folder / RECORD
    photos = {photo.name: photo for split in dataset.values() for photo in split}
    if not path.exists() or len(photos) < sum(map(len, dataset.values())):
        return dataset
    with reading(path):
        splits = {name: entry["split"] for name, entry in json.loads(path.read_bytes()).items()}
    if splits.keys() != photos.keys() or any(photo.split for photo in photos.values()):
        return dataset
    return {split: [photos[name] for name in splits if splits[name] == split] for split in dataset}
