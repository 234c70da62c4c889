"""The shipped model's data: photos with their captions, and captions whose photos we lack."""

import html
import json
from dataclasses import dataclass
from pathlib import Path

from config import Config

from data import load_dataset
from support.fingerprints import of_captions, of_photos
from support.readers.records import Photo

_HELD_OUT = 200  # everyday photos with five captions, beside its own 60, to tune on
_MOST_SETS = {"coco": None, "flickr30k": 6000}  # Flickr8k already has many photos of that kind


@dataclass
class Sources:
    flickr: list[Photo]
    everyday: list[Photo]
    val: list[Photo]
    imagined: list[Photo]  # sets of captions alone; each one's `source` is the name of its file

    @staticmethod
    def read(data: Path) -> "Sources":
        flickr = load_dataset(Config(data=str(data / "flickr8k")))
        everyday = load_dataset(Config(data=str(data / "everyday")))
        held_out = [photo for photo in everyday["train"] if len(photo.captions) > 1][:_HELD_OUT]
        rest = [photo for photo in everyday["train"] if photo not in held_out]
        val = [*held_out, *everyday["val"], *everyday["test"]]
        imagined = []
        for name, most in _MOST_SETS.items():
            imagined += _sets_without_photos(data / "captions" / f"{name}.jsonl")[:most]
        return Sources(flickr["train"], rest, val, imagined)

    @property
    def real(self) -> list[Photo]:
        return self.flickr + self.everyday

    def fingerprints(self) -> set[int]:
        """Of all that is trained on, so that the photos that we lack are not scored either."""
        seen = of_photos(self.real)
        for photo in self.imagined:
            seen |= of_captions(map(html.unescape, photo.captions))  # as a dataset's are read
        return seen


def _sets_without_photos(file: Path) -> list[Photo]:
    """Lone captions are left out: one takes as long to imagine a photo for as five do."""
    records = map(json.loads, file.read_bytes().splitlines())
    sets = [record for record in records if len(record["captions"]) > 1]
    return [Photo(str(record["id"]), record["captions"], source=file.stem) for record in sets]
