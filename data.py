"""Caption files on disk -> photos with their caption sets -> batches. One reader takes every format."""

import csv
import hashlib
import io
import json
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import scenes
from config import CAPTIONS, Config
from console import RANK, WORLD_SIZE, InputError, failing_as, note
from text import pad

SPLITS = ("train", "val", "test")
SPLIT_NAME = re.compile("(?<![a-z])(?:train|val|test)")  # as in "captions_val2017", but not in "festival"
SPLIT_ALIASES = {"restval": "train", "dev": "val", "valid": "val", "validation": "val"}
IMAGE_COLUMNS = ("image", "file_name", "filename", "image_name", "image_path", "file", "photo", "image_id")
CAPTION_COLUMNS = ("caption", "captions", "text", "comment", "description")
FLICKR_LINE = re.compile(r"(?P<image>[^\t]+)#\d+\t(?P<caption>.*)")  # photo.jpg#0 <tab> caption
# What to look for in a dataset's folder, in this order.
CAPTION_FILES = ("dataset_*.json", "annotations/captions_*.json", "captions_*.json", "Flickr8k.token.txt", "*.token",
                 "captions.*", "metadata.*", "results.csv", "*/metadata.*", "*.csv", "*.tsv", "*.jsonl", "*.json")
Dataset = dict[str, list["Photo"]]  # the photos of each split


@dataclass
class Photo:
    name: str  # as the caption file has it
    captions: list[str]
    split: str = ""
    id: str = ""  # COCO's number, by which results files name a photo
    path: Path = Path()


def read_captions(path: Path, keep_empty: bool = False) -> list[Photo]:
    """Every photo that a caption file or a dataset's folder names, with its captions."""
    files = caption_files(path) if path.is_dir() else [path]
    merged: dict[str, Photo] = {}
    empty = 0
    for file in files:
        # In a dataset of several files, each file's place tells its split, and Hugging Face's its photos' folder.
        place = file.relative_to(path) if len(files) > 1 else Path()
        hint, folder = "".join(SPLIT_NAME.findall(str(place))[:1]), place.parent if place.stem == "metadata" else Path()
        with failing_as(f"{file}: not a caption file, or a broken one ({{cause}})"):
            for row in read_rows(file):
                name = unicodedata.normalize("NFC", (folder / row.name.strip().replace("\\", "/")).as_posix())
                captions = [" ".join(text.split()) for text in row.captions if keep_empty or re.search(r"\w", text)]
                empty += len(row.captions) - len(captions)
                if captions:
                    merged.setdefault(name, Photo(name, [], row.split or hint, row.id)).captions += captions
    if not merged:
        raise InputError(f"{path}: no captions in this file")
    if empty:
        note(f"{path}: {empty} captions without words dropped")
    return list(merged.values())


def caption_files(folder: Path) -> list[Path]:
    for pattern in CAPTION_FILES:
        if files := sorted(file for file in folder.glob(pattern) if not file.name.startswith(".")):
            if len(files) > 1 and not all(SPLIT_NAME.search(str(f.relative_to(folder))) for f in files):
                raise InputError(f"{folder}: several caption files ({files[0].name}, {files[1].name}); name one")
            return files
    raise InputError(f"{folder}: no caption file here (looked for {', '.join(CAPTION_FILES)})")


