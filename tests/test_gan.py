"""gan.py: the generator, the discriminator and their losses."""

import math
from unittest.mock import patch

from config import Config

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import gan
from extras import scenes
from features import Backbone, cell_pixels
from support.photos import to_pixels

CONFIG = Config(picture_size=32, gan_width=4)
CELLS = torch.ones(1, 64, dtype=torch.long)


@pytest.fixture(scope="module")
def resnet():
    return Backbone("resnet18", "random", depth=3)


def make_generator(config=CONFIG):
    return gan.Generator(config, torch.randn(10, 6), torch.rand(10, 48))


def random_features():
    """Pictures of 32 pixels, and stand-ins for the three stages of a ResNet-18."""
    shapes = [(2, 3, 32, 32), (2, 64, 8, 8), (2, 128, 4, 4), (2, 256, 2, 2)]
    return [torch.rand(shape, requires_grad=True) for shape in shapes]


# The generator


def test_the_mosaic_puts_each_cells_patch_back_in_its_place():
    picture = torch.rand(1, 3, 32, 32)
    order = torch.randperm(64)
    assert_close(gan.mosaic(cell_pixels(picture)[0, order], order.argsort()[None], 32), picture)


def test_an_untrained_generator_lays_cells_out_row_by_row_and_paints_the_mosaic():
    colours = torch.rand(64, 3)
    generator = gan.Generator(CONFIG, torch.arange(64.0)[:, None], colours.repeat_interleave(16, 1))
    codes = []
    generator.read.register_forward_pre_hook(lambda _, args: codes.append(args[0]))
    cells = torch.randperm(64)
    picture = generator(cells[None], torch.randn(1, 1, 32, 32))
    assert codes[0][0, 0].equal(cells.view(8, 8).float())
    assert_close(picture[0, :, ::4, ::4].flatten(1).T, colours[cells])


def test_channels_halve_as_the_size_doubles_from_at_most_512():
    generator = make_generator(Config(picture_size=256, gan_width=32))
    assert [block.conv1.in_channels for block in generator.blocks] == [512, 512, 256, 128, 64]
    assert generator.blocks[-1].to_rgb.in_channels == 32


def test_every_weight_and_the_noise_shape_the_picture():
    generator = make_generator()
    for parameter in generator.parameters():
        torch.nn.init.normal_(parameter, std=0.3)  # none is zero, as after training
    noise = torch.randn(2, 1, 32, 32, requires_grad=True)
    generator(torch.randint(10, (2, 64)), noise).square().sum().backward()
    assert noise.grad.any()
    assert all(parameter.grad.any() for parameter in generator.parameters())


def test_a_block_without_its_convolutions_passes_its_input_on_and_adds_a_fifth_as_detail():
    block = gan.UpBlock(1, 1, layout_width=1)
    block.skip = torch.nn.Identity()
    block.conv2 = torch.nn.Threshold(math.inf, 0)  # gives zeros
    torch.nn.init.ones_(block.to_rgb.weight)
    x, detail = block(torch.full((1, 1, 2, 2), 3.0), torch.ones(1, 1, 2, 2), torch.ones(1, 1, 4, 4))
    assert_close(x, torch.full((1, 1, 4, 4), 3.0))
    assert_close(detail, torch.full((1, 3, 4, 4), 0.6))


def test_spade_normalises_and_then_the_layout_scales_and_shifts_each_place():
    spade = gan.Spade(1, 1)
    one, zero = torch.ones(1, 1, 1, 1), torch.zeros(1)
    weights = {"scale.weight": one, "scale.bias": zero, "shift.weight": 10 * one}
    spade.load_state_dict(weights | {"shift.bias": zero})
    x = torch.tensor([[[[3.0, 7.0], [3.0, 7.0]]]])  # normalised: -1, 1, -1, 1
    layout = torch.tensor([[[[0.0, 0.0], [1.0, 2.0]]]])
    expected = [-1 * 0.2, 1, -1 * 2 + 10, 1 * 3 + 20]
    assert spade(x, layout).flatten().tolist() == pytest.approx(expected, abs=1e-4)


def test_spectral_norm_keeps_a_layer_from_stretching_its_input():
    layer = gan.UpBlock(4, 4, layout_width=1).conv1
    for parameter in layer.parameters():
        parameter.data *= 100
    stretch = torch.linalg.matrix_norm(layer.weight.flatten(1), ord=2)
    assert stretch.item() == pytest.approx(1, abs=0.02)


def test_a_1x1_layer_computes_the_convolution_that_its_saved_weights_describe():
    layer = gan.Spade(4, 6).scale
    peer = torch.nn.Conv2d(6, 4, 1)
    peer.load_state_dict(layer.state_dict())
    x = torch.randn(2, 6, 8, 5)
    assert_close(layer(x), peer(x))


def test_the_generator_learns_what_the_mosaic_lacks():
    real = torch.stack([to_pixels(scenes.draw(number), 32) for number in range(2)]) / 255
    cells, noise = torch.arange(128).view(2, 64), torch.randn(2, 1, 32, 32)
    generator = gan.Generator(CONFIG, torch.randn(128, 16), torch.full((128, 48), 0.5))
    resnet = Backbone("resnet18", "random", depth=1)
    target = gan.with_features(real, resnet, 0)
    optimizer = torch.optim.Adam(generator.parameters(), 1e-2)
    before = F.l1_loss(generator(cells, noise), real)
    for _ in range(60):
        optimizer.zero_grad()
        fake = gan.with_features(generator(cells, noise), resnet, 0)
        sum(gan.generator_losses(None, target, fake, cells).values()).backward()
        optimizer.step()
    assert F.l1_loss(generator(cells, noise), real) < before / 3


