"""One photo in several places: copies of its file, or several datasets that name it.

All of them share a split, or a model would be scored on a photo that it has trained on.
"""

from collections import Counter
from dataclasses import replace
from pathlib import Path

from support.cache import digest
from support.console import note
from support.readers.records import Photo
from support.readers.splits import SPLITS

Dataset = dict[str, list[Photo]]  # the photos of each split


def _contents(photos: list[Photo]) -> dict[Path, object]:
    """For each file, something that only its copies share. Most are told apart by their size."""
    sizes = {photo.path: photo.path.stat().st_size for photo in photos}
    counts = Counter(sizes.values())
    return {path: digest(path) if counts[size] > 1 else size for path, size in sizes.items()}


def split_names(photos: list[Photo]) -> dict[Path, str]:
    """The name by which each photo is held out: its file's, and among copies the shortest.

    Where most file names repeat, as in cats/1.jpg and dogs/1.jpg, the folder counts too.
    """
    counts = Counter(photo.path.name for photo in photos)
    repeating = sum(count for count in counts.values() if count > 1)
    by_file_name = repeating <= len(photos) / 2
    names = {photo.path: photo.path.name if by_file_name else photo.name for photo in photos}
    contents = _contents(photos)
    shortest: dict[object, str] = {}
    for path in sorted(names, key=lambda path: (len(names[path]), names[path])):
        shortest.setdefault(contents[path], names[path])
    return {path: shortest[contents[path]] for path in names}


def join_datasets(datasets: list[Dataset], limit: int) -> Dataset:
    """Up to `limit` photos of each split of each dataset. A file that they share comes once.

    A photo and its copies go to the strictest split that any of them is in, whatever the limit.
    """
    placed = [(split, photo) for each in datasets for split in SPLITS for photo in each[split]]
    contents = _contents([photo for _, photo in placed])
    by_strictness = sorted(placed, key=lambda pair: SPLITS.index(pair[0]))
    split_of = {contents[photo.path]: split for split, photo in by_strictness}  # the last stays
    moved = sum(split != split_of[contents[photo.path]] for split, photo in placed)
    if moved:
        note(f"{moved} photos are held out, since the same picture is elsewhere")

    joined: Dataset = {}
    for split in SPLITS:
        by_file: dict[Path, Photo] = {}
        for dataset in datasets:
            photos = [photo for source in reversed(SPLITS) for photo in dataset[source]]
            photos = [photo for photo in photos if split_of[contents[photo.path]] == split]
            for photo in photos[: limit or None]:
                first = by_file.setdefault(photo.path.resolve(), replace(photo))
                known = set(first.captions)
                first.captions = first.captions + [t for t in photo.captions if t not in known]
        joined[split] = list(by_file.values())
    return joined
