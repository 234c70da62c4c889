"""What `--data` names -> photos on disk, in the splits that the dataset itself declares."""

import filecmp
import os
from dataclasses import replace
from pathlib import Path

from support.console import InputError, note
from support.readers import splits
from support.readers.folders import dataset_files, files_under, is_photo
from support.readers.layouts import read_photos
from support.readers.matching import Match, by_path, match_paths
from support.readers.records import Photo
from support.readers.splits import SPLITS, strictest
from support.readers.text import composed, read_text

_TEXT_ARCHIVES = ("annotations", "flickr8k_text")  # how COCO's and Flickr8k's folders begin
_NAMED = 10  # missing photos that the note names


def read_dataset(path: Path, images: str = "") -> list[Photo]:
    """The photos that a caption file or a folder names, looked for there or under `images`."""
    photos, home = read_photos(path, images)
    root = Path(images) if images else _photo_folder(path if path.is_dir() else path.parent)
    split = "" if path.is_dir() else splits.split_of_caption_file(Path(path.name))
    photos = _one_photo_a_file(_locate(photos, root, split), root)
    is_from_data_py = all(photo.split and os.path.isabs(photo.name) for photo in photos)
    if not is_from_data_py:  # whose splits are final, wherever its output is saved
        photos = _in_flickr_lists(photos, home)
    if not any(photo.split for photo in photos):
        named = splits.splits_by_path([os.path.abspath(photo.path) for photo in photos])
        named = named or splits.splits_by_path([photo.name for photo in photos])
        for photo, split in zip(photos, named, strict=False):
            photo.split = split
        if named:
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


def _locate(photos: list[Photo], root: Path, split: str) -> list[Match]:
    """Each photo's file: at its name under `root`, or else the one below that ends most alike."""

    def is_copy(first: str, second: str) -> bool:
        files = (root / first, root / second)
        return all(map(Path.is_file, files)) and filecmp.cmp(*files, shallow=False)

    known = {photo.name for photo in photos if os.path.isfile(root / photo.name)}
    if any(photo.name not in known for photo in photos):
        known |= {place.as_posix() for place in dataset_files(root)}
    matches = match_paths(photos, sorted(known), split, is_copy)

    lost = [each.photo.name + " (ambiguous)" * each.ambiguous for each in matches if not each.path]
    if len(lost) == len(matches):
        cause = f"none of the photos, such as {lost[0]}, is here"
        raise InputError(f"{root}: {cause}; name their folder with --images")
    if lost:
        names = ", ".join(lost[:_NAMED]) + (" ..." if len(lost) > _NAMED else "")
        note(f"{len(lost)} photos not found under {root}, skipped: {names}")
    return matches


def _one_photo_a_file(matches: list[Match], root: Path) -> list[Photo]:
    photos = []
    torn = []
    for place, claims in by_path(matches).items():
        captions = [text for match in claims for text in match.photo.captions]
        its_splits = sorted({match.photo.split for match in claims} - {""})
        split = strictest(its_splits)
        first = claims[0].photo
        name = composed(first.name)
        photos.append(replace(first, name=name, path=root / place, captions=captions, split=split))
        if len(its_splits) > 1:
            torn.append(name)
    if torn:
        note(f"{len(torn)} photos, such as {torn[0]}, are in several splits: kept out of training")
    return photos


def _in_flickr_lists(photos: list[Photo], folder: Path) -> list[Photo]:
    """Where Flickr8k's lists of file names are, they say which photos count, and in which split."""
    listed: dict[str, str] = {}
    for file in folder.glob("Flickr_8k.*Images.txt"):
        split = splits.standard_split(file.stem.removeprefix("Flickr_8k.").removesuffix("Images"))
        for name in read_text(file).split():
            listed[name] = strictest([split, listed.get(name, "")])
    if not listed:
        return photos
    for photo in photos:
        photo.split = listed.get(photo.path.name, "")
    if unlisted := sum(not photo.split for photo in photos):
        note(f"{unlisted} photos are in none of the Flickr_8k.*Images.txt lists, skipped")
    return [photo for photo in photos if photo.split]
