"""Pretrained weights: downloaded once, and from then on opened with no network."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path

import torch

from console import failing_as

TRAINING_ADVICE = "`train.py --random-weights` makes a run that needs no download"
# A commit cannot change under a saved run, so the hub is never asked about a file that is cached.
COMMITS = {
    "google/siglip-base-patch16-224": "7fd15f0689c79d79e38b1c2e2e2370a7bf2761ed",
    "timm/resnet18.a1_in1k": "491b427b45c94c7fb0e78b5474cc919aff584bbf",
    "timm/resnet50.a1_in1k": "767268603ca0cb0bfe326fa87277f19c419566ef",
    "sentence-transformers/all-MiniLM-L6-v2": "1110a243fdf4706b3f48f1d95db1a4f5529b4d41",
    "google-bert/bert-base-uncased": "86b5e0934494bd15c9632b12f734a8a67f723594",
}


def hub_file(repository: str, name: str, advice: str = TRAINING_ADVICE) -> str:
    """A file of a model on the hub, downloaded once. If that fails, the error ends in `advice`."""
    from huggingface_hub import constants, hf_hub_download  # slow, and painting never needs it

    constants.HF_HUB_DISABLE_TELEMETRY = True  # or the client goes online even for a cached file
    failure = f"could not download {name} of {repository} from huggingface.co"
    with failing_as(f"{failure} ({{cause}}); {advice}"):
        return hf_hub_download(repository, name, revision=COMMITS.get(repository))


@contextmanager
def downloaded(path: str | Path) -> Iterator[Path]:
    """For reading a cached file. The error names the file itself, and not the hub's link to it."""
    with failing_as(f"{os.path.realpath(path)}: damaged ({{cause}}); delete it and try again"):
        yield Path(path)


@contextmanager
def from_torch_hub(url: str, advice: str) -> Iterator[None]:
    """For a call that loads `url` through torch.hub, which reports on standard output."""
    cached = Path(torch.hub.get_dir(), "checkpoints", os.path.basename(url))
    fetching = failing_as(f"could not download {url} ({{cause}}); {advice}")
    with downloaded(cached) if cached.exists() else fetching, redirect_stdout(sys.stderr):
        yield
