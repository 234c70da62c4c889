"""Not in the paper: why a model wrote or painted what it did. This is sample.py's --trace.

Occlusion (Zeiler and Fergus 2014) links words to places: hide one, and see how the other changes.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from pathlib import Path
from unittest.mock import patch

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

import sample
from config import GRID, MASK, PAD, SPECIAL
from gan import mosaic
from run_folder import Run
from support import figures, files, photos

_NOISE = 0.05  # a smaller change in a probability means nothing


@contextmanager
def _recorded(owner: object, name: str) -> Iterator[list[tuple]]:
    """Each call that the real decoding makes of a function: its arguments, then its result."""
    real = getattr(owner, name)
    calls: list[tuple] = []

    def record(*args: object) -> object:
        calls.append((*args, real(*args)))
        return calls[-1][-1]

    with patch.object(owner, name, record):
        yield calls


def of_captions(
    run: Run, path: Path, grid: Tensor, n: int, given: list[str], seed: int
) -> Image.Image:
    """Each caption's passes, the words that its history lowered, and where each word looks."""
    with _recorded(run.transformer, "predict_words") as seen, _recorded(sample, "likeliest") as won:
        [captions] = sample.caption_all(run, grid, n, given, seed)
    # A quarter is hidden at 3 x 3 places. In pixels, since every feature tells of the whole photo.
    photo = photos.open_photo(path).resize((256, 256))
    mean_colour = photo.reduce(256).resize((128, 128))
    occluded = [photo.copy() for _ in range(9)]
    for image, (top, left) in zip(occluded, product((0, 64, 128), repeat=2), strict=True):
        image.paste(mean_colour, (left, top))
    grids = torch.cat([run.read(image) for image in occluded])

    tokens = [*run.vocabulary.tokens, "_"]  # MASK is -1
    steps = run.config.caption_steps
    panels = []
    rewritten = iter(range(len(captions), len(won)))  # repeats are written again, after the rest
    for number, (*_, chosen) in enumerate(won[: len(captions)]):
        is_repeat = run.vocabulary.decode(chosen[0].tolist()) in captions[:number]
        index = next(rewritten, number) if is_repeat else number
        candidates, *_, chosen = won[index]
        row = candidates.tolist().index(chosen[0].tolist())
        first, *later = (text[row] for _, text, _ in seen[index * steps :][:steps])  # each (N, L)
        caption = chosen[0][chosen[0] != PAD]
        lines = [f"{path}, caption {number + 1}"]
        for step, ids in enumerate([*(text[-1] for text in later), caption], 1):
            lines.append(f"step {step}: " + " ".join(tokens[i] for i in ids if i != PAD))
        if len(first) > 1:  # unlikelihood at work
            alone, after = (_expected(run, grid, text)[0] for text in (first[-1:], first))
            lowered = [i for i in (after - alone).argsort()[:5] if alone[i] - after[i] > _NOISE]
            changes = [f"{tokens[i]} {alone[i]:.2f}→{after[i]:.2f}" for i in lowered]
            lines.append(f"the history lowered: {', '.join(changes) or 'nothing'}")
        for line in lines:
            files.note(line)
        p = _expected(run, grids, first[-1:])[:, caption].T  # (words, 9), from the photo alone
        usual = p.median(1, keepdim=True).values  # a patch anywhere changes p a little
        maps = (usual - p).clamp(min=0).view(-1, 3, 3)
        panels += [figures.cell(lines), _maps(run, caption, maps, photo)]
    return figures.column(panels)


@torch.inference_mode()
def _expected(run: Run, grids: Tensor, text: Tensor) -> Tensor:
    """Each word's probability in the mask of `text` that suits it best: (B, V)."""
    text = F.pad(text, (0, run.config.length - text.shape[1]), value=PAD)  # as in training
    logits = run.transformer("i2t", grids, text.expand(len(grids), -1, -1))
    return logits.softmax(1).unflatten(0, (len(grids), -1)).amax(1)


@contextmanager
def painting(run: Run, traces: list[Image.Image]) -> Iterator[None]:
    """Around one painting or edit. Adds its passes, and the cells that each word paints."""
    with _recorded(run.transformer, "predict_cells") as seen, _recorded(sample, "render") as drawn:
        yield
    [(_, final, _, [picture])] = drawn
    (start, text, _), *later = (call for call in seen if call[1].numel())  # guidance's have no text
    states = torch.cat([*(cells for cells, _, _ in later), final]).cpu()
    patches = F.pad(run.codebook.patches, (0, 0, 0, 1), value=0.5)  # MASK takes the last, a grey
    pictures = [*map(photos.to_image, mosaic(patches, states, 128)), picture]
    passes = figures.sheet([pictures], [*(f"step {k + 1}" for k in range(len(states))), "GAN"])

    ids = text.new_tensor(list(dict.fromkeys(text[text >= len(SPECIAL)].tolist())))
    texts = torch.cat([text, *(text.masked_fill(text == word, MASK) for word in ids)])
    with torch.inference_mode():
        logits = run.transformer.predict_cells(start.expand(len(texts), -1), texts)
    p = logits.softmax(1).unflatten(0, (len(texts), -1))  # (1 + words, M, V)
    moved = (p[0] - p[1:]).abs().sum(2) / 2  # the total variation
    maps = p.new_zeros(len(ids), GRID, GRID).masked_scatter(start.view(GRID, GRID) == MASK, moved)
    traces.append(figures.column([passes, _maps(run, ids, maps, picture)]))


def _maps(run: Run, ids: Tensor, maps: Tensor, picture: Image.Image) -> Image.Image:
    """The picture under each word, greyed where that word does not matter. All have one scale."""
    weights = maps[:, None].cpu() / max([_NOISE, *maps.flatten().tolist()])
    clear = 0.1 + 0.9 * F.interpolate(weights, 128, mode="bilinear")
    tiles = 0.5 + clear * (photos.to_pixels(picture, 128) / 255 - 0.5)
    row = [["the places that", "go with each word"], *map(photos.to_image, tiles)]
    return figures.sheet([row], ["", *(run.vocabulary.tokens[i] for i in ids)])


def of_tokens(run: Run, photo: Image.Image, cells: Tensor, image: Image.Image) -> Image.Image:
    """A photo, its 64 visual tokens, and two ways back to pixels."""
    numbers = [" ".join(f"{token:04}" for token in row) for row in cells.view(GRID, GRID).tolist()]
    patches = photos.to_image(mosaic(run.codebook.patches, cells[None].cpu(), 128)[0])
    headings = ["photo", "visual tokens", "their mean patches", "GAN"]
    return figures.sheet([[photo.resize(patches.size), numbers, patches, image]], headings)
