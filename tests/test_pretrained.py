"""The shipped run, which is in format 1, must keep opening and saying what it says."""

import json

import numpy as np
import pytest
import torch

from decode import write_captions
from run_folder import SHIPPED
from sample import load_run, paint, paint_steps
from text import MASK


@pytest.fixture(scope="module")
def run():
    return load_run(device="cpu")


def colour(run, prompt, box=(0, 0, 64, 64)):
    """The mean red, green and blue of four paintings."""
    return np.mean([paint(run, prompt, seed=seed).crop(box) for seed in range(4)], axis=(0, 1, 2))


def test_it_is_small_and_in_format_1():
    assert json.loads((SHIPPED / "config.json").read_text())["format"] == 1
    assert sum(file.stat().st_size for file in SHIPPED.iterdir()) <= 25e6


def test_it_paints_grass_green_the_sea_blue_snow_bright_and_night_dark(run):
    assert colour(run, "a dog runs on the grass").argmax() == 1
    assert colour(run, "a surfer rides a wave in the ocean").argmax() == 2
    assert (
        colour(run, "a skier in the snow").mean()
        > 140
        > 80
        > colour(run, "a crowd of people at night").mean()
    )


def test_a_white_dog_is_brighter_than_a_black_one(run):
    white, black = (
        colour(run, f"a {shade} dog", (20, 20, 44, 44)).mean() for shade in ("white", "black")
    )
    assert white > black + 40


def test_it_captions_the_features_of_its_own_tokens_with_no_download(run):
    cells = paint_steps(run, ["a dog runs on the grass"], 0)[0][-1:]
    masks = torch.full((1, 5, run.config.length), MASK)
    text = write_captions(run, run.codebook.centroids[cells, :2048], masks[:, :0], masks, 0)[
        0, :, -1
    ]
    captions = [run.vocabulary.decode(ids) for ids in text.tolist()]
    assert len(set(captions)) == 5 and "dog" in captions[0] and "grass" in " ".join(captions)


@pytest.mark.hub
def test_it_captions_a_real_photo_when_no_run_is_named(cli, real_data):
    result = cli(
        "sample", "--image", real_data / "flickr8k/Flicker8k_Dataset/1022454332_6af2c1449a.jpg"
    )
    assert len(set(result.out.splitlines())) == 5 and "lake" in result.out
    assert "shipped model" in result.err and "--run" in result.err
