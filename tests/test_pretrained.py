"""The shipped runs must keep opening, and saying what they say. None of this downloads SigLIP."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from conftest import tuned
from huggingface_hub import try_to_load_from_cache

from config import PLAIN
from decode import write_captions
from files.downloads import COMMITS
from run_folder import SHIPPED, read_config
from sample import caption_features, load_run, paint, paint_steps
from text import MASK

LAKE = "flickr8k/Flicker8k_Dataset/1022454332_6af2c1449a.jpg"
SIGLIP = "google/siglip-base-patch16-224"
HAS_SIGLIP = try_to_load_from_cache(SIGLIP, "model.safetensors", revision=COMMITS[SIGLIP])


@pytest.fixture(scope="module", params=["pretrained", "pretrained/resnet"])
def run(request):
    return load_run(request.param, "cpu")


def colour(run, prompt, box=(0, 0, 64, 64)):
    """The mean red, green and blue of four paintings."""
    return np.mean([paint(run, prompt, seed=seed).crop(box) for seed in range(4)], axis=(0, 1, 2))


def test_they_are_small_and_the_light_one_is_in_format_1():
    assert json.loads((SHIPPED / "resnet" / "config.json").read_text())["format"] == 1
    assert sum(file.stat().st_size for file in SHIPPED.rglob("*.*")) <= 45e6


def test_the_main_one_is_todays_model_and_its_baseline_lacks_only_the_loss():
    main, baseline = (read_config(SHIPPED / name) for name in ("", "baseline"))
    assert not main.is_older and not main.diversity
    assert replace(main, unlikelihood=0.0) == baseline != main


def test_it_paints_grass_green_the_sea_blue_green_snow_bright_and_night_dark(run):
    assert colour(run, "a dog runs on the grass").argmax() == 1
    red, green, blue = colour(run, "a surfer rides a wave in the ocean")
    assert red + 5 < min(green, blue)
    ground = (0, 32, 64, 64)  # behind a skier there may be dark trees
    assert colour(run, "a skier in the snow", ground).mean() > 140
    assert colour(run, "a crowd of people at night").mean() < 80


def test_the_light_one_is_as_small_and_its_sea_as_blue_as_when_it_was_released():
    run = load_run("pretrained/resnet", "cpu")
    assert sum(file.stat().st_size for file in run.folder.iterdir()) <= 25e6
    assert colour(run, "a surfer rides a wave in the ocean").argmax() == 2


def test_a_white_dog_is_brighter_than_a_black_one(run):
    white, black = (
        colour(run, f"a {shade} dog", (20, 20, 44, 44)).mean() for shade in ("white", "black")
    )
    assert white > black + 40


def test_the_light_one_captions_the_features_of_its_own_tokens():
    run = load_run("pretrained/resnet", "cpu")
    cells = paint_steps(run, ["a dog runs on the grass"], 0)[0][-1:]
    masks = torch.full((1, 5, run.config.length), MASK)
    features = run.codebook.centroids[cells, :2048]
    text = write_captions(run, features, masks[:, :0], masks, 0)[0, :, -1]
    captions = [run.vocabulary.decode(ids) for ids in text.tolist()]
    assert len(set(captions)) == 5 and "dog" in captions[0] and "grass" in " ".join(captions)


def test_the_main_one_finishes_a_phrase_with_no_aid():
    run = tuned(load_run(device="cpu"), **PLAIN)
    average_photo = run.transformer.standardise.mean[None]
    (filled,) = caption_features(
        run, average_photo, 1, ["a man stands in front [MASK] a building"], 0
    )
    assert filled == ["a man stands in front of a building"]


def test_without_siglip_the_error_names_the_light_one(cli, photo, monkeypatch):
    def offline(*_, **__):
        raise OSError("no network")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", offline)
    cli("sample", "--image", photo, fails="--run pretrained/resnet")


@pytest.mark.hub
def test_the_light_one_captions_a_real_photo(cli, real_data):
    out = cli("sample", "--run", "pretrained/resnet", "--image", real_data / LAKE).out
    assert len(set(out.splitlines())) == 5 and "lake" in out


@pytest.mark.hub
@pytest.mark.skipif(not HAS_SIGLIP, reason="SigLIP is 813 MB, and is not downloaded for a test")
def test_the_main_one_captions_a_real_photo_when_no_run_is_named(cli, real_data):
    result = cli("sample", "--image", real_data / LAKE)
    assert len(set(result.out.splitlines())) == 5 and "lake" in result.out
    assert "shipped model" in result.err and "--run" in result.err
