"""One row of a table, or one JSON object -> a photo's name with its captions as plain text."""

import ast
import html
import json
import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import Any

from support.console import InputError
from support.readers.splits import SPLITS, standard_split
from support.readers.text import Remark, excerpt

# Of several such columns, the first one here is read.
IMAGE_COLUMNS = (
    *("image", "file_name", "image_name", "image_path", "file", "photo", "image_id"),
    *("image_file", "image_file_name", "file_path", "path", "img", "picture"),
)
_CAPTION_COLUMNS = (
    *("caption", "captions", "text", "comment", "description"),
    *("sentence", "sentences", "prompt", "alt_text"),
)
_FLAG_COLUMNS = ("is_rejected", "is_precanned")  # VizWiz's marks for spam, and for a stock phrase
_MAYBE_SPLIT_COLUMNS = ("set", "subset", "partition")  # only where the cell names a split
PREDICTION_COLUMN = re.compile("pred|generat|hyp|candidate|output")  # even if of few words
_LETTERS = re.compile(r"[^\W\d]{2}")  # two, since a number may hold an "e"
_SENTENCE = re.compile(r"[^\W\d] [^\W\d]+ [^\W\d]|[\u3040-\u9fff]{4}")  # three words, or CJK text
_MAX_CAPTION = 20_000  # characters. The densest published captions have about a thousand words

_STRING = r"""(?:'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+")"""
_PRINTED_LIST = re.compile(rf"[\[(](?:\s*+{_STRING}\s*+,?)*+\s*+[\])]")  # NumPy's has no commas
_LIST_START = re.compile(rf"\[\s*{_STRING}\s*[,'\"]")

# HTML's own tags only: "<unk>" and "a < b" are text.
_TAG = r"</?(?:{})(?:\s+[\w-]+\s*=[^<>]*)?\s*/?>"
_INLINE_TAG = re.compile(_TAG.format("a|b|i|u|em|strong|span|font|small|sub|sup|code|mark"), re.I)
_BLOCK_TAG = re.compile(_TAG.format("br|p|div|hr|img|li|ul|ol|h[1-6]|td|tr|figcaption"), re.I)
_ENTITY = re.compile(r"&#?\w{1,32};")  # `html.unescape` alone would find "&not" in "pens&notes"
_TERMINAL_CODE = re.compile(r"\x1b\[[\d;]*m|\x00")  # colours in a program's captured output
# What other programs' tokenizers put around a caption: <start> a dog <end> <pad> <pad>
_MARK = r"(?:[<\[][/|]?(?:s|start|end|[bes]os|pad|cls|sep|\w{1,9}oftext)\|?[>\]]|(?:start|end)seq)"
_MARKERS = re.compile(rf"^(?:\s*+{_MARK})++|(?=[<\[e])(?:{_MARK}\s*+)++(?=[.\s]*+$)", re.I)
# What image generators save below their prompt.
GENERATOR_SETTINGS = re.compile(r"(?:Negative prompt:|Steps: \d+, \w[\w ]*:).*", re.DOTALL)
_NO_FILE_NAME = re.compile(r"[\0\ud800-\udc7f\udd00-\udfff]")  # zero, or half a character


@dataclass
class Photo:
    name: str  # as the caption file has it
    captions: list[str]
    split: str = ""
    id: str = ""  # COCO's number, by which results files name a photo
    path: Path = Path()
    source: str = field(default="", compare=False)  # the file, and how it was understood
    mirrored: bool = False  # training sees its mirror image
    unread: tuple[str, ...] = field(default=(), compare=False)  # other columns that hold sentences


Rows = Iterator[Photo | Remark]  # what every reader gives


@dataclass
class _Columns:
    image: str  # each name is as it was written, or "" if there is no such column
    captions: list[str]
    others: dict[str, str]  # by their bare names
    description: str


@lru_cache
def bare(name: str) -> str:
    """What "File Name", "file_name" and "FileName" have in common."""
    return re.sub(r"[\W_]", "", name.lower())


@lru_cache
def find_columns(names: tuple[str, ...]) -> _Columns:
    """What a header, or an object's keys, hold."""
    written = {bare(name): name for name in names}
    images = [written[column] for column in map(bare, IMAGE_COLUMNS) if column in written]
    image = images[0] if images else ""
    stems = [(name, bare(name).rstrip("0123456789")) for name in names]  # "Caption 2" is a caption
    families = [[name for name, stem in stems if stem == bare(kind)] for kind in _CAPTION_COLUMNS]
    captions = next(filter(None, families), [])
    read = {*images, *captions}
    others = {bare(name): name for name in names if name not in read}
    description = f'photos in column "{image}", captions in {_quoted(captions)}'
    lookalikes = chain(*families, (name for name in names if "caption" in name.lower()))
    if unread := [name for name in dict.fromkeys(lookalikes) if name not in read]:
        description += f"; not read: {_quoted(unread)}"
    return _Columns(image, captions, others, description)


