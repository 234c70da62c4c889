"""A ResNet's weights: from the hub, from torchvision's detector, or from the user's file."""

from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torchvision.models.detection import FasterRCNN_ResNet50_FPN_Weights

from console import failing_as
from files.cache import digest
from files.downloads import TRAINING_ADVICE, downloaded, from_torch_hub, hub_file

BODY = "backbone.body."  # where a Faster R-CNN keeps its ResNet
COCO = FasterRCNN_ResNet50_FPN_Weights.COCO_V1
COCO_DIGEST = "258fb6c638b15964ddcdd1ae"  # of that detector's published file


def read_weights(path: str) -> dict[str, Tensor]:
    with failing_as(f"{path}: not a file of weights ({{cause}})"):
        if path.endswith(".safetensors"):
            return load_file(path)
        return dict(torch.load(path, "cpu", weights_only=True))


def load_resnet(resnet: nn.Module, name: str, weights: str, advice: str = TRAINING_ADVICE) -> None:
    """`weights` is "imagenet", "coco" or a file. `advice` ends the message if a download fails."""
    if weights == "imagenet":
        with downloaded(hub_file(f"timm/{name}.a1_in1k", "model.safetensors", advice)) as path:
            state = load_file(path)
    elif weights == "coco":
        with from_torch_hub(COCO.url, advice):
            state = COCO.get_state_dict(check_hash=True, weights_only=True)
    else:
        state = read_weights(weights)

    body = {key.removeprefix(BODY): state[key] for key in state if key.startswith(BODY)}
    # No file records its batch norms' eps. Torchvision sets it to 0 for this one detector alone.
    if body and (weights == "coco" or digest(Path(weights)) == COCO_DIGEST):
        for module in resnet.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.eps = 0.0
    state = {key: value for key, value in (body or state).items() if not key.startswith("fc.")}
    with failing_as(f"{weights}: not the weights of a {name} or of a Faster R-CNN built on one"):
        resnet.load_state_dict(state)
