"""Runs that a release saved do today what they did then. stored/pins.py says how that was noted."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import ROOT
from PIL import Image
from stored import pins

from run_folder import load_run

PINS = json.loads((pins.FOLDER / "pins.json").read_bytes())
OLD = ["format_1", "format_2/one-way", "format_2/causal", "format_2/full"]


def files_of(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


@pytest.mark.parametrize(
    "run, case", [(run, case) for run, cases in pins.CAPTIONS.items() for case in cases]
)
def test_it_writes_the_same_captions(run, case):
    pinned = PINS["captions"][run][case]
    written = pins.captions(run, case)
    assert written["captions"] == pinned["captions"]
    assert written["confidence"] == pytest.approx(pinned["confidence"], abs=0.011)


@pytest.mark.parametrize("run", pins.PAINTINGS)
def test_it_paints_the_same_pictures(run):
    tokens, pictures = pins.paintings(run)
    assert tokens == PINS["tokens"][run]
    pinned = np.array(Image.open(pins.painting_file(run)))
    assert np.abs(pictures.astype(int) - pinned).max() <= 1  # another CPU rounds otherwise


@pytest.mark.parametrize("run", pins.SCORED)
def test_it_gets_the_same_scores(run):
    assert pins.scores(run) == pytest.approx(PINS["scores"][run], rel=0.01)


@pytest.mark.parametrize("run", pins.RESUMPTIONS)
def test_a_stopped_run_resumes_to_the_same_losses_weights_and_optimizer_state(run, no_report):
    pinned = PINS["resumptions"][run]
    resumed = pins.resumption(run)
    assert resumed["losses"].keys() == pinned["losses"].keys()
    for stage, lines in pinned["losses"].items():
        assert resumed["losses"][stage] == [pytest.approx(line, abs=0.01) for line in lines]
        assert resumed["norms"][stage] == pytest.approx(pinned["norms"][stage], rel=0.01, abs=1e-4)


@pytest.mark.parametrize("run", OLD)
def test_resuming_an_older_format_changes_nothing_and_names_the_way_on(cli, run):
    pins.lay_out(run)
    before = files_of(run)
    cli("train", "--resume", "--out", run, fails=f"python train.py --init {run}")
    assert files_of(run) == before


@pytest.mark.parametrize(("run", "notes"), [("format_2/full", 2), ("format_3/muon", 0)])
def test_a_flag_that_an_older_format_cannot_follow_gets_a_note(cli, run, notes):
    pins.lay_out(run)
    flags = ["--caption-guidance", 1, "--history-ratio", 0.5]
    said = cli("sample", "--run", run, "--image", "cache/scenes/0.png", *flags).err
    assert said.count("has no effect") == notes


@pytest.mark.parametrize("run", OLD)
def test_init_keeps_an_older_formats_words_visual_tokens_and_gan(run):
    pins.lay_out(run)
    old = load_run(run, "cpu")
    new = load_run(run, "cpu", to_train=True)
    assert new.decoder is None and type(new.transformer).__module__ == "model"
    assert list(new.vocabulary.words) == list(old.vocabulary.words)
    assert torch.equal(new.codebook.centroids, old.codebook.centroids)
    for name, weight in old.generator.state_dict().items():
        assert torch.equal(new.generator.state_dict()[name], weight)


@pytest.mark.parametrize("run", ["format_1", "format_2/causal"])
def test_init_trains_todays_model_from_an_older_format(cli, run, no_report):
    pins.lay_out(run)
    cli("train", "--init", run, "--data", "mine.jsonl", "--steps", 2, "--out", "new")
    assert load_run("new", "cpu").decoder is None
    captions = cli("sample", "--run", "new", "--image", "cache/scenes/0.png").out
    assert len(captions.splitlines()) == 5


@pytest.mark.parametrize("run", ["format_1", "format_2/full", "format_3/muon"])
def test_an_export_of_any_format_opens_with_its_weights(cli, run):
    pins.lay_out(run)
    cli("run_folder", run, "exported")
    stored, exported = (load_run(f, "cpu").transformer.state_dict() for f in (run, "exported"))
    torch.testing.assert_close(exported, stored, rtol=1e-3, atol=1e-3)


def test_only_load_run_knows_of_the_older_formats():
    sources = [*ROOT.glob("*.py"), *ROOT.glob("extras/*.py"), *ROOT.glob("support/*.py")]
    assert [path.name for path in sources if "legacy" in path.read_text()] == ["run_folder.py"]
