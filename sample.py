"""Mask-predict (Ghazvininejad et al. 2019): one loop that writes captions and paints pictures.

Start with everything masked. Predict every masked token at once, mask the least confident again,
and repeat k times, with fewer masks each time. Tokens that are given stay, so the same loop fills
a gap in a caption and repaints part of a photo. Shapes are named as in model.py.

    python sample.py --image x.jpg                           five captions; --trace shows why
    python sample.py --image x.jpg --out figure.png          the photo, its captions, their painting
    python sample.py --image FOLDER --out sheet.png          a contact sheet; or --out ours.jsonl
    python sample.py --image x.jpg --text "a dog runs"       captions that differ from yours
    python sample.py --image x.jpg --text "a [MASK] runs"    yours, filled in
    python sample.py --text "a dog" "snow" --out dog.png     a painting
    python sample.py --text-file ours.jsonl --out DIR        a painting for each line
    python sample.py --edit x.jpg --out tokens.png           the photo, beside what its tokens keep
    python sample.py --edit x.jpg --box 0 0.5 1 1 --text "snow" --out edited.png
"""

import math
import os
from argparse import Namespace
from collections.abc import Callable, Sequence
from functools import partial

from config import CAPTIONS, CELLS, MASK, PAD

import torch
from PIL import Image
from torch import Tensor

from extras import editing, trace
from extras.confidence import confidence_of
from model import coarser
from run_folder import SHIPPED, Run, load_run, word_frequency
from support import prompts, sample_cli
from support.console import InputError, command
from support.noise import Noise, name_key, photo_keys
from support.photos import open_photo, to_image, to_pixels

# (tokens, step) -> a guess for each token, its confidence, and how many to mask again
_Predict = Callable[[Tensor, int], tuple[Tensor, Tensor, Tensor]]

_NEVER = -1e4  # the logit of a token that may not be chosen
_CANDIDATES = 3  # lengths at which a caption is written, side by side
_REPETITION_PENALTY = 4.0  # in logits: only a word that the model is sure of comes twice
_COMMON = 0.01  # words that make up more of all text than this, such as "a", come as they like
_SLOW_START = 2  # few cells are unmasked at first: drawn at once, they disagree on the background
_CHOICE_NOISE = 4.5  # MaskGIT's noise on confidence, without which plain cells all come first


def mask_predict(predict: _Predict, tokens: Tensor, steps: int) -> Tensor:
    """Fill the masks of `tokens`, (B, T). Returns the tokens after each step, (B, steps, T)."""
    confidence = torch.full(tokens.shape, math.inf, device=tokens.device)  # given tokens stay
    states = []
    for step in range(1, steps + 1):
        masked = tokens == MASK
        guess, guess_confidence, again = predict(tokens, step)
        tokens = torch.where(masked, guess, tokens)
        confidence = torch.where(masked, guess_confidence, confidence)
        if step < steps:
            rank = confidence.argsort(dim=1, stable=True).argsort(dim=1)  # 0 is least confident
            tokens = tokens.masked_fill(rank < again, MASK)
        states.append(tokens)
    return torch.stack(states, dim=1)


def schedule(start: Tensor, progress: float) -> Tensor:
    """How many tokens to mask again, (B, 1): of the masks in `start`, the ratio 1 - progress."""
    masks = (start == MASK).sum(1, keepdim=True)
    return (masks * (1 - progress)).long().clamp(min=1)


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


# Image to text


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
    given = prompts.checked(run, given)
    pixels = to_pixels(prompts.as_photo(image), run.config.side)
    features = run.backbone.grid(pixels[None]).float()
    states = write_captions(run, features, n, given, seed)
    return prompts.decode_captions(run, states, given)[0]


