"""Which files in a folder are photos, and which hold their captions."""

import os
import re
from contextlib import suppress
from itertools import pairwise
from pathlib import Path, PurePosixPath

from support.console import InputError, note
from support.photos import OTHER_FORMATS, has_photo_suffix
from support.readers.captions import read_rows
from support.readers.records import Photo
from support.readers.sidecars import Sidecars
from support.readers.splits import split_of_caption_file
from support.writes import is_ours

# What to look for, best first. A pattern that starts with / starts at the folder's top.
_BEFORE_SIDECARS = (
    ("/dataset_*.json",),
    ("/annotations/captions_*.json", "/captions_*.json"),
    ("/flickr8k.token.txt", "/*.token"),
    ("/captions.*", "/metadata.*", "/results.csv"),
    ("/*/metadata.*",),
    ("/*.csv", "/*.tsv", "/*.jsonl", "/*.json"),
    ("metadata.*",),
)
_AFTER_SIDECARS = (
    ("captions.*",),
    ("captions_*.json", "flickr8k.token.txt", "*.token"),
    ("*.csv", "*.tsv", "*.jsonl", "*.json"),
)
_SUFFIXES = (".csv", ".tsv", ".jsonl", ".json", ".txt", ".token")
# Hugging Face's descriptions, COCO's other tasks, which take gigabytes to parse, and its results.
_NO_CAPTIONS = re.compile(
    r"(dataset_(infos?|dict)|(instances|person_keypoints)_.*|(panoptic|stuff)_\w+\d{4}"
    r"|captions_\w+_results)\.json"
)
_EVALUATE_FILE = re.compile(r"(captions-\d+|scores)\.jsonl")
_SAMPLE_COLUMNS = re.compile(rb'"confidence":\s*\[|image\W+captions\W+confidence\b')
_COCO_YEAR = re.compile(r"(?:train|val)(2014|2017)")


def files_under(folder: Path) -> list[Path]:
    """Every file that is not hidden, by its place in the folder, sorted."""
    places = []
    for at, folders, names in os.walk(folder, followlinks=True):
        above = Path(at).relative_to(folder)
        places += [above / name for name in names if not name.startswith(".")]
        visible = [name for name in folders if not name.startswith(".")]
        folders[:] = [name for name in visible if not _leads_back(Path(at, name))]
    return sorted(places)


def _leads_back(folder: Path) -> bool:
    """Whether this is a link to a folder that it lies in, which a walk would never leave."""
    return folder.is_symlink() and folder.resolve() in map(Path.resolve, folder.absolute().parents)


def is_photo(place: Path) -> bool:
    return has_photo_suffix(place.name) or place.suffix.lower() in OTHER_FORMATS


def dataset_files(folder: Path) -> list[Path]:
    """Its files, without the pictures that our commands drew."""
    places = files_under(folder)
    return [place for place in places if not (is_photo(place) and is_ours(folder / place))]


def find_photos(path: Path, or_ours: bool = False) -> list[Path]:
    """The photos in and under a folder. Anything but a folder is taken to be a photo.

    The pictures that our commands drew are no photos. With `or_ours`, a folder of them is read.
    """
    if not path.is_dir():
        return [path]
    pictures = [path / place for place in files_under(path) if is_photo(place)]
    photos = [picture for picture in pictures if not is_ours(picture)]
    ours = len(pictures) - len(photos)
    if not pictures:
        raise InputError(f"{path}: no photos in this folder")
    if not photos and or_ours:
        return pictures
    if not photos:
        raise InputError(f"{path}: no photos, only pictures that we wrote; name their files")
    if or_ours and ours > len(photos):
        readings = f"the {ours} pictures that we wrote, or the {len(photos)} others"
        raise InputError(f"{path}: this may mean {readings}, such as {photos[0]}; move those away")
    if ours:
        note(f"{path}: {ours} pictures that we wrote are passed over")
    return photos


