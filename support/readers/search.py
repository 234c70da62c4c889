"""A photo's name in a caption file -> its file on disk, and never another photo's."""

import filecmp
import os
import unicodedata
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path, PureWindowsPath

from support.console import InputError, note

from support.photos import has_photo_suffix
from support.readers.folders import files_under
from support.readers.records import Photo
from support.readers.splits import split_mentioned, standard_split, strictest

NAMED = 10  # missing photos that the note names
Index = dict[str, list[Path]]  # the end of a path -> the places that end so


@dataclass
class Match:
    photo: Photo
    place: Path | None  # under the root
    folders: int  # how many folders at the end of the name the place shares
    exact: bool = False
    ambiguous: bool = False


def locate(photos: list[Photo], root: Path, split: str = "") -> list[Photo]:
    """Find each photo's file: at its name under `root`, or else the one below that ends most alike.

    Between files of one name, the folder of the photo's split decides, or that of `split`.
    """
    there = [os.path.isfile(root / photo.name) for photo in photos]
    taken = {Path(photo.name) for photo, exact in zip(photos, there, strict=True) if exact}
    index = {} if all(there) else index_files(root, taken)
    choose = cache(partial(choose_place, root, index))  # many photos may ask the same
    matches = []
    for photo, exact in zip(photos, there, strict=True):
        if exact:
            matches.append(Match(photo, Path(photo.name), photo.name.count("/"), exact=True))
            continue
        end = next(filter(index.get, endings(folded(photo.name))), None)
        name = photo.name.rpartition("/")[2]
        place = choose(end, name, standard_split(photo.split) or split) if end else None
        folders = end.count("/") if end and place else 0
        matches.append(Match(photo, place, folders, ambiguous=bool(end and not place)))
    drop_strays(matches)
    settle_claims(matches)
    report(matches, root)
    return one_photo_a_file(matches, root)


def folded(name: str) -> str:
    """A path as file systems that ignore case compare it."""
    return unicodedata.normalize("NFC", name).casefold()


def without_suffix(name: str) -> str:
    return os.path.splitext(name)[0] if has_photo_suffix(name) else name


def endings(name: str) -> list[str]:
    """A path and its endings, longest first: a/b/c.jpg, b/c.jpg, c.jpg."""
    parts = name.split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]


def index_files(root: Path, taken: set[Path]) -> Index:
    index = defaultdict(list)
    for place in files_under(root):
        name = folded(place.as_posix())
        for spelling in {name, without_suffix(name)}:
            # A file that has its own row answers to its whole path only.
            for end in [spelling] if place in taken else endings(spelling):
                index[end].append(place)
    return dict(index)


def choose_place(root: Path, index: Index, end: str, name: str, split: str) -> Path | None:
    """Of the places with this end, the one that fits best. None if different files fit alike."""
    places = index[end]
    if len(places) > 1:
        places = [place for place in places if place.name == name] or places
        places = [place for place in places if in_folder_of(split, place)] or places
    place = min(places, key=lambda place: len(place.parts))
    others = (other for other in places if other != place)
    return place if all(is_copy(root / place, root / other) for other in others) else None


def in_folder_of(split: str, place: Path) -> bool:
    return bool(split) and split_mentioned(place.parts[:-1]) == split


def is_copy(first: Path, second: Path) -> bool:
    return first.is_file() and second.is_file() and filecmp.cmp(first, second, shallow=False)


def drop_strays(matches: list[Match]) -> None:
    """Where the names' folders are real, july/1.jpg is no stand-in for a missing june/1.jpg."""
    deepest: dict[str, int] = defaultdict(int)
    for match in matches:
        folder = match.photo.name.rpartition("/")[0]
        deepest[folder] = max(deepest[folder], match.folders)
    paths_hold = any(match.exact and match.folders for match in matches)
    for match in matches:
        if match.exact:
            continue
        folder = match.photo.name.rpartition("/")[0]
        is_local = bool(folder) and not PureWindowsPath(folder).anchor and ":" not in folder
        if match.folders < deepest[folder] or (paths_hold and is_local and not match.folders):
            match.place = None


def settle_claims(matches: list[Match]) -> None:
    """A file that different names lead to goes to the one that fits best, or to none."""

    def fit(match: Match) -> tuple[int, bool, bool]:
        whole = match.folders == match.photo.name.count("/")
        split = standard_split(match.photo.split)
        return match.folders, whole, in_folder_of(split, match.place or Path())

    for claims in by_place(matches).values():
        if len(claims) == 1:
            continue
        best = max(map(fit, claims))
        losers = [match for match in claims if fit(match) < best]
        winners = [match for match in claims if fit(match) == best]
        if len({without_suffix(folded(match.photo.name)) for match in winners}) > 1:
            losers = claims
            for match in winners:
                match.ambiguous = True
        for match in losers:
            match.place = None


def by_place(matches: list[Match]) -> dict[Path, list[Match]]:
    claims = defaultdict(list)
    for match in matches:
        if match.place:
            claims[match.place].append(match)
    return claims


def report(matches: list[Match], root: Path) -> None:
    unplaced = [match for match in matches if not match.place]
    lost = [match.photo.name + (" (ambiguous)" if match.ambiguous else "") for match in unplaced]
    if len(lost) == len(matches):
        example = f", such as {lost[0]}," if lost else ""
        raise InputError(
            f"{root}: none of the photos{example} is here; name their folder with --images"
        )
    if lost:
        names = ", ".join(lost[:NAMED]) + (" ..." if len(lost) > NAMED else "")
        note(f"{len(lost)} photos not found under {root}, skipped: {names}")

    # Bare names for photos in a folder are the custom. Any other guess is worth a look.
    some_exact = any(match.exact for match in matches)
    guessed = [match for match in matches if match.place and not match.exact]
    guessed = [match for match in guessed if some_exact or "/" in match.photo.name]
    if guessed:
        example = f"{guessed[0].photo.name} as {guessed[0].place}"
        note(f"{len(guessed)} photos found by name under {root}, such as {example}")


def one_photo_a_file(matches: list[Match], root: Path) -> list[Photo]:
    photos = []
    torn = []
    for place, claims in by_place(matches).items():
        photo = replace(claims[0].photo, path=root / place)
        if len(claims) > 1:
            photo.captions = [text for match in claims for text in match.photo.captions]
            splits = sorted({standard_split(match.photo.split) for match in claims} - {""})
            photo.split = strictest(splits or [""])
            if len(splits) > 1:
                torn.append(photo.name)
        photos.append(photo)
    if torn:
        note(f"{len(torn)} photos, such as {torn[0]}, are in several splits: kept out of training")
    return photos
