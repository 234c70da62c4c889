"""Photos with their caption sets -> splits -> words -> batches.

The paper learns from a photo and all its captions at once, so the photo is the unit here: it is
held out, drawn and batched together with them. docs/datasets.md has the formats that are read.

    python data.py PATH...    how a dataset is read and split, as JSON lines that are a dataset too
"""

import hashlib
import json
import os
import random
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from PIL import Image, ImageOps
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from config import CAPTIONS, PAD, SPECIAL, UNK, Config
from extras import scenes
from support import datasets, files, flags, networks, photos, words


@dataclass
class Photo:
    name: str  # as the caption file has it
    path: Path
    captions: list[str]
    split: str  # as the dataset declares it, if it does

    @cached_property
    def digest(self) -> str:
        return files.digest(self.path.read_bytes())


Dataset = dict[str, list[Photo]]  # the photos of "train", "val" and "test"


def load_dataset(config: Config) -> Dataset:
    """The config's datasets, each split by its own rules and then joined."""
    return join([hold_out(each) for each in read_datasets(config)], config.limit)


def read_datasets(config: Config) -> list[list[Photo]]:
    if not config.data:
        return [[Photo(*scene) for scene in scenes.dataset(config.limit)]]
    first = datasets.read_dataset(Path(config.data), config.images)
    others = [datasets.read_dataset(Path(path)) for path in config.more_data]
    return [[Photo(r.name, r.path, r.captions, r.split) for r in rows] for rows in (first, *others)]


def view_of(photo: Photo, image: Image.Image, view: int, size: int) -> Tensor:
    """Not in the paper: view 0 is the photo, odd views are mirrored, and from 2 on are crops."""
    if view >= 2:
        rng = random.Random(f"{photo.digest} {view}")
        side = rng.uniform(0.8, 1)  # a smaller crop would lose what the captions tell of
        left = rng.uniform(0, 1 - side) * image.width
        top = rng.uniform(0, 1 - side) * image.height
        box = (left, top, left + side * image.width, top + side * image.height)
        image = image.resize((size, size), box=box)
    return photos.to_pixels(ImageOps.mirror(image) if view % 2 else image, size)


class Vocabulary:
    """The training captions' commonest words.

    The paper's tokens are BERT's word pieces. Ours are whole words: the output layer is small, and
    masks that are filled at once cannot make half a word.
    """

    def __init__(self, known: Iterable[str] = ()) -> None:
        self.words = dict.fromkeys(known)  # each once, in order
        self.tokens = [*SPECIAL, *self.words]
        self.ids = {token: index for index, token in enumerate(self.tokens)}
        self.is_written = torch.arange(len(self.tokens)) >= len(SPECIAL)  # special tokens never are

    def extended(self, captions: Iterable[str], most: int) -> "Vocabulary":
        """This vocabulary and the `most` commonest words of `captions`. Old ones keep their ids."""
        counts = Counter(word for caption in captions for word in words.split(caption))
        return Vocabulary([*self.words, *(word for word, _ in counts.most_common(most))])

    def encode(self, caption: str) -> list[int]:
        return [self.ids.get(word, UNK) for word in words.split(caption)]

    def decode(self, ids: Iterable[int]) -> str:
        return words.join(self.tokens[i] for i in ids if i != PAD)

    def embeddings(self, bert: str) -> Tensor:
        """Words start from BERT's embeddings: the mean of their pieces', or else random."""
        if bert == "random":
            return torch.randn(len(self.tokens), 384)  # as wide as MiniLM's
        rows, table = networks.bert_embeddings(bert)
        vectors = table.mean(0) + table.std(0) * torch.randn(len(self.tokens), table.shape[1])
        for index, token in enumerate(self.tokens):
            if pieces := words.bert_pieces(token, rows):
                vectors[index] = table[[rows[piece] for piece in pieces]].mean(0)
        return vectors


def pad(captions: list[list[int]], length: int) -> Tensor:
    """Cut or pad each caption to `length`: (N, L)."""
    padded = [(ids + [PAD] * length)[:length] for ids in captions]
    return torch.tensor(padded, dtype=torch.long).view(-1, length)


def whole_captions(encoded: list[list[list[int]]], length: int) -> list[list[list[int]]]:
    """Drop captions over `length`, since cut ones teach fragments. If most are, keep all."""
    whole = [[ids for ids in captions if len(ids) <= length] for captions in encoded]
    return whole if 2 * sum(map(len, whole)) >= sum(map(len, encoded)) else encoded


