"""Visual tokens -> pixels: a generator after X-LXMERT's, its discriminator, and their losses."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.parametrizations import spectral_norm

from config import GRID, Config
from features import PATCH

# Pictures are (B, 3, S, S) from 0 to 1, and `cells` are visual tokens, (B, 64).
Views = list[Tensor]  # pictures, and what the first three stages of a frozen ResNet-18 make of them


def conv(inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> nn.Module:
    """Spectral norm limits how much a layer can stretch its input, which steadies the contest."""
    return spectral_norm(nn.Conv2d(inputs, outputs, kernel, stride, padding=(kernel - 1) // 2))


def channels(config: Config) -> list[int]:
    """Channels at each size, from the whole picture down to 8x8."""
    return [min(config.gan_width * 2**level, 512) for level in range((config.picture_size // GRID).bit_length())]


def resize(x: Tensor, size: int) -> Tensor:
    return F.interpolate(x, size, mode="bilinear")


def mosaic(patches: Tensor, cells: Tensor, size: int) -> Tensor:
    """Paint each cell with its cluster's mean patch: the picture that needs no GAN."""
    return resize(F.pixel_shuffle(patches[cells].transpose(1, 2).unflatten(2, (GRID, GRID)), PATCH), size)


class Spade(nn.Module):
    """Normalise, then let the tokens scale and shift each place, so that no layer forgets them (Park et al. 2019)."""

    def __init__(self, width: int, layout_width: int) -> None:
        super().__init__()
        self.scale, self.shift = nn.Conv2d(layout_width, width, 1), nn.Conv2d(layout_width, width, 1)

    def forward(self, x: Tensor, layout: Tensor) -> Tensor:
        scale, shift = resize(1 + self.scale(layout), x.shape[-1]), resize(self.shift(layout), x.shape[-1])
        return F.leaky_relu(torch.addcmul(shift, F.group_norm(x, 1), scale), 0.2)


class UpBlock(nn.Module):
    """A residual block that doubles the size, and adds its own detail to the picture."""

    def __init__(self, inputs: int, outputs: int, layout_width: int) -> None:
        super().__init__()
        self.spade1, self.conv1 = Spade(inputs, layout_width), conv(inputs, outputs)
        self.spade2, self.conv2 = Spade(outputs, layout_width), conv(outputs, outputs)
        self.skip, self.to_rgb = conv(inputs, outputs, 1), nn.Conv2d(outputs, 3, 1, bias=False)
        self.noise_weight = nn.Parameter(torch.zeros(outputs, 1, 1))
        nn.init.zeros_(self.to_rgb.weight)  # an untrained generator paints the mosaic

    def forward(self, x: Tensor, layout: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        size = 2 * x.shape[-1]
        h = self.conv1(F.interpolate(self.spade1(x, layout), size))
        h = h + self.noise_weight * F.interpolate(noise, size)  # grain that the tokens cannot know
        x = resize(self.skip(x), size) + self.conv2(self.spade2(h, layout))
        return x, 0.2 * self.to_rgb(x)


class Generator(nn.Module):
    def __init__(self, config: Config, codes: Tensor, patches: Tensor) -> None:
        """`codes` (K, D) are the centroids, by `model.reduce`; `patches` are the clusters' mean patches."""
        super().__init__()
        widths = channels(config)[::-1]
        self.codes, self.patches = nn.Buffer(codes.clone()), nn.Buffer(patches.clone())
        narrow, spread = nn.Conv2d(codes.shape[1], widths[0], 1), nn.Conv2d(widths[0], widths[0], 3, padding=1)
        self.read = nn.Sequential(narrow, spread, nn.LeakyReLU(0.2))
        self.blocks = nn.ModuleList(UpBlock(a, b, widths[0]) for a, b in zip(widths, widths[1:], strict=False))

    def forward(self, cells: Tensor, noise: Tensor) -> Tensor:
        """`noise` is (B, 1, S, S). The blocks learn what to add to the mosaic."""
        x = layout = self.read(self.codes[cells].unflatten(1, (GRID, GRID)).permute(0, 3, 1, 2))
        picture = mosaic(self.patches, cells, noise.shape[-1])
        for block in self.blocks:
            x, detail = block(x, layout, noise)
            picture = picture + resize(detail, noise.shape[-1])
        return picture


class Discriminator(nn.Module):
    """For each of the 8x8 cells: is it real, and which visual token is it?"""

    def __init__(self, config: Config, clusters: int) -> None:
        super().__init__()
        widths = [3, *channels(config)[1:]]
        self.layers = nn.ModuleList(conv(a, b, 4, 2) for a, b in zip(widths, widths[1:], strict=False))
        self.read, self.last = conv(128 + 256, widths[-1], 1), conv(widths[-1], widths[-1])
        self.judge, self.classify = conv(widths[-1], 1), nn.Linear(widths[-1], clusters)

    def forward(self, views: Views) -> tuple[Tensor, Tensor, list[Tensor]]:
        x = (4 * views[0] - 2).contiguous(memory_format=torch.channels_last)
        hidden = [x := F.leaky_relu(layer(x), 0.2) for layer in self.layers]
        # The ResNet already knows what photos look like, which saves a small discriminator from learning it.
        known = self.read(torch.cat([resize(view, GRID) for view in views[2:]], dim=1))
        x = F.leaky_relu(self.last(x + F.leaky_relu(known, 0.2)), 0.2)
        return self.judge(x), self.classify(x.permute(0, 2, 3, 1).flatten(0, 2)), hidden


def distance(ours: list[Tensor], theirs: list[Tensor]) -> Tensor:
    """Mean absolute difference between two networks' layers."""
    return torch.stack([F.l1_loss(a, b.detach()) for a, b in zip(ours, theirs, strict=True)]).mean()


def discriminator_losses(discriminator: nn.Module, real: Views, fake: Views, cells: Tensor) -> dict[str, Tensor]:
    realness, logits, _ = discriminator([torch.cat([a, b.detach()]) for a, b in zip(real, fake, strict=True)])
    of_real, of_fake = realness.chunk(2)
    hinge = F.relu(1 - of_real).mean() + F.relu(1 + of_fake).mean()
    return {"d_hinge": hinge, "d_tokens": F.cross_entropy(logits.chunk(2)[0], cells.flatten())}


def generator_losses(discriminator: nn.Module | None, real: Views, fake: Views, cells: Tensor) -> dict[str, Tensor]:
    """The four losses, already weighted. In the warm-up, pixels stand in for the discriminator."""
    perceptual = 10 * distance(fake[1:], real[1:])
    if discriminator is None:
        return {"perceptual": perceptual, "pixels": 10 * F.l1_loss(fake[0], real[0])}
    realness, logits, hidden = discriminator(fake)
    matching, tokens = 10 * distance(hidden, discriminator(real)[2]), F.cross_entropy(logits, cells.flatten())
    return {"perceptual": perceptual, "hinge": -realness.mean(), "matching": matching, "tokens": tokens}
