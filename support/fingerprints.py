"""What a run and its ancestors have trained on, so that none of it is scored as held out.

A photo has up to two fingerprints of 64 bits: one of its file's bytes, and one of its set of
captions, which survives resizing and renaming. Neither gives the photo or its captions away.
"""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import torch

from support.cache import digest
from support.checkpoints import reading
from support.dataset_record import read_record
from support.readers.records import Photo
from support.tensors import read_tensors, write_tensors

FINGERPRINTS = "fingerprints.safetensors"
_BYTES = 8  # among a million photos, chance matches one in 10^13 of those that are scored
_FEWEST_CAPTIONS = 2  # a lone caption, such as "a dog", may well be another photo's too


def _number(hexadecimal: str) -> int:
    return int.from_bytes(bytes.fromhex(hexadecimal)[:_BYTES], signed=True)


def of_picture(path: Path) -> int:
    return _number(digest(path))


def of_captions(captions: Iterable[str]) -> set[int]:
    """One fingerprint or none, whatever the captions' order, case, spacing and punctuation."""
    letters = {re.sub(r"[\W_]", "", caption.casefold()) for caption in captions}
    if len(letters) < _FEWEST_CAPTIONS:
        return set()
    return {_number(hashlib.sha256("\n".join(sorted(letters)).encode()).hexdigest())}


def of_photos(photos: list[Photo]) -> set[int]:
    """Captions that several pictures share, as a template's do, tell none of them apart."""
    pictures = [of_picture(photo.path) for photo in photos]
    pictures_with = defaultdict(set)
    for photo, picture in zip(photos, pictures, strict=True):
        for captions in of_captions(photo.captions):
            pictures_with[captions].add(picture)
    return {*pictures, *(captions for captions, its in pictures_with.items() if len(its) == 1)}


def unseen(photos: list[Photo], seen: set[int]) -> list[Photo]:
    return [p for p in photos if seen.isdisjoint({of_picture(p.path), *of_captions(p.captions)})]


def write_fingerprints(folder: Path, seen: set[int]) -> None:
    write_tensors(folder / FINGERPRINTS, {"seen": torch.tensor(sorted(seen), dtype=torch.long)})


def read_fingerprints(folder: Path) -> set[int]:
    """For a run that kept none, those of the training pictures in its record."""
    path = folder / FINGERPRINTS
    if not path.exists():
        entries = read_record(folder).values()
        return {_number(entry["picture"]) for entry in entries if entry["split"] == "train"}
    with reading(path):
        return set(read_tensors(path)["seen"].tolist())
