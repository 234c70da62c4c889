"""Captions in a text file for each photo: beside it, or in a folder of such files."""

import re
from collections import Counter, defaultdict
from pathlib import Path

from support.console import InputError
from support.photos import OTHER_FORMATS, has_photo_suffix
from support.readers.records import Photo, Rows, read_record
from support.readers.text import Remark, numbered_lines, read_text

Sidecars = dict[Path, list[Path]]  # the text files of each photo

_NUMBER = re.compile(r"-?\d[\d.e-]*")
_BOX_NUMBERS = 4  # a detector's label is a box, with at most one word for its class
# What an image generator saves after its prompt. A person's caption may begin like the last four.
_SURE_SETTING = (
    r'\{\s*"|(?:negative(?:[ _]?prompt)?|sampler(?:_name)?|scheduler|model hash)\s*[:=]'
    r"|(?:steps|seed|cfg(?:[ _]?scale)?)\s*[:=]\s*-?\d"
)
_ANY_SETTING = rf"{_SURE_SETTING}|(?:model|size|width|height)\s*[:=]"
_PROMPT_LABEL = re.compile(r"\s*(?:parameters:?\s)?\s*(?:(?:positive|prompt|[ _])+[:=])?", re.I)


def find_sidecars(places: list[Path]) -> Sidecars:
    """The text files named after each photo: those beside the photos, or if none is, any others."""
    texts = defaultdict(list)
    for place in places:
        if place.suffix.lower() in (".txt", ".caption"):
            texts[place.stem.lower()].append(place)
    photos = [place for place in places if has_photo_suffix(place.name)]
    photo_folders = {name for photo in photos for name in photo.parts[:-1]}
    beside = defaultdict(list)
    apart = defaultdict(list)
    for photo in photos:
        for text in texts[photo.name.lower()] + texts[photo.stem.lower()]:
            if text.parent == photo.parent:
                beside[photo].append(text)
            elif photo_folders.intersection(text.parts) <= set(photo.parts):
                apart[photo].append(text)  # text/june/1.txt is not about images/july/1.png
    return dict(beside or apart)


def read_sidecars(folder: Path, photos: list[Path], sidecars: Sidecars) -> Rows:
    """Where any photo has both, only .caption files count: the custom is to keep tags in .txt."""
    suffixes = [{text.suffix.lower() for text in texts} for texts in sidecars.values()]
    has_tags = any(len(each) > 1 for each in suffixes)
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
    lines = [(where, line) for where, line in numbered_lines(file, text) if not _is_box(line)]
    if _first_line_like(_SURE_SETTING, text) < len(text):
        end = _first_line_like(_ANY_SETTING, text)
        prompt = _PROMPT_LABEL.sub("", text[:end], count=1)
        if not prompt.strip():
            raise InputError(f"{file}: this holds a program's settings, and no caption above them")
        yield Remark(str(file), "an image generator's settings removed", text[end:])
        lines = [(str(file), prompt)]
    for where, line in lines:
        yield from read_record({"image": photo.as_posix(), "captions": [line]}, where, line, source)


def _first_line_like(pattern: str, text: str) -> int:
    """Where the first line that begins so starts, or else the text's length."""
    found = re.search(rf"^[ \t]*(?:{pattern})", text, re.IGNORECASE | re.MULTILINE)
    return found.start() if found else len(text)


def _is_box(line: str) -> bool:
    cells = line.replace(",", " ").split()
    numbers = sum(_NUMBER.fullmatch(cell) is not None for cell in cells)
    return numbers >= max(_BOX_NUMBERS, len(cells) - 1)
