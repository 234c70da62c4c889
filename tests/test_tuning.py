"""Fine-tuning ends with the weights that did best on validation."""

from pathlib import Path

import pytest
from safetensors.torch import load_file

import train
from run_folder import load_run

pytestmark = pytest.mark.usefixtures("no_report")


@pytest.fixture
def validated(monkeypatch):
    """The second validation is the best. Holds the word biases that each one saw."""
    seen = []

    def validate(run, *_):
        seen.append(run.transformer.word_bias.detach().clone())
        return abs(len(seen) - 2)

    monkeypatch.setattr(train, "_validate", validate)
    return seen


def tune(cli, parent, *flags):
    return cli("train", "--init", parent, "--data", "mine", "--out", "tuned", *flags)


def test_the_best_weights_are_kept_and_not_the_last(cli, tiny_run, own_photos, validated):
    said = tune(cli, tiny_run, "--transformer-steps", 35).err
    assert len(validated) == 4  # the last step is validated too
    assert load_run("tuned", "cpu").transformer.word_bias.equal(validated[1])
    assert not validated[1].equal(validated[3])
    assert "step 20 of 35" in said and "too few to tell" in said


def test_resuming_a_finished_run_leaves_it_the_best_weights(cli, tiny_run, own_photos, validated):
    tune(cli, tiny_run, "--transformer-steps", 35)
    cli("train", "--resume", "--out", "tuned")
    assert load_run("tuned", "cpu").transformer.word_bias.equal(validated[1])


def test_a_run_from_nothing_ends_with_its_last_weights(tiny_run):
    last = load_file(tiny_run / "transformer.checkpoint.safetensors")["transformer/0/word_bias"]
    assert load_run(tiny_run, "cpu").transformer.word_bias.equal(last)
    assert not Path(tiny_run, "best.checkpoint.safetensors").exists()
