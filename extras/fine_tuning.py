"""Not in the paper: a run that starts from another, its parent, and learns a few new photos."""

import math
from dataclasses import replace

from config import Config

import torch
from torch import Tensor

from run_folder import Run

# What the parent's weights fix. Captions may be longer than the parent's, or shorter.
INHERITED = (
    *("backbone", "weights", "photo_size", "clusters", "pixel_weight", "colour_weight", "bert"),
    *("layers", "width", "heads", "picture_size", "gan_width"),
)
_WEAK_DIRECTION = 0.05  # of the strongest: fitting weaker ones would only fit noise
_LEARNING_RATE = 2e-3
_UNLIKELIHOOD = 0.5  # more pushes later captions off the truth, with few photos to say otherwise
_HISTORY_STEPS = 2
_FEWEST_STEPS = 150
_FEWEST_GAN_STEPS = 300


def settings(parent: Config, preset: Config, fraction: float) -> Config:
    """The defaults of fine-tuning. `fraction` is how much of the preset's schedule photos fill."""
    return replace(
        parent,
        data="",
        more_data=(),
        images="",
        limit=0,
        steps=0,
        seed=0,
        learning_rate=min(_LEARNING_RATE, parent.learning_rate),
        unlikelihood=min(_UNLIKELIHOOD, parent.unlikelihood),  # so a baseline stays one
        history_steps=0 if parent.plain else _HISTORY_STEPS,
        transformer_steps=max(_FEWEST_STEPS, math.ceil(fraction * preset.transformer_steps)),
        gan_steps=max(_FEWEST_GAN_STEPS, math.ceil(fraction * preset.gan_steps)),
    )


def inherit(run: Run, parent: Run) -> None:
    """Take the parent's weights. Caption lengths and the features' statistics are the new ones."""
    own = run.transformer.state_dict()
    state = parent.transformer.state_dict()
    old = len(parent.counts)

    # A linear map from BERT's vectors to those that the parent has learned starts the new words.
    bert = own["words"]
    bert_to_trained = torch.linalg.pinv(bert[:old], rtol=_WEAK_DIRECTION) @ state["words"]
    state["words"] = torch.cat([state["words"], bert[old:] @ bert_to_trained])
    state["word_bias"] = torch.cat([state["word_bias"], own["word_bias"][old:]])
    state["position"] = _with_rows(state["position"], own["position"])
    state |= {name: own[name] for name in ("lengths", "standardise.mean", "standardise.spread")}
    run.transformer.load_state_dict(state)
    run.counts[:old] += parent.counts
    run.generator = parent.generator


def _with_rows(trained: Tensor, fresh: Tensor) -> Tensor:
    """As many rows as `fresh` has, and as many of them as can be from `trained`."""
    return torch.cat([trained[: len(fresh)], fresh[len(trained) :]])
