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
from pathlib import Path
from typing import Any

from support.console import InputError

from support.readers.remarks import Remark, excerpt
from support.readers.splits import SPLITS, standard_split

MAX_CAPTION = 20_000  # characters. The densest published captions have about a thousand words

# Of several such columns, the first one here is read.
IMAGE_COLUMNS = (
    *("image", "file_name", "filename", "image_name", "image_path", "file", "photo", "image_id"),
    *("image_file", "image_file_name", "file_path", "path", "img", "picture"),
)
CAPTION_COLUMNS = (
    *("caption", "captions", "text", "comment", "description"),
    *("sentence", "sentences", "prompt", "alt_text"),
)
FLAG_COLUMNS = ("is_rejected", "is_precanned")  # VizWiz's marks for spam, and for a stock phrase
MAYBE_SPLIT_COLUMNS = ("set", "subset", "partition")  # only where the cell names a split

STRING = r"""(?:'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+")"""
PRINTED_LIST = re.compile(rf"[\[(](?:\s*+{STRING}\s*+,?)*+\s*+[\])]")  # NumPy's has no commas
LIST_START = re.compile(rf"\[\s*{STRING}\s*[,'\"]")

# HTML's own tags only: "<unk>" and "a < b" are text.
TAG = r"</?(?:{})(?:\s+[\w-]+\s*=[^<>]*)?\s*/?>"
INLINE_TAG = re.compile(TAG.format("a|b|i|u|em|strong|span|font|small|sub|sup|code|mark"), re.I)
BLOCK_TAG = re.compile(TAG.format("br|p|div|hr|img|li|ul|ol|h[1-6]|td|tr|figcaption"), re.I)
TERMINAL_CODE = re.compile(r"\x1b\[[\d;]*m|\x00")  # colours in a program's captured output
# What other programs' tokenizers put around a caption: <start> a dog <end> <pad> <pad>
MARKER = r"(?:[<\[][/|]?(?:s|start|end|[bes]os|pad|cls|sep|\w{1,9}oftext)\|?[>\]]|(?:start|end)seq)"
MARKERS = re.compile(rf"^(?:\s*+{MARKER})++|(?=[<\[e])(?:{MARKER}\s*+)++(?=[.\s]*+$)", re.I)
NO_FILE_NAME = re.compile(r"[\0\ud800-\udc7f\udd00-\udfff]")  # zero, or half a character
ENTITY = re.compile(r"&#?\w{1,32};")


@dataclass
class Photo:
    name: str  # as the caption file has it
    captions: list[str]
    split: str = ""
    id: str = ""  # COCO's number, by which results files name a photo
    path: Path = Path()
    mirrored: bool = False  # training sees its mirror image
    source: str = field(default="", compare=False)  # the file, and how it was understood


Rows = Iterator[Photo | Remark]  # what every reader gives


@dataclass
class Columns:
    """What a header, or an object's keys, hold. The names are as written."""

    image: str | None
    captions: list[str]
    split: str | None
    maybe_splits: list[str]
    id: str | None
    description: str


def column_name(text: str) -> str:
    return re.sub(r"[\s-]+", "_", text.strip().lower())


def bare(name: str) -> str:
    """What "File Name", "file_name" and "FileName" have in common."""
    return re.sub(r"[\W_]", "", name.lower())


@lru_cache
def find_columns(names: tuple[str, ...]) -> Columns:
    written = {bare(name): name for name in names}
    images = [written[bare(column)] for column in IMAGE_COLUMNS if bare(column) in written]
    stems = [(name, bare(name).rstrip("0123456789")) for name in names]  # "Caption 2" is a caption
    families = [[name for name, stem in stems if stem == bare(kind)] for kind in CAPTION_COLUMNS]
    captions = next(filter(None, families), [])
    image = images[0] if images else None

    description = f'photos in column "{image}", captions in {quoted(captions)}'
    lookalikes = [name for family in families for name in family]
    lookalikes += [name for name in names if "caption" in name.lower()]
    read = set(captions)
    unread = [name for name in dict.fromkeys(lookalikes) if name not in read]
    if unread:
        description += f"; not read: {quoted(unread)}"
    maybe_splits = [written[column] for column in MAYBE_SPLIT_COLUMNS if column in written]
    split = written.get("split")
    return Columns(image, captions, split, maybe_splits, written.get("imageid"), description)


