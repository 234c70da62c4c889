"""A ResNet's weights: from the hub, from torchvision's detector, or from the user's file."""

import torch
import torchvision
from safetensors.torch import load_file
from torch import Tensor, nn

from console import failing_as
from files.downloads import TRAINING_ADVICE, hub_file

BODY = "backbone.body."  # where a Faster R-CNN keeps its ResNet


def read_weights(path: str) -> dict[str, Tensor]:
    with failing_as(f"{path}: not a file of weights ({{cause}})"):
        if path.endswith(".safetensors"):
            return load_file(path)
        return dict(torch.load(path, "cpu", weights_only=True))


def load_resnet(resnet: nn.Module, name: str, weights: str, advice: str = TRAINING_ADVICE) -> None:
    """`weights` is "imagenet", "coco" or a file. `advice` ends the message if a download fails."""
    if weights == "imagenet":
        state = load_file(hub_file(f"timm/{name}.a1_in1k", "model.safetensors", advice))
    elif weights == "coco":
        detector = torchvision.models.detection.FasterRCNN_ResNet50_FPN_Weights.COCO_V1
        with failing_as(f"could not download {detector.url} ({{cause}}); {advice}"):
            state = detector.get_state_dict(progress=True, weights_only=True)
    else:
        state = read_weights(weights)

    body = {key.removeprefix(BODY): state[key] for key in state if key.startswith(BODY)}
    if body and trained_without_epsilon(body):
        for module in resnet.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.eps = 0.0
    state = {key: value for key, value in (body or state).items() if not key.startswith("fc.")}
    with failing_as(f"{weights}: not the weights of a {name} or of a Faster R-CNN built on one"):
        resnet.load_state_dict(state)


def trained_without_epsilon(body: dict[str, Tensor]) -> bool:
    """Torchvision runs its COCO detector, and so those tuned from it, with batch norms at eps = 0.

    A file does not record its eps. But those norms are frozen, so they count no batches, and a
    variance of 0 would have divided by zero.
    """
    frozen = not any(key.endswith("num_batches_tracked") for key in body)
    variances = [value for key, value in body.items() if key.endswith("running_var")]
    return frozen and all(variance.min() > 0 for variance in variances)