@torch.inference_mode()
def write_captions(
    run: Run, features: Tensor, n: int = CAPTIONS, given: Sequence[str] = (), seed: int = 0
) -> Tensor:
    """Diverse captions for grid features, (B, 64, F): each is written seeing those before it.

    Returns every step of each one's candidates, the best first: (B, n, candidates, steps, L).
    """
    config = run.config
    photos = len(features)
    # The captions that exist already, and those to write: all masks, unless words were given.
    written, starts = prompts.encode_given(run, given, n, photos)  # (B, any, L), (B, n, L)
    if run.decoder:
        return run.decoder.write_captions(config, features, written, starts, seed)[:, :, None]

    noise = Noise(seed, photo_keys(features))
    photo = torch.arange(photos, device=run.device).repeat_interleave(_CANDIDATES)  # of each row
    features = coarser(features, run.transformer.side)[photo]  # once, and not in every pass
    captions = []
    for start in starts.unbind(1):
        history = written[photo, 1 - CAPTIONS :]  # the model holds five captions, with this one
        avoided = written[:, :0] if config.plain else written  # the paper allows a repeat
        start = length_candidates(start, run.transformer.lengths, avoided).flatten(0, 1)
        log_p = torch.zeros(start.shape, device=run.device)
        predict = partial(predict_words, run, features, history, start, log_p, noise)
        states = mask_predict(predict, start, config.caption_steps)

        # Keep each photo's likeliest candidate that is not one of its captions already.
        mean_log_p = log_p.sum(1) / (start == MASK).sum(1)
        is_repeat = (states[:, -1:] == avoided[photo]).all(2).any(1)
        scores = (mean_log_p + _NEVER * is_repeat).view(photos, _CANDIDATES)
        ranking = scores.argsort(dim=1, descending=True, stable=True)
        states = states.unflatten(0, scores.shape).take_along_dim(ranking[..., None, None], dim=1)
        written = torch.cat([written, states[:, :1, -1]], dim=1)
        captions.append(states)
    return torch.stack(captions, dim=1)


