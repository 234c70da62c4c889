"""Not in the paper: how far a photo bears a caption out, and whether that number means anything."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from config import MASK, SPECIAL
from features import cached
from files.batches import BATCH
from run_folder import Run
from text import pad

_TINY = 1e-6  # keeps the mean finite for a caption that has no known word


@torch.inference_mode()
def confidence_of(run: Run, features: Tensor, captions: list[list[str]]) -> Tensor:
    """Each caption's confidence, (B, n) from 0 to 1.

    One pass over a blank caption tells how often the model expects each word. A caption's
    confidence is the mean of that over its words, with rare words weighted up as in CIDEr-D.
    """
    usual = int(run.transformer.lengths[0])
    blank = torch.full((len(features), 1, usual), MASK, device=run.device)
    p = run.transformer.predict_words(features, blank).softmax(1)
    expected = p.unflatten(0, (len(features), usual)).sum(1).clamp(max=1).cpu()  # (B, V)
    rarity = -torch.from_numpy(run.phrases.frequency).float().log()  # (V,)
    rarity[: len(SPECIAL)] = 0

    encoded = [[run.vocabulary.encode(text) for text in photo] for photo in captions]
    ids = torch.stack([pad(photo, run.config.length) for photo in encoded])  # (B, n, L)
    support = expected.gather(1, ids.flatten(1)).view_as(ids)
    weights = rarity[ids].square()
    return (weights * support).sum(2) / weights.sum(2).clamp(min=_TINY)


def confidence_against_cider(
    run: Run, files: list[Path], captions: list[list[str]], cider: np.ndarray
) -> dict[str, float]:
    """How well confidence tracks CIDEr-D: Pearson's r, over the captions of cached photos."""
    batches = []
    for start in range(0, len(files), BATCH):
        features = cached(files[start : start + BATCH], "features").to(run.device)
        batches.append(confidence_of(run, features, captions[start : start + BATCH]))
    confidence = torch.cat(batches).numpy()
    if not (confidence.std() and cider.std()):  # what never varies has no correlation
        return {}
    return {"confidence_r": float(np.corrcoef(confidence.flatten(), cider.flatten())[0, 1])}
