"""Photos in batches, read from disk while the batch before is being worked on."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch import Tensor
from tqdm import tqdm

from files.photos import open_photos, to_pixels

BATCH = 32  # decoding this many photos' captions at once keeps a CPU's multipliers busy


def photo_batches(paths: list[Path], size: int) -> Iterator[tuple[list[Path], Tensor]]:
    """The photos that can be read, and their pixels, (B, 3, size, size)."""

    def read(start: int) -> list[tuple[Path, Tensor]]:
        opened = open_photos(paths[start : start + BATCH])
        return [(path, to_pixels(image, size)) for path, image in opened]

    with ThreadPoolExecutor(max_workers=1) as reader:
        coming = reader.submit(read, 0)
        for start in tqdm(range(0, len(paths), BATCH), "photos", delay=3):
            batch = coming.result()
            coming = reader.submit(read, start + BATCH)
            if batch:
                yield [path for path, _ in batch], torch.stack([pixels for _, pixels in batch])
