"""What metrics.py needs of its files: which references go with which photo, and pictures' sizes."""

import re
from collections import defaultdict
from pathlib import Path, PurePosixPath

from PIL import Image

from support.console import InputError, note
from support.photos import decoding
from support.readers.folders import find_photos
from support.readers.layouts import read_captions
from support.readers.records import Photo
from support.readers.search import endings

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

    matches = _without_strays(_match(photos, theirs), photos, theirs)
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
            holds = "references" if _REFERENCE_COLUMN.search(column.lower()) else "results"
            if holds == role and column.lower() not in _INPUT_COLUMNS:
                rival = f'the {role} may as well be in "{column}" ({photo.source})'
                raise InputError(f'{path}: {rival}; keep one of the two, and call it "caption"')


def _match(photos: list[Photo], references: list[Photo]) -> dict[str, Photo]:
    """Each photo's reference, by the photo's name. Where there is doubt, a photo gets none.

    Two files seldom start their paths at the same folder, so paths are compared from the end:
    "photos/june/a.jpg" is "june/a.jpg" rather than "july/a.jpg". COCO's results give a number:
    the id that the references declare, or if no photo has such an id, the stem of a file's name.
    """
    names = {photo.name for photo in photos}
    by_id = {reference.id for reference in references if reference.id in names}
    exact = defaultdict(list)
    known = defaultdict(list)
    for reference in references:
        exact[reference.id if reference.id in by_id else reference.name].append(reference)
        stems = [] if by_id and reference.id else [PurePosixPath(reference.name).stem]
        for key in {*stems, *endings(reference.name)}:
            known[key].append(reference)

    claims = defaultdict(list)  # a reference's name -> (how well it fits, a photo's name)
    for photo in photos:
        shared = next((end for end in endings(photo.name) if end in exact or end in known), "")
        candidates = exact.get(shared) or known.get(shared, [])
        if len(candidates) == 1:
            fit = (len(shared), shared == photo.name)
            claims[candidates[0].name].append((fit, photo.name))

    # If only "july/a.jpg" has references, "june/a.jpg" claims them too. The better fit wins.
    matches = {}
    for reference in references:
        best = max((fit for fit, _ in claims[reference.name]), default=None)
        winners = [name for fit, name in claims[reference.name] if fit == best]
        if len(winners) == 1:
            matches[winners[0]] = reference
    return matches


def _without_strays(
    matches: dict[str, Photo], photos: list[Photo], references: list[Photo]
) -> dict[str, Photo]:
    """Where two files name the same folders, june/a.jpg is not july/a.jpg.

    Two paths may then differ only by the folders at which the two files start.
    """
    folders = {PurePosixPath(photo.name).parent.name for photo in photos}
    if not any(PurePosixPath(reference.name).parent.name in folders for reference in references):
        return matches
    starts = {}  # what is left of the two paths without the end that they share
    agreed = []
    for name, reference in matches.items():
        shared = next((end for end in endings(name) if end in endings(reference.name)), name)
        starts[name] = (name.removesuffix(shared), reference.name.removesuffix(shared))
        if "/" in shared or name == reference.name:
            agreed.append(starts[name])
    start = min(agreed, key=lambda pair: len("".join(pair)), default=None)
    return {name: matches[name] for name, pair in starts.items() if "" in pair or pair == start}


def picture_sides(folder: Path) -> dict[Path, int]:
    """The shorter side of each picture in a folder, from its header: no pixels are decoded."""
    sides = {}
    for path in find_photos(folder):
        try:
            with decoding(path), Image.open(path) as image:
                sides[path] = min(image.size)
        except InputError as error:
            note(f"skipped {error}")
    return sides
