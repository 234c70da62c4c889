"""run_folder.py: runs that are exported, unfinished or damaged, and the shipped ones."""

import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

from config import PLAIN

import numpy as np
import pytest
import torch
import torchvision
from conftest import QUICK, TINY, interrupted, tuned
from huggingface_hub import try_to_load_from_cache
from safetensors.torch import load_file

import sample
from run_folder import SHIPPED, load_run, read_config, seen_by
from support.downloads import COMMITS
from support.prompts import decode_captions, encode_prompt

pytestmark = pytest.mark.usefixtures("no_report", "quick_resnets")
TENSORS = [f"{name}.safetensors" for name in ("phrases", "codebook", "transformer", "generator")]
SAMPLING_FILES = ["config.json", "vocabulary.json", *TENSORS]
PAINT = ["--text", "a circle", "--out", "x.png"]
LAKE = "flickr8k/Flicker8k_Dataset/1022454332_6af2c1449a.jpg"
SIGLIP = "google/siglip-base-patch16-224"
HAS_SIGLIP = try_to_load_from_cache(SIGLIP, "model.safetensors", revision=COMMITS[SIGLIP])


@pytest.fixture
def copy(tiny_run):
    return Path(shutil.copytree(tiny_run, "copy"))


# Exports


def test_an_export_is_the_same_run_in_half_precision_without_checkpoints(tiny_run, cli):
    assert cli("run_folder", tiny_run, "small").err == ""
    assert sorted(os.listdir("small")) == sorted([*SAMPLING_FILES, "fingerprints.safetensors"])
    weights = load_file("small/transformer.safetensors").values()
    assert {x.dtype for x in weights if x.is_floating_point()} == {torch.float16}
    whole, small = load_run(tiny_run, "cpu"), load_run("small", "cpu")
    for part in ("transformer", "generator"):
        states = [getattr(run, part).state_dict() for run in (small, whole)]
        torch.testing.assert_close(*states, rtol=1e-3, atol=1e-4)
    assert cli("sample", "--run", "small", *PAINT).err == ""
    cli("run_folder", tiny_run, "small", fails="never overwritten")


def test_an_export_holds_no_path_and_works_after_its_sources_are_gone(cli, own_photos, photo):
    torch.save(torchvision.models.resnet18().state_dict(), "own.pth")
    cli("train", *QUICK[1:], "--bert", "random", "--weights", "own.pth", "--out", "first")
    cli("train", "--init", "first", "--data", own_photos, "--steps", 1, "--out", "second")
    cli("run_folder", "second", "exported")
    saved = json.loads(Path("exported/config.json").read_text())["settings"]
    assert (saved["init"], saved["data"], saved["weights"]) == ("first", "mine", "backbone.pth")
    Path("own.pth").unlink()
    Path("exported").rename("elsewhere")
    assert cli("sample", "--run", "elsewhere", "--image", photo).out


# Unfinished runs


@pytest.mark.parametrize(
    ("function", "at", "said"),
    [
        ("train.task_losses", 4, "transformer stands at step 3 of 6"),
        ("train.update_ema", 2, "generator stands at step 1 of 6"),
    ],
)
def test_a_run_that_stopped_halfway_opens_and_says_where_it_stands(cli, photo, function, at, said):
    interrupted(function, at, *TINY, "--out", "run")
    assert said in cli("run_folder", "run", "exported").err
    for run in ("run", "exported"):
        assert said in cli("sample", "--run", run, "--image", photo).err
        assert said in cli("evaluate", "--run", run, "--task", "i2t", "--limit", 2).err


def test_a_run_that_stopped_before_its_first_checkpoint_does_not_caption(cli, photo):
    interrupted("train.task_losses", 1, *QUICK)
    cli("sample", "--run", "runs/scenes", "--image", photo, fails="untrained")
    cli("evaluate", "--run", "runs/scenes", fails="untrained")
    cli("run_folder", "runs/scenes", "exported", fails="untrained")
    cli("train", "--resume", "--device", "cpu")
    assert cli("sample", "--run", "runs/scenes", "--image", photo).out


# Damaged and foreign runs


@pytest.mark.parametrize("name", SAMPLING_FILES)
def test_a_truncated_or_missing_file_is_named(copy, cli, name):
    (copy / name).write_bytes((copy / name).read_bytes()[:-20])
    cli("sample", "--run", copy, *PAINT, fails=f"{name}: damaged")
    (copy / name).unlink()
    cli("sample", "--run", copy, *PAINT, fails=name)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"format": ', '"format": 99', "is newer"),
        ('"format"', '"model_type"', "config.json: damaged, or not of this run"),
        ('"layers": 1', '"layers": 2', "not all of one run"),
        ('"layers"', '"my_idea": 1, "layers"', "does not know the setting my_idea; put it back"),
    ],
)
def test_a_newer_or_foreign_run_is_refused(copy, cli, old, new, cause):
    file = copy / "config.json"
    file.write_text(file.read_text().replace(old, new))
    cli("sample", "--run", copy, *PAINT, fails=cause)


