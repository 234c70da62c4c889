"""A caption file or a dataset's folder -> each photo that it names, once, with all its captions."""

from collections import Counter, defaultdict
from functools import lru_cache
from pathlib import Path, PurePosixPath, PureWindowsPath

from support.console import InputError, failing_as, note
from support.readers.captions import read_rows
from support.readers.folders import caption_files, dataset_files, is_photo
from support.readers.records import Photo, Rows
from support.readers.sidecars import find_sidecars, read_sidecars
from support.readers.splits import split_of_caption_file
from support.readers.text import Remark, composed, has_words, summarise


def read_captions(path: Path, keep_empty: bool = False) -> list[Photo]:
    """Every photo that a caption file or a dataset's folder names, each under a name of its own."""
    photos, _ = read_photos(path, keep_empty=keep_empty)
    sources = Counter(name for name, _ in {(composed(each.name), each.source) for each in photos})
    names_recur = max(sources.values()) > 1  # train.csv and test.csv both have a 0.png
    merged: dict[str, Photo] = {}
    for photo in photos:
        photo.name = composed(_full_name(photo.split if names_recur else "", photo.name))
        if merged.setdefault(photo.name, photo) is not photo:
            merged[photo.name].captions += photo.captions
    return list(merged.values())


def read_photos(path: Path, images: str = "", keep_empty: bool = False) -> tuple[list[Photo], Path]:
    """The photos, with a name once for each split that has it, and the caption file's folder."""
    if not path.is_dir():
        return gather(path, _rows_of(path.parent, [Path(path.name)]), keep_empty), path.parent
    places = dataset_files(path)
    photos = list(filter(is_photo, dataset_files(Path(images)) if images else places))
    sidecars = find_sidecars(photos, places)
    if files := caption_files(path, places, sidecars):
        return gather(path, _rows_of(path, files), keep_empty), path / files[0].parent
    return gather(path, read_sidecars(path, photos, sidecars), keep_empty), path


def gather(path: Path, rows: Rows, keep_empty: bool = False) -> list[Photo]:
    """Join each photo's rows, and tell what was skipped or mended."""
    photos = []
    by_name: dict[str, list[Photo]] = defaultdict(list)
    remarks = []
    wordless: list[str] = []
    for row in rows:
        if isinstance(row, Remark):
            remarks.append(row)
            continue
        if not keep_empty:
            wordless += [row.name for text in row.captions if not has_words(text)]
            row.captions = list(filter(has_words, row.captions))
        # A table may give the split on one of a photo's rows only.
        namesakes = by_name[composed(row.name)]
        same = [p for p in namesakes if not row.split or p.split in ("", row.split)]
        if row.captions and same:
            same[0].captions += row.captions
            same[0].split = same[0].split or row.split
        elif row.captions:
            namesakes.append(row)
            photos.append(row)

    if not photos:
        cause = f" ({remarks[-1]})" if remarks else ""
        raise InputError(f"{path}: not a caption file, or no captions in it{cause}")
    summarise(remarks)
    if wordless:
        note(f"{path}: {len(wordless)} captions without words dropped, as of {wordless[0]}")
    return photos


def _rows_of(folder: Path, places: list[Path]) -> Rows:
    """The rows of caption files, with names that start from the dataset's folder."""
    for place in places:
        split = split_of_caption_file(place) if len(places) > 1 else ""
        is_apart = place.parent.name.lower() == "annotations" or ".token" in place.suffixes
        home = "" if is_apart else place.parent.as_posix()  # COCO and Flickr give bare names
        with failing_as(f"{folder / place}: not a caption file, or a broken one ({{cause}})"):
            for row in read_rows(folder / place):
                if isinstance(row, Photo):
                    row.name = _full_name(home, row.name)
                    row.split = row.split or split
                    row.source = f"{place.as_posix()}: {row.source}"
                yield row


@lru_cache  # a photo's rows follow each other, and paths are slow
def _full_name(home: str, name: str) -> str:
    name = name.replace("\\", "/")
    return str(PurePosixPath("" if PureWindowsPath(name).drive else home, name))