# The discriminator


@pytest.mark.parametrize(
    ("size", "least", "first_stage"), [(32, 0, 8), (32, 16, 8), (32, 64, 16), (256, 128, 64)]
)
def test_at_any_size_each_cell_gets_its_logits_and_only_the_resnet_sees_an_enlargement(
    resnet, size, least, first_stage
):
    config = Config(picture_size=size, gan_width=4)
    pictures = make_generator(config)(CELLS, torch.randn(1, 1, size, size))
    features = gan.with_features(pictures, resnet, least)
    realness, logits, _ = gan.Discriminator(config, 10)(features)
    assert (features[0].shape, features[1].shape[3]) == ((1, 3, size, size), first_stage)
    assert (realness.shape, logits.shape) == ((1, 4, 8, 8), (64, 10))


@pytest.mark.parametrize(("head", "read"), [(0, [0, 2, 3]), (1, [1]), (2, [2]), (3, [3])])
def test_one_head_reads_the_pixels_with_two_stages_and_each_other_one_stage_alone(head, read):
    features = random_features()
    realness, _, _ = gan.Discriminator(CONFIG, 10)(features)
    realness[:, head].sum().backward()
    assert [number for number, each in enumerate(features) if each.grad.any()] == read


def test_the_discriminator_centres_pixels_and_names_each_cells_token_from_that_part():
    discriminator = gan.Discriminator(CONFIG, 10)
    seen = []
    discriminator.layers[0].register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    features = random_features()
    _, logits, hidden = discriminator(features)
    assert_close(seen[0], (features[0] - 0.5) / 0.25)
    assert [layer.shape[-1] for layer in hidden] == [16, 8]

    logits[64 + 7].sum().backward()  # the second picture's top right cell
    looked_at = features[0].grad.abs().sum(1)  # (B, 32, 32)
    assert looked_at[1, :16, 16:].any()
    looked_at[1, :16, 16:] = 0
    assert not looked_at.any()


def test_the_discriminator_pools_without_the_channel():
    """With one channel, stored last, the pooling of Apple's GPU has wrong gradients."""
    features = [each.to(memory_format=torch.channels_last) for each in random_features()]
    with patch.object(F, "adaptive_avg_pool2d", wraps=F.adaptive_avg_pool2d) as pool:
        gan.Discriminator(CONFIG, 10)(features)
    assert [call.args[0].shape for call in pool.call_args_list] == [(2, 4, 4), (2, 2, 2), (2, 2, 2)]


@pytest.mark.parametrize("bfloat16", [False, True])
def test_every_gradient_has_the_strides_of_its_weight(resnet, bfloat16):
    """DistributedDataParallel expects it. From 16 pictures on, any CPU takes oneDNN's kernels."""
    generator = make_generator()
    discriminator = gan.Discriminator(CONFIG, 10)
    cells = torch.randint(10, (16, 64))
    with torch.autocast("cpu", torch.bfloat16, enabled=bfloat16):
        features = gan.with_features(generator(cells, torch.randn(16, 1, 32, 32)), resnet, 0)
        losses = gan.generator_losses(discriminator, features, features, cells)
    sum(losses.values()).backward()
    for name, weight in [*generator.named_parameters(), *discriminator.named_parameters()]:
        assert weight.grad.stride() == weight.stride(), name


# The losses


def by_brightness(features):
    """A discriminator for which bright is real, and token 1 has odds of brightness to one."""
    brightness = features[0].mean((1, 2, 3))
    odds = torch.stack([torch.ones_like(brightness), brightness.abs()], dim=1)
    return brightness, odds.log().repeat_interleave(64, dim=0), features[:1]


def flat(grey):
    """A flat picture, and two stages of features that are twice and four times as bright."""
    return [torch.full((1, 3, 8, 8), gain * grey, requires_grad=True) for gain in (1, 2, 4)]


@pytest.mark.parametrize(
    ("real", "fake", "expected"),
    [
        (0.75, 0.25, {"d_hinge": 0.25 + 1.25, "d_tokens": -math.log(3 / 7)}),
        (0.75, 0.25, {"hinge": -0.25, "matching": 10 * 0.5, "perceptual": 10 * (1 + 2) / 2}),
        (3.0, 0.25, {"d_tokens": -math.log(3 / 4), "tokens": -math.log(1 / 5)}),
        (3.0, -2.0, {"d_hinge": 0}),  # the hinge asks nothing more of logits beyond one
    ],
)
def test_the_losses_of_a_case_worked_by_hand(real, fake, expected):
    case = (by_brightness, flat(real), flat(fake), CELLS)
    losses = gan.discriminator_losses(*case) | gan.generator_losses(*case)
    assert {name: losses[name].item() for name in expected} == pytest.approx(expected)


def test_the_warm_up_compares_pixels_and_the_resnets_stages():
    losses = gan.generator_losses(None, flat(1.0), flat(0.0), CELLS)
    assert losses == {"pixels": 10 * 1, "perceptual": 10 * (2 + 4) / 2}


def test_only_the_generators_losses_move_paintings_and_they_never_move_their_targets():
    fake = flat(0.25)
    sum(gan.discriminator_losses(by_brightness, flat(0.75), fake, CELLS).values()).backward()
    assert fake[0].grad is None
    real = flat(0.75)
    sum(gan.generator_losses(by_brightness, real, fake, CELLS).values()).backward()
    assert fake[0].grad.any() and all(each.grad is None for each in real)
