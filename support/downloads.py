"""Pretrained weights: downloaded once, and from then on opened with no network."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from support.cache import digest
from support.console import failing_as

TRAINING_ADVICE = "`train.py --random-weights` makes a run that needs no download"
# A commit cannot change under a saved run, so the hub is never asked about a file that is cached.
COMMITS = {
    "google/siglip-base-patch16-224": "7fd15f0689c79d79e38b1c2e2e2370a7bf2761ed",
    "timm/resnet18.a1_in1k": "491b427b45c94c7fb0e78b5474cc919aff584bbf",
    "timm/resnet50.a1_in1k": "767268603ca0cb0bfe326fa87277f19c419566ef",
    "sentence-transformers/all-MiniLM-L6-v2": "1110a243fdf4706b3f48f1d95db1a4f5529b4d41",
    "google-bert/bert-base-uncased": "86b5e0934494bd15c9632b12f734a8a67f723594",
}
_COCO_DIGEST = "258fb6c638b15964ddcdd1ae"  # of the published file of torchvision's detector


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


def read_weights(path: str) -> dict[str, Tensor]:
    """A file of the user's."""
    with failing_as(f"{path}: not a file of weights ({{cause}})"):
        if path.endswith(".safetensors"):
            return load_file(path)
        return dict(torch.load(path, "cpu", weights_only=True))


def resnet_weights(name: str, weights: str, advice: str) -> dict[str, Tensor]:
    """Those of an ImageNet classifier, of the Faster R-CNN that was trained on COCO, or a file."""
    from torchvision.models.detection import FasterRCNN_ResNet50_FPN_Weights

    if weights == "imagenet":
        with downloaded(hub_file(f"timm/{name}.a1_in1k", "model.safetensors", advice)) as path:
            return load_file(path)
    if weights == "coco":
        detector = FasterRCNN_ResNet50_FPN_Weights.COCO_V1
        with from_torch_hub(detector.url, advice):
            return dict(detector.get_state_dict(check_hash=True, weights_only=True))
    return read_weights(weights)


def is_coco_detector(weights: str) -> bool:
    return weights == "coco" or os.path.isfile(weights) and digest(Path(weights)) == _COCO_DIGEST
