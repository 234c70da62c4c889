"""Mask-predict (Ghazvininejad et al. 2019): one loop that writes captions and paints pictures.

Start with everything masked. Predict every masked token at once, mask the least confident again,
and repeat k times, with fewer masks each time. Tokens that are given stay, so the same loop fills
a gap in a caption and repaints part of a photo. Shapes are named as in model.py.

    python sample.py --image x.jpg                          five captions; --plain is the paper's
    python sample.py --image x.jpg --text "a [MASK] runs"   yours, filled in
    python sample.py --image FOLDER --out sheet.png         a contact sheet; or --out ours.jsonl
    python sample.py --text "a dog" "snow" --out dog.png    a painting
    python sample.py --edit x.jpg --box 0 0.5 1 1 --text "snow" --out edited.png
"""

from __future__ import annotations

import math
import os
import zlib
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain

import torch
from PIL import Image
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from config import CAPTIONS, CELLS, MASK, PAD
from data import pad
from run_folder import Run, load_run
from support import devices, files, photos, words
from support.files import InputError

__all__ = ["InputError", "caption", "load_run", "paint"]

# Tokens (B, T) and the step's number -> a guess for each mask, and its confidence: both (B, T).
Predict = Callable[..., tuple[Tensor, Tensor]]


def mask_predict(
    predict: Predict, tokens: Tensor, steps: int, schedule: Callable[[float], float]
) -> tuple[Tensor, Tensor]:
    """Fill the masks of `tokens`, (B, T). Also returns each token's confidence."""
    masks = (tokens == MASK).sum(1, keepdim=True)
    confidence = torch.full(tokens.shape, math.inf, device=tokens.device)  # given tokens stay
    for step in range(1, steps + 1):
        masked = tokens == MASK
        guess, guess_confidence = predict(tokens, step)
        tokens = torch.where(masked, guess, tokens)
        confidence = torch.where(masked, guess_confidence, confidence)
        if step < steps:
            again = (masks * schedule(step / steps)).long().clamp(min=1).minimum(masks)
            rank = confidence.argsort(dim=1, stable=True).argsort(dim=1)  # 0 is least confident
            tokens = tokens.masked_fill(rank < again, MASK)
    return tokens, confidence


def linear(progress: float) -> float:
    """The masking schedule: the ratio of tokens that are masked again."""
    return 1 - progress


@torch.no_grad()
def write_captions(
    run: Run, features: Tensor, starts: Tensor, given: Tensor, noise: Noise
) -> Tensor:
    """Caption i is written given the photo and captions 1 ... i - 1: (B, 64, F) -> (B, n, L).

    `starts` (n, C, L) are each caption's masks, and `given` (any, L) are captions that exist.
    In the paper C is 1. We try C lengths side by side: row b * C + c is photo b at length c.
    """
    config = run.config
    candidates = starts.shape[1]
    photo = run.transformer.embed_features(features).repeat_interleave(candidates, dim=0)
    captions = [text.expand(len(photo), -1) for text in given]
    for masks in starts.repeat(1, len(features), 1):
        predict: Predict = partial(predict_words, run, photo, history=captions, noise=noise)
        if config.history_ratio < 1:
            predict = early_history(predict, run, is_first=not captions)  # not in the paper
        if not config.plain:
            predict = remask_conflicts(predict, config.caption_steps)  # nor is this
        written, log_p = mask_predict(predict, masks, config.caption_steps, linear)
        avoided = [] if config.plain else captions  # the paper allows a repeat
        captions.append(likeliest(written, log_p, candidates, avoided))
    return torch.stack(captions[len(given) :], dim=1)[::candidates]


def predict_words(
    run: Run,
    photo: Tensor,
    caption: Tensor,
    step: int,
    history: list[Tensor],
    noise: Noise | None,
    bias: Tensor | float = 0.0,
) -> tuple[Tensor, Tensor]:
    """One pass over a caption, (B, L). The model holds five captions, with this one."""
    text = torch.stack([*history, caption][-CAPTIONS:], dim=1)
    logits = run.transformer.predict_words(photo, text) + bias
    logits = logits.masked_fill(~run.vocabulary.is_written.to(run.device), -math.inf)
    return choose(logits, caption, run.config.caption_temperature, noise)


@torch.no_grad()
def paint_cells(run: Run, text: Tensor, cells: Tensor, noise: Noise) -> Tensor:
    """Fill the masks among a picture's visual tokens, (B, 64), given its captions, (B, N, L)."""
    predict = partial(predict_cells, run, text, noise)
    schedule = linear if run.config.plain else slow_start  # not in the paper
    cells, _ = mask_predict(predict, cells, run.config.paint_steps, schedule)
    return cells


_ORDER_NOISE = 4.5  # MaskGIT's, on the order of unmasking. Without it, flat background comes first


