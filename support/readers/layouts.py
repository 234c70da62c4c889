"""A caption file or a dataset's folder -> each photo that it names, once, with all its captions."""

import re
import unicodedata
from collections import Counter, defaultdict
from functools import cache, partial
from pathlib import Path, PurePosixPath, PureWindowsPath

from support.console import InputError, failing_as, note

from support.photos import OTHER_FORMATS
from support.readers.captions import numbered_lines, read_rows
from support.readers.folders import caption_files, files_under, find_sidecars, is_photo
from support.readers.records import Photo, Rows, read_record
from support.readers.remarks import Remark, summarise
from support.readers.splits import split_of_caption_file, standard_split
from support.readers.text import read_text


def read_captions(path: Path, keep_empty: bool = False) -> list[Photo]:
    """Every photo that a caption file or a dataset's folder names, each under a name of its own."""
    photos = read_photos(path, keep_empty)
    sources = Counter(name for name, _ in {(photo.name, photo.source) for photo in photos})
    merged: dict[str, Photo] = {}
    for photo in photos:
        name = photo.name
        if sources[name] > 1:  # train.csv and test.csv both have a 0.png
            name = f"{photo.split}/{name}"
        if name in merged:
            merged[name].captions += photo.captions
        else:
            photo.name = name
            merged[name] = photo
    return list(merged.values())


def read_photos(path: Path, keep_empty: bool = False) -> list[Photo]:
    """The same, but a name comes once for each split that has it: these may be different files."""
    photos = []
    by_name: dict[str, list[Photo]] = defaultdict(list)
    remarks = []
    wordless = []
    for row in all_rows(path):
        if isinstance(row, Remark):
            remarks.append(row)
            continue
        captions = [text for text in row.captions if keep_empty or re.search(r"\w", text)]
        wordless += [row.name] * (len(row.captions) - len(captions))
        if not captions:
            continue
        split = standard_split(row.split)  # a table may give it on one of a photo's rows only
        same = (p for p in by_name[row.name] if not split or standard_split(p.split) in ("", split))
        earlier = next(same, None)
        if earlier:
            earlier.captions += captions
            earlier.split = earlier.split or row.split
        else:
            row.captions = captions
            by_name[row.name].append(row)
            photos.append(row)

    if not photos and remarks:
        raise InputError(f"{path}: not a caption file, or no captions in it ({remarks[-1]})")
    if not photos:
        raise InputError(f"{path}: no captions in this file")
    summarise(remarks)
    if wordless:
        note(f"{path}: {len(wordless)} captions without words dropped, as of {wordless[0]}")
    return photos


def all_rows(path: Path) -> Rows:
    if not path.is_dir():
        yield from rows_in_place(path, Path(path.name), split="")
        return
    files = caption_files(path)
    if not files:
        yield from read_sidecars(path)
    for file in files:
        place = file.relative_to(path)
        split = split_of_caption_file(place) if len(files) > 1 else ""
        yield from rows_in_place(file, place, split)


def rows_in_place(file: Path, place: Path, split: str) -> Rows:
    """A file's rows, with names that start from the dataset's folder."""
    home = "" if place.parent.name.lower() == "annotations" else place.parent.as_posix()
    from_home = cache(partial(full_name, home))  # most photos have five rows, and paths are slow
    with failing_as(f"{file}: not a caption file, or a broken one ({{cause}})"):
        for row in read_rows(file):
            if isinstance(row, Photo):
                row.name = from_home(row.name)
                row.split = row.split.strip() or split
                row.source = f"{place.as_posix()}: {row.source}"
            yield row


def full_name(home: str, name: str) -> str:
    name = name.strip().replace("\\", "/")
    if home != "." and PureWindowsPath(name).drive:
        home = ""
    return unicodedata.normalize("NFC", str(PurePosixPath(home, name)))


def read_sidecars(folder: Path) -> Rows:
    """A text file beside each photo, with a caption on each line."""
    places = files_under(folder)
    sidecars = find_sidecars(places)
    sharers = Counter(sidecars.values())
    source = f"{folder.resolve().name}: captions in a text file beside each photo, one a line"
    for place in filter(is_photo, places):
        if place.suffix.lower() in OTHER_FORMATS and place not in sidecars:
            yield Remark(str(folder / place), "skipped, it cannot be read; convert it to JPEG")
        elif place not in sidecars:
            yield Remark(str(folder / place), "skipped, there is no .txt beside it")
        elif sharers[sidecars[place]] > 1:
            yield Remark(str(folder / place), "skipped, another photo has the same .txt")
        else:
            file = folder / sidecars[place]
            name = unicodedata.normalize("NFC", place.as_posix())
            lines = numbered_lines(file, read_text(file)) or [(str(file), "")]
            for where, line in lines:
                yield from read_record({"image": name, "captions": [line]}, where, line, source)
