"""Visual tokens -> pixels: the GAN's generator, its discriminator, and their losses.

The paper takes its generator from X-LXMERT (Cho et al. 2020). It starts from the 8x8 grid of
tokens and doubles the size, block by block, until it has a picture. train.py teaches it to rebuild
photos from their true tokens; the Transformer plays no part in that.

Three things are not in the paper, and let a small GAN learn in minutes: the generator starts from
a mosaic, the discriminator reads a frozen ResNet, and a warm-up trains without the discriminator.

Pictures are (B, 3, S, S) from 0 to 1, and `cells` are visual tokens, (B, 64).
"""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.parametrizations import spectral_norm

from config import GRID, PATCH, Config

Features = list[Tensor]  # pictures, and their features in three stages of a frozen ResNet-18

_LEAK = 0.2  # the slope of leaky ReLU below zero, as in most GANs since DCGAN


class Generator(nn.Module):
    """Visual tokens and noise -> a picture."""

    def __init__(self, config: Config, codes: Tensor, patches: Tensor) -> None:
        """`codes` (K, D) are the centroids, by `model.pca`; `patches` are their mean patches."""
        super().__init__()
        widths = _channels(config)[::-1]  # from 8x8 up to the whole picture
        layout_width = widths[0]
        self.codes = nn.Buffer(codes.clone())
        self.patches = nn.Buffer(patches.clone())
        self.read = nn.Sequential(
            nn.Conv2d(codes.shape[1], layout_width, 1),
            nn.Conv2d(layout_width, layout_width, 3, padding=1),  # a cell meets its neighbours
            nn.LeakyReLU(_LEAK),
        )
        self.blocks = nn.ModuleList(
            UpBlock(inputs, outputs, layout_width) for inputs, outputs in itertools.pairwise(widths)
        )

    def forward(self, cells: Tensor, noise: Tensor) -> Tensor:
        """`noise` is (B, 1, S, S), and sets the picture's size."""
        size = noise.shape[-1]
        codes = self.codes[cells].unflatten(1, (GRID, GRID))  # (B, 8, 8, D)
        layout = self.read(codes.permute(0, 3, 1, 2))  # (B, C, 8, 8): what belongs where
        picture = mosaic(self.patches, cells, size)  # not in the paper, which starts from nothing
        x = layout
        for block in self.blocks:
            x, detail = block(x, layout, noise)
            picture = picture + _resize(detail, size)
        return picture


