"""Not in the paper: why a model wrote or painted what it did. This is sample.py's --trace.

Each function prints to standard error, and returns the same as a picture.

What a word has to do with a place is shown by occlusion (Zeiler and Fergus 2014): hide one of the
two, and see how much the model's prediction of the other changes. Attention would be the obvious
thing to show, but much of it goes to places that make no difference.
"""

import itertools
import math
from collections.abc import Sequence
from pathlib import Path

from config import CAPTIONS, CELLS, GRID, MASK, PAD, PATCH, SPECIAL

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from gan import mosaic
from run_folder import Run
from support import figures, prompts
from support.console import note
from support.photos import open_photo, to_image

_SHADES = "·░▒▓█"  # from 0 to 1, in a terminal
_LOWERED = 5  # words shown of those that the history lowered
_LEAST_CHANGE = 0.05  # of a probability: less is noise, and is not scaled up to fill a map
_REGIONS = 4  # a side of the photo, hidden in turn. One cell of 64 would hardly be missed
_TERMINAL = 100  # characters in a line
_TILE = 96  # pixels of a map, or of a pass
_GRID_SIDE = 320  # pixels, which leave room in a cell for four digits
_VEIL = 0.9  # how much grey covers a place that does not matter


# Captions


@torch.inference_mode()
def of_captions(
    run: Run, given: Sequence[str], path: Path, features: Tensor, states: Tensor
) -> Image.Image:
    """`features` (64, F) and `states` (n, candidates, steps, L) are one photo's."""
    (written,), (starts,) = prompts.encode_given(run, given, len(states), photos=1)
    photo = open_photo(path)
    panels = [_heading(f"{path}: the darker a word, the likelier it was when it was written")]
    for number, (start, candidates) in enumerate(zip(starts, states, strict=True), 1):
        history = written[1 - CAPTIONS :]
        panels.append(_heading(f"caption {number}"))
        panels += _passes(run, features, history, start, candidates)
        start = _cut(run, start, candidates[0])
        if len(history):
            panels.append(
                _heading(f"  the history lowered: {_lowered(run, features, history, start)}")
            )
        caption = candidates[0, -1]
        if run.config.seen_cells > 1:
            maps = word_regions(run, features, history, start, candidates[0])
            is_written = (start == MASK) & (caption != PAD)
            panels.append(
                _heading("  where each word looks: hide that part, and it is less likely")
            )
            panels.append(_maps(_words(run, caption[is_written]), maps[is_written], photo))
        written = torch.cat([written, caption[None]])
    return figures.stack(panels)


def _cut(run: Run, start: Tensor, states: Tensor) -> Tensor:
    """`start` at this candidate's length, unless the run's own decoder finds the length itself."""
    return start if run.decoder else start.masked_fill(states[-1] == PAD, PAD)


def _passes(
    run: Run, features: Tensor, history: Tensor, start: Tensor, candidates: Tensor
) -> list[Image.Image]:
    """Each pass of the best candidate, then the last of each other one."""
    best = candidates[0]
    (p,) = _replay(run, features[None], history, _cut(run, start, best), best)
    lines = [_shaded(run, f"step {k + 1}", best[k], p[k]) for k in range(len(best))]
    for states in candidates[1:]:
        if not states[-1].equal(best[-1]):
            (p,) = _replay(run, features[None], history, _cut(run, start, states), states)
            lines.append(_shaded(run, "lost", states[-1], p[-1]))
    return lines


def _replay(run: Run, features: Tensor, history: Tensor, start: Tensor, states: Tensor) -> Tensor:
    """Each word's probability in the pass that wrote it, for several features: (B, steps, L)."""
    p = features.new_ones(len(features), len(start))
    after_each = []
    for step, (before, after) in enumerate(itertools.pairwise([start, *states]), 1):
        masked = before == MASK
        shown = history if run.config.plans(step, earlier=len(history)) else history[:0]
        all_words = _word_probabilities(run, features, shown, before)  # (B, M, V)
        p[:, masked] = all_words[:, range(all_words.shape[1]), after[masked]]
        after_each.append(p.clone())
    return torch.stack(after_each, dim=1)


def _word_probabilities(run: Run, features: Tensor, history: Tensor, caption: Tensor) -> Tensor:
    text = torch.cat([history, caption[None]]).expand(len(features), -1, -1)
    p = run.transformer.predict_words(features, text).softmax(1)
    return p.unflatten(0, (len(features), int((caption == MASK).sum())))


def _lowered(run: Run, features: Tensor, history: Tensor, start: Tensor) -> str:
    """Unlikelihood at work: the first pass's probabilities, without the history and with."""
    alone = _word_probabilities(run, features[None], history[:0], start)[0].amax(0)
    after = _word_probabilities(run, features[None], history, start)[0].amax(0)
    drops, ids = (alone - after).topk(min(_LOWERED, len(alone)))
    ids = ids[drops > _LEAST_CHANGE]
    changes = zip(_words(run, ids), alone[ids], after[ids], strict=True)
    return ", ".join(f"{word} {a:.2f} → {b:.2f}" for word, a, b in changes) or "nothing"


def word_regions(
    run: Run, features: Tensor, history: Tensor, start: Tensor, states: Tensor
) -> Tensor:
    """How much less likely each word is with a region made average: (L, side, side)."""
    side = min(_REGIONS, math.isqrt(run.config.seen_cells))
    line = torch.arange(GRID, device=run.device) * side // GRID
    region = (side * line[:, None] + line).flatten()  # of each cell
    average = run.codebook.centroids.mean(0)[: features.shape[1]].to(run.device)
    occluded = features.repeat(1 + side**2, 1, 1)  # the first stays whole
    occluded[:, -CELLS:][1 + region, range(CELLS)] = average
    p = _replay(run, occluded, history, start, states)[:, -1]
    return (p[0] - p[1:]).clamp(min=0).T.unflatten(1, (side, side))


