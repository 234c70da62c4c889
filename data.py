"""Photos with their caption sets -> splits -> words -> batches.

The paper learns from a photo and all its captions at once, so the photo is the unit here: it is
held out, shuffled and batched together with them. docs/datasets.md has the formats that are read.

    python data.py PATH...    how a dataset is read and split, as JSON lines that are a dataset too
"""

import hashlib
import json
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from config import CAPTIONS, MASK, PAD, SPECIAL, UNK, Config

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from extras import scenes
from support.bert import bert_pieces, load_bert
from support.cache import stored
from support.console import RANK, WORLD_SIZE, Parser, command
from support.copies import Dataset, join_datasets, split_names
from support.readers.datasets import read_dataset
from support.readers.records import Photo
from support.readers.splits import SPLITS
from support.scripts import WORD, join_characters, lower_case, space_characters

_HELD_OUT = 0.05  # of the training photos, for each split that a dataset lacks
_FEWEST_HELD_OUT = 2  # a distance between sets of pictures needs two of each
_ENOUGH_TO_TEST = 30  # photos that it takes to tell two runs apart ...
_MOST_TO_TEST = 1 / 5  # ... as far as a small dataset can spare them
_RANDOM_WIDTH = 384  # random embeddings stand in for MiniLM's, so they are as wide
_EPOCH_STRIDE = 7919  # a large prime, so that nearby seeds do not share their shuffles
_READERS = 4  # processes that read ahead for a GPU. On a CPU they would take the model's cores
_OTHER_SIDE = {"left": "right", "right": "left"}


# Splits


def load_dataset(config: Config) -> Dataset:
    """The train, val and test photos of the config's datasets, or of the built-in scenes."""
    return join_datasets(read_datasets(config), config.limit)


def read_datasets(config: Config) -> list[Dataset]:
    if not config.data:
        return [{split: scenes.photos(split, config.limit) for split in SPLITS}]
    first = read_dataset(Path(config.data), config.images)
    others = [read_dataset(Path(path)) for path in config.more_data]
    return [split_photos(photos) for photos in (first, *others)]


def split_photos(photos: list[Photo]) -> Dataset:
    """The dataset's own splits. Those that it lacks are held out by a hash of each photo's name.

    Unlike a shuffle, a hash leaves each photo in its split when others are added or reordered.
    """
    splits = {split: [p for p in photos if (p.split or "train") == split] for split in SPLITS}
    names = split_names(photos)
    for lacking in ("test", "val"):
        if splits[lacking]:
            continue
        from_val = len(splits["val"]) >= 2 * _FEWEST_HELD_OUT  # COCO's test captions are secret
        source = "val" if from_val else "train"
        pool = splits[source]
        draws = [_uniform(lacking + names[photo.path]) for photo in pool]
        fewest = _fewest_held_out(lacking, len(set(draws)))
        cut = max([0.5 if from_val else _HELD_OUT, *sorted(set(draws))[:fewest]])
        splits[lacking] = [photo for photo, draw in zip(pool, draws, strict=True) if draw <= cut]
        splits[source] = [photo for photo, draw in zip(pool, draws, strict=True) if draw > cut]
    return splits