class UpBlock(nn.Module):
    """A residual block that doubles the size, and adds its own detail to the picture."""

    def __init__(self, inputs: int, outputs: int, layout_width: int) -> None:
        super().__init__()
        self.spade1 = Spade(inputs, layout_width)
        self.conv1 = _conv(inputs, outputs)
        self.spade2 = Spade(outputs, layout_width)
        self.conv2 = _conv(outputs, outputs)
        self.skip = _conv(inputs, outputs, kernel=1)
        self.to_rgb = nn.Conv2d(outputs, 3, 1, bias=False)
        self.noise_weight = nn.Parameter(torch.zeros(outputs, 1, 1))
        nn.init.zeros_(self.to_rgb.weight)  # an untrained generator paints the mosaic

    def forward(self, x: Tensor, layout: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """(B, inputs, s, s) -> (B, outputs, 2s, 2s), and the detail, (B, 3, 2s, 2s)."""
        size = 2 * x.shape[-1]
        h = self.spade1(x, layout)
        h = self.conv1(F.interpolate(h, size))
        h = h + self.noise_weight * F.interpolate(noise, size)  # grain that the tokens cannot know
        shortcut = _resize(self.skip(x), size)
        h = self.spade2(h, layout)
        x = shortcut + self.conv2(h)
        return x, 0.2 * self.to_rgb(x)  # x has a standard deviation near 1, and pixels near 0.2


class Spade(nn.Module):
    """SPADE (Park et al. 2019): normalise, then let the tokens scale and shift each place.

    Normalising would wash the tokens out, layer by layer. This way every layer meets them afresh.
    """

    def __init__(self, width: int, layout_width: int) -> None:
        super().__init__()
        self.scale = nn.Conv2d(layout_width, width, 1)
        self.shift = nn.Conv2d(layout_width, width, 1)

    def forward(self, x: Tensor, layout: Tensor) -> Tensor:
        size = x.shape[-1]
        scale = _resize(1 + self.scale(layout), size)
        shift = _resize(self.shift(layout), size)
        x = F.group_norm(x, num_groups=1)  # each picture on its own, whatever is in the batch
        x = torch.addcmul(shift, x, scale)  # shift + x * scale
        return F.leaky_relu(x, _LEAK)


class Discriminator(nn.Module):
    """For each of the 8x8 cells: is it real, and which visual token is it?"""

    def __init__(self, config: Config, clusters: int) -> None:
        super().__init__()
        widths = [3, *_channels(config)[1:]]  # from the whole picture down to 8x8
        width = widths[-1]
        stages = (64, 128, 256)  # ResNet-18's channels
        self.layers = nn.ModuleList(
            _conv(inputs, outputs, kernel=4, stride=2)
            for inputs, outputs in itertools.pairwise(widths)
        )
        self.read = _conv(sum(stages[1:]), width, kernel=1)
        self.last = _conv(width, width)
        self.judge = _conv(width, 1)  # the head that tells real from fake; runs store this name
        self.classify = nn.Linear(width, clusters)
        # Not in the paper: a head for each ResNet stage too (Sauer et al. 2021). Averaged down to
        # 8x8, a stage has lost the textures that give a painting away.
        self.judges = nn.ModuleList(map(_head, stages, (2, 2, 1)))  # strides save most of the cost

    def forward(self, features: Features) -> tuple[Tensor, Tensor, list[Tensor]]:
        """The four heads' logits (B, 4, 8, 8), each cell's token's (B * 64, K), hidden layers."""
        pictures, *stages = features
        x = 4 * pictures - 2  # pixels have a mean near 1/2 and a deviation near 1/4, now 0 and 1
        x = x.contiguous(memory_format=torch.channels_last)  # the ResNet's layout
        hidden = []
        for layer in self.layers:
            x = F.leaky_relu(layer(x), _LEAK)
            hidden.append(x)

        # Not in the paper: the ResNet already knows what photos look like, which saves a small
        # discriminator from learning it.
        deep = torch.cat([_resize(stage, GRID) for stage in stages[1:]], dim=1)
        x = x + F.leaky_relu(self.read(deep), _LEAK)

        x = F.leaky_relu(self.last(x), _LEAK)  # (B, C, 8, 8)
        realness = [self.judge(x)[:, 0]]
        token_logits = self.classify(x.permute(0, 2, 3, 1).flatten(0, 2))
        for head, stage in zip(self.judges, stages, strict=True):
            normalised = F.layer_norm(stage.movedim(1, 3), stage.shape[1:2]).movedim(3, 1)
            logits = head(normalised)[:, 0]  # Apple's GPU pools a lone channel wrongly
            realness.append(F.adaptive_avg_pool2d(logits, GRID))
        return torch.stack(realness, dim=1), token_logits, hidden


def _head(inputs: int, stride: int, width: int = 64) -> nn.Module:
    return nn.Sequential(
        _conv(inputs, width, stride=stride),
        nn.LeakyReLU(_LEAK),
        _conv(width, width),
        nn.LeakyReLU(_LEAK),
        _conv(width, 1, kernel=1),
    )


def with_features(
    real: Tensor, fake: Tensor, resnet: nn.Module, size: int
) -> tuple[Features, Features]:
    """Photos and their paintings, each with what the ResNet sees in it.

    Both are rolled by the same few pixels, or the generator would paint a fine grid that suits the
    ResNet's strides. Small ones are enlarged to `size`, or it would miss their detail.
    """
    shift = torch.randint(-4, 4, (2,)).tolist()
    both = []
    for pictures in (real.roll(shift, (2, 3)), fake.roll(shift, (2, 3))):
        enlarged = _resize(pictures, size) if size > pictures.shape[3] else pictures
        both.append([pictures, *resnet(enlarged)])
    return both[0], both[1]


def discriminator_losses(
    discriminator: nn.Module, real: Features, fake: Features, cells: Tensor
) -> dict[str, Tensor]:
    """Score real cells above 1 and painted ones below -1, and name the token of each real cell."""
    # One batch of both. `detach` keeps these losses from training the generator.
    both = [torch.cat([a, b.detach()]) for a, b in zip(real, fake, strict=True)]
    realness, logits, _ = discriminator(both)
    of_real, of_fake = realness.chunk(2)
    real_logits, _ = logits.chunk(2)
    return {
        "d_hinge": F.relu(1 - of_real).mean() + F.relu(1 + of_fake).mean(),
        "d_tokens": F.cross_entropy(real_logits, cells.flatten()),
    }


_WEIGHT = 10  # X-LXMERT's for the distances; the hinge and token losses have 1


def generator_losses(
    discriminator: nn.Module | None, real: Features, fake: Features, cells: Tensor
) -> dict[str, Tensor]:
    """The four losses, already weighted. A painting should

    perceptual: look like its photo to the frozen ResNet,
    hinge:      pass for real,
    matching:   look like its photo to the discriminator's hidden layers,
    tokens:     show in each cell the token that was asked for.
    """
    perceptual = _WEIGHT * _distance(fake[1:], real[1:])
    if discriminator is None:  # the warm-up, which is not in the paper
        pixels = _WEIGHT * F.l1_loss(fake[0], real[0])
        return {"perceptual": perceptual, "pixels": pixels}

    realness, logits, fake_hidden = discriminator(fake)
    _, _, real_hidden = discriminator(real)
    matching = _WEIGHT * _distance(fake_hidden, real_hidden)
    tokens = F.cross_entropy(logits, cells.flatten())
    hinge = -realness.mean()
    return {"perceptual": perceptual, "hinge": hinge, "matching": matching, "tokens": tokens}


def _distance(ours: list[Tensor], theirs: list[Tensor]) -> Tensor:
    """The mean absolute difference between two lists of layers. Only `ours` is moved by it."""
    layers = [F.l1_loss(a, b.detach()) for a, b in zip(ours, theirs, strict=True)]
    return torch.stack(layers).mean()


def mosaic(patches: Tensor, cells: Tensor, size: int) -> Tensor:
    """Not in the paper: paint each cell with its cluster's mean patch. This needs no GAN."""
    grid = patches[cells].transpose(1, 2).unflatten(2, (GRID, GRID))  # (B, 3 * PATCH**2, 8, 8)
    picture = F.pixel_shuffle(grid, PATCH)  # (B, 3, 8 * PATCH, 8 * PATCH)
    return _resize(picture, size)


def _conv(inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> nn.Module:
    """Spectral norm limits how much a layer can stretch its input, which stabilises training."""
    return spectral_norm(nn.Conv2d(inputs, outputs, kernel, stride, padding=(kernel - 1) // 2))


def _channels(config: Config) -> list[int]:
    """Channels at each size, from the whole picture down to 8x8."""
    sizes = (config.picture_size // GRID).bit_length()  # 64 pixels have four: 64, 32, 16 and 8
    return [min(config.gan_width * 2**level, 512) for level in range(sizes)]  # more costs too much


def _resize(x: Tensor, size: int) -> Tensor:
    return F.interpolate(x, size, mode="bilinear")
