"""The presets, the one path that they all take, and how a setting becomes a flag."""

import inspect
import json
import shutil
import sys
from dataclasses import fields
from pathlib import Path

import pytest
from conftest import QUICK, ROOT, TINY, python

from config import PRESETS, Config
from run_folder import read_config

pytestmark = pytest.mark.usefixtures("no_report", "quick_resnets")


def test_presets_differ_only_in_numbers_pretrained_parts_and_the_optimizer():
    assert PRESETS["laptop"] == Config()
    for field in fields(Config):
        values = {getattr(preset, field.name) for preset in PRESETS.values()}
        is_number = all(isinstance(value, int | float) for value in values)
        is_free = is_number or field.name in ("backbone", "weights", "bert", "optimizer")
        assert is_free or len(values) == 1, field.name


def functions_in(code):
    for inner in filter(inspect.iscode, code.co_consts):
        if inner.co_flags & inspect.CO_OPTIMIZED and inner.co_name.isidentifier():
            yield inner.co_filename, inner.co_qualname
        yield from functions_in(inner)


@pytest.mark.parametrize("preset", PRESETS)
def test_every_preset_runs_all_of_the_model_and_the_gan(cli, monkeypatch, preset):
    monkeypatch.setattr("evaluate.draw_progress", lambda *_: None)
    codes = set()
    short = ["--limit", 2, "--views", 1, "--steps", 2, "--paint-every", 2, "--gan-warmup", 0]
    sys.setprofile(lambda frame, *_: codes.add(frame.f_code))
    try:
        cli("train", *TINY, "--preset", preset, *short, "--out", "run")
        cli("sample", "--run", "run", "--image", "cache/scenes/0.png", "--n", 2)
        cli("sample", "--run", "run", "--text", "a", "--out", "x.png")
    finally:
        sys.setprofile(None)
    ran = {(code.co_filename, code.co_qualname) for code in codes}
    for file in (ROOT / "model.py", ROOT / "gan.py"):
        unused = set(functions_in(compile(file.read_bytes(), file, "exec"))) - ran
        assert {name for _, name in unused} == set()


def test_a_flag_overrules_plain_which_overrules_the_preset(cli):
    cli("train", *QUICK, "--preset", "gpu", "--plain", "--guidance", 3, "--out", "run")
    config = read_config(Path("run"))
    assert (config.guidance, config.paint_temperature, config.dropout) == (3, 0, 0.1)


THREE_COMMANDS = """
import sys, evaluate, sample, train
sample.caption_all = lambda run, features, *_, **__: [[f"idea {run.config.idea}"]] * len(features)
for script, line in zip([train, sample, evaluate], sys.argv[1:]):
    sys.argv = ["", *line.split()]
    script.main()
"""


def test_a_new_setting_is_a_flag_of_all_three_commands_and_an_older_run_names_it(tiny_run):
    for file in ROOT.glob("*.py"):
        shutil.copy(file, ".")
    for folder in (ROOT / "extras", ROOT / "support", tiny_run):
        shutil.copytree(folder, folder.name)
    setting = '    idea: str = _setting("linear", "a masking schedule")\n    @property'
    Path("config.py").write_text(Path("config.py").read_text().replace("    @property", setting, 1))
    lines = [
        " ".join(map(str, QUICK)) + " --idea cosine --out run",
        "--run run --image cache/scenes/0.png --idea square",
        "--run scenes --task i2t --limit 2 --idea one two --out shown",
    ]
    result = python("-c", THREE_COMMANDS, *lines)
    assert json.loads(Path("run/config.json").read_text())["settings"]["idea"] == "cosine"
    assert "idea square" in result.stdout
    assert "idea two" in Path("shown/captions-2.jsonl").read_text()
    (note,) = [line for line in result.stderr.splitlines() if "scenes/config.json" in line]
    assert "idea" in note and "linear" in note
