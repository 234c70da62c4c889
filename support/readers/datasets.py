"""What `--data` names -> photos on disk, in the splits that the dataset itself declares."""

import os
from pathlib import Path

from support.console import InputError, note

from support.readers.layouts import read_photos
from support.readers.records import Photo
from support.readers.search import locate
from support.readers.splits import (
    SPLITS,
    flickr_lists,
    split_of_caption_file,
    splits_by_path,
    standard_split,
)


def dataset_folder(path: Path) -> Path:
    return path if path.is_dir() else path.parent


def read_dataset(path: Path, images: str = "") -> list[Photo]:
    """The photos that a caption file or a folder names, looked for there or under `images`."""
    root = dataset_folder(path)
    if root.name == "annotations":  # COCO keeps its photos beside that folder
        root = root.parent
    split = "" if path.is_dir() else split_of_caption_file(Path(path.name))
    photos = locate(read_photos(path), Path(images) if images else root, split)
    return declared_splits(photos, dataset_folder(path))


def declared_splits(photos: list[Photo], folder: Path) -> list[Photo]:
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

    for photo, split in zip(photos, splits, strict=True):
        if split and split not in SPLITS:
            known = ", ".join(SPLITS)
            raise InputError(f"{folder}: {photo.name} is in split {split!r}, not one of {known}")
        photo.split = split
    return photos
