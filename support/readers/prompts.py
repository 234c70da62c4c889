"""What `sample.py --text-file` names -> the prompts, each with the name of its painting."""

import re
from collections import Counter
from itertools import chain, count
from pathlib import Path

from support.console import InputError
from support.photos import has_photo_suffix
from support.readers.layouts import gather, read_captions
from support.readers.records import Photo, find_columns, read_record
from support.readers.tables import DELIMITERS, TITLE_LINES
from support.readers.text import folded, numbered_lines, read_text

_JSON = re.compile(r"""\s*(\{\s*($|["'])|\[\s*($|[\[{"]))""")
_ROW_WITH_ID = re.compile(r"\s*\S*\d[,;|][^\s\d]|.*\S *\t+ *\S")  # "17,a dog", or cells and tabs


def read_prompts(path: Path) -> dict[Path, Photo]:
    """Each painting's file name, relative to the output folder, and its line."""
    photos = _read_either(path)
    uses = Counter(folded(Path(photo.name).stem) for photo in photos)
    taken = {stem for stem in uses if uses[stem] == 1}
    paintings = {}
    for photo in photos:
        stem = Path(photo.name).stem
        if not stem:
            raise InputError(f"{path}: {photo.name!r} is no name for a painting")
        if uses[folded(stem)] > 1:  # cats/1.jpg becomes cats-1.png
            stem = f"{Path(photo.name).parent.name}-{stem}".lstrip(".-") or "1"
            numbered = (f"{stem}-{number}" if number > 1 else stem for number in count(1))
            stem = next(each for each in numbered if folded(each) not in taken)
            taken.add(folded(stem))
        paintings[Path(f"{stem}.png")] = photo
    return paintings


def _read_either(path: Path) -> list[Photo]:
    """A text file with a prompt on each line, or else any caption file or dataset."""
    if path.is_file() and path.suffix.lower() in (".txt", ""):
        lines = numbered_lines(path, read_text(path))
        if not any(_is_of_caption_file(line) for _, line in lines[: TITLE_LINES + 1]):
            rows = (
                read_record({"image": f"{number:04}", "captions": [line]}, where, line)
                for number, (where, line) in enumerate(lines, 1)
            )
            return gather(path, chain.from_iterable(rows))
    try:
        return read_captions(path)
    except InputError as error:
        raise InputError(f"{error}; a plain list is a .txt with only a prompt a line") from None


def _is_of_caption_file(line: str) -> bool:
    """Whether a line is JSON, a header or a table's row: a broken file must not be painted."""
    cells = [cell.strip() for cell in re.split(f"[{DELIMITERS}]", line)]
    columns = find_columns(tuple(cells))
    is_header = columns.captions and (columns.image or " " not in "".join(cells))
    names_photo = any(map(has_photo_suffix, re.split(rf"[{DELIMITERS}\s#:\"']", line)))
    return bool(is_header or names_photo or _JSON.match(line) or _ROW_WITH_ID.match(line))
