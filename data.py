"""Photos with their caption sets -> splits -> batches.

The paper learns from a photo and all its captions at once, so the photo is the unit here: it is
held out, shuffled and batched together with them. Reading the many formats that datasets come in
is plumbing, and is left to `files/`; see docs/datasets.md.
"""

import hashlib
import os
from pathlib import Path

import torch
from torch import Tensor

import scenes
from config import CAPTIONS, Config
from console import RANK, WORLD_SIZE
from files import captions as _captions
from files import datasets as _datasets
from files import folders as _folders
from files import layouts as _layouts
from files import records as _records
from files import search as _search
from files import splits as _splits
from files import tables as _tables
from files.datasets import Dataset  # the photos of "train", "val" and "test"
from files.records import Photo  # a name, its captions and its file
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
    return _datasets.join_datasets(datasets, config.limit or None)


def _load(path: Path, images: str = "") -> Dataset:
    photos = _datasets.find_dataset(path, images)
    return split_photos(photos, _datasets.dataset_folder(path))


def _scenes(split: str, config: Config) -> list[Photo]:
    drawn = split == "train" and not config.format_1
    describe = scenes.drawn_captions if drawn else scenes.captions_of
    numbers = scenes.SPLITS[split][: config.limit or None]
    return [Photo(str(n), describe(n), split, path=scenes.scene_file(n)) for n in numbers]


def split_photos(photos: list[Photo], folder: Path) -> Dataset:
    """The dataset's own splits. Those that it lacks are held out by a hash of each photo's name.

    Unlike a shuffle, a hash leaves each photo in its split when others are added or reordered.
    """
    splits = _datasets.declared_splits(photos, folder)
    file_names_differ = len({photo.path.name for photo in photos}) == len(photos)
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
        names = [photo.path.name if file_names_differ else photo.name for photo in pool]
        draws = [_uniform(lacking + name) for name in names]
        fewest = min(FEWEST_HELD_OUT, len(pool) // 3)  # but no more than a third of a tiny dataset
        cut = max([share, *sorted(draws)[:fewest]])
        splits[lacking] = [photo for photo, draw in zip(pool, draws, strict=True) if draw <= cut]
        splits[source] = [photo for photo, draw in zip(pool, draws, strict=True) if draw > cut]
    return splits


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
SPLITS = _splits.SPLITS
SPLIT_NAME = _splits.SPLIT_NAME
SPLIT_ALIASES = _splits.SPLIT_ALIASES
IMAGE_COLUMNS = _records.IMAGE_COLUMNS
CAPTION_COLUMNS = _records.CAPTION_COLUMNS
FLICKR_LINE = _captions.FLICKR_LINE
CAPTION_FILES = _folders.CAPTION_FILES
caption_files = _folders.caption_files
column_name = _records.column_name
locate = _search.locate
read_captions = _layouts.read_captions
read_json = _layouts.photos_only(_captions.read_json)
read_record = _layouts.photos_only(_records.read_record)
read_rows = _layouts.photos_only(_captions.read_rows)
read_table = _layouts.photos_only(_tables.read_table)
