"""Which files in a dataset's folder hold its captions."""

import os
from collections import defaultdict
from fnmatch import fnmatchcase
from pathlib import Path

from console import InputError, note
from files.photos import has_photo_suffix
from files.splits import split_of_caption_file

# What to look for, in this order and in any case.
CAPTION_FILES = (
    *("dataset_*.json", "annotations/captions_*.json", "captions_*.json"),
    *("Flickr8k.token.txt", "*.token", "captions.*", "metadata.*", "results.csv", "*/metadata.*"),
    *("*.csv", "*.tsv", "*.jsonl", "*.json"),
)
NESTED_FILES = ("metadata.*", "captions.*", "*.csv", "*.tsv", "*.jsonl")  # then, at any depth
TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl")
SIDECAR_SUFFIXES = (".txt", ".caption")
TEXT_SUFFIXES = (*TABLE_SUFFIXES, ".json", ".txt", ".token")
HUB_DESCRIPTIONS = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json")  # no captions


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
    if not folder.is_symlink():
        return False
    return folder.resolve() in [above.resolve() for above in folder.absolute().parents]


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
    described = {text.with_suffix("") for text in sidecars.values()}
    candidates = []
    for place in places:
        if place.suffix.lower() not in TEXT_SUFFIXES or place.name in HUB_DESCRIPTIONS:
            continue
        # Beside p1.png and p1.txt, p1.json is about that photo. But captions.txt is no sidecar.
        if place.with_suffix("") not in described or place.stem.lower() == "captions":
            candidates.append(place)

    searches = [(pattern, pattern.count("/") + 1) for pattern in CAPTION_FILES]
    searches += [(pattern, 0) for pattern in (NESTED_FILES[:1] if sidecars else NESTED_FILES)]
    for pattern, depth in searches:
        found = [place for place in candidates if matches(place, pattern, depth)]
        if found:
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


def matches(place: Path, pattern: str, depth: int) -> bool:
    """A pattern is for the whole place at its depth, or with depth 0 for the name alone."""
    if depth == 0:
        return fnmatchcase(place.name.lower(), pattern)
    return len(place.parts) == depth and fnmatchcase(place.as_posix().lower(), pattern.lower())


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
        by_folder = defaultdict(list)
        for place in found:
            by_folder[place.parent].append(place)
        rivals = max(by_folder.values(), key=len)
    elif all(map(split_of_caption_file, found)):
        return
    if len(rivals) > 1:
        raise InputError(f"{folder}: several caption files ({rivals[0]}, {rivals[1]}); name one")


def note_unread_splits(folder: Path, found: list[Path], candidates: list[Path]) -> None:
    beside = [place for place in candidates if place.parent == found[0].parent]
    tables = [place for place in beside if place.suffix.lower() in TABLE_SUFFIXES]
    unread = [place for place in tables if place not in found and split_of_caption_file(place)]
    if unread:
        note(f"{folder}: {found[0]} is read, and not {unread[0]}; give all splits one format")
