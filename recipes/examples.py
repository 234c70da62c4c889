"""What the shipped model learns from: real photos, their mirror images, and imagined photos."""

from dataclasses import dataclass, replace

from config import CELLS

import torch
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
_FLICKR_PAIRS = 2000  # with everyday's, enough to fit the map from texts to photos
_CELLS_SHOWN = 0.5  # of real photos, so that having cells does not mark a photo out as real
_REAL_NOISE = 0.5  # of an imagined photo's: with none, a real one's captions are learned by heart


@dataclass
class ToCaption(Examples):
    """Example i has `captions[i]`, and is of `photos[photo[i]]`. Only real photos have files."""

    photo: Tensor  # (examples,)
    pooled: Tensor  # (photos, F): a real photo's, or what is expected of an imagined one
    imagine: TextToPhoto
    grids: Tensor  # (real photos + 1, seen cells, F). The last is the mean, for photos with none

    def image(self, task: str, indices: list[int]) -> Tensor:
        # A GPU's batches are read ahead, outside the step's seed. This one survives a resume.
        generator = torch.Generator().manual_seed(hash(tuple(indices)))
        photo = self.photo[indices]
        is_real = photo < len(self.files)
        noise = self.imagine.noise(len(photo), generator)
        pooled = self.pooled[photo] + torch.where(is_real[:, None], _REAL_NOISE, 1.0) * noise
        has_cells = is_real & (torch.rand(len(photo), generator=generator) < _CELLS_SHOWN)
        cells = self.grids[torch.where(has_cells, photo, -1)]
        return torch.cat([pooled[:, None], cells], dim=1)

    def one_by_one(self) -> "ToCaption":
        """Each caption on its own. With no history to read, a step takes under half the time."""
        counts = torch.tensor([len(captions) for captions in self.captions])
        alone = [[caption] for captions in self.captions for caption in captions]
        return replace(self, captions=alone, photo=self.photo.repeat_interleave(counts))

    def repeated(self, times: list[int]) -> "ToCaption":
        """Each photo's examples, as many times as `times` says of that photo."""
        rows = torch.repeat_interleave(torch.tensor(times)[self.photo])
        captions = [self.captions[row] for row in rows.tolist()]
        return replace(self, captions=captions, photo=self.photo[rows])


def to_caption(run: Run, sources: Sources) -> ToCaption:
    """An example for each photo, real or imagined, that has a short caption."""
    real, files = extract(sources.real, run.config, run.device)
    seen = torch.cat([coarser(cached([file], "features"), run.transformer.side) for file in files])
    mean = run.transformer.standardise.mean.cpu()
    grids = torch.cat([seen, mean[None]])[:, 1:]

    sets = [photo for photo in sources.everyday if len(photo.captions) > 1]
    imagine = _fit_map(run, sets + sources.flickr[:_FLICKR_PAIRS])
    pooled = torch.cat([seen[:, 0], imagine.expected(_set_vectors(sources.imagined))])

    photos = real + sources.imagined
    short = [_short_captions(run, photo) for photo in photos]
    kept = [index for index, captions in enumerate(short) if captions]
    captions = [short[index] for index in kept]
    no_tokens = torch.empty(0, CELLS)
    return ToCaption(photos, files, captions, no_tokens, torch.tensor(kept), pooled, imagine, grids)


def _fit_map(run: Run, photos: list[Photo]) -> TextToPhoto:
    photos, files = extract(photos, run.config, run.device)
    pooled = torch.cat([cached([file], "features")[:, 0].clone() for file in files])
    return TextToPhoto.fit(_set_vectors(photos), pooled)


def _set_vectors(photos: list[Photo]) -> Tensor:
    return text_vectors([" ".join(photo.captions) for photo in photos])


def _short_captions(run: Run, photo: Photo) -> list[list[int]]:
    encoded = map(run.vocabulary.encode, photo.captions)
    return [caption for caption in encoded if 0 < len(caption) <= _LONGEST]


def to_paint(run: Run, sources: Sources) -> Examples:
    """The real photos and their mirror images. `--mirror` would give captioning those too."""
    mirrored = [mirror_image(photo) for photo in sources.real]
    photos, files = extract(sources.real + mirrored, run.config, run.device)
    return train.tokenize(run, photos, files)
