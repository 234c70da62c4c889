"""The shipped model's data: photos with their captions, and captions whose photos we lack."""

import json
from dataclasses import dataclass
from pathlib import Path

from config import Config
from data import Photo, load_dataset

_HELD_OUT = 200  # everyday photos with five captions, beside its own 60, to tune on


@dataclass
class Sources:
    flickr: list[Photo]
    everyday: list[Photo]
    val: list[Photo]
    unseen: list[Photo]  # captions alone; each one's `source` is the name of its file

    @staticmethod
    def read(data: Path) -> "Sources":
        flickr = load_dataset(Config(data=str(data / "flickr8k")))
        everyday = load_dataset(Config(data=str(data / "everyday")))
        held_out = [photo for photo in everyday["train"] if len(photo.captions) > 1][:_HELD_OUT]
        rest = [photo for photo in everyday["train"] if photo not in held_out]
        val = [*held_out, *everyday["val"], *everyday["test"]]
        files = sorted((data / "captions").glob("*.jsonl"))
        unseen = [photo for file in files for photo in _without_photos(file)]
        return Sources(flickr["train"], rest, val, unseen)

    @property
    def real(self) -> list[Photo]:
        return self.flickr + self.everyday


def _without_photos(file: Path) -> list[Photo]:
    records = map(json.loads, file.read_bytes().splitlines())
    return [Photo(str(record["id"]), record["captions"], source=file.stem) for record in records]