def quoted(names: list[str]) -> str:
    return ", ".join(f'"{name}"' for name in names)


def read_record(record: Any, where: str, line: str = "", source: str = "") -> Rows:
    """One photo, with its captions as plain text. The rows of every format pass through here."""
    columns = find_columns(tuple(record) if isinstance(record, dict) else ())
    name = record[columns.image] if columns.image else None
    try:
        if not isinstance(name, str | int) or not str(name).strip():
            raise ValueError(f"it names no photo (in {IMAGE_COLUMNS[0]!r} or the like)")
        if NO_FILE_NAME.search(str(name)):
            raise ValueError("no file can have this name")
        if not columns.captions:
            raise ValueError(f"it has no caption (in {CAPTION_COLUMNS[0]!r} or the like)")
        if any(str(record.get(column)).lower() in ("true", "1") for column in FLAG_COLUMNS):
            raise ValueError(f"its caption is marked {' or '.join(FLAG_COLUMNS)}")
        captions = captions_in([record[column] for column in columns.captions])
    except ValueError as cause:
        yield Remark(where, f"skipped, {cause}", line or json.dumps(record, ensure_ascii=False))
        return

    split = str(record[columns.split] or "") if columns.split else ""
    for column in columns.maybe_splits:
        if not split and standard_split(str(record[column])) in SPLITS:
            split = record[column]
    number = str(record[columns.id]).removesuffix(".0") if columns.id else ""  # pandas' 7.0 is 7

    plain_captions = []
    for caption in captions:
        if len(caption) > MAX_CAPTION:
            raise InputError(
                f"{where}: a caption of {len(caption):,} characters, and the limit is "
                f"{MAX_CAPTION:,}: {excerpt(caption)}"
            )
        plain = without_markup(caption)
        if plain != caption:
            yield Remark(where, "markup removed", caption)
        plain = plain.encode(errors="ignore").decode()  # JSON can hold half an emoji
        plain_captions.append(" ".join(plain.split()))
    yield Photo(str(name), plain_captions, split, number, source=source or columns.description)


def captions_in(cells: list[Any]) -> list[str]:
    """The texts in a row's caption cells, each of which may be a list."""
    texts = []
    for cell in cells:
        if isinstance(cell, str):
            cell = unpack_list(cell)
        texts += cell if isinstance(cell, list) else [cell]
    texts = [text for text in texts if text is not None]
    if not texts:
        raise ValueError("its caption is missing or null")
    if not all(isinstance(text, str) for text in texts):
        raise ValueError("its caption is not text")
    if len(cells) > 1:  # a photo with fewer captions than there are columns
        return [text for text in texts if text.strip()] or [""]
    return texts


def unpack_list(cell: str) -> list[Any]:
    """A list that JSON, pandas or NumPy printed into a cell -> its items. Other text is one."""
    text = cell.strip()
    if text.startswith('["'):
        with suppress(json.JSONDecodeError):
            return json.loads(text)
    if PRINTED_LIST.fullmatch(text):
        with suppress(SyntaxError), warnings.catch_warnings(action="ignore"):
            return [ast.literal_eval(item) for item in re.findall(STRING, text)]
    if LIST_START.match(text):
        raise ValueError("its caption is a broken list")
    return [cell]


def without_markup(caption: str) -> str:
    if "&" in caption:  # `html.unescape` alone would find "&not" in "pens&notes"
        caption = ENTITY.sub(lambda entity: html.unescape(entity[0]), caption)
    if "<" in caption:
        caption = INLINE_TAG.sub("", caption)
        caption = BLOCK_TAG.sub(" ", caption)
    return MARKERS.sub("", TERMINAL_CODE.sub("", caption))
