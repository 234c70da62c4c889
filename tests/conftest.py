import json
import os
import shlex
import subprocess
import sys
from collections import namedtuple
from contextlib import chdir
from copy import deepcopy
from dataclasses import replace
from functools import cache
from importlib import import_module
from itertools import count
from pathlib import Path
from pkgutil import resolve_name
from unittest.mock import patch

import pytest
import torch

from extras.scenes import Scene
from support.networks import faster_rcnn_body

ROOT = Path(__file__).parent.parent
TINY = shlex.split(
    "--random-weights --backbone resnet18 --photo-size 64 --picture-size 32 --clusters 16 "
    "--layers 1 --width 16 --heads 2 --gan-width 4 --batch-size 4 --gan-batch-size 2 "
    "--limit 8 --steps 6 --device cpu"
)
QUICK = [*TINY, "--task", "i2t", "--steps", 1]  # a tenth of a second, for what any run would show
Result = namedtuple("Result", "out err error")


def call(script, *args):
    with patch.object(sys, "argv", [f"{script}.py", *map(str, args)]):
        import_module(script).main()


def python(*args, **environment):
    line = [sys.executable, *map(str, args)]
    result = subprocess.run(line, env=os.environ | environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result


def tuned(run, **settings):
    """The same weights with other settings."""
    return replace(run, config=replace(run.config, **settings))


def interrupted(function, at, *args):
    """train.py saves at every step, and Ctrl-C is pressed in call number `at` of `function`."""
    real = resolve_name(function)
    calls = count(1)

    def interrupt(*args, **keywords):
        if next(calls) == at:
            raise KeyboardInterrupt
        return real(*args, **keywords)

    always_saving = patch("support.checkpoints._SAVE_SECONDS", -1)
    with always_saving, patch(function, interrupt), pytest.raises(SystemExit, match="130"):
        call("train", *args)


def contents(folder="."):
    return {path: path.read_bytes() for path in Path(folder).rglob("[!.]*") if path.is_file()}


def dataset(name, numbers, split=None, captions=None, draw=Scene.draw):
    """Add these scenes to a folder, as if they were photos."""
    Path(name).mkdir(exist_ok=True)
    with open(f"{name}/metadata.jsonl", "a") as file:
        for number in numbers:
            draw(Scene(number)).save(f"{name}/{number}.png")
            row = {"file_name": f"{number}.png", "text": captions or Scene(number).references()}
            print(json.dumps(row | ({"split": split} if split else {})), file=file)
    return name


@pytest.fixture
def no_report(monkeypatch):
    """Scoring a run takes longer than training a tiny one."""
    monkeypatch.setattr("support.train_cli.report", lambda *_: None)


_built_once = cache(faster_rcnn_body)


@pytest.fixture
def quick_resnets(monkeypatch):
    """Random weights are the same every time, and drawing them takes most of a tiny run's time."""

    def body(name, weights):
        if weights == "random":
            return deepcopy(_built_once(name, weights))
        return faster_rcnn_body(name, weights)

    monkeypatch.setattr("support.networks.faster_rcnn_body", body)


@pytest.fixture(autouse=True)
def fresh_folder_and_seed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


@pytest.fixture
def cli(capsys):
    """Run a script's command line. It must succeed, or end in one line that holds `fails`."""

    def run(script, *args, fails=None):
        capsys.readouterr()
        if fails is None:
            call(script, *args)
            return Result(*capsys.readouterr(), None)
        with pytest.raises(SystemExit) as stop:
            call(script, *args)
        assert fails in stop.value.code and "\n" not in stop.value.code
        return Result(*capsys.readouterr(), stop.value.code)

    return run


@pytest.fixture(scope="session")
def tiny_run(tmp_path_factory):
    """A run of both directions on eight scenes. Tests must not change it."""
    with chdir(tmp_path_factory.mktemp("tiny")):
        call("train", *TINY)
        return Path("runs/scenes").resolve()


@pytest.fixture
def photo():
    Scene(0).draw().save("photo.png")
    return Path("photo.png")


@pytest.fixture
def own_photos():
    """Twenty photos with a caption file, as a user would have them."""
    Path("mine").mkdir()
    with open("mine/metadata.jsonl", "w") as file:
        for number in range(20):
            Scene(number).draw().save(f"mine/{number}.jpg")
            captions = [text.replace("circle", "moon") for text in Scene(number).references() * 2]
            row = {"file_name": f"{number}.jpg", "text": captions[: 1 + number % 7]}
            print(json.dumps(row), file=file)
    return Path("mine")


@pytest.fixture(scope="session")
def real_data():
    if "THOUSAND_WORDS_DATA" not in os.environ:
        pytest.skip("THOUSAND_WORDS_DATA does not name a folder with flickr8k/, coco/ and scores/")
    return Path(os.environ["THOUSAND_WORDS_DATA"])
