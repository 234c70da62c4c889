"""One caption file, in any format -> its rows. The content tells the format."""

import json
import re
from pathlib import Path
from typing import Any

from support.console import InputError
from support.photos import has_photo_suffix
from support.readers.records import Rows, as_name, find_columns, read_record
from support.readers.tables import TITLE_LINES, read_table
from support.readers.text import Lines, Remark, excerpt, numbered_lines, read_text

_JSON_START = re.compile(r'\{|\[\s*($|[\[\]{"\d])')  # but "[draft]" is a table's title
_FLICKR_LINE = re.compile(r"(?P<image>[^\t]+)#\d+ *\t(?P<caption>.*)")  # a.jpg#0 <tab> caption


def read_rows(path: Path) -> Rows:
    """One Photo for each row or annotation, and a Remark for each that is skipped or mended."""
    text = read_text(path)
    lines = numbered_lines(path, text)
    if not lines:
        return
    opening = [line.strip() for _, line in lines[: TITLE_LINES + 1]]
    named_jsonl = path.suffix.lower() == ".jsonl" and not opening[0].startswith("[")
    if named_jsonl or (len(lines) > 1 and re.fullmatch(r"\{.*\}", opening[0])):
        yield from _read_json_lines(lines)
    elif _JSON_START.match(opening[0]):
        yield from _read_json(path, text)
    elif any(map(_FLICKR_LINE.match, opening)):
        yield from _read_flickr(lines)
    else:
        yield from read_table(path, text)


def _read_json_lines(lines: Lines) -> Rows:
    for where, line in lines:
        try:
            yield from read_record(json.loads(line), where, line)
        except json.JSONDecodeError as error:
            yield Remark(where, f"skipped, broken JSON ({error.msg})", line)


def _read_flickr(lines: Lines) -> Rows:
    for where, line in lines:
        if match := _FLICKR_LINE.match(line):
            record = {"image": match["image"], "captions": [match["caption"]]}
            yield from read_record(record, where, line, "Flickr's token format")
        else:
            yield Remark(where, "skipped, it is not 'photo#number <tab> caption'", line)


def _read_json(path: Path, text: str) -> Rows:
    try:
        content = json.loads(text)
    except json.JSONDecodeError as error:
        cause = f"broken JSON ({error.msg}) at {excerpt(text[error.pos :])}"
        raise InputError(f"{path}, line {error.lineno}: {cause}") from None
    if isinstance(content, list):  # such as COCO's results
        for number, record in enumerate(content, 1):
            yield from read_record(record, f"{path}, record {number}")
    elif "images" not in content and find_columns(tuple(content)).image:
        yield from read_record(content, f"{path}, record 1")
    elif "images" not in content:
        yield from _read_keyed(path, content)
    elif any("caption" in annotation for annotation in content.get("annotations") or []):
        yield from _read_coco(path, content)
    elif any("sentences" in image for image in content["images"]):
        yield from _read_karpathy(path, content)
    else:  # a test split whose captions are secret, or boxes around objects
        yield Remark(str(path), "passed over, as it lists photos without captions")


def _read_keyed(path: Path, content: dict[str, Any]) -> Rows:
    """Under each photo's name: a caption, an object that holds captions, or a list of either."""
    for key, value in content.items():
        # A key that is no file's name yields to any photo that its object names.
        column = "image" if has_photo_suffix(key) else "picture"
        for item in value if value and isinstance(value, list) else [value]:
            record = {column: key} | (item if isinstance(item, dict) else {"caption": item})
            yield from read_record(record, f"{path}, key {key!r}")


def _read_coco(path: Path, content: dict[str, Any]) -> Rows:
    names = {as_name(image.get("id")): image.get("file_name") for image in content["images"]}
    for number, annotation in enumerate(content["annotations"], 1):
        image_id = as_name(annotation.get("image_id"))
        image = names.get(image_id) or image_id
        record = annotation | {"image": image, "caption": [annotation.get("caption")]}
        yield from read_record(record, f"{path}, annotation {number}", source="COCO's annotations")


def _read_karpathy(path: Path, content: dict[str, Any]) -> Rows:
    for number, image in enumerate(content["images"], 1):
        record = {
            "image": "/".join(filter(None, [image.get("filepath"), image.get("filename")])),
            "captions": [sentence.get("raw") for sentence in image.get("sentences") or []],
            "split": image.get("split"),
            "image_id": as_name(image.get("cocoid")) or image.get("imgid"),
        }
        yield from read_record(record, f"{path}, image {number}", source="Karpathy's split")
