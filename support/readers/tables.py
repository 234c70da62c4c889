"""Captions in a table: CSV, or cells parted by semicolons, tabs or bars."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path

from support.console import InputError
from support.photos import has_photo_suffix
from support.readers.records import IMAGE_COLUMNS, Rows, bare, find_columns, read_record
from support.readers.text import Remark, excerpt, has_words

DELIMITERS = ",;\t|"
TITLE_LINES = 20  # lines with text that may stand above the header
_RARE_IN_TEXT = "\t|"  # so that programs which write such tables often never quote
_LONGEST_CELL = 2**31 - 1  # the most that `csv` allows everywhere. Captions have their own limit
_QUOTING_RULE = 'put the whole cell in quotes, and write a quote inside it as ""'


def read_table(path: Path, text: str) -> Rows:
    """The rows under the header, which also tells the delimiter."""
    csv.field_size_limit(_LONGEST_CELL)
    lines = text.split("\n")
    top, delimiter = _find_header(path, lines)
    titles = [line for line in lines[:top] if has_words(line) and not line.startswith("sep=")]
    if titles:
        yield Remark(str(path), f"{len(titles)} lines above the header passed over", titles[0])

    header = _cells_of(lines[top], delimiter)
    columns = find_columns(tuple(header))
    if not columns.captions:  # as in a test split whose captions are secret
        what = "passed over, as its header names no column of captions (caption, text, ...)"
        yield Remark(f"{path}, line {top + 1}", what, lines[top])
        return
    times_named = Counter(map(bare, header))
    for column in (columns.image, *columns.captions):
        if times_named[bare(column)] > 1:
            raise InputError(
                f"{path}, line {top + 1}: the header must name {column!r} once; number further "
                f'captions, as in "caption 2": {excerpt(lines[top])}'
            )

    photo_headings = set(map(bare, IMAGE_COLUMNS))
    for first, last, row in _parse_rows(path, lines, top + 1, delimiter):
        where = f"{path}, line {first + 1}"
        line = lines[first]
        record = dict(zip_longest(header, row[: len(header)]))
        name = record[columns.image] or ""
        if _swallows_rows(row, name, delimiter):
            raise InputError(
                f"{where}: a quote opens in {excerpt(line)} and takes in the rows down to "
                f"line {last + 1}; remove it, or {_QUOTING_RULE}"
            )
        is_header = bare(name) in photo_headings and find_columns(tuple(row)).captions
        if is_header or not any(map(has_words, row)):
            continue  # empty, a Markdown table's rule, or a header again where files were joined
        if any(cell.strip() for cell in row[len(header) :]):
            cause = f"more cells than the header (an unquoted {delimiter!r}?)"
            yield Remark(where, f"skipped, {cause}", line)
            continue
        if not header[-1] and has_words(record[""] or ""):
            yield Remark(where, "a cell in a column without a name is not read", line)
        yield from read_record(record, where, line)


def _parse_rows(
    path: Path, lines: list[str], start: int, delimiter: str
) -> Iterator[tuple[int, int, list[str]]]:
    """From `start` on: the indices of each row's first and last line, and its cells."""
    body = "\n".join(lines[start:])
    reader = csv.reader(
        io.StringIO(body),
        delimiter=delimiter,
        quoting=csv.QUOTE_NONE if _never_quotes(body, delimiter) else csv.QUOTE_MINIMAL,
        skipinitialspace=delimiter != "|",  # Flickr30k has a space after its bars, and no quoting
        strict=True,
    )
    first = start
    try:
        for row in reader:
            yield first, start + reader.line_num - 1, row
            first = start + reader.line_num
    except csv.Error:
        cause = f"unbalanced quotes in {excerpt(lines[first])}"
        raise InputError(f"{path}, line {first + 1}: {cause}; {_QUOTING_RULE}") from None


def _find_header(path: Path, lines: list[str]) -> tuple[int, str]:
    """The index and delimiter of the first line that names photos and captions, or else photos."""
    filled = [index for index, line in enumerate(lines) if has_words(line)] or [0]
    without_captions = []
    for index in filled[: TITLE_LINES + 1]:
        commonest_first = sorted(DELIMITERS, key=lines[index].count, reverse=True)
        for delimiter in commonest_first:
            columns = find_columns(tuple(_cells_of(lines[index], delimiter)))
            if columns.image and columns.captions:
                return index, delimiter
            if columns.image:
                without_captions.append((index, delimiter))
        cells = _cells_of(lines[index], commonest_first[0])
        if sum(map(has_words, cells)) > 1 and any(map(has_photo_suffix, cells)):
            break  # this is no title: the rows have begun
    if without_captions:
        return without_captions[0]
    raise InputError(
        f"{path}, line {filled[0] + 1}: the first row must name a column of photos (image, "
        "file_name, ...) and one of captions (caption, text, ...), but it is "
        f"{excerpt(lines[filled[0]])}"
    )


def _cells_of(line: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    return [cell.strip() for cell in cells]


def _never_quotes(body: str, delimiter: str) -> bool:
    """A cell such as `"Stop" says the sign` shows that the table's quotes are plain text."""
    goes_on = rf'(?:^|[{delimiter}])"[^"\n{delimiter}]++" *[^"\s{delimiter}]'
    return delimiter in _RARE_IN_TEXT and re.search(goes_on, body, re.MULTILINE) is not None


def _swallows_rows(row: list[str], name: str, delimiter: str) -> bool:
    """Whether a cell of several lines is rows between two stray quotes, and not one caption."""
    lines = [line for cell in row if "\n" in cell for line in cell.split("\n")]
    pieces = [piece for line in lines if delimiter in line for piece in line.split(delimiter)]
    if delimiter in _RARE_IN_TEXT:
        return bool(pieces)
    if has_photo_suffix(name):
        return any(map(has_photo_suffix, pieces))
    return any(re.fullmatch(r"\S*\d\S*", piece) for piece in pieces)  # names such as "p3" or "17"
