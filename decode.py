"""Mask-predict (Ghazvininejad et al. 2019): one loop that writes captions and paints pictures.

Start with everything masked. Predict every masked token at once, mask the least confident again,
and repeat k times, with fewer masks each time. Tokens that are given stay, so the same loop fills
a blank in a caption and repaints part of a photo. Shapes are named as in model.py.
"""

import math
import zlib
from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from config import _LATER, CAPTIONS, MASK, PAD, Config
from model import _Model

# (tokens, progress from 0 to 1) -> a guess for each token, its confidence, how many to mask again
Predict = Callable[[Tensor, float], tuple[Tensor, Tensor, Tensor]]

NEVER = -1e4  # the logit of a token that may not be chosen


def mask_predict(predict: Predict, tokens: Tensor, steps: int) -> Tensor:
    """Fill the masks of `tokens`, (B, T). Returns the tokens after each step, (B, steps, T)."""
    confidence = torch.full(tokens.shape, math.inf, device=tokens.device)  # given tokens stay
    trace = []
    for step in range(1, steps + 1):
        masked = tokens == MASK
        guess, guess_confidence, again = predict(tokens, step / steps)
        tokens = torch.where(masked, guess, tokens)
        confidence = torch.where(masked, guess_confidence, confidence)
        if step < steps:
            rank = confidence.argsort(dim=1, stable=True).argsort(dim=1)  # 0 is least confident
            tokens = tokens.masked_fill(rank < again, MASK)
        trace.append(tokens)
    return torch.stack(trace, dim=1)


