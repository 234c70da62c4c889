"""gan.py: the generator, the discriminator and their losses."""

import math

import pytest
import torch
from torch.testing import assert_close

import gan
from config import Config
from features import ResNet, cell_pixels

CONFIG = Config(picture_size=32, gan_width=4)
CELLS = torch.ones(1, 64, dtype=torch.long)


def test_an_untrained_generator_paints_the_mosaic_with_each_cells_patch_in_its_place():
    picture, order = torch.rand(1, 3, 32, 32), torch.randperm(64)
    generator = gan.Generator(CONFIG, torch.randn(64, 6), cell_pixels(255 * picture)[0, order])
    assert_close(generator(order.argsort()[None], torch.randn(1, 1, 32, 32)), picture)


def test_every_weight_and_its_own_noise_shape_a_picture_and_the_rest_of_the_batch_does_not():
    generator = gan.Generator(CONFIG, torch.randn(10, 6), torch.rand(10, 48))
    for parameter in generator.parameters():
        torch.nn.init.normal_(parameter, std=0.3)  # none is zero, as after training
    noise = torch.randn(2, 1, 32, 32, requires_grad=True)
    generator(torch.randint(10, (2, 64)), noise)[0].square().sum().backward()
    assert noise.grad[0].any() and not noise.grad[1].any()
    assert all(parameter.grad.any() for parameter in generator.parameters())


def test_spade_normalises_and_then_the_layout_scales_and_shifts_each_place():
    spade = gan.Spade(1, 1).requires_grad_(False)
    spade.scale.weight[:], spade.scale.bias[:] = 1, 0
    spade.shift.weight[:], spade.shift.bias[:] = 10, 0
    x = torch.tensor([[[[3.0, 7.0], [3.0, 7.0]]]])  # normalised: -1, 1, -1, 1
    layout = torch.tensor([[[[0.0, 0.0], [1.0, 2.0]]]])
    expected = [-1 * 0.2, 1, -1 * 2 + 10, 1 * 3 + 20]
    assert spade(x, layout).flatten().tolist() == pytest.approx(expected, abs=1e-4)


def test_spectral_norm_keeps_a_layer_from_stretching_its_input():
    layer = gan.UpBlock(4, 4, layout_width=1).conv1
    layer.parametrizations.weight.original.data *= 100
    assert torch.linalg.svdvals(layer.weight.flatten(1))[0].item() == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize(("size", "view", "stage"), [(32, 0, 8), (32, 64, 16), (256, 128, 64)])
def test_each_cell_gets_its_logits_and_only_the_resnet_sees_an_enlargement(size, view, stage):
    config = Config(picture_size=size, gan_width=4)
    generator = gan.Generator(config, torch.randn(10, 6), torch.rand(10, 48))
    pictures = generator(CELLS, torch.randn(1, 1, size, size))
    _, fake = gan.with_features(pictures, pictures, ResNet("resnet18", "random", depth=3), view)
    realness, logits, _ = gan.Discriminator(config, 10)(fake)
    assert (fake[0].shape, fake[1].shape[3]) == ((1, 3, size, size), stage)
    assert (realness.shape, logits.shape) == ((1, 4, 8, 8), (64, 10))


def test_a_photo_and_its_painting_are_rolled_alike_by_minus_four_to_three_pixels():
    dot = torch.zeros(1, 1, 16, 16)
    dot[0, 0, 8, 8] = 1
    shifts = set()
    for _ in range(800):
        (real, seen), (fake, _) = gan.with_features(dot, 2 * dot, lambda x: [x], 0)
        assert fake.equal(2 * real) and seen.equal(real)
        shifts.add(tuple((real[0, 0].nonzero()[0] - 8).tolist()))
    assert shifts == {(down, across) for down in range(-4, 4) for across in range(-4, 4)}


def test_the_discriminator_reads_what_each_head_is_for_and_names_a_cell_from_its_own_part():
    shapes = [(2, 3, 32, 32), (2, 64, 8, 8), (2, 128, 4, 4), (2, 256, 2, 2)]  # pixels, three stages
    features = [torch.rand(shape, requires_grad=True) for shape in shapes]
    realness, logits, _ = gan.Discriminator(CONFIG, 10)(features)
    for head, read in enumerate([[0, 2, 3], [1], [2], [3]]):
        gradients = torch.autograd.grad(realness[:, head].sum(), features, retain_graph=True)
        assert [number for number, each in enumerate(gradients) if each.any()] == read
    logits[64 + 7].sum().backward()  # the second picture's top right cell
    assert features[0].grad.count_nonzero() == features[0].grad[1, :, :16, 16:].count_nonzero() > 0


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


def test_only_the_generators_losses_move_paintings_and_the_warm_up_compares_pixels():
    real, fake = flat(0.75), flat(0.25)
    sum(gan.discriminator_losses(by_brightness, flat(0.75), fake, CELLS).values()).backward()
    assert fake[0].grad is None
    sum(gan.generator_losses(by_brightness, real, fake, CELLS).values()).backward()
    assert fake[0].grad.any() and all(each.grad is None for each in real)
    assert gan.generator_losses(None, real, fake, CELLS) == {"pixels": 5, "perceptual": 15}
