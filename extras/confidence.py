"""Not in the paper: how far a photo bears a caption out."""

import torch
from torch import Tensor

from config import MASK, SPECIAL
from data import pad
from run_folder import Run

LOST = 0.23  # most charts and drawings have no caption above this, and 99% of photos have one


@torch.inference_mode()
def confidence_of(run: Run, features: Tensor, captions: list[list[str]]) -> list[list[float]]:
    """Each caption's confidence, (B, n) from 0 to 1.

    One pass over a masked caption tells how often the model expects each word. A caption's
    confidence is the mean of that over its words, with rare words weighted up as in CIDEr-D.
    """
    usual = int(run.transformer.lengths[0])
    masks = torch.full((len(features), 1, usual), MASK, device=run.device)
    p = run.transformer("i2t", features.to(run.device), masks).softmax(1)
    expected = p.unflatten(0, (len(features), usual)).sum(1).clamp(max=1).cpu()  # (B, V)
    rarity = -run.word_frequency.log()  # (V,)
    rarity[: len(SPECIAL)] = 0

    encoded = [[run.vocabulary.encode(text) for text in photo] for photo in captions]
    ids = torch.stack([pad(photo, run.config.length) for photo in encoded])  # (B, n, L)
    support = expected.gather(1, ids.flatten(1)).view_as(ids)
    weights = rarity[ids].square()
    confidence = (weights * support).sum(2) / weights.sum(2).clamp(min=1e-6)
    return confidence.double().round(decimals=2).tolist()