def _fewest_held_out(split: str, photos: int) -> int:
    fewest = min(_FEWEST_HELD_OUT, photos // 3)  # but no more than a third of a tiny dataset
    if split == "val":
        return fewest
    return max(fewest, min(_ENOUGH_TO_TEST, int(_MOST_TO_TEST * photos)))


def _uniform(label: str) -> float:
    """A number from 0 to 1 that looks random, and depends on the label alone."""
    digest = hashlib.sha256(os.fsencode(label)).digest()
    return int.from_bytes(digest[:4]) / 2**32


def mirror_image(photo: Photo) -> Photo:
    """Not in the paper: a second training photo, in whose captions left and right change places."""
    swap = partial(re.sub, r"\b(left|right)\b", lambda side: _OTHER_SIDE[side[0]])
    return replace(photo, mirrored=True, captions=[swap(text.lower()) for text in photo.captions])


# Words


def split_words(caption: str) -> list[str]:
    """Lower-case words without punctuation, so that no caption can spell a special token."""
    caption = lower_case(caption).replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")
    caption = re.sub(r" (?='s\b|n't\b)", "", caption)  # Flickr writes "man 's"
    return WORD.findall(space_characters(caption))


class Vocabulary:
    """The training captions' commonest words.

    The paper's tokens are BERT's word pieces. Ours are whole words: the output layer is small, and
    masks that are filled at once cannot make half a word.
    """

    def __init__(self, words: Iterable[str] = ()) -> None:
        self.words = dict.fromkeys(words)  # each once, in order
        self.tokens = [*SPECIAL, *self.words]
        self.ids = {token: index for index, token in enumerate(self.tokens)}

    def extended(self, captions: Iterable[str], words: int) -> "Vocabulary":
        """This vocabulary and the commonest `words` of `captions`. Old words keep their ids."""
        counts = Counter(word for caption in captions for word in self.split(caption))
        return Vocabulary([*self.words, *(word for word, _ in counts.most_common(words))])

    def split(self, caption: str) -> list[str]:
        return split_words(caption)

    def encode(self, caption: str) -> list[int]:
        return [self.ids.get(word, UNK) for word in self.split(caption)]

    def decode(self, ids: Iterable[int]) -> str:
        tokens = ["[MASK]" if i == MASK else self.tokens[i] for i in ids if i != PAD]
        return join_characters(" ".join(tokens))

    def is_word(self) -> Tensor:
        """Which tokens a caption may be written in: (V,)."""
        return torch.arange(len(self.tokens)) >= len(SPECIAL)

    def embeddings(self, bert: str) -> Tensor:
        """Words start from BERT's embeddings: the mean of their pieces', or else random."""
        if bert == "random":
            return torch.randn(len(self.tokens), _RANDOM_WIDTH)
        rows, table = load_bert(bert)
        noise = torch.randn(len(self.tokens), table.shape[1])
        vectors = table.mean(0) + table.std(0) * noise  # scattered as BERT's own are
        for index, token in enumerate(self.tokens):
            pieces = [token] if token in rows else bert_pieces(token, rows)
            if all(piece in rows for piece in pieces):
                vectors[index] = table[[rows[piece] for piece in pieces]].mean(0)
        return vectors


def likely_lengths(counts: Counter[int], longest: int) -> Tensor:
    """1 to `longest`: first the lengths that most captions have, then the nearest to those."""
    [(usual, _)] = counts.most_common(1)
    cut = max(0, usual - longest)  # what the usual caption loses, if it is too long
    ranked = sorted(range(1, longest + 1), key=lambda n: (-counts[n + cut], abs(n - usual)))
    return torch.tensor(ranked)


# Batches


@dataclass
class Examples:
    """A split, ready for batches."""

    photos: list[Photo]
    files: list[Path]  # each photo's cached features and pixels
    captions: list[list[list[int]]]  # each photo's captions, as token ids
    cells: Tensor  # (photos, 64) visual tokens

    def image(self, task: str, indices: list[int]) -> Tensor:
        """Grid features to caption, visual tokens to paint, or for the "gan" pixels to rebuild."""
        if task == "t2i":
            return self.cells[indices]
        return stored([self.files[i] for i in indices], "features" if task == "i2t" else "pixels")

    def text(self, indices: list[int], length: int) -> Tensor:
        """Up to five captions of each photo, freshly shuffled. Missing ones are padding."""
        chosen = []
        for index in indices:
            order = torch.randperm(len(self.captions[index]))[:CAPTIONS]
            chosen.append([self.captions[index][number] for number in order.tolist()])
        rows = max(len(captions) for captions in chosen)
        return torch.stack([pad(captions, length, rows) for captions in chosen])  # (B, N, L)


def pad(captions: list[list[int]], length: int, rows: int = 0) -> Tensor:
    """Cut or pad each caption to `length`, and add empty captions up to `rows`: (N, L)."""
    captions = captions + [[]] * (rows - len(captions))
    padded = [(ids + [PAD] * length)[:length] for ids in captions]
    return torch.tensor(padded, dtype=torch.long).view(-1, length)


def batch_indices(size: int, batch_size: int, number: int, seed: int) -> list[int]:
    """This process's photos for batch `number`, from a fresh shuffle of all `size` each epoch.

    It keeps no state, so a resumed run sees the batches that an unbroken one would.
    """
    start = (number * WORLD_SIZE + RANK) * batch_size
    first_epoch, offset = divmod(start, size)
    last_epoch = (start + batch_size - 1) // size
    shuffles = []
    for epoch in range(first_epoch, last_epoch + 1):
        generator = torch.Generator().manual_seed(seed + _EPOCH_STRIDE * epoch)
        shuffles.append(torch.randperm(size, generator=generator))
    return torch.cat(shuffles)[offset : offset + batch_size].tolist()


def batches(
    examples: dict[str, Examples],
    schedule: Sequence[tuple[int, str]],
    batch_size: int,
    seed: int,
    device: torch.device,
) -> Iterator[tuple[list[int], Tensor]]:
    """For each batch's number and task in `schedule`: its photos, and their image on the device."""
    on_gpu = device.type == "cuda"
    loader: DataLoader = DataLoader(
        schedule,  # type: ignore[arg-type]
        batch_size=None,
        collate_fn=partial(_read_batch, examples, batch_size, seed),
        num_workers=_READERS if on_gpu else 0,
        pin_memory=on_gpu,
        generator=torch.Generator(),  # or it would draw from the step's own randomness
    )
    for indices, image in loader:
        yield indices, image.to(device, non_blocking=on_gpu)


def _read_batch(
    examples: dict[str, Examples], batch_size: int, seed: int, entry: tuple[int, str]
) -> tuple[list[int], Tensor]:
    number, task = entry
    indices = batch_indices(len(examples[task].captions), batch_size, number, seed)
    return indices, examples[task].image(task, indices)


@command()
def main() -> None:
    parser = Parser(__doc__)
    parser.add_argument("paths", nargs="+", metavar="PATH", help="caption files or folders")
    parser.add_argument("--images", default="", help="the first one's photos (default: beside it)")
    args = parser.parse_args()
    config = Config(data=args.paths[0], more_data=tuple(args.paths[1:]), images=args.images)
    for split, photos in load_dataset(config).items():
        for photo in photos:
            image = os.path.abspath(photo.path)
            line = {"image": image, "split": split, "captions": photo.captions}
            print(json.dumps(line))


if __name__ == "__main__":
    main()
