"""What `--data` names -> photos on disk, in the splits that the dataset itself declares."""

import os
from dataclasses import replace
from pathlib import Path

from console import InputError, note
from files.layouts import read_photos
from files.records import Photo
from files.search import locate
from files.splits import SPLITS, flickr_lists, split_of_caption_file, splits_by_path, standard_split

Dataset = dict[str, list[Photo]]  # the photos of each split


def dataset_folder(path: Path) -> Path:
    return path if path.is_dir() else path.parent


def find_dataset(path: Path, images: str = "") -> list[Photo]:
    """The photos that a caption file or a folder names, looked for there or under `images`."""
    root = dataset_folder(path)
    if root.name == "annotations":  # COCO keeps its photos beside that folder
        root = root.parent
    split = "" if path.is_dir() else split_of_caption_file(Path(path.name))
    return locate(read_photos(path), Path(images) if images else root, split)


def declared_splits(photos: list[Photo], folder: Path) -> Dataset:
    """Sort photos by the dataset's lists, else its split column or files, else their paths."""
    listed = flickr_lists(folder)
    if listed:
        unlisted = sum(photo.path.name not in listed for photo in photos)
        if unlisted:
            note(f"{unlisted} photos are in none of the Flickr_8k.*Images.txt lists, skipped")
        photos = [photo for photo in photos if photo.path.name in listed]
        splits = [listed[photo.path.name] for photo in photos]
    else:
        splits = [standard_split(photo.split) for photo in photos]
    if not any(splits):
        by_path = splits_by_path([os.path.abspath(photo.path) for photo in photos])
        by_path = by_path or splits_by_path([photo.name for photo in photos])
        if by_path:
            note(f"{folder}: the photos' paths name their splits")
            splits = by_path

    dataset: Dataset = {split: [] for split in SPLITS}
    for photo, split in zip(photos, splits, strict=True):
        if split and split not in SPLITS:
            known = ", ".join(SPLITS)
            raise InputError(f"{folder}: {photo.name} is in split {split!r}, not one of {known}")
        dataset[split or "train"].append(photo)
    return dataset


def join_datasets(datasets: list[Dataset], limit: int | None) -> Dataset:
    """Up to `limit` photos of each split of each dataset. A file that they share comes once.

    It goes to the strictest split that any of them puts it in, whatever the limit.
    """
    if len(datasets) == 1:
        return {split: photos[:limit] for split, photos in datasets[0].items()}
    entries = [photo for dataset in datasets for photos in dataset.values() for photo in photos]
    real = {photo.path: photo.path.resolve() for photo in entries}
    split_of = {}
    for split in SPLITS:  # the stricter ones come later, and overwrite
        for dataset in datasets:
            split_of.update({real[photo.path]: split for photo in dataset[split]})
    if len(split_of) < len(entries):
        repeats = len(entries) - len(split_of)
        note(f"{repeats} photos are in several datasets: taken once, and held out if any does so")

    joined: Dataset = {}
    for split in SPLITS:
        by_file: dict[Path, Photo] = {}
        for dataset in datasets:
            photos = [photo for photo in dataset[split] if split_of[real[photo.path]] == split]
            for photo in photos[:limit]:
                first = by_file.setdefault(real[photo.path], replace(photo))
                known = set(first.captions)
                first.captions = first.captions + [t for t in photo.captions if t not in known]
        joined[split] = list(by_file.values())
    return joined
