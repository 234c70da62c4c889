"""The splits' names, and how the names of files and folders tell them."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

SPLITS = ("train", "val", "test")  # each is held out more strictly than the one before
_ALIASES = {
    **dict.fromkeys(["training", "restval"], "train"),
    **dict.fromkeys(["valid", "validation", "dev"], "val"),
    **dict.fromkeys(["testing", "eval", "evaluation"], "test"),
}
_SPLIT_NAME = re.compile("(?<![a-z])(?:train|val|test)")  # as in "testset", but not in "festival"
_WORD = re.compile(r"[^\W\d_]+")


def standard_split(name: str) -> str:
    """As "val" for "Validation". A name that is no split's is only put in lower case."""
    name = name.strip().lower()
    return _ALIASES.get(name, name)


def strictest(splits: Sequence[str]) -> str:
    """Where a photo belongs that is in several splits: a test photo must never be trained on."""
    return max(splits, key=lambda split: SPLITS.index(split) if split in SPLITS else -1, default="")


def _split_called(parts: Sequence[str]) -> str:
    """The split of the outermost name that is a split's and no more: "Test", "val2017"."""
    splits = (standard_split(part.rstrip("0123456789_- ")) for part in parts)
    return next((split for split in splits if split in SPLITS), "")


def split_mentioned(parts: Sequence[str]) -> str:
    """The same, or else of the outermost name with one split among its words: "my_test_set"."""
    mentions = (set(map(standard_split, _WORD.findall(part))) & set(SPLITS) for part in parts)
    return _split_called(parts) or next((each.pop() for each in mentions if len(each) == 1), "")


def split_of_caption_file(place: Path) -> str:
    """A caption file's name is chosen with care, so the start of a word is enough."""
    start = _SPLIT_NAME.search(place.as_posix().lower())
    return split_mentioned(place.with_suffix("").parts) or (start[0] if start else "")


def splits_by_path(paths: Sequence[str]) -> list[str]:
    """The split that each photo's path names. Empty, unless the paths tell photos apart."""
    parts = [path.replace(os.sep, "/").split("/") for path in paths]
    shared = len(os.path.commonprefix(parts))  # a dataset may well lie in a folder called "test"
    parts = [each[shared:] for each in parts]
    splits = [split_mentioned(each[:-1]) or split_mentioned(each[-1:]) for each in parts]
    if not all(splits):  # then "test_tubes/" and "train.jpg" are what the photos show
        splits = [_split_called(each[:-1]) for each in parts]
    return splits if len({split or "train" for split in splits}) > 1 else []
