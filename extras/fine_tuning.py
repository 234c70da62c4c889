"""Not in the paper: a run that starts from another, its parent, and learns a few new photos."""

from dataclasses import replace
from pathlib import Path

from config import MASK, Config

import torch
from torch import Tensor

from data import pad
from run_folder import Run
from support.cache import cached
from support.readers.records import Photo

# What the parent's weights fix. Captions may be longer than the parent's, or shorter.
INHERITED = (
    *("backbone", "weights", "photo_size", "clusters", "pixel_weight", "colour_weight", "bert"),
    *("layers", "width", "heads", "picture_size", "gan_width"),
)
_WEAK_DIRECTION = 0.05  # of the strongest: fitting weaker ones would only fit noise
# Each photo earns some training. A few dozen that got a hundred's would be learned by heart, and
# the parent's English with them forgotten. The floor is what it takes to learn one new name.
_RATE_EACH = 6e-6
_STEPS_EACH = 4
_GAN_STEPS_EACH = 3
_FEWEST_PHOTOS = 25
_MOST_RATE = 1.5  # times the parent's, whose size and optimizer set what it can bear
_BATCH_SIZE = 32  # with few photos, a larger batch holds the same ones again
_PAINT_EVERY = 2  # as in the paper: new shapes take as long to learn as new words
_UNLIKELIHOOD = 0.5  # more pushes later captions off the truth, with few photos to say otherwise
_HISTORY_RATIO = 0.25  # as does a history that every pass sees
_PAINT_TEMPERATURE = 1.0  # hotter paintings of a new domain fall apart, and cooler ones are flat
_LOG_PRIOR_WEIGHT = 0.5  # in a new word's bias; at 1 a name spreads to other subjects


def settings(parent: Config, preset: Config, photos: int) -> Config:
    """The defaults of fine-tuning on this many photos. No stage is longer than the preset's."""
    photos = max(photos, _FEWEST_PHOTOS)
    return replace(
        parent,
        data="",
        more_data=(),
        images="",
        limit=0,
        steps=0,
        seed=0,
        learning_rate=min(_RATE_EACH * photos, _MOST_RATE * parent.learning_rate),
        transformer_steps=min(_STEPS_EACH * photos, preset.transformer_steps),
        gan_steps=min(_GAN_STEPS_EACH * photos, preset.gan_steps),
        batch_size=min(_BATCH_SIZE, parent.batch_size),
        paint_every=_PAINT_EVERY,
        unlikelihood=min(_UNLIKELIHOOD, parent.unlikelihood),  # so a baseline stays one
        history_ratio=1.0 if parent.plain else _HISTORY_RATIO,
        paint_temperature=min(_PAINT_TEMPERATURE, parent.paint_temperature),
    )


def inherit(run: Run, parent: Run) -> None:
    """Take the parent's weights. The captions' likely lengths are those of the new photos."""
    own = run.transformer.state_dict()
    state = own | parent.transformer.state_dict()  # layers that it lacks stay as they began
    old = len(parent.counts)

    # A linear map from BERT's vectors to those that the parent has learned starts the new words.
    bert = own["words"]
    bert_to_trained = torch.linalg.pinv(bert[:old], rtol=_WEAK_DIRECTION) @ state["words"]
    state["words"] = torch.cat([state["words"], bert[old:] @ bert_to_trained])
    state["word_bias"] = torch.cat([state["word_bias"], own["word_bias"][old:]])
    state["position"] = _with_rows(state["position"], own["position"])
    state["lengths"] = own["lengths"]
    mean = state["standardise.mean"]
    if not mean.any() or mean.shape != own["standardise.mean"].shape:  # none, or of another grid
        state |= {name: own[name] for name in own if name.startswith("standardise.")}
    run.transformer.load_state_dict(state)
    run.counts[:old] += parent.counts
    run.generator = parent.generator


@torch.no_grad()
def imprint_new_words(run: Run, old: int, photos: list[Photo], files: list[Path]) -> None:
    """Move each word after the first `old` towards those that the parent would write in its place.

    A dog's name then starts out as "dog", of which BERT knows nothing. Its vector so far counts as
    one use. A word that is used often must also win against "dog", so its bias gets a log prior.
    """
    model = run.transformer.eval()
    expected = torch.zeros(len(model.words) - old, old)  # each new word's uses, by the old word
    for photo, file in zip(photos, files, strict=False):  # captions without a photo come last
        text = pad(list(map(run.vocabulary.encode, photo.captions)), run.config.length)
        is_new = text >= old
        if is_new.any():
            features = cached([file], "features").expand(len(text), -1, -1)
            logits = model.predict_words(features, text.masked_fill(is_new, MASK)[:, None])
            expected.index_add_(0, text[is_new] - old, logits[:, :old].softmax(1))
    uses = 1 + expected.sum(1, keepdim=True)
    for table in (model.words, model.word_bias[:, None]):
        table[old:] = (table[old:] + expected @ table[:old]) / uses
    model.word_bias[old:] += _LOG_PRIOR_WEIGHT * uses[:, 0].log()


def _with_rows(trained: Tensor, fresh: Tensor) -> Tensor:
    """As many rows as `fresh` has, and as many of them as can be from `trained`."""
    return torch.cat([trained[: len(fresh)], fresh[len(trained) :]])
