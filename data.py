"""Caption files on disk -> photos with their caption sets -> batches.

One reader takes COCO's and Karpathy's JSON, the Flickr token file, tables and JSON lines.
"""

import csv
import hashlib
import io
import json
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import scenes
from config import CAPTIONS, Config
from console import RANK, WORLD_SIZE, InputError, note
from text import pad

SPLITS = ("train", "val", "test")
SPLIT_ALIASES = {"restval": "train", "dev": "val", "valid": "val", "validation": "val"}
IMAGE_COLUMNS = ("image", "file_name", "filename", "image_name", "image_path", "file", "photo", "image_id")
CAPTION_COLUMNS = ("caption", "captions", "text", "comment", "description")
# What to look for in a dataset's folder, in this order.
CAPTION_FILES = (
    "dataset_*.json", "annotations/captions_*.json", "captions_*.json", "Flickr8k.token.txt", "*.token",
    "captions.*", "metadata.*", "results.csv", "*/metadata.*", "*.csv", "*.tsv", "*.jsonl", "*.json",
)  # fmt: skip


@dataclass
class Photo:
    name: str  # as the caption file has it
    captions: list[str] = field(default_factory=list)
    split: str = ""
    id: str = ""  # COCO's number, by which results files name a photo
    path: Path = Path()


def read_captions(path: Path) -> list[Photo]:
    """Every photo that a caption file or a dataset's folder names, with its captions."""
    if path.is_dir():
        files = caption_files(path)
        photos = []
        for file in files:
            folder = file.parent.relative_to(path) if file.stem == "metadata" else Path()
            hint = re.search("train|val|test", str(file.relative_to(path))) if len(files) > 1 else None
            for photo in read_captions(file):
                split = photo.split or (hint[0] if hint else "")
                photos.append(replace(photo, name=(folder / photo.name).as_posix(), split=split))
        return photos
    merged: dict[str, Photo] = {}
    try:
        for row in read_rows(path, path.read_text(encoding="utf-8-sig")):
            name = unicodedata.normalize("NFC", row.name.strip()).replace("\\", "/")
            photo = merged.setdefault(name, Photo(name, [], row.split, row.id))
            photo.captions += [" ".join(caption.split()) for caption in row.captions]
    except UnicodeDecodeError:
        raise InputError(f"{path}: not UTF-8 text; save it again as UTF-8") from None
    except json.JSONDecodeError as error:
        raise InputError(f"{path}: broken JSON ({error})") from None
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path}: not a caption file in COCO's or Karpathy's layout ({error!r})") from None
    if not merged:
        raise InputError(f"{path}: no captions in this file")
    return list(merged.values())


def caption_files(folder: Path) -> list[Path]:
    for pattern in CAPTION_FILES:
        if files := sorted(file for file in folder.glob(pattern) if not file.name.startswith(".")):
            if len(files) > 1 and not all(re.search("train|val|test", str(f.relative_to(folder))) for f in files):
                raise InputError(f"{folder}: several caption files ({files[0].name}, {files[1].name}); name one")
            return files
    raise InputError(f"{folder}: no caption file here (looked for {', '.join(CAPTION_FILES)})")


def read_rows(path: Path, text: str) -> Iterator[Photo]:
    """Tell the format by the content, and give one Photo for each row or annotation."""
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    first = lines[0][1].strip() if lines else ""
    if path.suffix.lower() == ".jsonl" or (len(lines) > 1 and re.fullmatch(r"\{.*\}", first)):
        for number, line in lines:
            try:
                yield from read_record(json.loads(line), f"{path}, line {number}")
            except json.JSONDecodeError as error:
                note(f"{path}, line {number}: skipped, broken JSON ({error.msg})")
    elif first.startswith(("{", "[")):
        yield from read_json(path, json.loads(text))
    elif re.match(r"[^\t]+#\d+\t", first):  # Flickr: "photo.jpg#0 <tab> caption"
        for number, line in lines:
            if match := re.match(r"([^\t]+)#\d+\t(.*)", line):
                yield Photo(match[1], [match[2]])
            else:
                note(f"{path}, line {number}: skipped, not `photo#number <tab> caption`")
    elif lines:
        yield from read_table(path, text)


def read_json(path: Path, content: Any) -> Iterator[Photo]:
    if isinstance(content, list) or "images" not in content:  # COCO's results, or a single record
        for number, record in enumerate(content if isinstance(content, list) else [content], 1):
            yield from read_record(record, f"{path}, record {number}")
    elif "annotations" in content:  # COCO
        names = {str(image["id"]): image.get("file_name", str(image["id"])) for image in content["images"]}
        for annotation in content["annotations"]:
            id = str(annotation["image_id"])
            yield Photo(names.get(id, id), [annotation["caption"]], id=id)
    else:  # Karpathy
        for image in content["images"]:
            name = "/".join(filter(None, [image.get("filepath"), image["filename"]]))
            captions = [sentence["raw"] for sentence in image["sentences"]]
            yield Photo(name, captions, image.get("split", ""), str(image.get("cocoid", "")))


