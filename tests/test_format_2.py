"""Runs of release 8d54d77 still open, and do what they did there.

That release wrote `format_2/`: a tiny stopped run for each kind of attention, and what it made of
them. `format_2/pins.py` says how. The tolerances leave room for another CPU's rounding alone.
"""

import json

import numpy as np
import pytest
from format_2 import pins
from PIL import Image

RELEASE = json.loads((pins.FOLDER / "release.json").read_bytes())
each_run = pytest.mark.parametrize("run", pins.RUNS)


@pytest.fixture(autouse=True)
def released_runs(fresh_folder_and_seed):
    pins.lay_out()


@pytest.mark.parametrize("case", pins.CAPTIONS)
@each_run
def test_a_released_run_writes_the_same_captions(run, case):
    written, expected = pins.captions(run, case), RELEASE["captions"][run][case]
    assert written["captions"] == expected["captions"]
    assert written["confidence"] == pytest.approx(expected["confidence"], abs=0.011)


@each_run
def test_a_released_run_paints_the_same_tokens_at_every_step(run):
    assert pins.cells(run) == RELEASE["cells"][run]


@each_run
def test_a_released_run_paints_the_same_pictures(run):
    expected = np.array(Image.open(pins.FOLDER / f"{run}.png"), dtype=int)
    errors = np.abs(pins.paintings(run) - expected)
    worst = [int(picture.max()) for picture in np.hsplit(errors, errors.shape[1] // len(errors))]
    assert max(worst) <= 1, worst


@pytest.mark.parametrize("case", pins.TRAININGS)
def test_a_training_of_the_released_model_has_the_same_settings_and_losses(case):
    trained, expected = pins.training(case), RELEASE["trainings"][case]
    settings = {name: trained["settings"].get(name) for name in expected["settings"]}
    assert settings == expected["settings"]
    assert trained["words"] == expected["words"]
    assert trained["losses"] == {
        stage: [pytest.approx(losses, abs=0.005) for losses in steps]
        for stage, steps in expected["losses"].items()
    }
    assert trained["norms"] == pytest.approx(expected["norms"], abs=0.005)
