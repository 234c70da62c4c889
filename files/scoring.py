"""What metrics.py needs of its files: which references go with which photo, and pictures' sizes."""

import warnings
from collections import defaultdict
from pathlib import Path, PurePosixPath

from PIL import Image

from console import InputError, note
from files.layouts import read_captions
from files.photos import find_photos, open_photos
from files.records import Photo

CaptionSets = list[list[str]]  # the captions of each photo


def read_scored(captions: Path, references: Path | None) -> tuple[CaptionSets, CaptionSets | None]:
    """The captions to score, and the references of the same photos in the same order."""
    photos = read_captions(captions, keep_empty=True)  # a system that says nothing scores 0
    if references is None:
        return [photo.captions for photo in photos], None

    matches = match(photos, read_captions(references))
    if not matches:
        raise InputError(
            f"{references}: no references for any photo of {captions}, such as {photos[0].name}"
        )
    unmatched = [photo for photo in photos if photo.name not in matches]
    if unmatched:
        count = sum(len(photo.captions) for photo in unmatched)
        note(
            f"{count} captions of {len(unmatched)} photos, such as {unmatched[0].name}, "
            "had no references that were clearly theirs: left out"
        )
    matched = [photo for photo in photos if photo.name in matches]
    ours = [photo.captions for photo in matched]
    theirs = [matches[photo.name].captions for photo in matched]
    return ours, theirs


def match(photos: list[Photo], references: list[Photo]) -> dict[str, Photo]:
    """Each photo's reference, by the photo's name. Where there is doubt, a photo gets none.

    Two files seldom start their paths at the same folder, so paths are compared from the end:
    "photos/june/a.jpg" is "june/a.jpg" rather than "july/a.jpg". COCO's results give a number.
    """
    known = defaultdict(list)
    for reference in references:
        for key in {reference.id, PurePosixPath(reference.name).stem, *endings(reference.name)}:
            known[key].append(reference)

    claims = defaultdict(list)  # a reference's name -> (how well it fits, a photo's name)
    for photo in photos:
        shared = next((ending for ending in endings(photo.name) if ending in known), None)
        if shared is None:
            continue
        candidates = [each for each in known[shared] if each.name == shared] or known[shared]
        if len(candidates) == 1:
            fit = (len(shared), shared == photo.name)
            claims[candidates[0].name].append((fit, photo.name))

    # If only "july/a.jpg" has references, "june/a.jpg" claims them too. The better fit wins.
    matches = {}
    for reference in references:
        claimed = claims[reference.name]
        best = max((fit for fit, _ in claimed), default=None)
        winners = [name for fit, name in claimed if fit == best]
        if len(winners) == 1:
            matches[winners[0]] = reference
    return matches


def endings(name: str) -> list[str]:
    """A path and its endings, longest first: a/b/c.jpg, b/c.jpg, c.jpg."""
    parts = name.split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]


def picture_sides(folder: Path) -> dict[Path, int]:
    """The shorter side of each picture in a folder, from its header: no pixels are decoded."""
    sides = {}
    for path in find_photos(folder):
        try:
            with warnings.catch_warnings(action="ignore"), Image.open(path) as image:
                sides[path] = min(image.size)
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
            list(open_photos([path]))  # which fails as well, and tells the user why
    return sides