def read_rows(path: Path) -> Iterator[Photo]:
    """Tell the format by the content, and give one Photo for each row or annotation."""
    with failing_as(f"{path}: cannot be read as UTF-8 text ({{cause}})"):
        text = path.read_text(encoding="utf-8-sig")
    lines = [(f"{path}, line {number}", line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    first = lines[0][1].strip() if lines else ""
    if (path.suffix.lower() == ".jsonl" and first[:1] != "[") or (len(lines) > 1 and re.fullmatch(r"\{.*\}", first)):
        for where, line in lines:
            try:
                yield from read_record(json.loads(line), where)
            except json.JSONDecodeError as error:
                note(f"{where}: skipped, broken JSON ({error.msg})")
    elif first.startswith(("{", "[")):
        yield from read_json(path, json.loads(text))
    elif FLICKR_LINE.match(first):
        for where, line in lines:
            yield from read_record(match.groupdict() if (match := FLICKR_LINE.match(line)) else {}, where)
    elif lines:
        yield from read_table(path, text, delimiter=max(",;\t|", key=first.count))


def read_json(path: Path, content: Any) -> Iterator[Photo]:
    if isinstance(content, list) or "images" not in content:  # COCO's results, or a single record
        for number, record in enumerate(content if isinstance(content, list) else [content], 1):
            yield from read_record(record, f"{path}, record {number}")
    elif "annotations" in content:  # COCO
        names = {str(image["id"]): image.get("file_name", str(image["id"])) for image in content["images"]}
        for annotation in content["annotations"]:
            yield Photo(names.get(id := str(annotation["image_id"]), id), [annotation["caption"]], id=id)
    else:  # Karpathy
        for image in content["images"]:
            name = "/".join(filter(None, [image.get("filepath"), image["filename"]]))
            captions = [sentence["raw"] for sentence in image["sentences"]]
            yield Photo(name, captions, image.get("split", ""), str(image.get("cocoid", "")))


def read_table(path: Path, text: str, delimiter: str) -> Iterator[Photo]:
    # Flickr30k puts a space after its bars and never quotes; elsewhere a quote may follow a space.
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=delimiter != "|", strict=True)
    rows = (row for row in reader if any(cell.strip() for cell in row))
    header, line = [column_name(cell) for cell in next(rows, [])], reader.line_num
    for columns in (IMAGE_COLUMNS, CAPTION_COLUMNS):
        if max(map(header.count, columns)) != 1:
            raise InputError(f"{path}: the first row must name, once, a column {' or '.join(columns)}")
    try:
        for row in rows:
            where = f"{path}, line {(line := reader.line_num)}"
            if any(cell.strip() for cell in row[len(header) :]):
                note(f"{where}: skipped, more cells than the header (an unquoted {delimiter!r}?)")
            else:
                yield from read_record(dict(zip(header, row, strict=False)), where)
    except csv.Error as error:
        raise InputError(f"{path}, after line {line}: unbalanced quotes ({error})") from None


def column_name(text: str) -> str:
    return re.sub(r"[\s-]+", "_", text.strip().lower())


def read_record(record: Any, where: str) -> Iterator[Photo]:
    """A table's row or a JSON object: one photo, with one caption or a list of them."""
    cells = {column_name(key): value for key, value in record.items()} if isinstance(record, dict) else {}
    name = next((cells[column] for column in IMAGE_COLUMNS if column in cells), None)
    value = next((cells[column] for column in CAPTION_COLUMNS if column in cells), None)
    captions: list[Any] = value if isinstance(value, list) else [value]
    if isinstance(name, str | int) and str(name).strip() and all(isinstance(text, str) for text in captions):
        yield Photo(str(name), captions, str(cells.get("split") or ""), str(cells.get("image_id", "")))
    else:
        note(f"{where}: skipped, it needs a photo ({IMAGE_COLUMNS[0]}) and its text ({CAPTION_COLUMNS[0]})")


def locate(photos: list[Photo], root: Path) -> list[Photo]:
    """Find each photo's file: at its name under `root`, else the one file of that name anywhere below."""
    by_name, named = defaultdict(list), {root / photo.name for photo in photos}
    if not all(path.is_file() for path in named):
        for file in {Path(at, name) for at, _, names in os.walk(root, followlinks=True) for name in names} - named:
            by_name[unicodedata.normalize("NFC", file.name)].append(file)
    paths = [[path] if (path := root / photo.name).is_file() else by_name[path.name] for photo in photos]
    found = [replace(photo, path=each[0]) for photo, each in zip(photos, paths, strict=True) if len(each) == 1]
    lost = [p.name + " (ambiguous)" * bool(each) for p, each in zip(photos, paths, strict=True) if len(each) != 1]
    if not found:
        raise InputError(f"{root}: none of the photos, such as {lost[0]}, is here; name their folder with --images")
    if lost:
        note(f"{len(lost)} photos not found under {root}, skipped: {', '.join(lost[:10])}{' ...' * (len(lost) > 10)}")
    return found


def split_photos(photos: list[Photo], folder: Path) -> Dataset:
    """The dataset's own splits. Those that it lacks are held out by a hash of each photo's name."""
    listed = {
        name: file.name.removeprefix("Flickr_8k.").removesuffix("Images.txt")
        for file in folder.glob("Flickr_8k.*Images.txt")
        for name in file.read_text(encoding="utf-8-sig").split()
    }
    if listed and (unlisted := sum(photo.path.name not in listed for photo in photos)):
        note(f"{unlisted} photos are in none of the Flickr_8k.*Images.txt lists, skipped")
    splits: Dataset = {name: [] for name in SPLITS}
    for photo in photos:
        if split := listed.get(photo.path.name) if listed else photo.split.strip().lower() or "train":
            if SPLIT_ALIASES.get(split, split) not in splits:
                raise InputError(f"{folder}: {photo.name} is in split {split!r}, not one of {', '.join(SPLITS)}")
            splits[SPLIT_ALIASES.get(split, split)].append(photo)
    unique = len({photo.path.name for photo in photos}) == len(photos)  # else the folders tell photos apart
    for name in ("test", "val"):
        if not splits[name]:
            source, share = ("val", 0.5) if len(splits["val"]) > 3 else ("train", 0.05)
            labels = (name + (photo.path.name if unique else photo.name) for photo in splits[source])
            draws = [hashlib.sha256(os.fsencode(label)).digest()[:4] for label in labels]
            cut = max([int(share * 2**32).to_bytes(4), *sorted(draws)[: min(2, len(draws) // 3)]])  # two at least
            splits[name] = [photo for photo, draw in zip(splits[source], draws, strict=True) if draw <= cut]
            splits[source] = [photo for photo, draw in zip(splits[source], draws, strict=True) if draw > cut]
    return splits


def load_dataset(config: Config) -> Dataset:
    """The train, val and test photos of `config.data`, or of the built-in scenes."""
    limit = config.limit or None
    if not config.data:
        return {split: [Photo(str(n), scenes.captions_of(n), split, path=scenes.scene_file(n)) for n in numbers[:limit]]
                for split, numbers in scenes.SPLITS.items()}
    path = Path(config.data)
    folder = path if path.is_dir() else path.parent
    root = Path(config.images) if config.images else folder.parent if folder.name == "annotations" else folder
    splits = split_photos(locate(read_captions(path), root), folder)
    return {split: photos[:limit] for split, photos in splits.items()}


def batch_indices(size: int, batch_size: int, number: int, seed: int) -> list[int]:
    """This process's photos for batch `number`, from a fresh shuffle each epoch. It keeps no state, so runs resume."""
    start = (number * WORLD_SIZE + RANK) * batch_size
    epochs = range(start // size, (start + batch_size - 1) // size + 1)
    order = [torch.randperm(size, generator=torch.Generator().manual_seed(seed + 7919 * epoch)) for epoch in epochs]
    return torch.cat(order)[start % size :][:batch_size].tolist()


def caption_batch(caption_sets: list[list[list[int]]], length: int) -> Tensor:
    """Up to five captions of each photo, freshly shuffled. Missing ones are all padding: (B, N, L)."""
    shuffled = [[captions[i] for i in torch.randperm(len(captions))[:CAPTIONS].tolist()] for captions in caption_sets]
    return torch.stack([pad(captions, length, rows=max(map(len, shuffled))) for captions in shuffled])