def caption_files(folder: Path, places: list[Path], sidecars: Sidecars) -> list[Path]:
    """A dataset's caption files, one for each split or folder, or none if sidecars stand in."""
    candidates = _candidates(folder, places, sidecars)
    stems = {place.stem.lower() for place in places if is_photo(place)}
    are_beside = any(texts[0].parent == photo.parent for photo, texts in sidecars.items())
    ours: set[Path] = set()
    ranks = _BEFORE_SIDECARS if are_beside else _BEFORE_SIDECARS + _AFTER_SIDECARS
    for patterns in ranks:
        found: set[Path] = set()
        for pattern in patterns:
            named = {place for place in candidates if _matches(place, pattern)}
            candidates -= named
            ours |= {place for place in named if _is_our_output(folder / place)}
            named -= ours
            has_rival = found or sidecars  # without one it is read, and any fault of it is told
            if not has_rival or any(_lists_photos(folder / place, stems) for place in named):
                found |= named
            elif named:
                note(f"{folder / min(named)}: passed over, as no photo's caption can be read in it")
        if found:
            if _is_metadata(min(found)):  # Hugging Face's count at any depth, in a split's folder
                found |= set(filter(split_of_caption_file, filter(_is_metadata, candidates)))
            _require_one_dataset(folder, sorted(found))
            return sorted(found)
    if sidecars:
        return []
    if ours:
        cause = "this is our own output, and the folder has no other captions"
        raise InputError(f"{folder / min(ours)}: {cause}; to use it all the same, name the file")
    raise InputError(
        f"{folder}: no caption file here, and no .txt for the photos (here or under --images); "
        "a table such as captions.csv needs the columns image and caption"
    )


def _candidates(folder: Path, places: list[Path], sidecars: Sidecars) -> set[Path]:
    """Beside p1.png and p1.txt, p1.json is about that photo. But captions.txt is no sidecar."""
    own = {text.with_suffix("") for texts in sidecars.values() for text in texts}
    texts = [place for place in places if place.suffix.lower() in _SUFFIXES]
    texts = [place for place in texts if not _NO_CAPTIONS.fullmatch(place.name.lower())]
    texts = [p for p in texts if p.stem.lower() == "captions" or p.with_suffix("") not in own]
    # A shell makes the file empty that a command's output is about to go to.
    return {p for p in texts if not (folder / p).is_file() or (folder / p).stat().st_size}


def _matches(place: Path, pattern: str) -> bool:
    return PurePosixPath("/", place.as_posix().lower()).match(pattern)


def _is_our_output(file: Path) -> bool:
    """What sample.py and evaluate.py write. The first is known even if renamed or corrected."""
    if _EVALUATE_FILE.fullmatch(file.name) or is_ours(file):
        return True
    return file.is_file() and _SAMPLE_COLUMNS.search(file.read_bytes()) is not None


def _lists_photos(file: Path, stems: set[str]) -> bool:
    """Statistics and settings do not. A file called captions.* does, or its fault is told."""
    with suppress(Exception):
        names = (row.name for row in read_rows(file) if isinstance(row, Photo))
        if any(has_photo_suffix(name) or Path(name).name.lower() in stems for name in names):
            return True
    return file.stem.lower() == "captions"


def _is_metadata(place: Path) -> bool:
    return place.stem.lower() == "metadata"


def _require_one_dataset(folder: Path, found: list[Path]) -> None:
    """Several files are one dataset if each has its split, or as metadata a folder of its own."""
    are_parts = all(map(_is_metadata, found)) or all(map(split_of_caption_file, found))
    for first, second in pairwise(found):
        rivals = f"{folder}: several caption files ({first}, {second})"
        if len(set(_COCO_YEAR.findall(f"{first} {second}"))) > 1:
            cause = "COCO 2017 trains on the photos that 2014 holds out"
            raise InputError(f"{rivals}, and {cause}; move one year's files away")
        if not are_parts or first.with_suffix("") == second.with_suffix(""):
            raise InputError(f"{rivals}; name one, or move one away")
