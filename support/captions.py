"""One caption file, in any format of docs/datasets.md -> rows of a photo's name and captions."""

import ast
import csv
import html
import json
import posixpath
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from support.files import InputError, note

PHOTO_SUFFIX = re.compile(r"(?i)\.(jpe?g|jfif|png|webp|avif|gif|bmp|tiff?|p[gp]m|jp2|jxl|hei[cf])$")
SPLIT_CALLED = {"train": "train", "training": "train", "restval": "train"}
SPLIT_CALLED |= dict.fromkeys(["val", "valid", "validation", "dev"], "val")
SPLIT_CALLED |= dict.fromkeys(["test", "testing", "eval", "evaluation"], "test")
_has_words = re.compile(r"\w").search


@dataclass
class Row:
    name: str  # the photo, as the caption file has it
    captions: list[str]
    split: str = ""
    id: str = ""  # COCO's number, by which results name a photo
    path: Path = Path()


class NoCaptions(InputError):
    """A file is about something else, which in a folder is no fault."""


def read_rows(path: Path, results: bool = False, skip_ours: bool = False) -> list[Row]:
    """The usable rows; the others are counted. In a system's `results`, a caption may be empty."""
    rows = {}
    for where, record in _records(path, read_text(path)):
        rivals = [column for column in record if re.match("(?i)pred|generated|hyp", column)]
        if results and rivals:  # then the column of captions holds people's
            raise InputError(f"{path}: the results may be in {rivals[0]!r}; keep only 'caption'")
        if not (skip_ours and {"image", "captions", "confidence"} <= record.keys()):
            rows[where] = _row(record, keep_empty=results)
    unusable = [where for where, row in rows.items() if not row]
    if unusable and len(unusable) == len(rows):
        raise NoCaptions(f"{path}: no row has both a photo (image) and a caption (caption)")
    if unusable:
        note(f"{path}: skipped {len(unusable)} rows that cannot be used, first {unusable[0]}")
    return list(filter(None, rows.values()))


def read_lines(path: Path, of_one_photo: bool) -> list[str]:
    """A caption on each line, but for a detector's boxes. An image generator's prompt is one."""
    text = read_text(path)
    lines = map(_plain, [text] if of_one_photo and re.search(_SETTINGS, text) else text.split("\n"))
    box = r"(\S+[ ,]+)?(-?\d[\d.e-]*+[ ,]*+){4,}"
    captions = [line for line in lines if _has_words(line) and not re.fullmatch(box, line)]
    if any(re.match(r'(?i)\{ ?"|seed ?[:=] ?-?\d', caption) for caption in captions):
        raise InputError(f"{path}: may be captions or a program's settings; keep only captions")
    return captions


def read_text(path: Path) -> str:
    with suppress(UnicodeDecodeError):
        text = path.read_text(encoding="utf-8")
        if "\0" not in text:  # English in UTF-16 is also valid UTF-8
            return text.replace("\ufeff", "")  # files that were joined have several of these
    raise InputError(f'{path}: not UTF-8 text; save it as UTF-8 (in Excel, as "CSV UTF-8")')


def _records(path: Path, text: str) -> Iterator[tuple[str, dict]]:
    """Where each record stands, and its columns: none, if it is broken."""
    lines = {f"line {n}": line for n, line in enumerate(text.split("\n"), 1) if line.strip()}
    flickr = re.compile(r"(?P<image>[^\t]+)#\d+ *\t(?P<caption>[^\t]*)\s*$")  # a.jpg#0 <tab> a dog
    is_list = re.match(r"\s*\[\s*[{\]]", text)
    if not is_list and (path.suffix == ".jsonl" or re.match(r"\s*\{.*\}\s*\n\s*\{", text)):
        for where, line in lines.items():
            try:
                yield where, json.loads(line) if line.lstrip().startswith("{") else {}
            except json.JSONDecodeError:
                yield where, {}
    elif is_list or re.match(r'\s*\{\s*["}]', text):
        try:
            records = _json_records(json.loads(text))
        except json.JSONDecodeError as error:
            raise InputError(f"{path}, line {error.lineno}: broken JSON ({error.msg})") from None
        yield from ((f"record {number}", record) for number, record in enumerate(records, 1))
    elif any(map(flickr.match, lines.values())):
        for where, line in lines.items():
            yield where, match.groupdict() if (match := flickr.match(line)) else {}
    elif lines:
        yield from _table_records(path, text.split("\n"))


