"""Mask-predict (Ghazvininejad et al. 2019): one loop that writes captions and paints pictures.

Start with everything masked. Predict every masked token at once, mask the least confident again,
and repeat k times, with fewer masks each time. Tokens that are given stay, so the same loop fills
a blank in a caption and repaints part of a photo. Shapes are named as in model.py.
"""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from config import CAPTIONS, MASK, PAD, Config
from model import Model, UnifiedTransformer, coarser
from noise import Noise

# (tokens, progress from 0 to 1) -> a guess for each token, its confidence, how many to mask again
Predict = Callable[[Tensor, float], tuple[Tensor, Tensor, Tensor]]

NEVER = -1e4  # the logit of a token that may not be chosen
DRAFTS = 3  # lengths at which a caption is written, side by side
SLOW_START = 2  # few cells settle at first: drawn at once, they would disagree on the background
CHOICE_NOISE = 4.5  # MaskGIT's noise on confidence, without which plain cells all settle first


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


def schedule(start: Tensor, progress: float) -> Tensor:
    """How many tokens to mask again, (B, 1): of the blanks in `start`, the share 1 - progress."""
    blanks = (start == MASK).sum(1, keepdim=True)
    return (blanks * (1 - progress)).long().clamp(min=1)


def choose(
    logits: Tensor, tokens: Tensor, temperature: float, noise: Noise
) -> tuple[Tensor, Tensor]:
    """`tokens` with a guess in each mask, and the guesses' log-probabilities: both (B, T)."""
    masked = tokens == MASK
    log_p = logits.log_softmax(1)  # (M, V)
    scores = log_p
    if temperature:  # the paper's is 0: the arg-max
        scores = log_p + temperature * noise.gumbel_at(masked, log_p.shape[1])
    best = scores.argmax(1, keepdim=True)
    confidence = log_p.new_zeros(tokens.shape).masked_scatter(masked, log_p.gather(1, best))
    return tokens.masked_scatter(masked, best), confidence


@torch.inference_mode()
def fill_picture(model: Model, start: Tensor, text: Tensor, config: Config, noise: Noise) -> Tensor:
    """Text to image: fill the masked cells of `start`, (B, 64). Returns (B, steps, 64)."""
    temperature = config.paint_temperature

    def predict(cells: Tensor, progress: float) -> tuple[Tensor, Tensor, Tensor]:
        logits = model(cells, text)
        if config.guidance:  # not in the paper: lean away from what no prompt would give
            logits = logits + config.guidance * (logits - model(cells, text[:, :0]))
        guess, confidence = choose(logits, cells, temperature, noise)
        # Not in the paper: when cells are sampled, so is the order in which they settle.
        chance = CHOICE_NOISE * (1 - progress) * noise.gumbel(cells.shape[1])
        again = schedule(start, progress**SLOW_START)  # the paper's is 1
        return guess, confidence + temperature * chance, again

    return mask_predict(predict, start, config.paint_steps)


def fill_caption(
    model: Model,
    features: Tensor,
    history: Tensor,
    start: Tensor,
    is_word: Tensor,
    config: Config,
    noise: Noise,
) -> tuple[Tensor, Tensor]:
    """Image to text: fill the masked words of `start`, (B, L), given the photo and the history.

    Returns the words after each step, (B, steps, L), and their mean log-probability, (B,).
    """
    bias = torch.where(is_word, 0.0, NEVER).repeat(len(start), 1)  # (B, V)
    # Not in the paper, and 0 unless it is asked for: a word loses logit for each earlier use.
    used = history.flatten(1)
    bias = bias.scatter_add(1, used, torch.full_like(used, -config.diversity, dtype=bias.dtype))
    log_p = torch.zeros_like(start, dtype=bias.dtype)  # of each word, in the pass that wrote it

    def predict(words: Tensor, progress: float) -> tuple[Tensor, Tensor, Tensor]:
        masked = words == MASK
        photo, _ = masked.nonzero(as_tuple=True)  # of each blank
        logits = model(features, torch.cat([history, words[:, None]], dim=1)) + bias[photo]
        guess, confidence = choose(logits, words, config.caption_temperature, noise)
        log_p[masked] = confidence[masked]
        again = schedule(start, progress)
        if config.order == "left":  # not in the paper: settle the words in reading order
            return guess, -torch.ones_like(confidence).cumsum(1), again
        waits = has_surer_rival(guess, confidence, masked)
        again = again.maximum(waits.sum(1, keepdim=True))
        return guess, confidence.masked_fill(waits, -math.inf), again

    trace = mask_predict(predict, start, config.caption_steps)
    return trace, log_p.sum(1) / (start == MASK).sum(1)


