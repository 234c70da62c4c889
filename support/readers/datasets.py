"""What `--data` names -> photos on disk, in the splits that the dataset itself declares."""

import os
from pathlib import Path

from support.console import InputError, note
from support.readers.folders import files_under, is_photo
from support.readers.layouts import read_photos
from support.readers.records import Photo
from support.readers.search import locate
from support.readers.splits import (
    SPLITS,
    split_of_caption_file,
    splits_by_path,
    standard_split,
    strictest,
)
from support.readers.text import read_text

_TEXT_ARCHIVES = ("annotations", "flickr8k_text")  # how COCO's and Flickr8k's folders begin


def read_dataset(path: Path, images: str = "") -> list[Photo]:
    """The photos that a caption file or a folder names, looked for there or under `images`."""
    photos, home = read_photos(path)
    root = Path(images) if images else _photo_folder(path if path.is_dir() else path.parent)
    split = "" if path.is_dir() else split_of_caption_file(Path(path.name))
    photos = locate(photos, root, split)
    is_from_data_py = all(photo.split and os.path.isabs(photo.name) for photo in photos)
    if not is_from_data_py:  # whose splits are final, wherever its output is saved
        photos = _in_flickr_lists(photos, home)
    if not any(photo.split for photo in photos):
        splits = splits_by_path([os.path.abspath(photo.path) for photo in photos])
        splits = splits or splits_by_path([photo.name for photo in photos])
        for photo, split in zip(photos, splits, strict=False):
            photo.split = split
        if splits:
            note(f"{path}: the photos' paths name their splits")
    for photo in photos:
        if photo.split not in ("", *SPLITS):
            known = ", ".join(SPLITS)
            raise InputError(f"{path}: {photo.name} is in split {photo.split!r}, not in {known}")
    return photos


def _photo_folder(folder: Path) -> Path:
    """Captions that come in an archive of their own unpack beside the photos' folders."""
    name = os.path.basename(os.path.abspath(folder)).lower()
    is_archive = name.startswith(_TEXT_ARCHIVES) and not any(map(is_photo, files_under(folder)))
    if is_archive or name == "annotations":  # which may hold masks, and those are pictures too
        return _photo_folder(Path(os.path.normpath(folder / "..")))
    return folder


def _in_flickr_lists(photos: list[Photo], folder: Path) -> list[Photo]:
    """Where Flickr8k's lists of file names are, they say which photos count, and in which split."""
    listed: dict[str, str] = {}
    for file in folder.glob("Flickr_8k.*Images.txt"):
        split = standard_split(file.name.removeprefix("Flickr_8k.").removesuffix("Images.txt"))
        for name in read_text(file).split():
            listed[name] = strictest([split, listed.get(name, split)])
    if not listed:
        return photos
    for photo in photos:
        photo.split = listed.get(photo.path.name, "")
    if unlisted := sum(not photo.split for photo in photos):
        note(f"{unlisted} photos are in none of the Flickr_8k.*Images.txt lists, skipped")
    return [photo for photo in photos if photo.split]
