import math

import pytest
import torch

import gan
import scenes
from config import Config
from features import Backbone, cell_pixels
from files import to_pixels

CONFIG = Config(picture_size=32, gan_width=4)


def test_the_mosaic_puts_each_cells_patch_back_in_its_place():
    picture = torch.rand(1, 3, 32, 32)
    order = torch.randperm(64)
    torch.testing.assert_close(
        gan.mosaic(cell_pixels(picture)[0, order], order.argsort()[None], 32), picture
    )


@pytest.mark.parametrize("size", [32, 256])
def test_the_generator_paints_at_its_size_and_the_discriminator_judges_each_cell(size):
    config, cells = Config(picture_size=size, gan_width=4), torch.randint(10, (2, 64))
    pictures = gan.Generator(config, torch.randn(10, 6), torch.rand(10, 48))(
        cells, torch.randn(2, 1, size, size)
    )
    views = [pictures, *Backbone("resnet18", "random", depth=3)(pictures)]
    realness, logits, _ = gan.Discriminator(config, 10)(views)
    assert (pictures.shape, realness.shape, logits.shape) == (
        (2, 3, size, size),
        (2, 1, 8, 8),
        (128, 10),
    )


def test_the_losses_of_a_case_worked_by_hand():
    def discriminator(views):  # realness is brightness, and so is the one hidden layer
        return views[0].mean((1, 2, 3)), torch.zeros(64 * len(views[0]), 7), views[:1]

    real, fake = (
        [torch.full((1, 3, 8, 8), gain * grey) for gain in (1, 2)] for grey in (0.75, 0.25)
    )
    cells = torch.zeros(1, 64).long()
    losses = gan.discriminator_losses(discriminator, real, fake, cells)
    losses |= gan.generator_losses(discriminator, real, fake, cells)
    assert {name: loss.item() for name, loss in losses.items()} == pytest.approx(
        {
            "d_hinge": 1.5,
            "d_tokens": math.log(7),
            "hinge": -0.25,
            "matching": 5,
            "perceptual": 10,
            "tokens": math.log(7),
        }
    )


def test_the_generator_learns_what_the_mosaic_lacks():
    real = torch.stack([to_pixels(scenes.draw(number), 32) for number in range(2)]) / 255
    cells, noise = torch.arange(128).view(2, 64), torch.randn(2, 1, 32, 32)
    generator = gan.Generator(CONFIG, torch.randn(128, 16), torch.full((128, 48), 0.5))
    resnet, optimizer = (
        Backbone("resnet18", "random", depth=1),
        torch.optim.Adam(generator.parameters(), 1e-2),
    )
    before = (generator(cells, noise) - real).abs().mean()
    for _ in range(60):
        optimizer.zero_grad()
        views = ([pictures, *resnet(pictures)] for pictures in (real, generator(cells, noise)))
        sum(gan.generator_losses(None, *views, cells).values()).backward()
        optimizer.step()
    assert (generator(cells, noise) - real).abs().mean() < before / 3


def random_generator():
    """A generator with no weight at zero, as after training."""
    generator = gan.Generator(CONFIG, torch.randn(10, 6), torch.rand(10, 48))
    for parameter in generator.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    return generator


def random_views():
    """Pictures of 32 pixels, and stand-ins for the three stages of a ResNet-18."""
    shapes = [(2, 3, 32, 32), (2, 64, 8, 8), (2, 128, 4, 4), (2, 256, 2, 2)]
    return [torch.rand(shape, requires_grad=True) for shape in shapes]


def test_channels_double_as_the_size_halves_up_to_512():
    assert gan.channels(Config(picture_size=256, gan_width=32)) == [32, 64, 128, 256, 512, 512]


def test_an_untrained_generator_paints_the_mosaic():
    colours = torch.rand(10, 3)
    generator = gan.Generator(CONFIG, torch.randn(10, 6), colours.repeat_interleave(16, dim=1))
    cells = torch.randint(10, (1, 64))
    picture = generator(cells, torch.randn(1, 1, 32, 32))
    torch.testing.assert_close(picture[0, :, ::4, ::4].flatten(1).T, colours[cells[0]])


def test_the_generator_lays_cells_out_row_by_row():
    generator = gan.Generator(CONFIG, torch.arange(64.0)[:, None], torch.rand(64, 48))
    seen = []
    generator.read.register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    generator(torch.arange(64)[None], torch.randn(1, 1, 32, 32))
    assert seen[0][0, 0, 0].tolist() == list(range(8))


def test_every_weight_and_the_noise_shape_the_picture():
    generator = random_generator()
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
    torch.testing.assert_close(x, torch.full((1, 1, 4, 4), 3.0))
    torch.testing.assert_close(detail, torch.full((1, 3, 4, 4), 0.6))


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
    layer = gan.conv(4, 4, kernel=1)
    for parameter in layer.parameters():
        parameter.data *= 100
    stretch = torch.linalg.matrix_norm(layer.weight.flatten(1), ord=2)
    assert stretch.item() == pytest.approx(1, abs=0.01)


