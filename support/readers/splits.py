"""The splits that a dataset declares: in a column, in lists, or in names of files and folders."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from support.readers.text import read_text

SPLITS = ("train", "val", "test")  # each is held out more strictly than the one before
SPLIT_ALIASES = {
    "restval": "train",  # Karpathy's; the others are Hugging Face's
    "training": "train",
    "dev": "val",
    "valid": "val",
    "validation": "val",
    "testing": "test",
    "eval": "test",
    "evaluation": "test",
}
SPLIT_NAME = re.compile("(?<![a-z])(?:train|val|test)")  # as in "testset", but not in "festival"
WORD = re.compile(r"[^\W\d_]+")


def standard_split(name: str) -> str:
    """As "val" for "Validation". A name that is no split's is only put in lower case."""
    name = name.strip().lower()
    return SPLIT_ALIASES.get(name, name)


def strictest(splits: Sequence[str]) -> str:
    """Where a photo belongs that is in several splits: a test photo must never be trained on."""
    return max(splits, key=lambda split: SPLITS.index(split) if split in SPLITS else -1)


def split_called(parts: Sequence[str]) -> str:
    """The split of the outermost name that is a split's and no more: "Test", "val2017"."""
    for part in parts:
        split = standard_split(part.rstrip("0123456789_- "))
        if split in SPLITS:
            return split
    return ""


def split_mentioned(parts: Sequence[str]) -> str:
    """The same, or else of the outermost name with one split among its words: "my_test_set"."""
    if split_called(parts):
        return split_called(parts)
    for part in parts:
        splits = set(map(standard_split, WORD.findall(part))) & set(SPLITS)
        if len(splits) == 1:
            return splits.pop()
    return ""


def split_of_caption_file(place: Path) -> str:
    """A caption file's name is chosen with care, so the start of a word is enough."""
    start = SPLIT_NAME.search(place.as_posix().lower())
    return split_mentioned(place.with_suffix("").parts) or (start[0] if start else "")


def splits_by_path(paths: Sequence[str]) -> list[str]:
    """The split that each photo's path names. Empty, unless the paths tell photos apart."""
    parts = [path.replace(os.sep, "/").split("/") for path in paths]
    shared = len(os.path.commonprefix(parts))  # a dataset may well lie in a folder called "test"
    parts = [each[shared:] for each in parts]
    splits = [split_mentioned(each[:-1]) or split_mentioned(each[-1:]) for each in parts]
    if not all(splits):  # then "test_tubes/" and "train.jpg" are what the photos show
        splits = [split_called(each[:-1]) for each in parts]
    return splits if len({split or "train" for split in splits}) > 1 else []


def flickr_lists(folder: Path) -> dict[str, str]:
    """Each photo's split, by Flickr8k's lists of file names."""
    listed: dict[str, str] = {}
    for file in sorted(folder.glob("Flickr_8k.*Images.txt")):
        split = standard_split(file.name.removeprefix("Flickr_8k.").removesuffix("Images.txt"))
        for name in read_text(file).split():
            listed[name] = strictest([split, listed.get(name, split)])
    return listed
