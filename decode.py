"""Mask-predict (Ghazvininejad et al. 2019): one loop that writes captions and paints pictures.

Start with everything masked. Predict every masked token at once, mask the least confident again,
and repeat k times, with fewer masks each time. Shapes are named as in model.py.
"""

import math
import zlib
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from config import CAPTIONS, CELLS
from model import Cache
from run_folder import Run
from text import MASK, PAD, SEP, UNK

# (tokens, progress from 0 to 1) -> a guess for every token, the confidence in it, and how many to mask again
Predict = Callable[[Tensor, float], tuple[Tensor, Tensor, Tensor]]
CANDIDATES = 16  # words considered for each blank
RETRIES = 10  # attempts at a caption that differs from the earlier ones
NEVER = -1e4  # the logit of a token that may not be chosen


def mask_predict(predict: Predict, tokens: Tensor, steps: int) -> Tensor:
    """Fill the masks of `tokens`, (B, T), in `steps` passes. Returns every step's tokens, (B, steps, T)."""
    confidence = torch.full(tokens.shape, math.inf, device=tokens.device)  # given tokens are never masked
    trace = []
    for step in range(1, steps + 1):
        masked = tokens == MASK
        guess, certainty, again = predict(tokens, step / steps)
        tokens = torch.where(masked, guess, tokens)
        confidence = torch.where(masked, certainty, confidence)
        if step < steps:
            rank = confidence.argsort(dim=1, stable=True).argsort(dim=1)  # 0 is the least confident
            tokens = tokens.masked_fill(rank < again, MASK)
        trace.append(tokens)
    return torch.stack(trace, dim=1)


class Dice:
    """Randomness of its own for each row of a batch, so that no result depends on the other rows."""

    def __init__(self, seed: int | tuple[int, ...], rows: Tensor) -> None:
        seeds = [zlib.crc32(str((seed, row)).encode()) for row in rows.tolist()]
        self.device, self.generators = rows.device, [torch.Generator().manual_seed(seed) for seed in seeds]

    def normal(self, *shape: int) -> Tensor:
        return torch.stack([torch.randn(shape, generator=generator) for generator in self.generators]).to(self.device)

    def gumbel(self, *shape: int) -> Tensor:
        """The arg-max of logits + t * this noise is a sample from softmax(logits / t)."""
        uniform = torch.stack([torch.rand(shape, generator=generator) for generator in self.generators])
        return -(-uniform.to(self.device).clamp(min=1e-20).log()).log()


def photo_words(run: Run, features: Tensor, cache: Cache) -> Tensor:
    """Not in the paper: how far the photo alone speaks for or against each word, (B, V). Rare words count most."""
    blank = torch.full((len(features), 1, run.config.length), MASK, device=run.device)
    expected = run.transformer(features, blank, cache).float().softmax(1).unflatten(0, (len(features), -1)).sum(1)
    rarity = (-torch.from_numpy(run.phrases.frequency).float().log() / 3 - 1.1).clamp(min=0)  # 0 if over 1 word in 27
    return rarity.to(run.device).square() * (expected.clamp(max=1) - 0.1)  # against, if expected under 0.1 times


def write_caption(run: Run, features: Tensor, text: Tensor, bonus: Tensor, noise: Tensor, cache: Cache) -> Tensor:
    """Fill the masks of the last caption of `text`, (B, N, L). `bonus` is (B, V). Returns (B, steps, L)."""
    config, history, start = run.config, text[:, :-1], text[:, -1]
    # Unlikelihood has taught the model to avoid used words. `diversity` pushes further the same way.
    used = torch.zeros_like(bonus).scatter_add_(1, history.flatten(1), (history != PAD).flatten(1).float())
    bias = (bonus.clamp(max=0) - config.diversity * used)[:, None] + noise  # (B, L, V): all that counts against
    bias[:, :, [SEP, UNK]] = bias[:, 0, PAD] = NEVER
    bias[(start != MASK).any(1), :, PAD] = NEVER  # a blank in the user's caption must get a word

    def predict(tokens: Tensor, progress: float) -> tuple[Tensor, Tensor, Tensor]:
        masked, scores = tokens == MASK, torch.full_like(bias, NEVER)
        logits = run.transformer(features, torch.cat([history, tokens[:, None]], dim=1), cache)
        scores[masked] = (logits + bias[masked]).log_softmax(1)
        # A word that the caption still lacks gets its bonus once, in the blank where it fits best.
        lacking = bonus.clamp(min=0).scatter(1, tokens.clamp(min=0), 0)
        scores = (scores + lacking[:, None] * (scores == scores.amax(1, keepdim=True))).log_softmax(2)
        # A blank's candidates are padding and its likeliest words. A settled word's are itself.
        top = F.pad(scores.topk(min(CANDIDATES, scores.shape[2])).indices, (0, 1), value=PAD)
        ids = torch.where(masked[..., None], top, tokens[..., None])
        guess = ids[..., 0]
        if config.fluency:
            guess = run.phrases.best_row(ids, scores.gather(2, ids), config.fluency, history, config.diversity)
        certainty = scores.gather(2, guess[..., None])[..., 0]
        # Padding is always the surest guess. Settled first, it would shrink every caption to five words,
        # so it is masked again each time, and the schedule counts words alone.
        padding, words = (guess == PAD) & masked, (guess != PAD) & (start == MASK)
        again = padding.sum(1, keepdim=True) + (words.sum(1, keepdim=True) * (1 - progress)).long()
        return guess, certainty.masked_fill(padding, -math.inf), again

    return mask_predict(predict, start, config.caption_steps)


