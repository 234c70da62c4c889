"""Which of the known paths a photo's name means: its file on disk, or its references.

Two lists seldom start their paths at the same folder, so paths are compared from the end:
"photos/june/a.jpg" is "june/a.jpg" rather than "july/a.jpg". Where there is doubt, it is neither.
"""

import operator
import os
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import PureWindowsPath

from support.console import note
from support.photos import has_photo_suffix
from support.readers.records import Photo
from support.readers.splits import split_mentioned
from support.readers.text import folded


@dataclass
class Match:
    photo: Photo
    path: str  # "" if there is none
    end: str  # what the name and the path share
    ambiguous: bool = False

    def changes_folder(self) -> bool:
        return "/" in self.photo.name and "/" in self.path and "/" not in self.end


def match_paths(
    photos: list[Photo],
    known: list[str],
    split: str = "",
    is_copy: Callable[[str, str], bool] = operator.eq,
) -> list[Match]:
    """Between paths that fit alike, the folder of the photo's split decides, or that of `split`."""
    named = {photo.name for photo in photos}.intersection(known)
    by_end = defaultdict(list)
    for path in known:
        for spelling in {folded(path), _without_suffix(folded(path))}:
            for end in [spelling] if path in named else _endings(spelling):
                by_end[end].append(path)  # a path that has its own row answers only to all of it

    @cache  # many photos may ask the same
    def choose(end: str, file_name: str, split: str) -> str:
        paths = [path for path in by_end[end] if os.path.basename(path) == file_name] or by_end[end]
        paths = [path for path in paths if _in_folder_of(split, path)] or paths
        first, *others = sorted(paths, key=len)
        return first if all(is_copy(first, other) for other in others) else ""

    matches = []
    for photo in photos:
        end = next(filter(by_end.get, _endings(folded(photo.name))), "")
        path = photo.name if photo.name in named else ""
        if end and not path:
            path = choose(end, os.path.basename(photo.name), photo.split or split)
        matches.append(Match(photo, path, end, ambiguous=bool(end and not path)))
    _drop_strays(matches)
    _settle_claims(matches)
    # Bare names are the custom, but a name whose folders led elsewhere is worth a look.
    if moved := [match for match in matches if match.changes_folder()]:
        example = f"{moved[0].photo.name} as {moved[0].path}"
        note(f"{len(moved)} photos found by name in another folder, such as {example}")
    return matches


def _endings(name: str) -> list[str]:
    """A path and its endings, longest first: a/b/c.jpg, b/c.jpg, c.jpg."""
    parts = name.split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]


def _without_suffix(name: str) -> str:
    return os.path.splitext(name)[0] if has_photo_suffix(name) else name


def _in_folder_of(split: str, path: str) -> bool:
    return bool(split) and split_mentioned(path.split("/")[:-1]) == split


def _drop_strays(matches: list[Match]) -> None:
    """A shared folder shows where the names start. From there on, all of a name must be shared.

    If D:/june/1.jpg is june/1.jpg, they start at D:/, and so D:/june/2.jpg is not july/2.jpg.
    """

    def start(match: Match) -> PureWindowsPath:
        name = folded(match.photo.name)
        return PureWindowsPath(name.removesuffix(match.end) or PureWindowsPath(name).anchor)

    starts = {start(match) for match in matches if match.path and "/" in match.end}
    for match in matches:
        if starts and not starts.isdisjoint(start(match).parents):
            match.path = ""


def _settle_claims(matches: list[Match]) -> None:
    """A path that different names lead to goes to the one that fits best, or to none."""

    def fit(match: Match) -> tuple[int, bool, bool]:
        is_whole = match.end == folded(match.photo.name)
        return match.end.count("/"), is_whole, _in_folder_of(match.photo.split, match.path)

    for claims in (claims for claims in by_path(matches).values() if len(claims) > 1):
        best = max(map(fit, claims))
        names = {_without_suffix(folded(each.photo.name)) for each in claims if fit(each) == best}
        for match in claims:
            match.ambiguous = len(names) > 1
            if match.ambiguous or fit(match) < best:
                match.path = ""


def by_path(matches: list[Match]) -> dict[str, list[Match]]:
    claims = defaultdict(list)
    for match in matches:
        if match.path:
            claims[match.path].append(match)
    return claims
