"""One caption file, in any format -> its rows. The content tells the format."""

import json
import re
from pathlib import Path
from typing import Any

from support.console import InputError

from support.photos import has_photo_suffix
from support.readers.records import Rows, find_columns, read_record
from support.readers.remarks import EXCERPT, Remark, excerpt
from support.readers.tables import TITLE_LINES, read_table
from support.readers.text import read_text

FLICKR_LINE = re.compile(r"(?P<image>[^\t]+)#\d+ *\t(?P<caption>.*)")  # photo.jpg#0 <tab> caption
CODE_FENCE = re.compile(r"^```\w* *$", re.MULTILINE)  # around a file that was pasted from a chat
Lines = list[tuple[str, str]]  # where each line with text stands, and the line


def read_rows(path: Path) -> Rows:
    """One Photo for each row or annotation, and a Remark for each that is skipped or mended."""
    text = CODE_FENCE.sub("", read_text(path))
    lines = numbered_lines(path, text)
    if not lines:
        return
    opening = [line.strip() for _, line in lines[: TITLE_LINES + 1]]
    named_jsonl = path.suffix.lower() == ".jsonl" and not opening[0].startswith("[")
    if named_jsonl or (len(lines) > 1 and re.fullmatch(r"\{.*\}", opening[0])):
        yield from read_json_lines(lines)
    elif re.match(r'\{|\[\s*($|[\[\]{"\d])', opening[0]):  # but "[draft]" is a table's title
        yield from read_json(path, parse_json(path, text))
    elif any(map(FLICKR_LINE.match, opening)):
        yield from read_flickr(lines)
    else:
        yield from read_table(path, text)


def numbered_lines(path: Path, text: str) -> Lines:
    lines = enumerate(text.split("\n"), 1)
    return [(f"{path}, line {number}", line) for number, line in lines if line.strip()]


def read_json_lines(lines: Lines) -> Rows:
    for where, line in lines:
        try:
            record = json.loads(line)
        except json.JSONDecodeError as error:
            yield Remark(where, f"skipped, broken JSON ({error.msg})", line)
        else:
            yield from read_record(record, where, line)


def read_flickr(lines: Lines) -> Rows:
    for where, line in lines:
        match = FLICKR_LINE.match(line)
        if match:
            record = {"image": match["image"], "captions": [match["caption"]]}
            yield from read_record(record, where, line, "Flickr's token format")
        else:
            yield Remark(where, "skipped, it is not 'photo#number <tab> caption'", line)


def parse_json(path: Path, text: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line = text.split("\n")[error.lineno - 1]
        start = max(0, error.colno - EXCERPT // 2)  # the whole file may be one line
        raise InputError(
            f"{path}, line {error.lineno}: broken JSON (JSONDecodeError: {error.msg}) "
            f"near {excerpt(line[start:])}"
        ) from None


def read_json(path: Path, content: Any) -> Rows:
    if isinstance(content, list):  # such as COCO's results
        for number, record in enumerate(content, 1):
            yield from read_record(record, f"{path}, record {number}")
    elif "images" in content:
        yield from (read_coco if "annotations" in content else read_karpathy)(path, content)
    elif find_columns(tuple(content)).image:
        yield from read_record(content, f"{path}, record 1")
    else:
        yield from read_keyed(path, content)


def read_keyed(path: Path, content: dict[str, Any]) -> Rows:
    """Under each photo's name: a caption, an object that holds captions, or a list of either."""
    for key, value in content.items():
        # A key that is no file's name yields to any photo that its object names.
        column = "image" if has_photo_suffix(key) else "picture"
        for item in value if value and isinstance(value, list) else [value]:
            record = {column: key} | (item if isinstance(item, dict) else {"caption": item})
            yield from read_record(record, f"{path}, key {key!r}", source="JSON keyed by photo")


def read_coco(path: Path, content: dict[str, Any]) -> Rows:
    names = {str(image.get("id")): image.get("file_name") for image in content["images"]}
    for number, annotation in enumerate(content["annotations"], 1):
        where = f"{path}, annotation {number}"
        caption, image_id = annotation.get("caption"), annotation.get("image_id")
        if not isinstance(caption, str) or image_id is None:
            yield Remark(where, "skipped, it needs an image_id and a caption", str(annotation))
            continue
        record = annotation | {"image": names.get(str(image_id)) or image_id, "caption": [caption]}
        yield from read_record(record, where, caption, "COCO's annotations")


def read_karpathy(path: Path, content: dict[str, Any]) -> Rows:
    for number, image in enumerate(content["images"], 1):
        has_cocoid = image.get("cocoid") is not None
        record = {
            "image": "/".join(filter(None, [image.get("filepath"), image.get("filename")])),
            "captions": [sentence.get("raw") for sentence in image.get("sentences") or []],
            "split": image.get("split"),
            "image_id": image.get("cocoid" if has_cocoid else "imgid", ""),
        }
        yield from read_record(record, f"{path}, image {number}", source="Karpathy's split")
