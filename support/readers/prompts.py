"""What `sample.py --text-file` names -> the prompts, each with the name of its painting."""

from pathlib import Path

from support.readers.layouts import read_captions
from support.readers.records import Photo


def read_prompts(path: Path) -> dict[Path, Photo]:
    """Each painting's file name, relative to the output folder, and its line."""
    return {Path(Path(photo.name).stem + ".png"): photo for photo in read_captions(path)}