class Examples:
    """A split, ready for batches. A batch follows from torch's seed, and from nothing else."""

    def __init__(
        self,
        split: list[Photo],
        cached: dict[str, list[Tensor]],
        vocabulary: Vocabulary,
        length: int,
    ) -> None:
        """`cached` is what `features.extract` keeps of each photo."""
        self.photos = split
        self.cached = cached
        encoded = [[vocabulary.encode(text) for text in photo.captions] for photo in split]
        sets = {"i2t": whole_captions(encoded, length), "t2i": encoded}
        self.captions = {task: [pad(each, length) for each in sets[task]] for task in sets}
        # To caption, a photo is drawn by its number of captions, or a lone one is learned by heart.
        counts = torch.tensor([len(each) for each in sets["i2t"]]).float()
        self.odds = {"i2t": counts, "t2i": torch.ones_like(counts)}
        other = {"left": "right", "right": "left"}  # these change places in a mirrored photo
        swapped = [re.sub(r"\b(left|right)\b", lambda m: other[m[0]], t) for t in vocabulary.tokens]
        self.mirrored = torch.tensor([vocabulary.ids.get(token, UNK) for token in swapped])

    def batch(self, task: str, size: int) -> tuple[Tensor, Tensor]:
        """Grid features to caption, or visual tokens to paint; and shuffled captions, (B, N, L)."""
        index = self.odds[task].multinomial(size, replacement=True)
        image, view = self._views("features" if task == "i2t" else "cells", index)
        sets = [self.captions[task][i] for i in index.tolist()]
        shuffled = [captions[torch.randperm(len(captions))[:CAPTIONS]] for captions in sets]
        text = pad_sequence(shuffled, batch_first=True, padding_value=PAD)
        return image, torch.where(view[:, None, None] % 2 == 1, self.mirrored[text], text)

    def gan_batch(self, size: int, side: int) -> tuple[Tensor, Tensor]:
        """Visual tokens (B, 64), and the pictures (B, 3, S, S) to rebuild from them."""
        index = torch.randint(len(self.photos), (size,))
        cells, views = self._views("cells", index)
        pictures = []
        for i, view in zip(index.tolist(), views.tolist(), strict=True):
            image = Image.fromarray(self.cached["pixels"][i].numpy())
            pictures.append(view_of(self.photos[i], image, view, side))
        return cells, torch.stack(pictures) / 255

    def _views(self, what: str, index: Tensor) -> tuple[Tensor, Tensor]:
        """A random view of each of these photos, and its number."""
        stored = self.cached[what]
        views = torch.randint(len(stored[0]), index.shape)
        pairs = zip(index.tolist(), views.tolist(), strict=True)
        return torch.stack([stored[i][view] for i, view in pairs]), views


# Splits


def hold_out(dataset: list[Photo]) -> Dataset:
    """The dataset's own splits. Those that it lacks are held out by a hash of each photo's name.

    Unlike a shuffle, a hash leaves each photo in its split when others are added or reordered.
    """
    splits = {s: [p for p in dataset if (p.split or "train") == s] for s in datasets.SPLITS}
    names = _hashed_names(dataset)
    for lacking in [split for split in ("test", "val") if not splits[split]]:
        # COCO's test captions are secret, so half of its validation photos stand in.
        source, ratio = ("val", 0.5) if len(splits["val"]) >= 4 else ("train", 0.05)
        pool = splits[source]
        draws = [_uniform(lacking + names[photo.digest]) for photo in pool]
        distinct = sorted(set(draws))
        fewest = min(2, len(distinct) // 3)  # FID needs at least two photos
        if lacking == "test":  # it takes 30 photos to compare runs, but spare at most a fifth
            fewest = max(fewest, min(30, len(distinct) // 5))
        cut = max([ratio, *distinct[:fewest]])  # a small dataset raises the threshold
        splits[lacking] = [photo for photo, draw in zip(pool, draws, strict=True) if draw <= cut]
        splits[source] = [photo for photo, draw in zip(pool, draws, strict=True) if draw > cut]
    return splits


def _hashed_names(dataset: list[Photo]) -> dict[str, str]:
    """The name to hash, by digest: copies share one. If most names repeat, it is the path."""
    uses = Counter(photo.path.name for photo in dataset)
    most_repeat = 2 * sum(count for count in uses.values() if count > 1) > len(dataset)
    names = [(photo.name if most_repeat else photo.path.name, photo.digest) for photo in dataset]
    names.sort(key=lambda pair: (len(pair[0]), pair[0]), reverse=True)
    return {digest: name for name, digest in names}  # the last one stays


def _uniform(label: str) -> float:
    """A number from 0 to 1 that looks random, and depends on the label alone."""
    return int.from_bytes(hashlib.sha256(os.fsencode(label)).digest()[:4]) / 2**32


def join(several: list[Dataset], limit: int = 0) -> Dataset:
    """Up to `limit` photos of each split of each. A photo is held out if any copy of it is."""
    splits = datasets.SPLITS  # "test" comes last, so it wins
    split_of = {p.digest: split for split in splits for each in several for p in each[split]}
    joined: Dataset = {}
    for split in splits:
        by_file: dict[Path, Photo] = {}
        for dataset in several:
            candidates = [photo for source in reversed(splits) for photo in dataset[source]]
            for photo in [p for p in candidates if split_of[p.digest] == split][: limit or None]:
                first = by_file.setdefault(photo.path.resolve(), photo)
                first.captions += [text for text in photo.captions if text not in first.captions]
        joined[split] = list(by_file.values())
    return joined


@files.command()
def main() -> None:
    parser = flags.Parser(__doc__)
    parser.add_argument("paths", nargs="+", metavar="PATH", help="caption files or folders")
    parser.add_argument("--images", default="", help="the first one's photos (default: beside it)")
    args = parser.parse_args()
    config = Config(data=args.paths[0], more_data=tuple(args.paths[1:]), images=args.images)
    for split, its_photos in load_dataset(config).items():
        for photo in its_photos:
            image = os.path.abspath(photo.path)
            print(json.dumps({"image": image, "split": split, "captions": photo.captions}))


if __name__ == "__main__":
    main()
