"""What the shipped model learns from: real photos, their mirror images, and imagined photos."""

from dataclasses import dataclass, replace

from config import CELLS

import torch
import torch.nn.functional as F
from torch import Tensor

import train
from data import Examples, mirror_image
from features import extract
from model import coarser
from recipes.imagined import TextToPhoto
from recipes.sources import Sources
from recipes.text_vectors import text_vectors
from run_folder import Run
from support.cache import cached
from support.readers.records import Photo

_LONGEST = 14  # words: a batch costs what its longest caption does, and we write about ten
_FLICKR_PAIRS = 2000  # with everyday's, enough to fit a map from texts to photos
_COCO_SETS = 3  # times as often as other photos: COCO is most like what people photograph
_CELLS_SHOWN = 0.5  # of real photos, so that having cells does not mark a photo out as real
_REAL_NOISE = 0.5  # of an imagined photo's: with none, a real one's captions are learned by heart


@dataclass
class ToCaption(Examples):
    """Example i has `captions[i]`, and is of `photos[photo[i]]`. Only real photos have files."""

    photo: Tensor  # (examples,)
    pooled: Tensor  # (photos, F): a real photo's, or what is expected of an imagined one
    is_lone: Tensor  # (photos,): imagined from one caption, which leaves more open than five do
    of_sets: TextToPhoto
    of_lone: TextToPhoto
    grids: Tensor  # (real photos + 1, seen cells, F). The last is the mean, for photos with none

    def image(self, task: str, indices: list[int]) -> Tensor:
        # A GPU's batches are read ahead, outside the step's seed. This one survives a resume.
        generator = torch.Generator().manual_seed(hash(tuple(indices)))
        photo = self.photo[indices]
        is_real = photo < len(self.files)
        noise = self.of_sets.noise(len(photo), generator)
        is_lone = self.is_lone[photo]
        noise[is_lone] = self.of_lone.noise(int(is_lone.sum()), generator)
        pooled = self.pooled[photo] + torch.where(is_real[:, None], _REAL_NOISE, 1.0) * noise
        has_cells = is_real & (torch.rand(len(photo), generator=generator) < _CELLS_SHOWN)
        cells = self.grids[torch.where(has_cells, photo, -1)]
        return torch.cat([pooled[:, None], cells], dim=1)

    def one_by_one(self) -> "ToCaption":
        """Each caption on its own. With no history to read, a step takes under half the time."""
        counts = torch.tensor([len(captions) for captions in self.captions])
        alone = [[caption] for captions in self.captions for caption in captions]
        return replace(self, captions=alone, photo=self.photo.repeat_interleave(counts))

    def with_more_coco(self) -> "ToCaption":
        is_coco_set = [p.source == "coco" and len(p.captions) > 1 for p in self.photos]
        times = torch.where(torch.tensor(is_coco_set), _COCO_SETS, 1)
        rows = torch.repeat_interleave(times[self.photo])
        captions = [self.captions[row] for row in rows.tolist()]
        return replace(self, captions=captions, photo=self.photo[rows])


def to_caption(run: Run, sources: Sources) -> ToCaption:
    """An example for each photo, real or imagined, that has a short caption."""
    real, files = extract(sources.real, run.config, run.device)
    seen = torch.cat([coarser(cached([file], "features"), run.transformer.side) for file in files])
    mean = run.transformer.standardise.mean.cpu()
    grids = torch.cat([seen, mean[None]])[:, 1:]

    pairs = sources.everyday + sources.flickr[:_FLICKR_PAIRS]
    of_sets = _fit_map(run, [photo for photo in pairs if len(photo.captions) > 1])
    of_lone = _fit_map(run, [replace(p, captions=p.captions[:1]) for p in sources.everyday])
    texts = _text_vectors(sources.imagined)
    is_lone = torch.tensor([len(photo.captions) == 1 for photo in sources.imagined])
    expected = torch.where(is_lone[:, None], of_lone.expected(texts), of_sets.expected(texts))

    photos = real + sources.imagined
    short = [_short_captions(run, photo) for photo in photos]
    kept = [index for index, captions in enumerate(short) if captions]
    return ToCaption(
        photos,
        files,
        captions=[short[index] for index in kept],
        cells=torch.empty(0, CELLS),
        photo=torch.tensor(kept),
        pooled=torch.cat([seen[:, 0], expected]),
        is_lone=F.pad(is_lone, (len(real), 0)),
        of_sets=of_sets,
        of_lone=of_lone,
        grids=grids,
    )


def _fit_map(run: Run, photos: list[Photo]) -> TextToPhoto:
    photos, files = extract(photos, run.config, run.device)
    pooled = torch.cat([cached([file], "features")[:, 0].clone() for file in files])
    return TextToPhoto.fit(_text_vectors(photos), pooled)


def _text_vectors(photos: list[Photo]) -> Tensor:
    return text_vectors([" ".join(photo.captions) for photo in photos])


def _short_captions(run: Run, photo: Photo) -> list[list[int]]:
    encoded = map(run.vocabulary.encode, photo.captions)
    return [caption for caption in encoded if 0 < len(caption) <= _LONGEST]


def to_paint(run: Run, sources: Sources) -> Examples:
    """The real photos, and Flickr8k's mirror images: its world is the one that can be painted."""
    mirrored = [mirror_image(photo) for photo in sources.flickr]
    photos, files = extract(sources.real + mirrored, run.config, run.device)
    return train.tokenize(run, photos, files)
