"""The user's own words: captions as typed <-> token ids, and notes on what is lost on the way."""

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from config import CAPTIONS, MASK

import torch
from PIL import Image
from torch import Tensor

from data import pad
from run_folder import Run
from support.console import InputError, note
from support.photos import open_photo, to_rgb

MASK_TOKEN = "[MASK]"
MOST = 1000  # captions of a photo, or paintings of a prompt: more is a slip of the finger
_LIKE_A_MASK = re.compile(r"\[\s*mask\s*\]", re.IGNORECASE)
_MOST_NAMED = 30  # unknown words in a note, which should stay a few lines long


def as_photo(image: Image.Image | str | os.PathLike) -> Image.Image:
    if isinstance(image, str | os.PathLike):
        return open_photo(Path(image))
    if not isinstance(image, Image.Image):
        raise InputError(f"a photo is a path or a Pillow image, not {type(image).__name__}")
    return to_rgb(image)


def checked(run: Run, captions: str | Iterable[str], painting: bool = False) -> list[str]:
    """The captions as a list. A note says what the model will not see as it was meant."""
    is_one = isinstance(captions, str) or not isinstance(captions, Iterable)
    texts: list = [captions] if is_one else list(captions)
    if not all(isinstance(text, str) for text in texts):
        raise InputError(f"a caption is a string, and {captions!r} holds something else")
    for mask in sorted({mask for text in texts for mask in _LIKE_A_MASK.findall(text)}):
        if painting:
            note(f"{mask} is not filled in when painting: it is read as the word 'mask'")
        elif mask != MASK_TOKEN:
            note(f"{mask} is not filled in: the mask token is written {MASK_TOKEN}")

    vocabulary = run.vocabulary
    words = [word for text in texts for word in vocabulary.split(_LIKE_A_MASK.sub(" ", text))]
    unknown = [word for word in dict.fromkeys(words) if word not in vocabulary.words]
    if unknown:
        more = " ..." if len(unknown) > _MOST_NAMED else ""
        note(f"words that this model does not know: {', '.join(unknown[:_MOST_NAMED])}{more}")
    cut = sum(len(vocabulary.encode(text)) > run.config.length for text in texts)
    if cut:
        note(f"{cut} captions are longer than {run.config.length} tokens, and are cut")
    return texts


def _encode(run: Run, captions: Sequence[str], masks: bool = False) -> Tensor:
    """(N, L). With `masks`, each "[MASK]" becomes a masked token."""
    rows = []
    for text in captions:
        first, *rest = text.split(MASK_TOKEN) if masks else [text]
        ids = run.vocabulary.encode(first)
        for part in rest:
            ids += [MASK, *run.vocabulary.encode(part)]
        if not ids:
            raise InputError(f"the caption {text!r} has no words")
        rows.append(ids)
    return pad(rows, run.config.length).to(run.device)


def encode_prompt(run: Run, captions: Sequence[str]) -> Tensor:
    """One painting's captions, (1, N, L)."""
    if not 1 <= len(captions) <= CAPTIONS:
        raise InputError(f"a painting takes one to {CAPTIONS} captions, not {len(captions)}")
    return _encode(run, captions)[None]


def templates_in(given: Sequence[str]) -> list[str]:
    return [text for text in given if MASK_TOKEN in text]


def encode_given(run: Run, given: Sequence[str], n: int, photos: int) -> tuple[Tensor, Tensor]:
    """The whole captions in `given`; and those with a [MASK], or else `n` that are all masks."""
    if not 1 <= n <= MOST:
        raise InputError(f"a photo gets from 1 to {MOST} captions, not {n}")
    length = run.config.length
    templates = templates_in(given)
    whole = _encode(run, [text for text in given if text not in templates])
    starts = torch.full((n, length), MASK, device=run.device)
    if templates:
        starts = _encode(run, templates, masks=True)
        if (starts == MASK).all(1).any():
            raise InputError(f"{length} times {MASK_TOKEN} is a new caption: leave out --text")
        if (starts == MASK).sum() < " ".join(templates).count(MASK_TOKEN):
            raise InputError(f"a {MASK_TOKEN} lies beyond a caption's {length} tokens")
    return whole.repeat(photos, 1, 1), starts.repeat(photos, 1, 1)


def decode_captions(run: Run, states: Tensor, given: Sequence[str] = ()) -> list[list[str]]:
    """What `sample.write_captions` returns -> each photo's captions."""
    written = states[:, :, 0, -1]  # the best candidates after the last step, (B, n, L)
    templates = templates_in(given)
    if not templates:
        return [[run.vocabulary.decode(ids) for ids in photo] for photo in written.tolist()]
    masked = _encode(run, templates, masks=True) == MASK
    return [_fill_in(run, templates, ids) for ids in written[:, masked].tolist()]


def _fill_in(run: Run, templates: list[str], ids: list[int]) -> list[str]:
    """Put a word in each mask. The user's own stay as typed, known to the model or not."""
    words = (run.vocabulary.tokens[i] for i in ids)
    filled = []
    for template in templates:
        first, *rest = template.split(MASK_TOKEN)
        filled.append(first + "".join(next(words) + part for part in rest))
    return filled
