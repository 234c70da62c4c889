"""The user's own words: captions as typed -> token ids, and notes on what is lost on the way."""

import re
from collections.abc import Iterable, Sequence

from torch import Tensor

from config import MASK
from console import InputError, note
from run_folder import Run
from text import pad

BLANK = "[MASK]"
_LIKE_A_BLANK = re.compile(r"\[\s*mask\s*\]", re.IGNORECASE)
_MOST_NAMED = 30  # unknown words in a note, which should stay a few lines long


def listed(captions: str | Sequence[str]) -> Sequence[str]:
    texts = list(captions) if isinstance(captions, Iterable) else [captions]
    if not all(isinstance(text, str) for text in texts):
        raise InputError(f"a caption is a string, and {captions!r} holds something else")
    return [captions] if isinstance(captions, str) else texts


def encode(run: Run, captions: Sequence[str], blanks: bool = False) -> Tensor:
    """The user's captions as (N, L) ids. With `blanks`, each "[MASK]" becomes a masked token."""
    rows = []
    for text in captions:
        first, *rest = text.split(BLANK) if blanks else [text]
        ids = run.vocabulary.encode(first)
        for part in rest:
            ids += [MASK, *run.vocabulary.encode(part)]
        if not ids:
            raise InputError(f"the caption {text!r} has no words")
        rows.append(ids)
    return pad(rows, run.config.length).to(run.device)


def encode_templates(run: Run, templates: list[str]) -> Tensor:
    """Captions with blanks, (N, L). Cutting them to L may lose words, but never a blank."""
    ids = encode(run, templates, blanks=True)
    if (ids == MASK).all(1).any() and not run.config.is_older:  # it would be cut, as a free one is
        raise InputError(f"{run.config.length} times {BLANK} is a new caption: leave out --text")
    if (ids == MASK).sum() < " ".join(templates).count(BLANK):
        raise InputError(f"a {BLANK} lies beyond a caption's {run.config.length} tokens")
    return ids


def fill_in(run: Run, templates: list[str], ids: list[int]) -> list[str]:
    """Put a word in each blank. The user's own stay as typed, known to the model or not."""
    words = (run.vocabulary.tokens[i] for i in ids)
    filled = []
    for template in templates:
        first, *rest = template.split(BLANK)
        filled.append(first + "".join(next(words) + part for part in rest))
    return filled


def note_losses(run: Run, captions: Sequence[str], *, painting: bool = False) -> None:
    """Say what the model will not see of the user's captions, or not as they were meant."""
    for blank in sorted({blank for text in captions for blank in _LIKE_A_BLANK.findall(text)}):
        if painting:
            note(f"{blank} is not filled in when painting: it is read as the word 'mask'")
        elif blank != BLANK:
            note(f"{blank} is not filled in: a blank is written {BLANK}")

    vocabulary = run.vocabulary
    words = [word for text in captions for word in vocabulary.split(_LIKE_A_BLANK.sub(" ", text))]
    unknown = [word for word in dict.fromkeys(words) if word not in vocabulary.spelling]
    if unknown:
        more = " ..." if len(unknown) > _MOST_NAMED else ""
        note(f"words that this model does not know: {', '.join(unknown[:_MOST_NAMED])}{more}")
    cut = sum(len(vocabulary.encode(text)) > run.config.length for text in captions)
    if cut:
        note(f"{cut} captions are longer than {run.config.length} tokens, and are cut")
