"""A second backbone, not in the paper: the vision Transformer of SigLIP (Zhai et al. 2023).

It was trained to match photos with their captions, so its features already say what words would.
`train.py --backbone siglip` uses it. Shapes: B photos, P patches, D width.
"""

import re
from collections import OrderedDict

import torch
from torch import Tensor, nn

from config import GRID, NAMED_WEIGHTS
from model import coarser
from support import checkpoints, devices, networks

_PATCH = 16  # pixels along a patch's side
_EPSILON = 1e-6  # of every layer norm, as it was trained


def _attend(query: Tensor, key: Tensor, value: Tensor, heads: int) -> Tensor:
    """Multi-head attention. In bfloat16 on a CPU, torch's own takes over twice as long."""
    query, key, value = (x.unflatten(2, (heads, -1)).transpose(1, 2) for x in (query, key, value))
    scores = (query * key.shape[3] ** -0.5) @ key.mT
    return (scores.softmax(3) @ value).transpose(1, 2).flatten(2)


def _mlp(width: int) -> nn.Module:
    fc1, fc2 = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
    return nn.Sequential(OrderedDict(fc1=fc1, gelu=nn.GELU("tanh"), fc2=fc2))


class _Layer(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.layer_norm1 = nn.LayerNorm(width, _EPSILON)
        self.self_attn = nn.ModuleDict({f"{name}_proj": nn.Linear(width, width) for name in "qkv"})
        self.self_attn["out_proj"] = nn.Linear(width, width)
        self.layer_norm2 = nn.LayerNorm(width, _EPSILON)
        self.mlp = _mlp(width)

    def forward(self, x: Tensor) -> Tensor:
        query, key, value, mix = self.self_attn.values()
        normed = self.layer_norm1(x)
        x = x + mix(_attend(query(normed), key(normed), value(normed), self.heads))
        return x + self.mlp(self.layer_norm2(x))


class _PoolingHead(nn.Module):
    """One learned query looks over all the patches. Its answer is what SigLIP matches with text."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.probe = nn.Parameter(torch.zeros(1, 1, width))
        self.attention = nn.MultiheadAttention(width, heads)
        self.layernorm = nn.LayerNorm(width, _EPSILON)
        self.mlp = _mlp(width)

    def forward(self, patches: Tensor) -> Tensor:
        probe = self.probe.repeat(1, len(patches), 1)
        patches = patches.transpose(0, 1).contiguous()  # or a batch takes many times as long
        x, _ = self.attention(probe, patches, patches, need_weights=False)
        return (x + self.mlp(self.layernorm(x))).transpose(0, 1)  # (B, 1, D)


class SigLIP(nn.Module):
    """The parts bear the names that they have in the published weights."""

    def __init__(self, width: int = 768, layers: int = 12, heads: int = 12) -> None:
        super().__init__()
        self.patch_embedding = nn.Conv2d(3, width, _PATCH, stride=_PATCH)
        # Drawn on the meta device, this would import torch's compiler, which takes a second.
        positions = torch.randn((224 // _PATCH) ** 2, width, device="cpu")
        self.position_embedding = nn.Embedding.from_pretrained(positions)
        self.layers = nn.Sequential(*(_Layer(width, heads) for _ in range(layers)))
        self.post_layernorm = nn.LayerNorm(width, _EPSILON)
        self.head = _PoolingHead(width, heads)

    def grid(self, pixels: Tensor) -> Tensor:
        """(B, 3, 224, 224) from 0 to 255 -> (B, 1 + 64, D): the pooled photo, then each cell."""
        device = self.head.probe.device
        pictures = pixels.to(device).contiguous() / 255
        with devices.mixed_precision(device):
            x = self.patch_embedding(2 * pictures - 1).flatten(2).transpose(1, 2)  # (B, P, D)
            patches = self.post_layernorm(self.layers(x + self.position_embedding.weight))
            pooled = self.head(patches)
        tokens = torch.cat([pooled.float(), patches.float()], dim=1)
        return coarser(tokens.cpu(), GRID).half().to(device)  # Apple's GPU cannot pool 14 to 8


def load_siglip(weights: str, device: torch.device) -> SigLIP:
    """The frozen backbone. `weights` is "random" or a file; any other name takes the published."""
    if weights == "random":
        with networks.same_random_weights():
            network = SigLIP()
    else:
        with torch.device("meta"):  # no time is spent on weights that are about to be replaced
            network = SigLIP()
        if weights in NAMED_WEIGHTS:
            weights = networks.hub_file("google/siglip-base-patch16-224", "model.safetensors")
        published = networks.read_weights(weights)  # which also holds the text tower
        prefix = re.compile(r"vision_model\.(embeddings\.|encoder\.)?")
        state = {prefix.sub("", k): x.float() for k, x in published.items() if prefix.match(k)}
        checkpoints.load_weights(network, state, weights, assign=True)
    if devices.has_bfloat16(device):  # rounded once here, and not again for every photo
        for module in network.modules():
            if isinstance(module, nn.Linear):
                module.bfloat16()
    return network.requires_grad_(False).eval().to(device)