def _quoted(names: list[str]) -> str:
    return ", ".join(f'"{name}"' for name in names)


def read_record(record: Any, where: str, line: str = "", source: str = "") -> Rows:
    """One photo, with its captions as plain text. The rows of every format pass through here."""
    columns = find_columns(tuple(record) if isinstance(record, dict) else ())
    name = as_name(record[columns.image]) if columns.image else ""
    try:
        if not name:
            raise ValueError(f"it names no photo (in {IMAGE_COLUMNS[0]!r} or the like)")
        if _NO_FILE_NAME.search(name):
            raise ValueError("no file can have this name")
        if not columns.captions:
            raise ValueError(f"it has no caption (in {_CAPTION_COLUMNS[0]!r} or the like)")
        if any(str(record.get(column)).lower() in ("true", "1") for column in _FLAG_COLUMNS):
            raise ValueError(f"its caption is marked {' or '.join(_FLAG_COLUMNS)}")
        captions = _captions_in([record[column] for column in columns.captions])
    except ValueError as cause:
        yield Remark(where, f"skipped, {cause}", line or json.dumps(record, ensure_ascii=False))
        return

    photo = Photo(name, [], source=source or columns.description)
    for key, column in columns.others.items():
        cell = str(record[column] or "")
        if key == "split" and cell.strip():
            photo.split = standard_split(cell)
        elif key in _MAYBE_SPLIT_COLUMNS and standard_split(cell) in SPLITS:
            photo.split = photo.split or standard_split(cell)
        elif _SENTENCE.search(cell) or (PREDICTION_COLUMN.search(key) and _LETTERS.search(cell)):
            photo.unread += (column,)
    photo.id = next((as_name(record[key]) for key in record if bare(key) == "imageid"), "")

    for caption in captions:
        if len(caption) > _MAX_CAPTION:
            size = f"{len(caption):,} characters, and the limit is {_MAX_CAPTION:,}"
            raise InputError(f"{where}: a caption of {size}: {excerpt(caption)}")
        whole = caption.encode(errors="ignore").decode()  # JSON can hold half an emoji
        plain = _without_markup(whole)
        if plain.split() != whole.split():
            yield Remark(where, "markup removed", caption)
        photo.captions.append(plain)
    yield photo


def as_name(cell: Any) -> str:
    """A photo's name or id as text, or "" if the cell holds none. pandas writes 7 as 7.0."""
    if not isinstance(cell, str | int | float) or cell != cell:  # NaN is pandas' empty cell
        return ""
    return re.sub(r"^(\d+)\.0+$", r"\1", str(cell).strip())


def _captions_in(cells: list[Any]) -> list[str]:
    """The texts in a row's caption cells, each of which may be a list."""
    texts = []
    for cell in cells:
        items = _unpack_list(cell) if isinstance(cell, str) else cell
        texts += (items or [""]) if isinstance(items, list) else [items]
    texts = [text for text in texts if text is not None]
    if not texts:
        raise ValueError("its caption is missing or null")
    if not all(isinstance(text, str) for text in texts):
        raise ValueError("its caption is not text")
    if len(cells) > 1:  # a photo with fewer captions than there are columns
        return [text for text in texts if text.strip()] or [""]
    return texts


def _unpack_list(cell: str) -> list[Any]:
    """A list that JSON, pandas or NumPy printed into a cell -> its items. Other text is one."""
    text = cell.strip()
    if text.startswith('["'):
        with suppress(json.JSONDecodeError):
            return json.loads(text)
    if _PRINTED_LIST.fullmatch(text):
        with suppress(SyntaxError), warnings.catch_warnings(action="ignore"):
            return [ast.literal_eval(item) for item in re.findall(_STRING, text)]
    if _LIST_START.match(text):
        raise ValueError("its caption is a broken list")
    return [cell]


def _without_markup(caption: str) -> str:
    """Markup may hide more of it, as "&amp;lt;" does, so repeat until nothing changes."""
    before = None
    while caption != before:
        before = caption = " ".join(caption.split())
        caption = _ENTITY.sub(lambda entity: html.unescape(entity[0]), caption)
        caption = _BLOCK_TAG.sub(" ", caption)
        for markup in (_INLINE_TAG, _TERMINAL_CODE, GENERATOR_SETTINGS, _MARKERS):
            caption = markup.sub("", caption)
    return caption
