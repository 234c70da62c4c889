"""Photos with their caption sets -> splits -> batches.

The paper learns from a photo and all its captions at once, so the photo is the unit here: it is
held out, shuffled and batched together with them. Reading the many formats that datasets come in
is plumbing, and is left to `files/`; see docs/datasets.md.

A `Photo` is a name, its captions and its file. A `Dataset` has those of "train", "val" and "test".
"""

import hashlib
import os
from collections import Counter
from pathlib import Path

import torch
from torch import Tensor

import files.captions
import files.folders
import files.layouts
import files.records
import files.search
import files.splits
import files.tables
import scenes
from config import CAPTIONS, Config
from console import RANK, WORLD_SIZE
from files.datasets import Dataset, dataset_folder, declared_splits, find_dataset, join_datasets
from files.records import Photo
from text import pad

HELD_OUT = 0.05  # of the training photos, for each split that a dataset lacks
FEWEST_HELD_OUT = 2  # a distance between sets of pictures needs two of each
EPOCH_STRIDE = 7919  # a large prime, so that nearby seeds do not share their shuffles


def load_dataset(config: Config) -> Dataset:
    """The train, val and test photos of the config's datasets, or of the built-in scenes."""
    if not config.data:
        return {split: _scenes(split, config) for split in scenes.SPLITS}
    datasets = [_load(Path(config.data), config.images)]
    datasets += [_load(Path(path)) for path in config.more_data]
    return join_datasets(datasets, config.limit or None)


def _load(path: Path, images: str = "") -> Dataset:
    photos = find_dataset(path, images)
    return split_photos(photos, dataset_folder(path))


def _scenes(split: str, config: Config) -> list[Photo]:
    drawn = split == "train" and not config.format_1
    describe = scenes.drawn_captions if drawn else scenes.captions_of
    numbers = scenes.SPLITS[split][: config.limit or None]
    return [Photo(str(n), describe(n), split, path=scenes.scene_file(n)) for n in numbers]


def split_photos(photos: list[Photo], folder: Path) -> Dataset:
    """The dataset's own splits. Those that it lacks are held out by a hash of each photo's name.

    Unlike a shuffle, a hash leaves each photo in its split when others are added or reordered.
    """
    splits = declared_splits(photos, folder)
    by_file_name = _file_names_tell_apart(photos)
    for lacking in ("test", "val"):
        if splits[lacking]:
            continue
        if len(splits["val"]) >= 2 * FEWEST_HELD_OUT:  # COCO's test captions are secret
            source = "val"
            share = 0.5
        else:
            source = "train"
            share = HELD_OUT
        pool = splits[source]
        names = [photo.path.name if by_file_name else photo.name for photo in pool]
        draws = [_uniform(lacking + name) for name in names]
        fewest = min(FEWEST_HELD_OUT, len(pool) // 3)  # but no more than a third of a tiny dataset
        cut = max([share, *sorted(draws)[:fewest]])
        splits[lacking] = [photo for photo, draw in zip(pool, draws, strict=True) if draw <= cut]
        splits[source] = [photo for photo, draw in zip(pool, draws, strict=True) if draw > cut]
    return splits


def _file_names_tell_apart(photos: list[Photo]) -> bool:
    """Not where most of them repeat, as in cats/1.jpg and dogs/1.jpg: there the folder counts too.

    Anywhere else, the odd photo whose file name repeats another's just shares that one's draw.
    """
    counts = Counter(photo.path.name for photo in photos)
    repeating = sum(count for count in counts.values() if count > 1)
    return repeating <= len(photos) / 2


def _uniform(label: str) -> float:
    """A number from 0 to 1 that looks random, and depends on the label alone."""
    digest = hashlib.sha256(os.fsencode(label)).digest()
    return int.from_bytes(digest[:4]) / 2**32


def batch_indices(size: int, batch_size: int, number: int, seed: int) -> list[int]:
    """This process's photos for batch `number`, from a fresh shuffle of all `size` each epoch.

    It keeps no state, so a resumed run sees the batches that an unbroken one would.
    """
    start = (number * WORLD_SIZE + RANK) * batch_size
    first_epoch, offset = divmod(start, size)
    last_epoch = (start + batch_size - 1) // size
    shuffles = []
    for epoch in range(first_epoch, last_epoch + 1):
        generator = torch.Generator().manual_seed(seed + EPOCH_STRIDE * epoch)
        shuffles.append(torch.randperm(size, generator=generator))
    return torch.cat(shuffles)[offset : offset + batch_size].tolist()


def caption_batch(caption_sets: list[list[list[int]]], length: int) -> Tensor:
    """Up to five captions of each photo, freshly shuffled. Missing ones are padding: (B, N, L)."""
    chosen = []
    for captions in caption_sets:
        order = torch.randperm(len(captions))[:CAPTIONS]
        chosen.append([captions[index] for index in order.tolist()])
    rows = max(len(captions) for captions in chosen)
    return torch.stack([pad(captions, length, rows=rows) for captions in chosen])


# What `files/` does for datasets, under the names that this module offers.
SPLITS = files.splits.SPLITS
SPLIT_NAME = files.splits.SPLIT_NAME
SPLIT_ALIASES = files.splits.SPLIT_ALIASES
IMAGE_COLUMNS = files.records.IMAGE_COLUMNS
CAPTION_COLUMNS = files.records.CAPTION_COLUMNS
FLICKR_LINE = files.captions.FLICKR_LINE
CAPTION_FILES = files.folders.CAPTION_FILES
caption_files = files.folders.caption_files
column_name = files.records.column_name
locate = files.search.locate
read_captions = files.layouts.read_captions
read_json = files.layouts.photos_only(files.captions.read_json)
read_record = files.layouts.photos_only(files.records.read_record)
read_rows = files.layouts.photos_only(files.captions.read_rows)
read_table = files.layouts.photos_only(files.tables.read_table)
