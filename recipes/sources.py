"""The shipped model's data: photos with their captions, and captions whose photos we lack."""

import html
import json
from dataclasses import dataclass, replace
from pathlib import Path

from config import Config

from data import load_dataset
from support.fingerprints import of_captions, of_photos
from support.readers.records import Photo

_HELD_OUT = 200  # everyday photos with five captions, beside its own 60, to tune on


@dataclass
class Sources:
    flickr: list[Photo]
    everyday: list[Photo]
    val: list[Photo]
    imagined: list[Photo]  # captions alone: five of a photo, or a lone one

    @staticmethod
    def read(data: Path) -> "Sources":
        flickr = load_dataset(Config(data=str(data / "flickr8k")))
        everyday = load_dataset(Config(data=str(data / "everyday")))
        held_out = [photo for photo in everyday["train"] if len(photo.captions) > 1][:_HELD_OUT]
        rest = [replace(p, source="coco") for p in everyday["train"] if p not in held_out]
        val = [*held_out, *everyday["val"], *everyday["test"]]
        imagined = _without_photos(data, "coco") + _without_photos(data, "flickr30k")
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


def _without_photos(data: Path, name: str) -> list[Photo]:
    lines = (data / "captions" / f"{name}.jsonl").read_bytes().splitlines()
    return [Photo(str(row["id"]), row["captions"], source=name) for row in map(json.loads, lines)]