@torch.inference_mode()
def write_captions(run: Run, features: Tensor, given: Tensor, starts: Tensor, seed: int) -> Tensor:
    """One caption after another, each seeing the latest four: (B, n, steps, L).

    `features` is (B, 64, F). `given`, (B, any, L), are captions to differ from, and `starts`,
    (B, n, L), are the captions to write: all masks, unless the user gave some of the words.
    """
    config, text, traces, cache = run.config, given, [], Cache()
    bonus = torch.zeros(len(text), len(run.vocabulary.tokens), device=run.device)
    bonus = config.grounding * photo_words(run, features, cache) if config.grounding else bonus
    photos = features.mean(1).argmax(1)  # a number for each photo's dice
    for index, start in enumerate(starts.split(1, dim=1)):
        window = torch.cat([text[:, 1 - CAPTIONS :], start], dim=1)
        rows, trace = torch.ones_like(photos, dtype=torch.bool), start.repeat(1, config.caption_steps, 1)
        # A caption that comes out equal to an earlier one is written again, with more randomness each time.
        for attempt in range(RETRIES + 1 if config.diversity else 1):
            heat, dice = config.caption_temperature + 0.2 * attempt, Dice((seed, index, attempt), photos[rows])
            noise = heat * dice.gumbel(config.length, bonus.shape[1]) if heat else bonus.new_zeros(config.length, 1)
            reusable = cache if text.shape[1] < CAPTIONS and not attempt else []  # unless the window or the rows moved
            trace[rows] = write_caption(run, features[rows], window[rows], bonus[rows], noise, reusable)
            if not (rows := (trace[:, -1:] == text).all(2).any(1) & (start[:, 0] == MASK).all(1)).any():
                break
        text = torch.cat([text, trace[:, -1:]], dim=1)
        traces.append(trace)
    return torch.stack(traces, dim=1)


@torch.inference_mode()
def paint_cells(run: Run, text: Tensor, dice: Dice) -> Tensor:
    """Captions (B, N, L) -> visual tokens at every step, (B, steps, 64)."""
    config, temperature, prompted, unprompted = run.config, run.config.paint_temperature, Cache(), Cache()

    def predict(cells: Tensor, progress: float) -> tuple[Tensor, Tensor, Tensor]:
        masked = cells == MASK
        logits = run.transformer(cells, text, prompted)
        if config.guidance:  # classifier-free guidance: exaggerate what the prompt changes
            logits = logits + config.guidance * (logits - run.transformer(cells, text[:, :0], unprompted))
        logits = logits.view(len(cells), -1, logits.shape[1])  # every row has as many masks
        if temperature:  # MaskGIT: sample, add fading noise to the confidence, and settle few cells at first
            ids = (logits + temperature * dice.gumbel(*logits.shape[1:])).argmax(2, keepdim=True)
            noise, share = 4.5 * (1 - progress) * dice.gumbel(logits.shape[1], 1), math.cos(progress * math.pi / 2)
        else:
            ids, noise, share = logits.argmax(2, keepdim=True), torch.zeros(()), 1 - progress
        certainty = logits.log_softmax(2).gather(2, ids) + temperature * noise
        blank = torch.zeros(cells.shape, device=cells.device)
        again = torch.tensor(max(1, int(CELLS * share)))
        return cells.masked_scatter(masked, ids), blank.masked_scatter(masked, certainty), again

    return mask_predict(predict, torch.full((len(text), CELLS), MASK, device=run.device), config.paint_steps)


@torch.inference_mode()
def render(run: Run, cells: Tensor, dice: Dice) -> Tensor:
    """Visual tokens (B, 64) -> pictures (B, 3, S, S), from 0 to 1."""
    assert run.generator, "checked by Run.require"
    return run.generator(cells, dice.normal(1, run.config.picture_size, run.config.picture_size)).clamp(0, 1)
