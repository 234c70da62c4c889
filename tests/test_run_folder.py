import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from run_folder import load_run

SAMPLING_FILES = ["config.json", "vocabulary.json"] + [
    f"{name}.safetensors" for name in ("phrases", "codebook", "transformer", "generator")
]


@pytest.fixture
def copy(tiny_run):
    return Path(shutil.copytree(tiny_run, "copy"))


def test_an_export_is_the_same_run_in_half_precision_without_checkpoints(tiny_run, cli):
    cli("run_folder", tiny_run, "small")
    assert sorted(file.name for file in Path("small").iterdir()) == sorted(SAMPLING_FILES)
    weights = load_file("small/transformer.safetensors").values()
    assert {x.dtype for x in weights} == {torch.float16}
    whole, small = load_run(tiny_run, "cpu"), load_run("small", "cpu")
    for part in ("transformer", "generator"):
        states = [getattr(run, part).state_dict() for run in (small, whole)]
        torch.testing.assert_close(*states, rtol=1e-3, atol=1e-4)
    cli("run_folder", tiny_run, "small", fails="never overwritten")


@pytest.mark.parametrize("name", SAMPLING_FILES)
def test_a_truncated_or_missing_file_is_named(copy, cli, name):
    (copy / name).write_bytes((copy / name).read_bytes()[:-20])
    cli("sample", "--run", copy, "--text", "a circle", "--out", "x.png", fails=f"{name}: damaged")
    (copy / name).unlink()
    cli("sample", "--run", copy, "--text", "a circle", "--out", "x.png", fails=name)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda saved: saved | {"format": 99}, "format 99 is newer"),
        (lambda saved: {"model_type": "bert"}, "config.json: damaged, or not of this run"),
        (
            lambda saved: saved | {"settings": saved["settings"] | {"width": 32}},
            "transformer.safetensors: damaged",
        ),
    ],
)
def test_a_newer_or_foreign_run_is_refused(copy, cli, photo, change, cause):
    (copy / "config.json").write_text(
        json.dumps(change(json.loads((copy / "config.json").read_text())))
    )
    cli("sample", "--run", copy, "--image", photo, fails=cause)


def test_a_file_or_an_empty_folder_is_not_a_run(cli, photo):
    for run in (photo, ".", "nowhere"):
        cli("sample", "--run", run, "--image", photo, fails="not a run folder")
