"""One caption file, in any format -> its rows. The content tells the format."""

import json
import re
from pathlib import Path
from typing import Any

from console import InputError
from files.records import Photo, Rows, cleaned, read_record
from files.remarks import EXCERPT, Remark, excerpt
from files.tables import TITLE_LINES, read_table
from files.text import read_text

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
            photo = Photo(match["image"], [match["caption"]], source="Flickr's token format")
            yield from cleaned(photo, where)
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
    if isinstance(content, list) or "images" not in content:  # COCO's results, or a single record
        records = content if isinstance(content, list) else [content]
        for number, record in enumerate(records, 1):
            yield from read_record(record, f"{path}, record {number}")
    elif "annotations" in content:
        yield from read_coco(path, content)
    else:
        yield from read_karpathy(path, content)


def read_coco(path: Path, content: dict[str, Any]) -> Rows:
    names = {str(image.get("id")): image.get("file_name") for image in content["images"]}
    for number, annotation in enumerate(content["annotations"], 1):
        where = f"{path}, annotation {number}"
        caption = annotation.get("caption")
        if not isinstance(caption, str) or annotation.get("image_id") is None:
            cause = "it needs an image_id and a caption"
            yield Remark(where, f"skipped, {cause}", json.dumps(annotation, ensure_ascii=False))
            continue
        image_id = str(annotation["image_id"])
        name = names.get(image_id) or image_id
        yield from cleaned(Photo(name, [caption], id=image_id, source="COCO's annotations"), where)


def read_karpathy(path: Path, content: dict[str, Any]) -> Rows:
    for number, image in enumerate(content["images"], 1):
        where = f"{path}, image {number}"
        sentences = image.get("sentences") or []
        captions = [sentence.get("raw") for sentence in sentences]
        complete = captions and all(isinstance(caption, str) for caption in captions)
        if not complete or not image.get("filename"):
            cause = "it needs a filename, and sentences with their raw text"
            yield Remark(where, f"skipped, {cause}", json.dumps(image, ensure_ascii=False))
            continue
        name = "/".join(filter(None, [image.get("filepath"), image["filename"]]))
        split = image.get("split") or ""
        image_id = str(image.get("cocoid", ""))
        yield from cleaned(Photo(name, captions, split, image_id, source="Karpathy's split"), where)