def read_table(path: Path, text: str) -> Iterator[Photo]:
    for delimiter in ",;\t|":
        # Flickr30k puts a space after its bars and never quotes; elsewhere a quote may follow a space.
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=delimiter != "|", strict=True)
        rows = (row for row in reader if any(cell.strip() for cell in row))
        try:
            header = [column_name(cell) for cell in next(rows, [])]
        except csv.Error:
            continue
        if set(header) & set(IMAGE_COLUMNS) and set(header) & set(CAPTION_COLUMNS):
            break
    else:
        raise InputError(
            f"{path}: the first row must name a photo column ({', '.join(IMAGE_COLUMNS)}) "
            f"and a caption column ({', '.join(CAPTION_COLUMNS)})"
        )
    if twice := [name for name in (*IMAGE_COLUMNS, *CAPTION_COLUMNS) if header.count(name) > 1]:
        raise InputError(f"{path}: two columns are called {twice[0]}; give each caption a row of its own")
    try:
        for row in rows:
            if any(cell.strip() for cell in row[len(header) :]):
                note(
                    f"{path}, line {reader.line_num}: skipped, more cells than the header (an unquoted {delimiter!r}?)"
                )
            else:
                yield from read_record(dict(zip(header, row, strict=False)), f"{path}, line {reader.line_num}")
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}: unbalanced quotes ({error})") from None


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
    by_name = defaultdict(list)
    if not all((root / photo.name).is_file() for photo in photos):
        for folder, _, names in os.walk(root, followlinks=True):
            for name in names:
                by_name[unicodedata.normalize("NFC", name)].append(Path(folder, name))
    found, lost = [], []
    for photo in photos:
        direct = root / photo.name
        paths = [direct] if direct.is_file() else by_name[direct.name]
        if len(paths) == 1:
            found.append(replace(photo, path=paths[0]))
        else:
            lost.append(f"{photo.name} ({len(paths)} files have this name)" if paths else photo.name)
    if not found:
        raise InputError(f"{root}: none of the photos, such as {lost[0]}, is here; name their folder with --images")
    if lost:
        note(f"{len(lost)} photos not found under {root}, skipped: {', '.join(lost[:10])}{' ...' * (len(lost) > 10)}")
    return found


def split_photos(photos: list[Photo], folder: Path) -> dict[str, list[Photo]]:
    """The dataset's own splits. Those that it lacks are held out by a hash of each photo's name."""
    listed = {
        name: file.name.removeprefix("Flickr_8k.").removesuffix("Images.txt")
        for file in folder.glob("Flickr_8k.*Images.txt")
        for name in file.read_text(encoding="utf-8-sig").split()
    }
    if listed and (unlisted := sum(photo.path.name not in listed for photo in photos)):
        note(f"{unlisted} photos are in none of the Flickr_8k.*Images.txt lists, skipped")
    splits: dict[str, list[Photo]] = {name: [] for name in SPLITS}
    for photo in photos:
        if split := listed.get(photo.path.name) if listed else photo.split.strip().lower() or "train":
            if SPLIT_ALIASES.get(split, split) not in splits:
                raise InputError(f"{folder}: {photo.name} is in split {split!r}, not one of {', '.join(SPLITS)}")
            splits[SPLIT_ALIASES.get(split, split)].append(photo)
    for name in ("test", "val"):
        if not splits[name]:
            source, share = ("val", 0.5) if len(splits["val"]) > 3 else ("train", 0.05)
            draws = [hashlib.sha256(os.fsencode(name + photo.path.name)).digest()[:4] for photo in splits[source]]
            cut = max([int(share * 2**32).to_bytes(4), *sorted(draws)[: min(2, len(draws) // 3)]])  # two at least
            splits[name] = [photo for photo, draw in zip(splits[source], draws, strict=True) if draw <= cut]
            splits[source] = [photo for photo, draw in zip(splits[source], draws, strict=True) if draw > cut]
    return splits


def load_dataset(config: Config) -> dict[str, list[Photo]]:
    """The train, val and test photos of `config.data`, or of the built-in scenes."""
    limit = config.limit or None
    if not config.data:
        return {
            split: [Photo(str(n), scenes.captions_of(n), split, path=scenes.scene_file(n)) for n in numbers[:limit]]
            for split, numbers in scenes.SPLITS.items()
        }
    path = Path(config.data)
    photos = read_captions(path)
    total = sum(len(photo.captions) for photo in photos)
    photos = [replace(photo, captions=[text for text in photo.captions if re.search(r"\w", text)]) for photo in photos]
    if empty := total - sum(len(photo.captions) for photo in photos):
        note(f"{path}: {empty} captions without words dropped")
    if not (photos := [photo for photo in photos if photo.captions]):
        raise InputError(f"{path}: every caption is empty")
    folder = path if path.is_dir() else path.parent
    root = Path(config.images) if config.images else folder.parent if folder.name == "annotations" else folder
    return {split: members[:limit] for split, members in split_photos(locate(photos, root), folder).items()}


def batch_indices(size: int, batch_size: int, number: int, seed: int) -> list[int]:
    """This process's photos for batch `number`. Each epoch is a fresh shuffle of all `size` photos.

    It depends on its arguments alone, so a resumed run sees the same batches as an unbroken one.
    """
    start = (number * WORLD_SIZE + RANK) * batch_size
    epochs = range(start // size, (start + batch_size - 1) // size + 1)
    order = [torch.randperm(size, generator=torch.Generator().manual_seed(seed + 7919 * epoch)) for epoch in epochs]
    return torch.cat(order)[start % size :][:batch_size].tolist()


def caption_batch(caption_sets: list[list[list[int]]], length: int) -> Tensor:
    """Up to five captions of each photo, freshly shuffled. Missing ones are all padding: (B, N, L)."""
    shuffled = [[captions[i] for i in torch.randperm(len(captions))[:CAPTIONS].tolist()] for captions in caption_sets]
    return torch.stack([pad(captions, length, rows=max(map(len, shuffled))) for captions in shuffled])