def predict_words(
    run: Run,
    features: Tensor,
    history: Tensor,
    start: Tensor,
    log_p: Tensor,
    noise: Noise,
    words: Tensor,
    step: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """One pass over a caption, (B, L). `log_p` keeps each word's, from the pass that wrote it."""
    config = run.config
    masked = words == MASK
    row, _ = masked.nonzero(as_tuple=True)  # of each mask
    # Not in the paper: after the passes that plan it, a caption is finished alone, by the arg-max.
    plans = config.plans(step, earlier=history.shape[1])
    shown = history if plans else history[:, :0]
    temperature = config.caption_temperature if plans else 0.0
    penalty = 0.0 if plans else _REPETITION_PENALTY
    text = torch.cat([shown, words[:, None]], dim=1)
    logits = run.transformer.predict_words(features, text)
    if config.caption_guidance:  # not in the paper: lean away from what is said of any photo
        mean_photo = run.transformer.standardise.mean.expand_as(features)
        generic = run.transformer.predict_words(mean_photo, text)
        logits = logits + config.caption_guidance * (logits - generic)
    bias = word_bias(run, history) - penalty * would_repeat(run, words)  # (B, V)
    guess, confidence = choose(logits + bias[row], words, temperature, noise)
    log_p[masked] = confidence[masked]

    again = schedule(start, step / config.caption_steps)
    if config.order == "left":  # not in the paper: unmask in reading order
        return guess, -torch.ones_like(confidence).cumsum(1), again
    waits = has_surer_rival(guess, confidence, masked)  # not in the paper
    again = again.maximum(waits.sum(1, keepdim=True))
    return guess, confidence.masked_fill(waits, -math.inf), again


# Text to image


def paint(run: Run, captions: str | Sequence[str], *, seed: int = 0) -> Image.Image:
    """A picture from one to five captions."""
    run.require("t2i")
    text = prompts.encode_prompt(run, prompts.checked(run, captions, painting=True))
    _, pictures = paint_pictures(run, text, seed)
    return to_image(pictures[0])


@torch.inference_mode()
def paint_pictures(
    run: Run, text: Tensor, seed: int, keys: Sequence[int] = (0,), start: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Captions (B, N, L) -> the visual tokens after each step, (B, steps, 64), and the pictures.

    Cells that `start`, (B, 64), does not mask stay. `seed` and a row's key choose its noise. The
    prompt does not, so that changing a word changes little else.
    """
    noise = Noise(seed, text.new_tensor(keys))
    if start is None:
        start = text.new_full((len(text), CELLS), MASK)
    if run.decoder:
        states, noise = run.decoder.paint_tokens(run.config, start, text, noise)
    else:
        predict = partial(predict_cells, run, text, start, noise)
        states = mask_predict(predict, start, run.config.paint_steps)
    return states, render(run, states[:, -1], noise)


def predict_cells(
    run: Run, text: Tensor, start: Tensor, noise: Noise, cells: Tensor, step: int
) -> tuple[Tensor, Tensor, Tensor]:
    """One pass over a picture's visual tokens, (B, 64)."""
    config = run.config
    logits = run.transformer.predict_cells(cells, text)
    if config.guidance:  # not in the paper: lean away from what no prompt would give
        unprompted = run.transformer.predict_cells(cells, text[:, :0])
        logits = logits + config.guidance * (logits - unprompted)
    guess, confidence = choose(logits, cells, config.paint_temperature, noise)

    # Not in the paper: when cells are sampled, so is the order in which they are unmasked.
    progress = step / config.paint_steps
    chance = _CHOICE_NOISE * (1 - progress) * noise.gumbel(CELLS)
    again = schedule(start, progress**_SLOW_START)  # the paper's is 1
    return guess, confidence + config.paint_temperature * chance, again


@torch.inference_mode()
def render(run: Run, cells: Tensor, noise: Noise) -> Tensor:
    """Visual tokens (B, 64) -> pictures (B, 3, S, S), from 0 to 1."""
    assert run.generator, "checked by Run.require"
    size = run.config.picture_size
    return run.generator(cells, noise.normal(1, size, size)).clamp(0, 1)


# ---- The paper ends here. It does not say how long a caption is, and its model is large. ----


def length_candidates(start: Tensor, lengths: Tensor, avoided: Tensor) -> Tensor:
    """The length comes first: cut a masked caption (B, L) to likely ones, (B, candidates, L).

    If the `avoided` captions have had them all, the last gives way to one that they have not had.
    So one candidate is new, until the lengths run out.
    """
    was_had = ((avoided != PAD).sum(2, keepdim=True) == lengths).any(1)  # (B, L)
    first_fresh = was_had.int().argmin(1, keepdim=True)
    last = lengths[first_fresh.clamp(min=_CANDIDATES - 1)]
    chosen = torch.cat([lengths[: _CANDIDATES - 1].expand(len(start), -1), last], dim=1)

    is_beyond = torch.arange(start.shape[1], device=start.device) >= chosen[..., None]
    is_free = (start == MASK).all(1)  # or else it is the user's, and has its length
    return torch.where(is_beyond & is_free[:, None, None], PAD, start[:, None])


def word_bias(run: Run, history: Tensor) -> Tensor:
    """Special tokens are never written, and `diversity` is taken off for each use: (B, V)."""
    is_word = run.vocabulary.is_word().to(run.device)
    bias = torch.where(is_word, 0.0, _NEVER).repeat(len(history), 1)
    used = history.flatten(1)
    return bias.scatter_add(1, used, torch.full_like(used, -run.config.diversity, dtype=bias.dtype))


def would_repeat(run: Run, words: Tensor) -> Tensor:
    """A caption's uncommon words, (B, V). With masks to spare, it says "a cup and a cup"."""
    is_uncommon = (word_frequency(run.counts) < _COMMON).to(run.device)
    is_used = is_uncommon.new_zeros(len(words), len(is_uncommon))
    is_used.scatter_(1, words.clamp(min=PAD), True)
    return is_used & is_uncommon


def has_surer_rival(guess: Tensor, confidence: Tensor, masked: Tensor) -> Tensor:
    """Masks that must wait, (B, L), since the guesses of one pass do not know of each other.

    Neighbours clash ("a the"), and so do masks with the same guess ("white and white").
    """
    place = torch.arange(guess.shape[1], device=guess.device)
    is_beside = (place[:, None] - place).abs() == 1  # (L, L)
    is_same = guess[:, :, None] == guess[:, None]  # (B, L, L)
    rank = confidence.argsort(dim=1, descending=True, stable=True).argsort(dim=1)  # 0 is surest
    is_surer = masked[:, None] & (rank[:, None] < rank[:, :, None])
    return masked & (is_surer & (is_beside | is_same)).any(2)


# The command


def _caption_photos(run: Run, args: Namespace) -> None:
    """--image: caption every photo that can be read, and end in an error if some cannot."""
    records = []
    traces: list[Image.Image] = []
    for paths, pixels in sample_cli.photo_batches(args.image, run.config.side):
        features = run.backbone.grid(pixels).float()
        states = write_captions(run, features, args.n, args.text, args.seed)
        captions = prompts.decode_captions(run, states, args.text)
        if args.trace:
            traces += map(partial(trace.of_captions, run, args.text), paths, features, states)
        confidence = confidence_of(run, features, captions)
        records += sample_cli.print_captions(args, paths, captions, confidence)

    painting = None
    if sample_cli.asks_for_figure(run, args):
        text = prompts.encode_prompt(run, records[0]["captions"][:CAPTIONS])
        painting = to_image(paint_pictures(run, text, args.seed)[1][0])
    sample_cli.save_captions(args, records, painting, traces)
    unread = len(args.image) - len(records)
    if unread:
        raise InputError(f"{unread} of {len(args.image)} photos could not be read")


def _paint_text(run: Run, args: Namespace) -> None:
    """--text: paintings side by side, or with --box edits. Their seeds count up from --seed."""
    text = prompts.encode_prompt(run, args.text)
    start = text.new_full((1, CELLS), MASK)
    if args.box:
        photo = open_photo(args.edit)
        start = editing.masked_close_up(run, photo, args.box)
        run = editing.with_more_guidance(run)
    images = []
    traces = []
    for seed in range(args.seed, args.seed + args.n):
        states, pictures = paint_pictures(run, text, seed, start=start)
        image = to_image(pictures[0])
        if args.trace:
            traces.append(trace.of_painting(run, text[0], start[0], states[0], image))
        if args.box:
            image = editing.paste_box(run, image, photo.resize(args.shape), args.box)
        images.append(image)
    sample_cli.save_paintings(args, images, traces)


def _paint_lines(run: Run, args: Namespace) -> None:
    """--text-file: a painting for each line."""
    key_of = run.decoder.line_key if run.decoder else name_key
    for path, line in sample_cli.lines_to_paint(run, args):
        text = prompts.encode_prompt(run, line.captions)
        _, pictures = paint_pictures(run, text, args.seed, [key_of(line.name)])
        sample_cli.save_picture(path, to_image(pictures[0]).resize(args.shape))


def _reconstruct(run: Run, args: Namespace) -> None:
    """--edit alone: the photo, beside what the generator makes of its own tokens."""
    photo = open_photo(args.edit)
    cells = editing.photo_tokens(run, photo)
    image = to_image(render(run, cells, Noise(args.seed, cells.new_zeros(1)))[0])
    traces = [trace.of_tokens(run, photo, cells[0], image)] if args.trace else []
    sample_cli.save_paintings(args, [photo, image], traces)


@command()
def main() -> None:
    args = sample_cli.parse_arguments(__doc__)
    run = load_run(args.run or SHIPPED, args.device)
    sample_cli.plan(run, args)
    if args.image:
        _caption_photos(run, args)
    elif args.text:
        _paint_text(run, args)
    elif args.edit:
        _reconstruct(run, args)
    else:
        _paint_lines(run, args)


if __name__ == "__main__":
    main()