def _likeliest(logits: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """`tokens` with the best guess in each mask, and the guesses' log-probabilities: (B, T)."""
    masked = tokens == MASK
    log_p, best = logits.log_softmax(1).max(1)  # (M,)
    guess = tokens.masked_scatter(masked, best)
    confidence = log_p.new_zeros(tokens.shape).masked_scatter(masked, log_p)
    return guess, confidence


def _fill_picture(model: _Model, start: Tensor, text: Tensor, steps: int) -> Tensor:
    """Text to image: fill the masked cells of `start`, (B, 64), given captions (B, N, L)."""
    blanks = (start == MASK).sum(1, keepdim=True)

    def predict(cells: Tensor, progress: float) -> tuple[Tensor, Tensor, Tensor]:
        guess, confidence = _likeliest(model(cells, text), cells)
        again = (blanks * (1 - progress)).long().clamp(min=1)
        return guess, confidence, again

    return mask_predict(predict, start, steps)


def _fill_caption(
    model: _Model, features: Tensor, history: Tensor, start: Tensor, bias: Tensor, config: Config
) -> Tensor:
    """Image to text: fill the masked words of `start`, (B, L), given the photo and the history."""

    def predict(words: Tensor, progress: float) -> tuple[Tensor, Tensor, Tensor]:
        text = torch.cat([history, words[:, None]], dim=1)
        logits = model(features, text) + bias[words == MASK]
        guess, confidence = _likeliest(logits, words)
        return guess, confidence, _words_to_mask(start, guess, progress)

    return _fill_words(predict, start, config)


def _words_to_mask(start: Tensor, guess: Tensor, progress: float) -> Tensor:
    """The linear schedule: of a caption's words, the share 1 - progress is masked again."""
    words = ((start == MASK) & (guess != PAD)).sum(1, keepdim=True)
    return (words * (1 - progress)).long()


def _write_in_turn(
    model: _Model,
    features: Tensor,
    given: Tensor,
    starts: Tensor,
    barred: Tensor,
    config: Config,
    noise: "Noise",
) -> Tensor:
    """Diverse captions: each is written seeing those before it. Returns (B, n, steps, L).

    `given`, (B, any, L), are captions that exist already. `starts`, (B, n, L), are those to
    write: all masks, unless the user gave some words. `barred`, (V,), are tokens never to choose.
    """
    written = given
    traces = []
    for index, start in enumerate(starts.unbind(1)):
        history = written[:, 1 - CAPTIONS :]  # the model holds five captions, with this one
        bias = _word_bias(start, barred, config.caption_temperature, noise.branch(index, 0))
        trace = _fill_caption(model, features, history, start, bias, config)
        written = torch.cat([written, trace[:, -1:]], dim=1)
        traces.append(trace)
    return torch.stack(traces, dim=1)


# ---- The paper ends here. It does not say how a caption ends, and it has no randomness. ----


def _fill_words(predict: Predict, start: Tensor, config: Config, ahead: bool = False) -> Tensor:
    """Mask-predict for a caption, which has a length to choose, in the run's order."""
    ordered = _from_the_left(predict, ahead) if config.order == "left" else _padding_last(predict)
    return mask_predict(ordered, start, config.caption_steps)


def _padding_last(predict: Predict) -> Predict:
    """The paper's order, by confidence, except that padding is always masked again.

    Padding is always the surest guess. Settled first, it would shrink a caption to five words.
    """

    def ordered(words: Tensor, progress: float) -> tuple[Tensor, Tensor, Tensor]:
        guess, confidence, again = predict(words, progress)
        padding = (words == MASK) & (guess == PAD)
        confidence = confidence.masked_fill(padding, -math.inf)
        return guess, confidence, again + padding.sum(1, keepdim=True)

    return ordered


def _from_the_left(predict: Predict, ahead: bool) -> Predict:
    """Settle words from the left, whatever their confidence, which a small model does better.

    Blanks whose turn has not come are predicted only if `predict` needs to look `ahead`.
    """

    def ordered(words: Tensor, progress: float) -> tuple[Tensor, Tensor, Tensor]:
        masked = words == MASK
        place = torch.arange(words.shape[1], device=words.device).expand_as(words)
        later = place >= round(progress * words.shape[1])
        asked = words if ahead else words.masked_fill(masked & later, _LATER)
        guess = predict(asked, progress)[0] if (asked == MASK).any() else asked
        ended = ((guess == PAD) & ~later).cumsum(1) > 0  # the first settled [PAD] ends the caption
        again = (masked & later & ~ended).sum(1, keepdim=True)
        return guess.masked_fill(ended, PAD), -place.float(), again

    return ordered


def _word_bias(start: Tensor, barred: Tensor, temperature: float, noise: "Noise") -> Tensor:
    """What is added to each word's logit at each place of a caption, (B, L, V)."""
    bias = torch.zeros(*start.shape, len(barred), device=start.device)
    if temperature:
        bias = temperature * noise.gumbel(*bias.shape[1:])
    bias[:, :, barred] = NEVER
    bias[:, 0, PAD] = NEVER  # a caption has a word at least
    is_template = (start != MASK).any(1)
    bias[is_template, :, PAD] = NEVER  # and so has a blank in the user's caption
    return bias


class Noise:
    """Randomness of its own for each row of a batch, so that no result depends on the others."""

    def __init__(self, seed: int | tuple[int, ...], rows: Tensor) -> None:
        """`rows` holds, for each row, any numbers that should choose its noise with `seed`."""
        self.seed = seed
        self.rows = rows
        self.device = rows.device
        seeds = [zlib.crc32(str((seed, row)).encode()) for row in rows.tolist()]
        self.generators = [torch.Generator().manual_seed(seed) for seed in seeds]

    def branch(self, *numbers: int) -> "Noise":
        """Other noise for the same rows, which does not depend on what was drawn before."""
        seeds = self.seed if isinstance(self.seed, tuple) else (self.seed,)
        return Noise(seeds + numbers, self.rows)

    def normal(self, *shape: int) -> Tensor:
        rows = [torch.randn(shape, generator=generator) for generator in self.generators]
        return torch.stack(rows).to(self.device)

    def gumbel(self, *shape: int) -> Tensor:
        """The arg-max of logits + t * this is a sample of softmax(logits / t)."""
        rows = [torch.rand(shape, generator=generator) for generator in self.generators]
        uniform = torch.stack(rows).to(self.device)
        uniform = uniform.clamp(min=1e-20)  # whose logarithm is finite
        return -torch.log(-torch.log(uniform))


Dice = Noise


def __getattr__(name: str) -> Any:
    """Release 0.1 had these here. They take a whole run or are aids, and have moved."""
    if name in ("write_captions", "paint_cells", "render", "write_caption", "photo_words"):
        return getattr(import_module("sample"), f"_released_{name}")
    if name in ("CANDIDATES", "RETRIES"):
        return getattr(import_module("phrases"), f"_{name}")
    raise AttributeError(f"module 'decode' has no attribute {name!r}")