def predict_cells(
    run: Run, text: Tensor, noise: Noise, cells: Tensor, step: int
) -> tuple[Tensor, Tensor]:
    """One pass over a picture's visual tokens. The paper's guidance and temperature are 0."""
    config = run.config
    logits = run.transformer.predict_cells(cells, text)
    if config.guidance:  # lean away from what no prompt would give (Ho and Salimans 2022)
        unprompted = run.transformer.predict_cells(cells, text[:, :0])
        logits = logits + config.guidance * (logits - unprompted)
    guess, confidence = choose(logits, cells, config.paint_temperature, noise)
    scale = _ORDER_NOISE * config.paint_temperature * (1 - step / config.paint_steps)
    return guess, confidence + scale * gumbel(noise.draw(torch.rand, CELLS))


def choose(
    logits: Tensor, tokens: Tensor, temperature: float, noise: Noise | None
) -> tuple[Tensor, Tensor]:
    """`tokens` with a guess in each mask, and the guesses' log-probabilities: both (B, T).

    The arg-max of log p + t * Gumbel noise is a sample of softmax(logits / t). The paper's t is 0.
    """
    masked = tokens == MASK
    log_p = logits.log_softmax(1)  # (M, V)
    scores = log_p
    if temperature and noise:
        scores = log_p + temperature * gumbel(noise.at(masked, log_p.shape[1]))
    best = scores.argmax(1, keepdim=True)
    confidence = log_p.new_zeros(tokens.shape).masked_scatter(masked, log_p.gather(1, best))
    return tokens.masked_scatter(masked, best), confidence


def gumbel(uniform: Tensor) -> Tensor:
    return -torch.log(-torch.log(uniform.clamp(min=1e-20)))


@torch.no_grad()
def render(run: Run, cells: Tensor, noise: Noise) -> list[Image.Image]:
    """Visual tokens (B, 64) -> pictures."""
    assert run.generator, "Run.require checks this"
    size = run.config.picture_size
    pictures = run.generator(cells, noise.draw(torch.randn, 1, size, size))
    return [photos.to_image(picture) for picture in pictures]


# ---- The paper ends here. These decoding heuristics help a small model. ----


def likeliest(written: Tensor, log_p: Tensor, candidates: int, avoided: list[Tensor]) -> Tensor:
    """Each photo's candidate of highest mean log p that is no repeat, copied to all its rows."""
    was_masked = log_p < math.inf
    score = log_p.where(was_masked, 0).sum(1) / was_masked.sum(1)
    for earlier in avoided:
        score = score - 1e4 * (written == earlier).all(1)
    best = score.view(-1, candidates).argmax(1)
    rows = best + torch.arange(0, len(written), candidates, device=best.device)
    return written[rows].repeat_interleave(candidates, dim=0)


_REPETITION_PENALTY = 4.0  # in logits: only a word that the model is sure of comes twice
_COMMON = 0.01  # words that make up more of all text than this, such as "a", are not penalised


def early_history(predict: Predict, run: Run, is_first: bool) -> Predict:
    """Only the early steps decide how a caption will differ, so they alone see the history.

    The others mend its grammar, by the arg-max, and with a repetition penalty against "a cup and a
    cup" (Keskar et al. 2019). A first caption has nothing to differ from.
    """
    early_steps = 0 if is_first else math.ceil(run.config.history_ratio * run.config.caption_steps)
    penalty = _REPETITION_PENALTY * (run.word_frequency < _COMMON).to(run.device)  # (V,)

    def wrapped(caption: Tensor, step: int) -> tuple[Tensor, Tensor]:
        if step <= early_steps:
            return predict(caption, step)
        row, _ = (caption == MASK).nonzero(as_tuple=True)  # each mask's row in the batch
        is_used = penalty.new_zeros(len(row), len(penalty)).scatter(1, caption[row].clamp(PAD), 1)
        return predict(caption, step, history=[], noise=None, bias=-penalty * is_used)

    return wrapped


def remask_conflicts(predict: Predict, steps: int) -> Predict:
    """The guesses of one pass do not know of each other, and two may conflict.

    Those are neighbours ("a the"), and masks with the same guess ("white and white").
    The less confident one is masked again.
    """

    def wrapped(caption: Tensor, step: int) -> tuple[Tensor, Tensor]:
        guess, confidence = predict(caption, step)
        masked = caption == MASK
        place = torch.arange(guess.shape[1], device=guess.device)
        is_beside = (place[:, None] - place).abs() == 1  # (L, L)
        is_same = guess[:, :, None] == guess[:, None]  # (B, L, L)
        rank = confidence.argsort(dim=1, descending=True, stable=True).argsort(dim=1)
        is_surer = masked[:, None] & (rank[:, None] < rank[:, :, None])
        again = (is_surer & (is_beside | is_same)).any(2) & (step < steps)
        return guess.masked_fill(again, MASK), confidence.masked_fill(again, -math.inf)

    return wrapped


def slow_start(progress: float) -> float:
    """Unmask few cells at first: drawn at once, they disagree on the background."""
    return 1 - progress**2


