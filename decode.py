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

from config import CAPTIONS, CELLS, Config
from model import Cache
from run_folder import Run
from text import MASK, PAD, SEP, SPECIAL, UNK

# (tokens, progress from 0 to 1) -> a guess for every token, the confidence in it, and how many to mask again
Predict = Callable[[Tensor, float], tuple[Tensor, Tensor, Tensor]]
CANDIDATES = 10  # words considered for each blank
K = dict(small=0.0, rep=0.0, pri=0.0, left=0.0, padp=0.0, hist=1, cap=9, minlen=1)
RETRIES = 10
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
        self.device = rows.device
        seeds = [zlib.crc32(str((seed, row)).encode()) for row in rows.tolist()]
        self.generators = [torch.Generator().manual_seed(seed) for seed in seeds]

    def normal(self, *shape: int) -> Tensor:
        return torch.stack([torch.randn(shape, generator=generator) for generator in self.generators]).to(self.device)

    def gumbel(self, *shape: int) -> Tensor:
        """The arg-max of logits + t * this noise is a sample from softmax(logits / t)."""
        uniform = torch.stack([torch.rand(shape, generator=generator) for generator in self.generators])
        return -(-uniform.to(self.device).clamp(min=1e-20).log()).log()


def write_caption(
    run: Run,
    config: Config,
    features: Tensor,
    history: Tensor,
    start: Tensor,
    cache: Cache,
    noise: Callable[[], Tensor] | None,
) -> Tensor:
    """Fill the masks of `start`, (B, L), given the photo and the `history`, (B, N, L): (B, steps, L)."""
    # Unlikelihood has taught the model to avoid used words. `diversity` pushes further the same way.
    used = torch.zeros(len(start), len(run.vocabulary.tokens), device=run.device)
    used.scatter_add_(1, history.flatten(1), torch.ones_like(history.flatten(1), dtype=used.dtype))
    used = used.clamp(max=K["cap"])
    used[:, : len(SPECIAL) + 1] = 0
    used[:, len(SPECIAL) + 1 : len(SPECIAL) + config.spared_words] *= K["small"]
    bias = -config.diversity * used
    bias[:, PAD] -= K["padp"]
    bias[:, [SEP, UNK]] = NEVER
    bias[(start != MASK).any(1), PAD] = NEVER  # a blank in the user's caption must get a word

    def predict(tokens: Tensor, progress: float) -> tuple[Tensor, Tensor, Tensor]:
        masked = tokens == MASK
        photo, place = masked.nonzero(as_tuple=True)
        logits = (
            run.transformer(
                features, torch.cat([history if K["hist"] else history[:, :0], tokens[:, None]], dim=1), cache
            )
            + bias[photo]
        )
        logits[place < K["minlen"], PAD] = NEVER
        if noise:
            logits += noise()[masked]
        # A blank's candidates are padding and its likeliest words. A settled word's are itself.
        top = F.pad(logits.topk(min(CANDIDATES, logits.shape[1])).indices, (0, 1), value=PAD)
        ids = tokens[..., None].repeat(1, 1, top.shape[1]).masked_scatter(masked[..., None], top)
        scores = torch.zeros(ids.shape, device=run.device).masked_scatter(
            masked[..., None], logits.log_softmax(1).gather(1, top)
        )
        choice = (
            run.pairs.best_row(ids, scores, config.fluency, history, K["rep"] * config.diversity)
            if config.fluency
            else scores.argmax(2)
        )
        guess, certainty = ids.gather(2, choice[..., None])[..., 0], scores.gather(2, choice[..., None])[..., 0]
        certainty = certainty - K["left"] * torch.arange(guess.shape[1])
        # Padding is always the surest guess. Settled first, it would shrink every caption to five words,
        # so it is masked again each time, and the schedule counts words alone.
        padding, words = (guess == PAD) & masked, (guess != PAD) & (start == MASK)
        again = padding.sum(1, keepdim=True) + (words.sum(1, keepdim=True) * (1 - progress)).long()
        return guess, certainty.masked_fill(padding, -math.inf), again

    return mask_predict(predict, start, config.caption_steps)


@torch.inference_mode()
def write_captions(run: Run, config: Config, features: Tensor, given: Tensor, starts: Tensor, seed: int) -> Tensor:
    """One caption after another, each seeing the latest four: (B, n, steps, L).

    `features` is (B, 64, F). `given`, (B, any, L), are captions to differ from, and `starts`,
    (B, n, L), are the captions to write: all masks, unless the user gave some of the words.
    """
    text, traces = given, []
    cache: Cache = []
    photos = features.mean(1).argmax(1)  # a number for each photo's dice
    for index, start in enumerate(starts.unbind(1)):
        if text.shape[1] >= CAPTIONS:
            cache.clear()  # the window has moved
        rows = torch.ones(len(text), dtype=torch.bool, device=run.device)
        trace = start[:, None].repeat(1, config.caption_steps, 1)
        # A caption that comes out equal to an earlier one is written again, with more randomness each time.
        for attempt in range(RETRIES + 1 if config.diversity else 1):
            temperature, dice = config.caption_temperature + 0.2 * attempt, Dice((seed, index, attempt), photos[rows])
            shape = (config.length, len(run.vocabulary.tokens))
            noise = (lambda: temperature * dice.gumbel(*shape)) if temperature else None
            history = text[rows, 1 - CAPTIONS :]
            trace[rows] = write_caption(
                run, config, features[rows], history, start[rows], [] if attempt else cache, noise
            )
            rows = (trace[:, -1:] == text).all(2).any(1) & (start == MASK).all(1)
            if not rows.any():
                break
        text = torch.cat([text, trace[:, -1:]], dim=1)
        traces.append(trace)
    return torch.stack(traces, dim=1)


@torch.inference_mode()
def paint_cells(run: Run, config: Config, text: Tensor, dice: Dice) -> Tensor:
    """Captions (B, N, L) -> visual tokens at every step, (B, steps, 64)."""
    temperature = config.paint_temperature
    prompted: Cache = []
    unprompted: Cache = []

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
