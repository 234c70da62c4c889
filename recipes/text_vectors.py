"""SigLIP's text tower, which puts a caption set near its photo. Each vector is computed once."""

import hashlib
import json
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor
from tqdm import tqdm

from support.devices import mixed_precision
from support.downloads import COMMITS
from support.tensors import write_tensors

_REPOSITORY = "google/siglip-base-patch16-224"
_TOKENS = 64  # it was trained with this much padding, and any less ruins its vectors
_BATCH = 8  # texts; more leave a CPU's cache
_SAVED = 256  # texts in a file, so that a stop loses under a minute
_FOLDER = Path("cache", "siglip-text")


def text_vectors(texts: list[str]) -> Tensor:
    """(texts, 768), from the cache as far as it has them."""
    known = _read_cache()
    missing = [text for text in dict.fromkeys(texts) if text not in known]
    if missing:
        _fill_cache(missing)
        known = _read_cache()
    return torch.stack([known[text] for text in texts]).float()


def _read_cache() -> dict[str, Tensor]:
    known: dict[str, Tensor] = {}
    for path in _FOLDER.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            texts = json.loads(file.metadata()["texts"])
            known.update(zip(texts, file.get_tensor("vectors"), strict=True))
    return known


@torch.inference_mode()
def _fill_cache(texts: list[str]) -> None:
    from transformers import AutoTokenizer, SiglipTextModel  # a slow import

    tokenizer = AutoTokenizer.from_pretrained(_REPOSITORY, revision=COMMITS[_REPOSITORY])
    tower = SiglipTextModel.from_pretrained(_REPOSITORY, revision=COMMITS[_REPOSITORY]).eval()
    for start in tqdm(range(0, len(texts), _SAVED), "text vectors"):
        chunk = texts[start : start + _SAVED]
        ids = tokenizer(
            chunk, padding="max_length", truncation=True, max_length=_TOKENS, return_tensors="pt"
        ).input_ids
        with mixed_precision(tower.device):
            batches = [tower(input_ids=batch).pooler_output for batch in ids.split(_BATCH)]
        vectors = torch.cat(batches)
        listed = json.dumps(chunk)
        path = _FOLDER / f"{hashlib.sha256(listed.encode()).hexdigest()}.safetensors"
        write_tensors(path, {"vectors": vectors.half()}, {"texts": listed})
