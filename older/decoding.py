"""Mask-predict for formats 1 and 2, whose models choose a caption's length by its padding."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from config import CAPTIONS, MASK, PAD, Config
from noise import Noise
from older import LATER, Model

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


def fill_picture(model: Model, start: Tensor, text: Tensor, steps: int) -> Tensor:
    """Text to image: fill the masked cells of `start`, (B, 64), given captions (B, N, L)."""
    blanks = (start == MASK).sum(1, keepdim=True)

    def predict(cells: Tensor, progress: float) -> tuple[Tensor, Tensor, Tensor]:
        guess, confidence = _likeliest(model(cells, text), cells)
        again = (blanks * (1 - progress)).long().clamp(min=1)
        return guess, confidence, again

    return mask_predict(predict, start, steps)


def fill_caption(
    model: Model, features: Tensor, history: Tensor, start: Tensor, bias: Tensor, config: Config
) -> Tensor:
    """Image to text: fill the masked words of `start`, (B, L), given the photo and the history."""

    def predict(words: Tensor, progress: float) -> tuple[Tensor, Tensor, Tensor]:
        text = torch.cat([history, words[:, None]], dim=1)
        logits = model(features, text) + bias[words == MASK]
        guess, confidence = _likeliest(logits, words)
        return guess, confidence, words_to_mask(start, guess, progress)

    return fill_words(predict, start, config)


def words_to_mask(start: Tensor, guess: Tensor, progress: float) -> Tensor:
    """The linear schedule: of a caption's words, the share 1 - progress is masked again."""
    words = ((start == MASK) & (guess != PAD)).sum(1, keepdim=True)
    return (words * (1 - progress)).long()


def write_in_turn(
    model: Model,
    features: Tensor,
    given: Tensor,
    starts: Tensor,
    barred: Tensor,
    config: Config,
    noise: Noise,
) -> Tensor:
    """Diverse captions: each is written seeing those before it. Returns (B, n, steps, L).

    `given`, (B, any, L), are captions that exist already. `starts`, (B, n, L), are those to
    write: all masks, unless the user gave some words. `barred`, (V,), are tokens never to choose.
    """
    written = given
    traces = []
    for index, start in enumerate(starts.unbind(1)):
        history = written[:, 1 - CAPTIONS :]  # the model holds five captions, with this one
        bias = word_bias(start, barred, config.caption_temperature, noise.branch(index, 0))
        trace = fill_caption(model, features, history, start, bias, config)
        written = torch.cat([written, trace[:, -1:]], dim=1)
        traces.append(trace)
    return torch.stack(traces, dim=1)


def fill_words(predict: Predict, start: Tensor, config: Config, ahead: bool = False) -> Tensor:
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
        asked = words if ahead else words.masked_fill(masked & later, LATER)
        guess = predict(asked, progress)[0] if (asked == MASK).any() else asked
        ended = ((guess == PAD) & ~later).cumsum(1) > 0  # the first settled [PAD] ends the caption
        again = (masked & later & ~ended).sum(1, keepdim=True)
        return guess.masked_fill(ended, PAD), -place.float(), again

    return ordered


def word_bias(start: Tensor, barred: Tensor, temperature: float, noise: Noise) -> Tensor:
    """What is added to each word's logit at each place of a caption, (B, L, V)."""
    bias = torch.zeros(*start.shape, len(barred), device=start.device)
    if temperature:
        bias = temperature * noise.gumbel(*bias.shape[1:])
    bias[:, :, barred] = NEVER
    bias[:, 0, PAD] = NEVER  # a caption has a word at least
    is_template = (start != MASK).any(1)
    bias[is_template, :, PAD] = NEVER  # and so has a blank in the user's caption
    return bias
