"""How a run of format 1 or 2 writes and paints, and the functions of release 0.1's decode.py."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from PIL import Image
from torch import Tensor

from config import CELLS, MASK, PAD, SEP, UNK
from noise import Noise, photo_keys
from older import Model, Run, aids, decoding
from older.one_way import KVCache
from older.transformer import Cache


@torch.inference_mode()
def write(
    run: Run,
    features: Tensor,
    given: Tensor,
    starts: Tensor,
    seed: int,
    model: Model | None = None,
) -> Tensor:
    """Each step of each caption, (B, n, steps, L): by the plain loop, or with the run's aids."""
    config = run.config
    model = model or KVCache(run.transformer).predict_words
    barred = _barred_tokens(run, whole_words=bool((starts != MASK).any()))
    keys = features.mean(1).argmax(1) if config.format_1 else photo_keys(features)
    inputs = (model, features, given, starts, barred, config, Noise(seed, keys))
    if config.diversity or config.fluency or config.grounding:
        return aids.write_in_turn(*inputs, run.phrases)
    return decoding.write_in_turn(*inputs)


def _barred_tokens(run: Run, whole_words: bool) -> Tensor:
    """(V,). In the user's blank a mere piece would join the user's word: "ski [MASK]" -> "skis"."""
    barred = torch.zeros(len(run.vocabulary.tokens), dtype=torch.bool)
    if whole_words:
        barred = ~run.vocabulary.is_word()
    barred[[SEP, UNK]] = True
    barred[PAD] = False
    return barred.to(run.device)


def paint_batch(run: Run, start: Tensor, text: Tensor, noise: Noise) -> tuple[Tensor, Tensor]:
    """The tokens at every step, and the pictures. In format 1 the prompt chooses the noise."""
    if run.config.format_1:
        noise = Noise(noise.seed, text)
    steps = _fill_cells(run, start, text, noise, KVCache(run.transformer).predict_cells)
    return steps, render(run, steps[:, -1], noise)


@torch.inference_mode()
def _fill_cells(run: Run, start: Tensor, text: Tensor, noise: Noise, model: Model) -> Tensor:
    config = run.config
    if config.guidance or config.composition or config.paint_temperature:
        return aids.paint(model, run.transformer.predict_cells, start, text, config, noise)
    return decoding.fill_picture(model, start, text, config.paint_steps)


def line_key(run: Run, name: str) -> int:
    """Every line of --text-file has the same noise."""
    return 0


def paste_box(
    run: Run, painting: Image.Image, photo: Image.Image, box: Sequence[float]
) -> Image.Image:
    """An edit is the generator's picture, outside the box too."""
    return painting


# Release 0.1's decode.py. Its functions take any run, so decode.py hands in today's decoder.


def write_captions(
    today: Callable[..., Tensor],
    run: Run,
    features: Tensor,
    given: Tensor,
    starts: Tensor,
    seed: int,
) -> Tensor:
    if run.config.is_older:
        model = partial(run.transformer, cache=KVCache(run.transformer))
        return write(run, features, given, starts, seed, model)
    is_word = run.vocabulary.is_word().to(run.device)
    noise = Noise(seed, photo_keys(features))
    return today(run.transformer, features, given, starts, is_word, run.config, noise)


def write_caption(
    today: Callable[..., Tensor],
    run: Run,
    features: Tensor,
    text: Tensor,
    bonus: Tensor,
    noise: Tensor,
    cache: Cache,
) -> Tensor:
    if not run.config.is_older:  # it has no aids to take the bonus, and draws its own noise
        return write_captions(today, run, features, text[:, :-1], text[:, -1:], seed=0)[:, 0]
    start = text[:, -1]
    barred = _barred_tokens(run, whole_words=False)
    bias = noise + decoding.word_bias(start, barred, 0, Noise(0, start))
    model = partial(run.transformer, cache=cache)
    inputs = (features, text[:, :-1], start, bias, bonus)
    return aids.fill_caption(model, *inputs, run.config, run.phrases)


def photo_words(run: Run, features: Tensor, cache: Cache) -> Tensor:
    model = partial(run.transformer, cache=cache) if run.config.is_older else run.transformer
    return aids.photo_words(model, features, int(run.transformer.lengths[0]), run.phrases)


def paint_cells(today: Callable[..., Tensor], run: Run, text: Tensor, dice: Noise) -> Tensor:
    start = torch.full((len(text), CELLS), MASK, device=run.device)
    if run.config.is_older:
        model = partial(run.transformer, cache=KVCache(run.transformer))
        return _fill_cells(run, start, text, dice, model)
    return today(run.transformer, start, text, run.config, dice)


@torch.inference_mode()
def render(run: Run, cells: Tensor, dice: Noise) -> Tensor:
    size = run.config.picture_size
    return run.generator(cells, dice.normal(1, size, size)).clamp(0, 1)