def test_the_discriminator_reads_centred_pixels_and_the_resnets_last_two_stages():
    discriminator = gan.Discriminator(CONFIG, 10)
    seen = []
    discriminator.layers[0].register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    views = random_views()
    realness, _, hidden = discriminator(views)
    realness.sum().backward()
    assert [view.grad is not None for view in views] == [True, False, True, True]
    assert [layer.shape[-1] for layer in hidden] == [16, 8]
    torch.testing.assert_close(seen[0], (views[0] - 0.5) / 0.25)


def test_the_discriminator_names_each_cells_token_from_that_part_of_the_picture():
    views = random_views()
    _, logits, _ = gan.Discriminator(CONFIG, 10)(views)
    logits[64 + 7].sum().backward()  # the second picture's top right cell
    looked_at = views[0].grad.abs().sum(1)  # (B, 32, 32)
    assert looked_at[1, :16, 16:].any()
    looked_at[1, :16, 16:] = 0
    assert not looked_at.any()


def by_brightness(views):
    """A discriminator for which bright is real, and token 1 has odds of brightness to one."""
    brightness = views[0].mean((1, 2, 3))
    odds = torch.stack([torch.ones_like(brightness), brightness.abs()], dim=1)
    return brightness, odds.log().repeat_interleave(64, dim=0), views[:1]


def flat_views(brightness):
    return [torch.full((1, 3, 8, 8), brightness, requires_grad=True) for _ in range(2)]


def test_the_hinge_asks_nothing_more_of_scores_beyond_one():
    cells = torch.ones(1, 64).long()
    losses = gan.discriminator_losses(by_brightness, flat_views(3.0), flat_views(-2.0), cells)
    assert losses["d_hinge"] == 0


def test_the_discriminator_learns_tokens_from_photos_and_the_generator_from_paintings():
    case = (by_brightness, flat_views(3.0), flat_views(0.25), torch.ones(1, 64).long())
    assert gan.discriminator_losses(*case)["d_tokens"].item() == pytest.approx(-math.log(3 / 4))
    assert gan.generator_losses(*case)["tokens"].item() == pytest.approx(-math.log(1 / 5))


def test_the_warm_up_compares_pixels_and_averages_the_resnets_stages():
    real = [torch.tensor([value]) for value in (1.0, 2.0, 5.0)]
    losses = gan.generator_losses(None, real, [torch.zeros(1)] * 3, None)
    assert losses == {"pixels": 10 * 1, "perceptual": 10 * (2 + 5) / 2}


def test_only_the_generators_losses_move_paintings_and_they_never_move_their_targets():
    real, fake, cells = flat_views(0.75), flat_views(0.25), torch.ones(1, 64).long()
    sum(gan.discriminator_losses(by_brightness, real, fake, cells).values()).backward()
    assert fake[0].grad is None
    real = flat_views(0.75)
    sum(gan.generator_losses(by_brightness, real, fake, cells).values()).backward()
    assert fake[0].grad.any() and real[0].grad is None and real[1].grad is None


@pytest.mark.parametrize("bfloat16", [False, True])
def test_every_gradient_has_the_strides_of_its_weight(bfloat16):
    """DistributedDataParallel expects it. From 16 pictures on, any CPU takes oneDNN's kernels."""
    generator = gan.Generator(CONFIG, torch.randn(10, 6), torch.rand(10, 48))
    discriminator = gan.Discriminator(CONFIG, 10)
    resnet = Backbone("resnet18", "random", depth=3)
    cells = torch.randint(10, (16, 64))
    with torch.autocast("cpu", torch.bfloat16, enabled=bfloat16):
        painted = generator(cells, torch.randn(16, 1, 32, 32))
        views = [painted, *resnet(painted)]
        losses = gan.generator_losses(discriminator, views, views, cells)
    sum(losses.values()).backward()
    for name, weight in [*generator.named_parameters(), *discriminator.named_parameters()]:
        assert weight.grad.stride() == weight.stride(), name


def test_a_1x1_layer_computes_the_convolution_that_its_saved_weights_describe():
    layer = gan.Spade(4, 6).scale
    peer = torch.nn.Conv2d(6, 4, 1)
    peer.load_state_dict(layer.state_dict())
    x = torch.randn(2, 6, 8, 5)
    torch.testing.assert_close(layer(x), peer(x))


def test_each_stage_of_the_resnet_has_a_judge_that_sees_it_alone():
    discriminator = gan.ProjectedDiscriminator(CONFIG, 10)
    for stage in (1, 2, 3):
        views = random_views()
        realness, _, _ = discriminator(views)
        realness[:, stage].sum().backward()
        assert realness.shape == (2, 4, 8, 8)
        assert [bool(view.grad.any()) for view in views] == [n == stage for n in range(4)]


@pytest.mark.parametrize(("view", "side"), [(0, 8), (16, 8), (64, 16)])
def test_a_picture_is_enlarged_for_the_resnet_alone_and_never_shrunk(view, side):
    resnet = Backbone("resnet18", "random", depth=3)
    views = gan.views_of(torch.rand(1, 3, 32, 32), resnet, view)
    assert [each.shape[3] for each in views[:2]] == [32, side]
