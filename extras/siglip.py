"""A second backbone, not in the paper: the vision Transformer of SigLIP (Zhai et al. 2023).

It was trained to match photos with their captions, so its features already say what words would.
`train.py --backbone siglip` uses it. Shapes: B photos, P patches, D width.
"""

from pathlib import Path

from config import GRID

import torch
import torch.nn.functional as F
from safetensors import safe_open
from torch import Tensor, nn

from support.console import failing_as
from support.devices import has_bfloat16, mixed_precision
from support.downloads import downloaded, hub_file

_REPOSITORY = "google/siglip-base-patch16-224"
_PATCH = 16  # pixels along a patch's side
_EPSILON = 1e-6  # of every layer norm, as it was trained


def _attend(query: Tensor, key: Tensor, value: Tensor, heads: int) -> Tensor:
    """Multi-head attention, (B, any, D) -> (B, any, D)."""
    query, key, value = (x.unflatten(2, (heads, -1)).transpose(1, 2) for x in (query, key, value))
    return F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)


class _Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.q_proj = nn.Linear(width, width)
        self.k_proj = nn.Linear(width, width)
        self.v_proj = nn.Linear(width, width)
        self.out_proj = nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.out_proj(_attend(self.q_proj(x), self.k_proj(x), self.v_proj(x), self.heads))


class _Mlp(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.fc1 = nn.Linear(width, 4 * width)
        self.fc2 = nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc2(F.gelu(self.fc1(x), approximate="tanh"))


class _Layer(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.layer_norm1 = nn.LayerNorm(width, _EPSILON)
        self.self_attn = _Attention(width, heads)
        self.layer_norm2 = nn.LayerNorm(width, _EPSILON)
        self.mlp = _Mlp(width)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.self_attn(self.layer_norm1(x))
        return x + self.mlp(self.layer_norm2(x))


class _PoolingHead(nn.Module):
    """One learned query looks over all the patches. Its answer is what SigLIP matches with text."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.probe = nn.Parameter(torch.zeros(1, 1, width))
        self.attention = nn.MultiheadAttention(width, heads, batch_first=True)
        self.layernorm = nn.LayerNorm(width, _EPSILON)
        self.mlp = _Mlp(width)

    def forward(self, patches: Tensor) -> Tensor:
        probe = self.probe.expand(len(patches), -1, -1)
        x, _ = self.attention(probe, patches, patches, need_weights=False)
        return x + self.mlp(self.layernorm(x))  # (B, 1, D)


class VisionTransformer(nn.Module):
    """The parts bear the names that they have in the published weights."""

    def __init__(
        self, width: int = 768, layers: int = 12, heads: int = 12, size: int = 224
    ) -> None:
        super().__init__()
        self.patch_embedding = nn.Conv2d(3, width, _PATCH, stride=_PATCH)
        # Left to draw its own on the meta device, it would import torch's compiler, for a second.
        positions = torch.randn((size // _PATCH) ** 2, width)
        self.position_embedding = nn.Embedding.from_pretrained(positions)
        self.layers = nn.ModuleList(_Layer(width, heads) for _ in range(layers))
        self.post_layernorm = nn.LayerNorm(width, _EPSILON)
        self.head = _PoolingHead(width, heads)

    def forward(self, pictures: Tensor) -> tuple[Tensor, Tensor]:
        """(B, 3, S, S) from 0 to 1 -> the patches' features (B, P, D) and the photo's (B, 1, D)."""
        x = self.patch_embedding(2 * pictures - 1).flatten(2).transpose(1, 2)
        x = x + self.position_embedding.weight
        for layer in self.layers:
            x = layer(x)
        patches = self.post_layernorm(x)
        return patches, self.head(patches)


class SigLIP(nn.Module):
    """The frozen backbone. `weights` is "random" or a file; any other name takes the published."""

    def __init__(self, weights: str, device: torch.device, advice: str) -> None:
        super().__init__()
        if weights == "random":
            with torch.random.fork_rng(devices=[]):  # the same weights every time
                torch.default_generator.manual_seed(0)
                self.network = VisionTransformer()
        else:
            with torch.device("meta"):  # no time is spent on weights that are about to be replaced
                self.network = VisionTransformer()
            if Path(weights).is_absolute():
                with failing_as(f"{weights}: not the weights of {_REPOSITORY} ({{cause}})"):
                    self.network.load_state_dict(_vision_weights(Path(weights)), assign=True)
            else:
                with downloaded(hub_file(_REPOSITORY, "model.safetensors", advice)) as path:
                    self.network.load_state_dict(_vision_weights(path), assign=True)
        self.requires_grad_(False).eval().to(device)
        self.device = device
        if has_bfloat16(device):  # rounded once here, and not again for every photo
            for module in self.modules():
                if isinstance(module, nn.Linear):
                    module.bfloat16()

    def grid(self, pixels: Tensor) -> Tensor:
        """(B, 3, 224, 224) from 0 to 255 -> (B, 1 + 64, D): the pooled photo, then each cell."""
        photos = pixels.to(self.device).split(1)  # in a batch, rounding would depend on the others
        return torch.cat([self._grid(photo.contiguous() / 255) for photo in photos])

    def _grid(self, pictures: Tensor) -> Tensor:
        with mixed_precision(self.device):
            patches, pooled = self.network(pictures)
        side = pictures.shape[-1] // _PATCH
        patches = patches.float().mT.unflatten(2, (side, side))  # (B, D, 14, 14)
        cells = F.adaptive_avg_pool2d(patches.cpu(), GRID)  # Apple's GPU cannot pool 14 to 8
        cells = cells.flatten(2).mT.to(self.device)
        return torch.cat([pooled.float(), cells], dim=1).half()


def _vision_weights(path: Path) -> dict[str, Tensor]:
    """The file also holds the text tower, which is never read."""
    weights = {}
    with safe_open(path, "pt") as file:
        for name in file.keys():  # noqa: SIM118 (it is not a dict)
            tower, _, rest = name.partition(".")
            if tower == "vision_model":
                ours = rest.removeprefix("embeddings.").removeprefix("encoder.")
                weights[ours] = file.get_tensor(name).float()
    return weights
