"""The networks in whose features pictures are compared: FID's Inception, or a ResNet-50."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn
from tqdm import tqdm

from features import Backbone
from support.console import failing_as, note
from support.downloads import from_torch_hub, read_weights
from support.photos import open_photos, to_pixels

NETWORK_HELP = (
    "whose features compare pictures: inception (the standard FID), its weights' file, or random "
    "(default: resnet50)"
)
_INCEPTION = (
    "https://github.com/mseitzer/pytorch-fid/releases/download/fid_weights/"
    "pt_inception-2015-12-05-6726825d.pth"
)
INCEPTION_SIZE = 299  # the size that FID is defined at
_INCEPTION_CLASSES = 1008  # the TensorFlow original has eight more outputs than ImageNet needs
_RESNET_SIZE = 128  # paintings are small, and this takes a third of the work of the usual 224
_FEATURES = 2048  # of a picture, in either network
_BATCH = 16  # pictures at a time: little memory, on any device


class FeatureExtractor:
    """Pictures -> features. Only the distance in Inception's features is called FID.

    Not in the paper: a ResNet-50, whose weights are easier to come by, can stand in for Inception.
    `network` is "inception", the file of its weights, "resnet50" or "random". `pictures` is the
    size of the smaller set.
    """

    def __init__(self, network: str, device: torch.device, pictures: int) -> None:
        if pictures < _FEATURES:  # the fewer the pictures, the larger the distance comes out
            note(
                f"warning: {pictures} pictures are fewer than the {_FEATURES} features; "
                "compare only with sets of that size"
            )
        self.network: nn.Module
        if network == "resnet50":
            self.name = "FD-ResNet50"
            self.network = Backbone("resnet50", "imagenet")
        elif network == "random":
            self.name = "FD-ResNet50 with random weights"
            self.network = Backbone("resnet50", "random")
        else:
            self.name = "FID-Inception"
            self.network = _load_inception(network)
        self.network.to(device)
        self.device = device

    @torch.inference_mode()
    def features(self, pictures: Tensor) -> Tensor:
        """(N, 3, S, S) from 0 to 255 -> (N, 2048)."""
        features = []
        for batch in tqdm(pictures.split(_BATCH), self.name, delay=2, leave=False):
            x = batch.to(self.device) / 255
            if isinstance(self.network, Backbone):
                x = F.interpolate(x, _RESNET_SIZE, mode="bilinear", antialias=True)
                last_stage = self.network(x)[-1]
                features.append(last_stage.mean((2, 3)))
            else:
                x = F.interpolate(x, INCEPTION_SIZE, mode="bilinear")
                features.append(self.network(2 * x - 1))  # it expects pixels from -1 to 1
        return torch.cat(features).cpu()

    def of_files(self, paths: Sequence[Path], size: int) -> Tensor:
        """Files -> (N, 2048). Those that cannot be read are named and left out.

        The ResNet sees them at `size`, that of the smaller set's pictures, or the distance would
        measure blur. Inception ignores `size`, since the standard FID shrinks nothing first.
        """
        features = [torch.empty(0, _FEATURES)]
        for start in tqdm(range(0, len(paths), _BATCH), self.name, delay=2, leave=False):
            opened = open_photos(paths[start : start + _BATCH])
            batch = [self._pixels(image, size) for _, image in opened]
            if batch:
                features.append(self.features(torch.stack(batch)))
        return torch.cat(features)

    def _pixels(self, image: Image.Image, size: int) -> Tensor:
        if isinstance(self.network, Backbone):
            return to_pixels(image, size)
        # FID depends on how pictures are resized. This is pytorch-fid's way: no antialiasing.
        whole = torch.from_numpy(np.array(image)).permute(2, 0, 1)[None].float()
        return F.interpolate(whole, INCEPTION_SIZE, mode="bilinear")[0]


def _load_inception(network: str) -> nn.Module:
    if network == "inception":
        with from_torch_hub(_INCEPTION, "give that file as --network FILE"):
            state = torch.hub.load_state_dict_from_url(
                _INCEPTION, check_hash=True, weights_only=True
            )
    else:
        state = read_weights(network)
    with failing_as(f"{network}: not the weights of FID's Inception network"):
        return fid_inception(state)


def fid_inception(state: dict[str, Tensor]) -> nn.Module:
    """torchvision's Inception, made to pool as the TensorFlow original does, which defines FID."""
    from torchvision.models import inception_v3  # a slow import

    network = inception_v3(num_classes=_INCEPTION_CLASSES, aux_logits=False, init_weights=False)
    network.load_state_dict(state)
    network.fc = nn.Identity()
    for name, block in network.named_children():
        if name == "Mixed_7c":
            _replace_pool(block, nn.MaxPool2d(3, stride=1, padding=1))
        elif hasattr(block, "branch_pool"):
            _replace_pool(block, nn.AvgPool2d(3, stride=1, padding=1, count_include_pad=False))
    return network.eval()


def _replace_pool(block: nn.Module, pool: nn.Module) -> None:
    """A block's pooling is a call inside its `forward`, which only hooks can reach.

    One hook remembers the block's input. The other hands `pool` of it to the pooling branch.
    """
    inputs: list[Tensor] = []
    block.register_forward_pre_hook(lambda _, args: inputs.append(args[0]))
    block.get_submodule("branch_pool").register_forward_pre_hook(lambda *_: pool(inputs.pop()))