@torch.inference_mode()
def write_in_turn(
    model: UnifiedTransformer,
    features: Tensor,
    given: Tensor,
    starts: Tensor,
    is_word: Tensor,
    config: Config,
    noise: Noise,
) -> Tensor:
    """Diverse captions: each is written seeing those before it. Returns (B, n, steps, L).

    `given`, (B, any, L), are captions that exist already. `starts`, (B, n, L), are those to
    write: all masks, unless the user gave some words. `is_word`, (V,), is what may be chosen.
    """
    photos = torch.arange(len(features), device=features.device)
    photo = photos.repeat_interleave(DRAFTS)  # of each draft
    features = coarser(features, model.side)[photo]  # once, and not in every pass
    written = given
    traces = []
    for start in starts.unbind(1):
        history = written[photo, 1 - CAPTIONS :]  # the model holds five captions, with this one
        drafts = at_likely_lengths(start, model.lengths, written).flatten(0, 1)
        trace, score = fill_caption(model, features, history, drafts, is_word, config, noise)

        # Keep each photo's likeliest draft that is not one of its captions already.
        is_repeat = (trace[:, -1:] == written[photo]).all(2).any(1)
        best = (score + NEVER * is_repeat).view(-1, DRAFTS).argmax(1)
        trace = trace[photos * DRAFTS + best]
        written = torch.cat([written, trace[:, -1:]], dim=1)
        traces.append(trace)
    return torch.stack(traces, dim=1)


# ---- The paper ends here. It does not say how long a caption is, and its model is large. ----


def at_likely_lengths(start: Tensor, lengths: Tensor, written: Tensor) -> Tensor:
    """The length comes first: cut a blank caption (B, L) to likely ones, (B, DRAFTS, L).

    If the photo's captions have had them all, the last gives way to one that they have not had.
    So one draft is new, until the lengths run out.
    """
    was_had = ((written != PAD).sum(2, keepdim=True) == lengths).any(1)  # (B, L)
    first_fresh = was_had.int().argmin(1, keepdim=True)
    last = lengths[first_fresh.clamp(min=DRAFTS - 1)]
    chosen = torch.cat([lengths[: DRAFTS - 1].expand(len(start), -1), last], dim=1)  # (B, DRAFTS)

    is_beyond = torch.arange(start.shape[1], device=start.device) >= chosen[..., None]
    is_blank = (start == MASK).all(1)  # or else it is the user's, and has its length
    return torch.where(is_beyond & is_blank[:, None, None], PAD, start[:, None])


def has_surer_rival(guess: Tensor, confidence: Tensor, masked: Tensor) -> Tensor:
    """Blanks that must wait, (B, L), since the guesses of one pass do not know of each other.

    Neighbours clash ("a the"), and so do blanks with the same guess ("white and white").
    """
    place = torch.arange(guess.shape[1], device=guess.device)
    is_beside = (place[:, None] - place).abs() == 1  # (L, L)
    is_same = guess[:, :, None] == guess[:, None]  # (B, L, L)
    rank = confidence.argsort(dim=1, descending=True, stable=True).argsort(dim=1)  # 0 is surest
    is_surer = masked[:, None] & (rank[:, None] < rank[:, :, None])
    return masked & (is_surer & (is_beside | is_same)).any(2)


# ---- Names that releases 0.1 and 0.2 offered here. No command uses them. ----

from older import sampling as _older  # noqa: E402
from older.aids import CANDIDATES, RETRIES  # noqa: E402
from older.sampling import photo_words, render  # noqa: E402

Dice = Noise
write_captions = partial(_older.write_captions, write_in_turn)
write_caption = partial(_older.write_caption, write_in_turn)
paint_cells = partial(_older.paint_cells, fill_picture)

__all__ = [
    "mask_predict", "Predict", "schedule", "choose", "fill_picture", "fill_caption",
    "write_in_turn", "at_likely_lengths", "has_surer_rival", "DRAFTS", "NEVER", "Noise",
    "Dice", "CANDIDATES", "RETRIES", "paint_cells", "photo_words", "render", "write_caption",
    "write_captions",
]  # fmt: skip
