"""Runs of release 96a16c5 still open, and do what they did there.

That release wrote `format_1/`: a tiny run stopped after two steps, and `release.json`, which holds
the losses of its next four steps, and captions and visual tokens of the release's shipped model.
"""

import json
import shutil
from contextlib import nullcontext
from pathlib import Path

import pytest
from conftest import ROOT, tuned

import sample
from config import CELLS
from run_folder import SHIPPED, load_run

FOLDER = ROOT / "tests" / "format_1"
RELEASE = json.loads((FOLDER / "release.json").read_bytes())


@pytest.fixture(scope="module")
def released():
    return load_run(SHIPPED / "resnet", "cpu")


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("default", {}),
        ("plain", {"diversity": 0, "fluency": 0, "grounding": 0}),
        ("sampled", {"caption_temperature": 0.7}),
    ],
)
def test_the_released_model_writes_the_same_captions(released, name, settings):
    features = released.codebook.centroids[: 3 * CELLS, :2048].reshape(3, CELLS, -1)
    captions = sample.caption_features(tuned(released, **settings), features, 5, given=(), seed=0)
    assert captions == RELEASE["captions"][name]


@pytest.mark.parametrize(
    ("name", "settings"), [("default", {}), ("plain", {"guidance": 0, "paint_temperature": 0})]
)
def test_the_released_model_paints_the_same_tokens(released, name, settings):
    prompt = ["a black dog", "a dog runs on the grass"]
    steps, _ = sample.paint_steps(tuned(released, **settings), prompt, seed=3)
    assert " ".join(map(str, steps[-1].tolist())) == RELEASE["cells"][name]


def test_a_stopped_run_goes_on_with_the_same_losses(cli, no_report, monkeypatch):
    monkeypatch.setattr("train.mixed_precision", lambda _: nullcontext())  # they are float32's
    shutil.copytree(FOLDER / "run", "run")
    cli("train", "--resume", "--out", "run", "--steps", 6, "--device", "cpu")
    for stage, expected in RELEASE["logs"].items():
        lines = Path("run", f"{stage}.log.jsonl").read_text().splitlines()
        assert [json.loads(line) for line in lines] == [
            pytest.approx(losses, abs=0.005) for losses in expected
        ]
    assert load_run("run", "cpu").config.format_1
