"""What metrics.py needs of its files: which references go with which photo, and pictures' sizes."""

import re
from collections import Counter
from pathlib import Path, PurePosixPath

from support.console import InputError, note
from support.photos import shorter_side
from support.readers.folders import find_photos
from support.readers.layouts import read_captions
from support.readers.matching import match_paths
from support.readers.records import PREDICTION_COLUMN, Photo

_CaptionSets = list[list[str]]  # the captions of each photo
_REFERENCE_COLUMN = re.compile(
    r"(?<![a-z])(refs?|gts?|gold|true)(?![a-z])|reference|truth|target|label|human"
)
_INPUT_COLUMNS = ("prompt", "question", "instruction")  # what a captioner was asked


def read_scored(
    captions: Path, references: Path | None
) -> tuple[_CaptionSets, _CaptionSets | None]:
    """The captions to score, and the references of the same photos in the same order."""
    photos = read_captions(captions, keep_empty=True)  # a system that says nothing scores 0
    _require_one_column(captions, photos, "results")
    if references is None:
        return [photo.captions for photo in photos], None
    theirs = read_captions(references)
    _require_one_column(references, theirs, "references")

    matches = _match(photos, theirs)
    matched = [photo for photo in photos if photo.name in matches]
    unmatched = [photo for photo in photos if photo.name not in matches]
    if not matched:
        example = f"such as {photos[0].name}"
        raise InputError(f"{references}: no references for any photo of {captions}, {example}")
    if unmatched:
        count = sum(len(photo.captions) for photo in unmatched)
        which = f"{count} captions of {len(unmatched)} photos, such as {unmatched[0].name},"
        note(f"{which} had no references that were clearly theirs: left out")
    return [each.captions for each in matched], [matches[each.name].captions for each in matched]


def _require_one_column(path: Path, photos: list[Photo], role: str) -> None:
    """Files often hold a system's captions beside people's, and either may be called "caption"."""
    for photo in photos:
        for column in photo.unread:
            name = column.lower()
            is_theirs = _REFERENCE_COLUMN.search(name) and not PREDICTION_COLUMN.search(name)
            if role == ("references" if is_theirs else "results") and name not in _INPUT_COLUMNS:
                rival = f'the {role} may as well be in "{column}" ({photo.source})'
                raise InputError(f'{path}: {rival}; keep one of the two, and call it "caption"')


def _match(photos: list[Photo], references: list[Photo]) -> dict[str, Photo]:
    """Each photo's reference, by the photo's name.

    COCO's results give a number: the id that the references declare, or if no photo has such an
    id, the stem of a file's name.
    """
    ids = Counter(reference.id for reference in references if reference.id != reference.name)
    if any(photo.name in ids for photo in photos):
        return {reference.id: reference for reference in references if ids[reference.id] == 1}
    by_name = {reference.name: reference for reference in references}
    folders = {PurePosixPath(name).parent.name for name in by_name}
    matches = {}
    for match in match_paths(photos, list(by_name)):
        has_its_folder = PurePosixPath(match.photo.name).parent.name in folders
        if match.path and not (has_its_folder and match.changes_folder()):
            matches[match.photo.name] = by_name[match.path]
    return matches


def picture_sides(folder: Path) -> dict[Path, int]:
    """The shorter side of each picture in a folder of photos, or of our paintings."""
    sides = {}
    for path in find_photos(folder, or_ours=True):
        try:
            sides[path] = shorter_side(path)
        except InputError as error:
            note(f"skipped {error}")
    return sides