def _json_records(content: Any) -> Iterator[dict]:
    if isinstance(content, list) or _columns(tuple(content))[0]:
        yield from _objects(content)
    elif "images" in content and "annotations" in content:  # COCO's
        images = _objects(content["images"])
        names = {_name(image.get("id")): image.get("file_name") for image in images}
        for annotation in _objects(content["annotations"]):
            image_id = _name(annotation.get("image_id"))
            yield annotation | {"image": names.get(image_id) or image_id}
    elif "images" in content:  # Karpathy's
        for image in _objects(content["images"]):
            name = posixpath.join(_name(image.get("filepath")), _name(image.get("filename")))
            captions = [sentence.get("raw") for sentence in _objects(image.get("sentences"))]
            image_id = _name(image.get("cocoid")) or _name(image.get("imgid"))
            yield image | {"image": name, "captions": captions, "image_id": image_id}
    else:  # keyed by photo. A key that is no file's name yields to a photo that its object names
        for key, value in content.items():
            column = "image" if PHOTO_SUFFIX.search(key) else "picture"
            yield from ({column: key} | record for record in _objects(value))


def _objects(value: Any) -> list[dict]:
    """Any JSON value as a list of objects. What is no object can only be a caption."""
    items = value if isinstance(value, list) else [value]
    return [item if isinstance(item, dict) else {"caption": item} for item in items]


def _table_records(path: Path, lines: list[str]) -> Iterator[tuple[str, dict]]:
    csv.field_size_limit(2**31 - 1)  # another column may hold a whole picture
    top, delimiter, header = _find_header(path, lines)
    yield from ((f"line {n}", {}) for n in range(1, top) if _has_words(lines[n - 1]))  # titles
    photo, captions = _columns(tuple(header))
    if any(header.count(column) > 1 for column in (photo, *captions)):
        raise InputError(f"{path}, line {top}: a column is named twice; write 'caption 2'")
    body = [f"{line}\n" for line in lines[top:]]
    # Tabs and bars seldom need quotes. A cell such as `"Stop" it says` shows that these are text.
    is_bare = delimiter in "\t|" and re.search(r'[\t|] ?"[^"\n]*" *[^"\s|]', "".join(body))
    reader = csv.reader(
        body,
        delimiter=delimiter,
        quoting=csv.QUOTE_NONE if is_bare else csv.QUOTE_MINIMAL,
        skipinitialspace=delimiter != "|",  # Flickr30k has a space after its bars, and no quoting
        strict=True,
    )
    start = top  # the index of a row's first line
    try:
        for cells in reader:
            record = dict(zip(header, cells, strict=False))
            if any(_holds_rows(cell, delimiter, header.index(photo)) for cell in cells):
                raise csv.Error
            if _has_words("".join(cells[len(header) :])):  # a caption's own commas, unquoted
                comma = f"{delimiter} " if f"{delimiter} " in lines[start] else delimiter
                whole = comma.join(filter(None, cells[len(header) - 1 :]))
                record = record | {header[-1]: whole} if header[-1] in captions else {}
            if _has_words("".join(cells)) and cells != header:
                yield f"line {start + 1}", record
            start = top + reader.line_num
    except csv.Error:
        advice = 'put the whole cell in quotes, and write a quote inside it as ""'
        raise InputError(f"{path}, line {start + 1}: unbalanced quotes; {advice}") from None


def _holds_rows(cell: str, delimiter: str, column: int) -> bool:
    """Lines of a cell that name photos, by file or by id, are rows between two stray quotes."""
    rows = [line.split(delimiter) for line in cell.split("\n")] if "\n" in cell else []
    ids = [row[column % len(row)].strip() for row in rows if len(row) > 1]
    names_file = any(PHOTO_SUFFIX.search(piece) for row in rows for piece in row)
    return names_file or any(re.fullmatch(r"\S*\d", each) for each in ids)


def _find_header(path: Path, lines: list[str]) -> tuple[int, str, list[str]]:
    """The first line that names photos and captions: its number, delimiter and cells."""
    for number, line in enumerate(lines[:50], 1):
        for delimiter in ",;\t|":
            cells = next(csv.reader([line.rstrip(f"{delimiter} ")], delimiter=delimiter))
            if all(_columns(tuple(cells))):
                return number, delimiter, cells
    raise NoCaptions(f"{path}: no header names the photos (image) and their captions (caption)")


