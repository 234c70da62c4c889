"""The shipped model's data: photos with their captions, and captions whose photos we lack."""

import json
from dataclasses import dataclass
from pathlib import Path

from config import Config
from data import Photo, load_dataset

_HELD_OUT = 200  # everyday photos with five captions, beside its own 60, to tune on
_MOST_SETS = {"coco": None, "flickr30k": 6000}  # Flickr8k already has many photos of that kind


@dataclass
class Sources:
    flickr: list[Photo]
    everyday: list[Photo]
    val: list[Photo]
    unseen: list[Photo]  # sets of captions alone; each one's `source` is the name of its file

    @staticmethod
    def read(data: Path) -> "Sources":
        flickr = load_dataset(Config(data=str(data / "flickr8k")))
        everyday = load_dataset(Config(data=str(data / "everyday")))
        held_out = [photo for photo in everyday["train"] if len(photo.captions) > 1][:_HELD_OUT]
        rest = [photo for photo in everyday["train"] if photo not in held_out]
        val = [*held_out, *everyday["val"], *everyday["test"]]
        unseen = []
        for name, most in _MOST_SETS.items():
            unseen += _sets_without_photos(data / "captions" / f"{name}.jsonl")[:most]
        return Sources(flickr["train"], rest, val, unseen)

    @property
    def real(self) -> list[Photo]:
        return self.flickr + self.everyday


def _sets_without_photos(file: Path) -> list[Photo]:
    """Lone captions are left out: one takes as long to imagine a photo for as five do."""
    records = map(json.loads, file.read_bytes().splitlines())
    sets = [record for record in records if len(record["captions"]) > 1]
    return [Photo(str(record["id"]), record["captions"], source=file.stem) for record in sets]
