"""What a run's record of its dataset says about the photos that are there today."""

from pathlib import Path

from data import Dataset, Photo
from files.cache import digest
from files.runs import read_record
from run_folder import read_config


def as_recorded(folder: Path, dataset: Dataset) -> Dataset:
    """A photo that the hash placed stays in the split, and the order, that the run knew it in."""
    record = read_record(folder) or {}
    order = {name: index for index, name in enumerate(record)}
    kept: Dataset = {split: [] for split in dataset}
    for split, photos in dataset.items():
        for photo in photos:
            was = record.get(photo.name, {"split": split})
            has_moved = was["split"] != split and not photo.split
            goes_back = has_moved and was["picture"] == digest(photo.path)
            kept[was["split"] if goes_back else split].append(photo)
    if kept == dataset:
        return dataset
    return {
        split: sorted(photos, key=lambda photo: order.get(photo.name, len(order)))
        for split, photos in kept.items()
    }


def trained_on(folder: Path, photos: list[Photo]) -> int | None:
    """How many of these pictures, under any name, the run or those that it was tuned from trained
    on, as far as their records go. None if it has no record."""
    pictures: set[str] = set()
    lineage: list[Path] = []
    while folder not in lineage and (record := read_record(folder)):
        lineage.append(folder)
        pictures |= {entry["picture"] for entry in record.values() if entry["split"] == "train"}
        folder = Path(read_config(folder).init or folder)
    return sum(digest(photo.path) in pictures for photo in photos) if lineage else None
