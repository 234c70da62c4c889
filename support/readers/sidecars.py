"""Captions in a text file for each photo: beside it, or in a folder of such files."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path

from support.console import InputError
from support.photos import OTHER_FORMATS, has_photo_suffix
from support.readers.records import GENERATOR_SETTINGS, Photo, Rows, read_record
from support.readers.text import Remark, folded, numbered_lines, read_text

Sidecars = dict[Path, list[Path]]  # the text files of each photo

_BOX = re.compile(r"\s*(\S+[\s,]+)?(-?\d[\d.e-]*+[\s,]*+){4,}")  # a detector's class and corners
_SETTING = re.compile(  # in the other forms that image generators save
    r'^\s*(\{\s*"|parameters:?\s*$|(positive|negative|(\w+tive[ _]?)?prompt|sampler\w*) *[:=]'
    r"|(steps|seed|cfg([ _]scale)?|size|width) *[:=]\s*-?\d)",
    re.IGNORECASE | re.MULTILINE,
)


def find_sidecars(photos: list[Path], places: list[Path]) -> Sidecars:
    """The text files named after each photo: those beside the photos, or if none is, any others."""
    photos = [place for place in photos if has_photo_suffix(place.name)]
    texts = [place for place in places if place.suffix.lower() in (".txt", ".caption")]
    if beside := _namesakes(photos, texts, lambda place: place.parent):
        return beside
    # text/june/1.txt is not about images/july/1.png: folders that both trees have must agree.
    common = {name for text in texts for name in text.parts[:-1]}
    common &= {name for photo in photos for name in photo.parts[:-1]}
    return _namesakes(photos, texts, lambda place: frozenset(common.intersection(place.parts)))


def _namesakes(photos: list[Path], texts: list[Path], home: Callable[[Path], object]) -> Sidecars:
    named = defaultdict(list)
    for text in texts:
        named[home(text), folded(text.stem)].append(text)
    sidecars: Sidecars = defaultdict(list)
    for photo in photos:
        for name in (photo.name, photo.stem):
            sidecars[photo] += named[home(photo), folded(name)]
    return {photo: own for photo, own in sidecars.items() if own}


def read_sidecars(folder: Path, photos: list[Path], sidecars: Sidecars) -> Rows:
    """Where any photo has both, only .caption files count: the custom is to keep tags in .txt."""
    suffixes = [{text.suffix.lower() for text in texts} for texts in sidecars.values()]
    has_tags = {".txt", ".caption"} in suffixes
    suffix = ".caption" if has_tags else ".txt"
    source = f"{folder.resolve().name}: captions in a text file for each photo, one a line"
    source += "; not read: *.txt" if has_tags else ""
    sharers = Counter(text for texts in sidecars.values() for text in texts)
    for photo in photos:
        where = str(folder / photo)
        texts = sidecars.get(photo, [])
        texts = [text for text in texts if not has_tags or text.suffix.lower() == suffix]
        own = [folder / text for text in texts if sharers[text] == 1]
        if rows := _agreed_rows(own, photo, source):
            yield from rows
        elif photo.suffix.lower() in OTHER_FORMATS:
            yield Remark(where, "skipped, it cannot be read; convert it to JPEG")
        elif len(own) < len(texts):
            yield Remark(where, f"skipped, another photo has the same {suffix}")
        else:
            yield Remark(where, f"skipped, there is no {suffix} with captions for it")


def _agreed_rows(files: list[Path], photo: Path, source: str) -> list[Photo | Remark]:
    """A photo's rows. Of its text files, all that hold captions must hold the same."""
    readings = {file: list(_read_sidecar(file, photo, source)) for file in files}
    readings = {file: rows for file, rows in readings.items() if rows}
    first = next(iter(readings.values()), [])
    if any(rows != first for rows in readings.values()):
        rivals = " or ".join(map(str, readings))
        raise InputError(f"the captions of {photo} may be in {rivals}; keep one of them")
    return first


def _read_sidecar(file: Path, photo: Path, source: str) -> Rows:
    """A caption on each line. In an image generator's file, the prompt is the one caption."""
    text = read_text(file)
    prompt = GENERATOR_SETTINGS.sub("", text)
    if _SETTING.search(prompt) or (text.strip() and not prompt.strip()):
        raise InputError(f"{file}: may be captions or a program's settings; keep only captions")
    lines = numbered_lines(file, text) if prompt == text else [(str(file), text)]
    for where, line in lines:
        if not _BOX.fullmatch(line):
            record = {"image": photo.as_posix(), "captions": [line]}
            yield from read_record(record, where, line, source)