def test_a_file_or_an_empty_folder_is_not_a_run(cli, photo):
    for run in (photo, ".", "nowhere"):
        cli("sample", "--run", run, "--image", photo, fails="not a run folder")


def test_a_loaded_run_does_not_keep_its_files_mapped(copy):
    """Windows cannot replace a mapped file. A mapped tensor would change along with its file."""
    run = load_run(copy, "cpu")
    before = run.codebook.centroids.clone()
    with open(copy / "codebook.safetensors", "r+b") as file:
        file.write(bytes(os.path.getsize(file.name)))
    assert run.codebook.centroids.equal(before)


# The shipped runs


def colour(run, prompt, box=(0, 0, 64, 64)):
    """The mean red, green and blue of four paintings."""
    paintings = [sample.paint(run, prompt, seed=seed).crop(box) for seed in range(4)]
    return np.mean(paintings, axis=(0, 1, 2))


def test_each_shipped_run_is_small_and_knows_what_it_trained_on():
    for config in SHIPPED.rglob("config.json"):
        assert sum(file.stat().st_size for file in config.parent.glob("*.*")) <= 20e6
        assert len(seen_by(config.parent)) > 1000


def test_the_shipped_baseline_lacks_only_unlikelihood():
    main, baseline = (read_config(SHIPPED / name) for name in ("", "baseline"))
    assert replace(main, unlikelihood=0.0) == baseline != main
    assert not main.diversity


@pytest.mark.parametrize("name", ["pretrained", "pretrained/resnet"])
def test_it_paints_grass_green_the_sea_blue_green_snow_bright_and_night_dark(name):
    run = load_run(name, "cpu")
    assert colour(run, "a dog runs on the grass").argmax() == 1
    red, green, blue = colour(run, "a surfer rides a wave in the ocean")
    assert red + 5 < min(green, blue)
    ground = (0, 32, 64, 64)  # behind a skier there may be dark trees
    assert colour(run, "a skier in the snow", ground).mean() > 140
    assert colour(run, "a crowd of people at night").mean() < 80


def test_the_main_one_paints_a_white_dog_brighter_than_a_black_one():
    run = load_run(device="cpu")
    middle = (20, 20, 44, 44)
    white, black = (colour(run, f"a {shade} dog", middle).mean() for shade in ("white", "black"))
    assert white > black + 40


@pytest.mark.parametrize(
    ("name", "prompt", "subject", "detail"),
    [
        ("resnet", "a dog runs on the grass", "dog", "grass"),
        ("flowers", "this flower has red petals", "red", "petals"),
    ],
)
def test_the_light_ones_caption_the_features_of_their_own_tokens(name, prompt, subject, detail):
    run = load_run(SHIPPED / name, "cpu")
    states, _ = sample.paint_pictures(run, encode_prompt(run, [prompt]), 0)
    features = run.codebook.centroids[states[:, -1], : run.transformer.read_feature.in_features]
    [captions] = decode_captions(run, sample.write_captions(run, features))
    assert len(set(captions)) == 5 and subject in captions[0].split()
    assert detail in " ".join(captions)


def test_the_main_one_finishes_a_phrase_by_the_papers_decoding():
    run = tuned(load_run(device="cpu"), **PLAIN)
    given = ["a man stands in front [MASK] a building"]
    states = sample.write_captions(run, run.transformer.standardise.mean[None], given=given)
    assert decode_captions(run, states, given) == [["a man stands in front of a building"]]


@pytest.mark.hub
def test_the_light_one_captions_a_real_photo(cli, real_data):
    out = cli("sample", "--run", "pretrained/resnet", "--image", real_data / LAKE).out
    assert len(set(out.splitlines())) == 5 and "lake" in out


@pytest.mark.hub
@pytest.mark.skipif(not HAS_SIGLIP, reason="SigLIP is 813 MB, and is not downloaded for a test")
def test_the_main_one_captions_a_real_photo_when_no_run_is_named(cli, real_data):
    result = cli("sample", "--image", real_data / LAKE)
    assert len(set(result.out.splitlines())) == 5 and "water" in result.out
    assert "shipped model" in result.err and "--run" in result.err
