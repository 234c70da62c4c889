"""Which files in a folder are photos, and which hold their captions."""

import os
from contextlib import suppress
from pathlib import Path, PurePosixPath
from statistics import mode

from support.console import InputError, note

from support.photos import OTHER_FORMATS, has_photo_suffix
from support.readers.captions import read_rows
from support.readers.records import Photo
from support.readers.splits import split_of_caption_file

# What to look for, in this order and in any case.
CAPTION_FILES = (
    *("dataset_*.json", "annotations/captions_*.json", "captions_*.json"),
    *("Flickr8k.token.txt", "*.token", "captions.*", "metadata.*", "results.csv", "*/metadata.*"),
    *("*.csv", "*.tsv", "*.jsonl", "*.json"),
)
NESTED_FILES = ("metadata.*", "captions.*", "*.csv", "*.tsv", "*.jsonl", "*.json")  # at any depth
TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl")
SIDECAR_SUFFIXES = (".txt", ".caption")
TEXT_SUFFIXES = (*TABLE_SUFFIXES, ".json", ".txt", ".token")
HUB_FILES = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json")  # no captions


def files_under(folder: Path) -> list[Path]:
    """Every file that is not hidden, by its place in the folder, sorted."""
    places = []
    for at, folders, names in os.walk(folder, followlinks=True):
        above = Path(at).relative_to(folder)
        places += [above / name for name in names if not name.startswith(".")]
        visible = [name for name in folders if not name.startswith(".")]
        folders[:] = [name for name in visible if not leads_back(Path(at, name))]
    return sorted(places)


def leads_back(folder: Path) -> bool:
    """Whether this is a link to a folder that it lies in, which a walk would never leave."""
    return folder.is_symlink() and folder.resolve() in map(Path.resolve, folder.absolute().parents)


def find_photos(path: Path) -> list[Path]:
    """The photos in and under a folder, by name. Anything but a folder is taken to be a photo."""
    if not path.is_dir():
        return [path]
    found = [path / place for place in files_under(path) if is_photo(place)]
    if not found:
        raise InputError(f"{path}: no photos in this folder")
    return found


def is_photo(place: Path) -> bool:
    return has_photo_suffix(place.name) or place.suffix.lower() in OTHER_FORMATS


def find_sidecars(places: list[Path]) -> dict[Path, Path]:
    """The text file beside each photo that has one: p1.txt or p1.png.txt for p1.png."""
    texts = {}
    for place in places:
        if place.suffix.lower() in SIDECAR_SUFFIXES:
            texts[place.parent, place.stem.lower()] = place
    sidecars = {}
    for photo in places if texts else []:
        if has_photo_suffix(photo.name):
            text = texts.get((photo.parent, photo.name.lower()))
            text = text or texts.get((photo.parent, photo.stem.lower()))
            if text:
                sidecars[photo] = text
    return sidecars


def caption_files(folder: Path) -> list[Path]:
    """A dataset's caption file, or one for each split or folder. None if it has only sidecars."""
    places = files_under(folder)
    sidecars = find_sidecars(places)
    own = {text.with_suffix("") for text in sidecars.values()}
    texts = [p for p in places if p.suffix.lower() in TEXT_SUFFIXES and p.name not in HUB_FILES]
    # Beside p1.png and p1.txt, p1.json is about that photo. But captions.txt is no sidecar.
    candidates = [p for p in texts if p.stem.lower() == "captions" or p.with_suffix("") not in own]
    stems = {place.stem.lower() for place in places if is_photo(place)}

    patterns = [f"/{pattern.lower()}" for pattern in CAPTION_FILES]  # from the folder's top
    patterns += NESTED_FILES[:1] if sidecars else NESTED_FILES
    for pattern in patterns:
        found = [p for p in candidates if PurePosixPath("/", p.as_posix().lower()).match(pattern)]
        if found and sidecars and not any(lists_photos(folder / p, stems) for p in found):
            note(f"{folder / found[0]}: passed over, as no photo's caption can be read from it")
            candidates = sorted(set(candidates) - set(found))
        elif found:
            found = with_other_splits(found, candidates)
            check_unambiguous(folder, found)
            note_unread_splits(folder, found, candidates)
            return [folder / place for place in found]
    if sidecars:
        return []
    raise InputError(
        f"{folder}: no caption file here, and no .txt beside the photos; a table such as "
        "captions.csv needs the columns image and caption"
    )


def lists_photos(file: Path, stems: set[str]) -> bool:
    """Statistics and settings do not. A file called captions.* does, or its fault is told."""
    with suppress(Exception):
        names = (row.name for row in read_rows(file) if isinstance(row, Photo))
        if any(has_photo_suffix(name) or Path(name).name.lower() in stems for name in names):
            return True
    return file.stem.lower() == "captions"


def is_metadata(place: Path) -> bool:
    return place.stem.lower() == "metadata"


def with_other_splits(found: list[Path], candidates: list[Path]) -> list[Path]:
    """Hugging Face's metadata files count at any depth, in folders that name a split."""
    if not is_metadata(found[0]):
        return found
    others = [place for place in candidates if is_metadata(place) and split_of_caption_file(place)]
    return sorted({*found, *others})


def check_unambiguous(folder: Path, found: list[Path]) -> None:
    """Several files are one dataset if each has its split, or as metadata a folder of its own."""
    rivals = found
    if all(map(is_metadata, found)):
        fullest = mode(place.parent for place in found)
        rivals = [place for place in found if place.parent == fullest]
    elif all(map(split_of_caption_file, found)):
        return
    if len(rivals) > 1:
        raise InputError(f"{folder}: several caption files ({rivals[0]}, {rivals[1]}); name one")


def note_unread_splits(folder: Path, found: list[Path], candidates: list[Path]) -> None:
    beside = [place for place in set(candidates) - set(found) if place.parent == found[0].parent]
    tables = [place for place in beside if place.suffix.lower() in TABLE_SUFFIXES]
    unread = sorted(filter(split_of_caption_file, tables))
    if unread:
        note(f"{folder}: {found[0]} is read, and not {unread[0]}; give all splits one format")