class Noise:
    """A random generator for each photo or prompt, so that none depends on the rest of a batch."""

    def __init__(self, seed: int, keys: Sequence[object], device: torch.device) -> None:
        seeds = [zlib.crc32(ascii((int(seed), key)).encode()) for key in keys]
        self.generators = [torch.Generator(device).manual_seed(seed) for seed in seeds]

    def draw(self, random: Callable[..., Tensor], *shape: int) -> Tensor:
        return torch.stack([random(shape, generator=g, device=g.device) for g in self.generators])

    def at(self, masked: Tensor, size: int) -> Tensor:
        """Uniform, (M, size). Unmasked places draw too, so the seed fixes each one's noise."""
        uniform = self.draw(torch.rand, masked.numel() // len(self.generators), size)
        return uniform.view(*masked.shape, size)[masked]


# Words in, words or pictures out

BATCH = 32  # photos that the commands decode at once, which keeps a CPU's multipliers busy


def caption(
    run: Run,
    image: Image.Image | str | os.PathLike,
    n: int = CAPTIONS,
    *,
    given: Sequence[str] = (),
    seed: int = 0,
) -> list[str]:
    """`n` captions that differ from each other and from `given`, or `given`'s [MASK]s filled in."""
    run.require("i2t")
    given = words.checked(given, run.vocabulary, run.config.length)
    return caption_all(run, run.read(photos.open_photo(image)), n, given, seed)[0]


# The paper's model predicts its padding. Ours is given a length, so it tries several.
_LENGTH_CANDIDATES = 3  # each costs a row of every pass, and six did no better


def caption_all(
    run: Run, features: Tensor, n: int = CAPTIONS, given: Sequence[str] = (), seed: int = 0
) -> list[list[str]]:
    """The same for a batch of photos' features, (B, 64, F)."""
    if n < 1:
        raise InputError(f"a photo gets at least one caption, not {n}")
    lengths = run.transformer.lengths.tolist()
    best_lengths = lengths[:_LENGTH_CANDIDATES]
    next_lengths = lengths[_LENGTH_CANDIDATES : 2 * _LENGTH_CANDIDATES]
    captions = _caption_at(best_lengths, run, features, n, given, seed)
    has_templates = any("[MASK]" in text for text in given)
    if run.config.plain or has_templates or not next_lengths:
        return captions
    for photo, texts in zip(features.split(1), captions, strict=True):
        for i in range(n):
            if texts[i] in texts[:i]:  # not in the paper: a repeat is written again
                history = [*given, *texts[:i]]
                texts[i] = _caption_at(next_lengths, run, photo, 1, history, seed)[0][0]
    return captions


def _caption_at(
    lengths: list[int], run: Run, features: Tensor, n: int, given: Sequence[str], seed: int
) -> list[list[str]]:
    """Text -> masks of these lengths -> `write_captions` -> text."""
    templates = [text for text in given if "[MASK]" in text]
    whole = [run.vocabulary.encode(text) for text in given if text not in templates]
    candidates = [[MASK] * length for length in lengths]
    starts = [[words.encode_masks(text, run.vocabulary)] for text in templates] or [candidates] * n
    length = min(run.config.length, max(map(len, chain(whole, *starts))))
    masks = torch.stack([pad(start, length) for start in starts]).to(run.device)

    keys = features[:, :, :8].argmax(1).tolist()  # a seed for each photo, which rounding spares
    noise = Noise(seed, keys, run.device)
    history = pad(whole, length).to(run.device)
    with devices.decoding_precision(run.device):
        written = write_captions(run, features.to(run.device), masks, history, noise)
    if templates:
        filled = written[:, masks[:, 0] == MASK].tolist()
        return [words.fill_in(templates, ids, run.vocabulary) for ids in filled]
    return [[run.vocabulary.decode(ids) for ids in photo] for photo in written.tolist()]


def paint(run: Run, captions: str | Sequence[str], *, seed: int = 0) -> Image.Image:
    """A picture from one to five captions."""
    run.require("t2i")
    prompt = words.checked(captions, run.vocabulary, run.config.length)
    words.require_paintable(prompt, run.vocabulary)
    return paint_all(run, [prompt], Noise(seed, [0], run.device))[0]


def paint_all(
    run: Run, prompts: Sequence[Sequence[str]], noise: Noise, cells: Tensor | None = None
) -> list[Image.Image]:
    """A picture for each prompt. Any of `cells` that are not masked stay."""
    encoded = [[run.vocabulary.encode(text) for text in prompt] for prompt in prompts]
    captions = [pad(ids, run.config.length) for ids in encoded]
    text = pad_sequence(captions, batch_first=True, padding_value=PAD).to(run.device)
    cells = text.new_full((len(text), CELLS), MASK) if cells is None else cells
    with devices.decoding_precision(run.device):
        cells = paint_cells(run, text, cells, noise)
    return render(run, cells, noise)


@files.command()
def main() -> None:
    from support import sample_cli  # which imports this file

    sample_cli.run_command(__doc__)


if __name__ == "__main__":
    main()
