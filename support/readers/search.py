"""A photo's name in a caption file -> its file on disk, and never another photo's."""

import filecmp
import os
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path, PureWindowsPath

from support.console import InputError, note
from support.photos import has_photo_suffix
from support.readers.folders import files_under, without_our_pictures
from support.readers.records import Photo
from support.readers.splits import split_mentioned, strictest
from support.readers.text import composed

_NAMED = 10  # missing photos that the note names
_Index = dict[str, list[Path]]  # the end of a path -> the places that end so


@dataclass
class _Match:
    photo: Photo
    place: Path | None  # under the root
    folders: int  # how many folders at the end of the name the place shares
    exact: bool = False
    ambiguous: bool = False


def locate(photos: list[Photo], root: Path, split: str = "") -> list[Photo]:
    """Find each photo's file: at its name under `root`, or else the one below that ends most alike.

    Between files of one name, the folder of the photo's split decides, or that of `split`.
    """
    missing = {photo.name for photo in photos if not os.path.isfile(root / photo.name)}
    taken = {Path(photo.name) for photo in photos if photo.name not in missing}
    index = _index_files(root, taken) if missing else {}
    choose = cache(partial(_choose_place, root, index))  # many photos may ask the same
    matches = []
    for photo in photos:
        if photo.name not in missing:
            matches.append(_Match(photo, Path(photo.name), photo.name.count("/"), exact=True))
            continue
        end = next(filter(index.get, endings(folded(photo.name))), "")
        place = choose(end, photo.name.rpartition("/")[2], photo.split or split) if end else None
        folders = end.count("/") if place else 0
        matches.append(_Match(photo, place, folders, ambiguous=bool(end and not place)))
    _drop_strays(matches)
    _settle_claims(matches)
    _report(matches, root)
    return _one_photo_a_file(matches, root)


def folded(name: str) -> str:
    """A path as file systems that ignore case compare it."""
    return composed(name).casefold()


def endings(name: str) -> list[str]:
    """A path and its endings, longest first: a/b/c.jpg, b/c.jpg, c.jpg."""
    parts = name.split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]


def _without_suffix(name: str) -> str:
    return os.path.splitext(name)[0] if has_photo_suffix(name) else name


def _index_files(root: Path, taken: set[Path]) -> _Index:
    index = defaultdict(list)
    for place in without_our_pictures(root, files_under(root)):
        name = folded(place.as_posix())
        for spelling in {name, _without_suffix(name)}:
            # A file that has its own row answers to its whole path only.
            for end in [spelling] if place in taken else endings(spelling):
                index[end].append(place)
    return dict(index)


def _choose_place(root: Path, index: _Index, end: str, name: str, split: str) -> Path | None:
    """Of the places with this end, the one that fits best. None if different files fit alike."""
    places = [place for place in index[end] if place.name == name] or index[end]
    if len(places) == 1:
        return places[0]
    places = [place for place in places if _in_folder_of(split, place)] or places
    place = min(places, key=lambda place: len(place.parts))
    return place if all(_is_copy(root / place, root / other) for other in places) else None


def _in_folder_of(split: str, place: Path) -> bool:
    return bool(split) and split_mentioned(place.parts[:-1]) == split


def _is_copy(first: Path, second: Path) -> bool:
    are_files = first.is_file() and second.is_file()
    return first == second or (are_files and filecmp.cmp(first, second, shallow=False))


def _drop_strays(matches: list[_Match]) -> None:
    """Where the names' folders are real, july/1.jpg is no stand-in for a missing june/1.jpg."""
    folders = [match.photo.name.rpartition("/")[0] for match in matches]
    deepest: dict[str, int] = defaultdict(int)
    for match, folder in zip(matches, folders, strict=True):
        deepest[folder] = max(deepest[folder], match.folders)
    paths_hold = any(match.exact and match.folders for match in matches)
    for match, folder in zip(matches, folders, strict=True):
        is_local = bool(folder) and not PureWindowsPath(folder).anchor and ":" not in folder
        if match.folders < deepest[folder] or (paths_hold and is_local and not match.folders):
            match.place = None


def _settle_claims(matches: list[_Match]) -> None:
    """A file that different names lead to goes to the one that fits best, or to none."""

    def fit(match: _Match) -> tuple[int, bool, bool]:
        whole = match.folders == match.photo.name.count("/")
        return match.folders, whole, _in_folder_of(match.photo.split, match.place or Path())

    for claims in (claims for claims in _by_place(matches).values() if len(claims) > 1):
        best = max(map(fit, claims))
        names = {_without_suffix(folded(each.photo.name)) for each in claims if fit(each) == best}
        for match in claims:
            match.ambiguous = len(names) > 1
            if match.ambiguous or fit(match) < best:
                match.place = None


def _by_place(matches: list[_Match]) -> dict[Path, list[_Match]]:
    claims = defaultdict(list)
    for match in matches:
        if match.place:
            claims[match.place].append(match)
    return claims


def _report(matches: list[_Match], root: Path) -> None:
    unplaced = [match for match in matches if not match.place]
    lost = [match.photo.name + (" (ambiguous)" if match.ambiguous else "") for match in unplaced]
    if len(lost) == len(matches):
        cause = f"none of the photos, such as {lost[0]}, is here"
        raise InputError(f"{root}: {cause}; name their folder with --images")
    if lost:
        names = ", ".join(lost[:_NAMED]) + (" ..." if len(lost) > _NAMED else "")
        note(f"{len(lost)} photos not found under {root}, skipped: {names}")
    # Bare names for photos in a folder are the custom. A path that led elsewhere is worth a look.
    moved = [each for each in matches if each.place and not each.exact and "/" in each.photo.name]
    if moved:
        example = f"{moved[0].photo.name} as {moved[0].place}"
        note(f"{len(moved)} photos found by name under {root}, such as {example}")


def _one_photo_a_file(matches: list[_Match], root: Path) -> list[Photo]:
    photos = []
    torn = []
    for place, claims in _by_place(matches).items():
        captions = [text for match in claims for text in match.photo.captions]
        splits = sorted({match.photo.split for match in claims} - {""})
        split = strictest(splits or [""])
        photo = replace(claims[0].photo, path=root / place, captions=captions, split=split)
        photo.name = composed(photo.name)
        photos.append(photo)
        if len(splits) > 1:
            torn.append(photo.name)
    if torn:
        note(f"{len(torn)} photos, such as {torn[0]}, are in several splits: kept out of training")
    return photos
