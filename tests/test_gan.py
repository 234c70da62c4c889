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
    torch.testing.assert_close(gan.mosaic(cell_pixels(picture)[0, order], order.argsort()[None], 32), picture)


@pytest.mark.parametrize("size", [32, 256])
def test_the_generator_paints_at_its_size_and_the_discriminator_judges_each_cell(size):
    config, cells = Config(picture_size=size, gan_width=4), torch.randint(10, (2, 64))
    pictures = gan.Generator(config, torch.randn(10, 6), torch.rand(10, 48))(cells, torch.randn(2, 1, size, size))
    views = [pictures, *Backbone("resnet18", "random", depth=3)(pictures)]
    realness, logits, _ = gan.Discriminator(config, 10)(views)
    assert (pictures.shape, realness.shape, logits.shape) == ((2, 3, size, size), (2, 1, 8, 8), (128, 10))


def test_the_losses_of_a_case_worked_by_hand():
    def discriminator(views):  # a picture's realness is its brightness, and so is its one hidden layer
        return views[0].mean((1, 2, 3)), torch.zeros(64 * len(views[0]), 7), views[:1]

    real, fake = ([torch.full((1, 3, 8, 8), gain * grey) for gain in (1, 2)] for grey in (0.75, 0.25))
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
    resnet, optimizer = Backbone("resnet18", "random", depth=1), torch.optim.Adam(generator.parameters(), 1e-2)
    before = (generator(cells, noise) - real).abs().mean()
    for _ in range(60):
        optimizer.zero_grad()
        views = ([pictures, *resnet(pictures)] for pictures in (real, generator(cells, noise)))
        sum(gan.generator_losses(None, *views, cells).values()).backward()
        optimizer.step()
    assert (generator(cells, noise) - real).abs().mean() < before / 3
