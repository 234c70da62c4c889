"""The feature cache: a file for each photo, in cache/. It is always safe to delete."""

import hashlib
from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from config import Config
from files import writes

DIGEST_LENGTH = 24  # hexadecimal digits: 96 bits, too many for two photos to share by chance
write_tensors = partial(writes.write_tensors, durable=False)  # a torn file is computed again


def digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()[:DIGEST_LENGTH]


def cache_files(photos: list[Path], config: Config) -> dict[Path, Path]:
    """Named after the photo's bytes and all that shapes its features, a file serves no other."""
    weights = config.weights
    if Path(weights).is_absolute():
        weights = digest(Path(weights))
        if config.backbone != "siglip":  # a folder without this may hold features at eps = 0
            weights += "-eps"
    elif config.backbone == "siglip" and weights != "random":
        weights = "published"
    folder = Path("cache", f"{config.backbone}-{weights}-{config.side}-{config.picture_size}")
    return {photo: folder / f"{digest(photo)}.safetensors" for photo in photos}


def is_whole(file: Path) -> bool:
    """Opening checks a file's length against its header."""
    try:
        with safe_open(file, "pt") as entry:
            return set(entry.keys()) == {"features", "pixels"}
    except (SafetensorError, FileNotFoundError):
        return False


def cached(files: list[Path], what: str) -> Tensor:
    """Read "features" (B, 64, F) or "pixels" (B, 3, S, S), from 0 to 1, through a memory map."""
    batch = torch.stack([safe_open(file, "pt").get_tensor(what).float() for file in files])
    return batch / 255 if what == "pixels" else batch