@lru_cache
def _bare(column: str) -> str:
    """What "File Name", "file_name" and "FileName" have in common."""
    return re.sub(r"[\W_]", "", column.lower())


@lru_cache
def _columns(names: tuple[str, ...]) -> tuple[str, list[str]]:
    """The photo's column, and the captions': "caption", "caption 2" ... Earlier names here win."""
    photos = "image filename imagename imagepath file photo imageid imagefile imagefilename"
    photos += " filepath path img picture"
    captions = "caption captions text comment description sentence sentences prompt alttext"
    photo = next((name for kind in photos.split() for name in names if _bare(name) == kind), "")
    stems = {name: _bare(name).rstrip("0123456789") for name in names}
    families = ([name for name in names if stems[name] == kind] for kind in captions.split())
    return photo, next(filter(None, families), [])


def _row(record: dict, keep_empty: bool) -> Row | None:
    photo, columns = _columns(tuple(record))
    name = _name(record.get(photo)).replace("\\", "/")
    texts = [_plain(text) for column in columns for text in _texts(record[column])]
    captions = [text for text in texts if _has_words(text) or (keep_empty and len(columns) == 1)]
    cells = {_bare(column): _name(cell).lower() for column, cell in record.items()}
    is_spam = {cells.get("isrejected"), cells.get("isprecanned")} & {"true", "1"}  # VizWiz's marks
    others = (cells[key] for key in ("set", "subset", "partition") if key in cells)
    split = cells.get("split") or next((cell for cell in others if cell in SPLIT_CALLED), "")
    row = Row(name, captions, SPLIT_CALLED.get(split, split), cells.get("imageid", ""))
    return row if name and captions and not is_spam else None


def _name(cell: Any) -> str:
    """A name or an id as text. pandas writes 7 as 7.0, and an empty cell as NaN."""
    is_filled = isinstance(cell, str | int | float) and cell == cell
    return re.sub(r"^(\d+)\.0+$", r"\1", str(cell).strip()) if is_filled else ""


def _texts(cell: Any) -> list[str]:
    """The captions in a cell: a text, a list, or a list that JSON, pandas or NumPy printed."""
    if not isinstance(cell, str):
        return [item for item in cell if isinstance(item, str)] if isinstance(cell, list) else []
    string = r"""(?:'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+")"""
    if re.fullmatch(rf"\s*[\[(](?:\s*+{string}\s*+,?)*+\s*+[\])]\s*", cell):
        with suppress(SyntaxError, ValueError):  # one by one, since NumPy prints no commas
            return [ast.literal_eval(item) for item in re.findall(string, cell.replace(r"\/", "/"))]
    return [] if re.match(rf"\s*\[\s*{string}\s*[,'\"]", cell) else [cell]  # a list cut short


_SETTINGS = r"(?s:(?:Negative prompt:|Steps: \d+, (?:Sampler|CFG scale|Seed|Size):).*)"
_TAG = r"(?i:</?(?:{})(?:\s+[\w-]+\s*=[^<>]*)?\s*/?>)"  # HTML's own: "<unk>" and "a < b" are text
_BREAK = re.compile(_TAG.format("br|p|div|hr|img|li|ul|ol|h[1-6]|td|tr|figcaption"))
_STYLE = _TAG.format("a|b|i|u|em|strong|span|font|small|sub|sup|code|mark") + r"|\x1b\[[\d;]*m"
_MARKER = r"(?i:[<\[][/|]?(?:s|start|end|[bes]os|pad|cls|sep|\w+oftext)\|?[>\]]|(?:start|end)seq)"
_MARKUP = re.compile(rf"{_STYLE}|{_SETTINGS}|\0|^{_MARKER}|(?:{_MARKER} ?)++(?=[. ]*$)")


def _plain(caption: str) -> str:
    """Without tags, entities, a tokenizer's markers at its ends, or a generator's settings."""
    caption = caption.encode("utf-16", "surrogatepass").decode("utf-16", "ignore")  # half an emoji
    before = None
    while caption != before:  # markup may hide more of it, as "&amp;lt;" does
        before = caption = " ".join(caption.split())
        caption = re.sub(r"&#?\w{1,32};", lambda entity: html.unescape(entity[0]), caption)
        caption = _MARKUP.sub("", _BREAK.sub(" ", caption))
    return caption