# Paintings and visual tokens


@torch.inference_mode()
def of_painting(
    run: Run, text: Tensor, start: Tensor, states: Tensor, painting: Image.Image
) -> Image.Image:
    """`text` (N, L), `start` (64,) and `states` (steps, 64) are one painting's."""
    panels = [_heading("each pass: its cells as mean patches, and grey where they are masked")]
    is_masked = (states == MASK).view(-1, 1, GRID, GRID).cpu()
    pictures = mosaic(run.codebook.patches, states.cpu(), GRID * PATCH)
    pictures = pictures.masked_fill(F.interpolate(is_masked.float(), GRID * PATCH).bool(), 0.5)
    labels = [f"step {number}" for number in range(1, len(states) + 1)]
    _print_grids(labels, ~is_masked[:, 0])
    tiles = [image.resize((_TILE, _TILE)) for image in (*map(to_image, pictures), painting)]
    panels.append(figures.tiles([*labels, "generator"], tiles))

    ids, maps = word_cells(run, text, start)
    if len(ids):
        panels.append(_heading("what each word paints: mask it, and these cells change"))
        panels.append(_maps(_words(run, ids), maps, painting))
    return figures.stack(panels)


def word_cells(run: Run, text: Tensor, cells: Tensor) -> tuple[Tensor, Tensor]:
    """The prompt's words, and how far masking each one moves each cell's prediction: (words, 8, 8).

    That is the total variation between the two distributions, in a pass over `cells`.
    """
    ids = text.new_tensor(list(dict.fromkeys(text[text >= len(SPECIAL)].tolist())))
    texts = torch.stack([text, *(text.masked_fill(text == word, MASK) for word in ids)])
    masked = cells == MASK
    logits = run.transformer.predict_cells(cells.expand(len(texts), -1), texts)
    p = logits.softmax(1).unflatten(0, (len(texts), int(masked.sum())))  # (1 + words, M, V)
    maps = p.new_zeros(len(ids), CELLS)
    maps[:, masked] = (p[0] - p[1:]).abs().sum(2) / 2
    return ids, maps.view(-1, GRID, GRID)


def of_tokens(run: Run, photo: Image.Image, cells: Tensor, painting: Image.Image) -> Image.Image:
    """A photo, its 64 visual tokens, and two ways back to pixels."""
    note("the photo's visual tokens")
    for line in cells.view(GRID, GRID).tolist():
        note("".join(f"{token:6}" for token in line))
    size = (_GRID_SIDE, _GRID_SIDE)
    patches = mosaic(run.codebook.patches, cells[None].cpu(), _GRID_SIDE)[0]
    panels = {
        "photo": photo.resize(size),
        "visual tokens": figures.numbered(photo.resize(size), cells.view(GRID, GRID).tolist()),
        "their mean patches": to_image(patches),
        "generator": painting.resize(size),
    }
    return figures.row([figures.titled(title, image) for title, image in panels.items()])


# Showing


def _words(run: Run, ids: Tensor) -> list[str]:
    return ["_" if i == MASK else run.vocabulary.tokens[i] for i in ids.tolist()]


def _shade(value: float) -> str:
    return _SHADES[round(value * (len(_SHADES) - 1))]


def _heading(text: str) -> Image.Image:
    note(text)
    return figures.label(text)


def _shaded(run: Run, title: str, ids: Tensor, p: Tensor) -> Image.Image:
    shades = p.masked_fill(ids == MASK, 0)[ids != PAD].tolist()
    pairs = list(zip(_words(run, ids[ids != PAD]), shades, strict=True))
    texts = (word if word == "_" else _shade(shade) + word for word, shade in pairs)
    note(f"  {title:8} {' '.join(texts)}")
    labels = [figures.label(f"  {title}", width=_TILE), *itertools.starmap(figures.label, pairs)]
    return figures.row(labels, figures.HAIRLINE)


def _maps(words: list[str], maps: Tensor, picture: Image.Image) -> Image.Image:
    """The picture for each word, clear where it matters. All maps have one scale."""
    maps = maps.cpu() / max(float(maps.max()), _LEAST_CHANGE)
    _print_grids(words, maps)
    tile = picture.resize((_TILE, _TILE))
    grey = Image.new("RGB", tile.size, "grey")
    veils = F.interpolate(_VEIL * (1 - maps[:, None]), _TILE)[:, 0]
    alphas = [Image.fromarray((255 * veil).byte().numpy()) for veil in veils]
    return figures.tiles(words, [Image.composite(grey, tile, alpha) for alpha in alphas])


def _print_grids(titles: list[str], grids: Tensor) -> None:
    """Side by side. A cell is two characters wide, which makes it square."""
    width = 2 + max(2 * grids.shape[2], *map(len, titles))
    blocks = []
    for title, grid in zip(titles, grids.tolist(), strict=True):
        blocks.append([title, *("".join(2 * _shade(x) for x in line) for line in grid)])
    across = max(1, _TERMINAL // width)
    for first in range(0, len(blocks), across):
        for parts in zip(*blocks[first : first + across], strict=True):
            note("  " + "".join(part.ljust(width) for part in parts).rstrip())
