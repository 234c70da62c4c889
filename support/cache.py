"""The feature cache: a file for each photo, in cache/. It is always safe to delete."""

import hashlib
from pathlib import Path

from config import Config

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from support.readers.records import Photo

DIGEST_LENGTH = 24  # hexadecimal digits: 96 bits, too many for two photos to share by chance


def digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()[:DIGEST_LENGTH]


def cache_files(photos: list[Photo], config: Config) -> list[Path]:
    """Named after the photo's bytes and all that shapes its features, a file serves no other."""
    weights = config.weights
    if Path(weights).is_absolute():
        weights = "file-" + digest(Path(weights))
    elif config.backbone == "siglip" and weights != "random":
        weights = "published"
    folder = Path("cache", f"{config.backbone}-{weights}-{config.side}-{config.picture_size}")
    names = [digest(photo.path) + "-flipped" * photo.mirrored for photo in photos]
    return [folder / f"{name}.safetensors" for name in names]


def is_whole(file: Path) -> bool:
    """Opening checks a file's length against its header. A torn file is computed again."""
    try:
        with safe_open(file, "pt") as entry:
            return set(entry.keys()) == {"features", "pixels"}
    except (SafetensorError, FileNotFoundError):
        return False


def stored(files: list[Path], what: str) -> Tensor:
    """Read "features" in half precision, or "pixels" as bytes, through a memory map."""
    return torch.stack([safe_open(file, "pt").get_tensor(what) for file in files])


def cached(files: list[Path], what: str) -> Tensor:
    """The same as floats: "features" (B, 64, F), or "pixels" (B, 3, S, S) from 0 to 1."""
    batch = stored(files, what).float()
    return batch / 255 if what == "pixels" else batch
