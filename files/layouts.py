"""A caption file or a dataset's folder -> each photo that it names, once, with all its captions."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from functools import wraps
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import ParamSpec

from console import InputError, failing_as, note
from files.captions import numbered_lines, read_rows
from files.folders import caption_files, files_under, find_sidecars
from files.photos import has_photo_suffix
from files.records import Photo, Rows, cleaned
from files.remarks import Remark, summarise
from files.splits import split_of_caption_file, standard_split
from files.text import read_text

Arguments = ParamSpec("Arguments")


def read_captions(path: Path, keep_empty: bool = False) -> list[Photo]:
    """Every photo that a caption file or a dataset's folder names, each under a name of its own."""
    photos = read_photos(path, keep_empty)
    sources = defaultdict(set)
    for photo in photos:
        sources[photo.name].add(photo.source)
    merged: dict[str, Photo] = {}
    for photo in photos:
        name = photo.name
        if len(sources[name]) > 1:  # train.csv and test.csv both have a 0.png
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
        earlier = next((photo for photo in by_name[row.name] if same_split(photo, row)), None)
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


def same_split(first: Photo, second: Photo) -> bool:
    """A table may give a photo's split on one of its rows only."""
    splits = {standard_split(first.split), standard_split(second.split)}
    return len(splits - {""}) <= 1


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
    names: dict[str, str] = {}  # most photos have five rows, and paths are slow to make
    with failing_as(f"{file}: not a caption file, or a broken one ({{cause}})"):
        for row in read_rows(file):
            if isinstance(row, Photo):
                if row.name not in names:
                    names[row.name] = full_name(home, row.name)
                row.name = names[row.name]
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
    for place in places:
        if not has_photo_suffix(place.name):
            continue
        if place not in sidecars:
            yield Remark(str(folder / place), "skipped, there is no .txt beside it")
        elif sharers[sidecars[place]] > 1:
            yield Remark(str(folder / place), "skipped, another photo has the same .txt")
        else:
            file = folder / sidecars[place]
            name = unicodedata.normalize("NFC", place.as_posix())
            lines = numbered_lines(file, read_text(file)) or [(str(file), "")]
            for where, line in lines:
                yield from cleaned(Photo(name, [line], source=source), where)


def photos_only(reader: Callable[Arguments, Rows]) -> Callable[Arguments, Iterator[Photo]]:
    """A reader that prints its remarks, for use on its own."""

    @wraps(reader)
    def read(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Iterator[Photo]:
        rows = list(reader(*args, **kwargs))
        summarise(row for row in rows if isinstance(row, Remark))
        return (row for row in rows if isinstance(row, Photo))

    return read
