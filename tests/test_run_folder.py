"""run_folder.py: runs that are exported, unfinished or damaged, and the shipped ones."""

import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from conftest import QUICK, TINY, interrupted
from safetensors.torch import load_file

from run_folder import SHIPPED, Seen, load_run, read_config
from sample import paint

pytestmark = pytest.mark.usefixtures("no_report", "quick_resnets")
TENSORS = [f"{name}.safetensors" for name in ("phrases", "codebook", "transformer", "generator")]
SAMPLING_FILES = ["config.json", "vocabulary.json", *TENSORS]
PAINT = ["--text", "a circle", "--out", "x.png"]


@pytest.fixture
def copy(tiny_run):
    return Path(shutil.copytree(tiny_run, "copy"))


def test_an_export_is_the_same_run_in_half_precision_without_checkpoints(tiny_run, cli):
    cli("run_folder", tiny_run, "small")
    assert sorted(os.listdir("small")) == sorted([*SAMPLING_FILES, "fingerprints.safetensors"])
    assert load_file("small/transformer.safetensors")["words"].dtype == torch.float16
    for part in ("transformer", "generator"):
        states = [getattr(load_run(run, "cpu"), part).state_dict() for run in ("small", tiny_run)]
        torch.testing.assert_close(*states, rtol=1e-3, atol=1e-4)
    cli("run_folder", tiny_run, "small", fails="not empty")


def test_an_export_holds_no_path_and_works_after_its_sources_are_gone(cli, own_photos, photo):
    torch.save(torchvision.models.resnet18().state_dict(), "own.pth")
    cli("train", *QUICK[1:], "--bert", "random", "--weights", "own.pth", "--out", "first")
    cli("train", "--init", "first", "--data", own_photos, "--steps", 1, "--out", "second")
    cli("run_folder", "second", "exported")
    saved = json.loads(Path("exported/config.json").read_text())["settings"]
    assert (saved["init"], saved["data"], saved["weights"]) == ("first", "mine", "backbone.pth")
    Path("own.pth").unlink()
    assert cli("sample", "--run", Path("exported").rename("elsewhere"), "--image", photo).out


def test_a_stopped_run_says_where_it_stands_and_opens_once_it_has_learned(cli, photo):
    interrupted("train.task_at", 1, *TINY, "--out", "run")
    cli("sample", "--run", "run", "--image", photo, fails="--resume")
    interrupted("train.task_at", 4, "--resume", "--out", "run")
    cli("run_folder", "run", "exported")
    for run in ("run", "exported"):
        assert "step 3 of 6" in cli("sample", "--run", run, "--image", photo).err
        cli("sample", "--run", run, *PAINT, fails="no generator")


@pytest.mark.parametrize("name", SAMPLING_FILES)
def test_a_truncated_or_missing_file_is_named(copy, cli, name):
    (copy / name).write_bytes((copy / name).read_bytes()[:-20])
    cli("sample", "--run", copy, *PAINT, fails=f"{name}: damaged")
    (copy / name).unlink()
    cli("sample", "--run", copy, *PAINT, fails=name.split(".")[0])


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"format": ', '"format": 99', "format 99"),
        ('"settings"', '"model_type"', "config.json"),
        ('"layers": 1', '"layers": 2', "blocks.1"),
        ('"layers"', '"my_idea": 1, "layers"', "my_idea"),
    ],
)
def test_a_newer_or_foreign_run_is_refused(copy, cli, old, new, cause):
    file = copy / "config.json"
    file.write_text(file.read_text().replace(old, new))
    cli("sample", "--run", copy, *PAINT, fails=cause)


def test_a_loaded_run_does_not_keep_its_files_mapped(copy):
    """Windows cannot replace a mapped file. A mapped tensor would change along with its file."""
    run = load_run(copy, "cpu")
    with open(copy / "codebook.safetensors", "r+b") as file:
        file.write(bytes(os.path.getsize(file.name)))
    assert run.codebook.centroids.any()


def test_shipped_runs_are_small_know_their_photos_and_the_baseline_lacks_only_unlikelihood():
    assert sum(file.stat().st_size for file in SHIPPED.rglob("*.*")) <= 130e6
    for config in SHIPPED.rglob("config.json"):
        assert len(Seen(config.parent).digests) > 1000
    main, baseline = (read_config(SHIPPED / name) for name in ("", "baseline"))
    assert replace(main, unlikelihood=0.0) == baseline != main


@pytest.mark.parametrize("name", ["pretrained", "pretrained/resnet"])
def test_it_paints_grass_green_the_sea_blue_green_and_snow_brighter_than_night(name):
    run = load_run(name, "cpu")

    def colour(prompt):
        return np.mean([paint(run, prompt, seed=seed) for seed in range(3)], axis=(0, 1, 2))

    assert colour("a dog runs on the grass").argmax() == 1
    red, green, blue = colour("a surfer rides a wave in the ocean")
    assert red + 5 < min(green, blue)
    assert colour("a skier in the snow").mean() > colour("a crowd of people at night").mean() + 50


@pytest.mark.hub
def test_the_light_one_captions_a_real_photo(cli, real_data):
    lake = real_data / "flickr8k/Flicker8k_Dataset/1022454332_6af2c1449a.jpg"
    out = cli("sample", "--run", "pretrained/resnet", "--image", lake).out
    assert len(set(out.splitlines())) == 5 and ("lake" in out or "water" in out)
