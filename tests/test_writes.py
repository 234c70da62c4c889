"""Writes leave whole files and no litter."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

from console import InputError
from files import write, write_image
from files.writes import MACHINE


@pytest.fixture
def dead_process():
    with subprocess.Popen([sys.executable, "-S", "-c", ""]) as process:
        return process.pid


def leave_partial(process, machine=MACHINE):
    partial = Path(f".weights.{process}@{machine}.partial")
    partial.write_bytes(b"half")
    return partial


@pytest.mark.parametrize(("durable", "waits"), [(True, 1), (False, 0)])
def test_only_a_durable_write_waits_for_the_disk(durable, waits, monkeypatch):
    calls = []
    monkeypatch.setattr("os.fsync", calls.append)
    write(Path("file"), b"new", durable=durable)
    assert len(calls) == waits
    assert [file.read_bytes() for file in Path().iterdir()] == [b"new"]


@pytest.mark.skipif(os.name != "posix", reason="Windows goes by a partial file's age alone")
def test_a_write_clears_what_an_interrupted_one_left(dead_process, monkeypatch):
    with monkeypatch.context() as killed:
        killed.setattr("os.getpid", lambda: dead_process)
        killed.setattr(Path, "replace", lambda *_: None)
        killed.setattr(Path, "unlink", lambda *_: None)
        write(Path("before/weights"), b"half")
    Path("before").rename("run")  # a folder that this process has not cleared yet
    assert len(os.listdir("run")) == 1
    write(Path("run/config"), b"")
    assert os.listdir("run") == ["config"]


def test_partial_files_that_may_be_in_use_stay(dead_process):
    others = Path(".notes.old.partial")
    others.touch()
    os.utime(others, (0, 0))
    partials = [leave_partial(os.getppid()), leave_partial(dead_process, "elsewhere"), others]
    write(Path("config"), b"")
    assert all(partial.exists() for partial in partials)


def test_an_old_partial_file_goes_whoever_wrote_it():
    os.utime(leave_partial(os.getppid(), "elsewhere"), (0, 0))
    write(Path("config"), b"")
    assert os.listdir() == ["config"]


def test_a_folder_is_listed_once_however_many_files_are_written(monkeypatch):
    listed = []
    monkeypatch.setattr(Path, "glob", lambda folder, _: listed.append(folder.name) or [])
    for number in range(3):
        write(Path(f"cache/{number}"), b"")
    assert listed == ["cache"]


@pytest.mark.parametrize(("name", "widest"), [("x.webp", 16_383), ("x.jpg", 65_500)])
def test_a_picture_too_wide_for_its_format_is_refused(name, widest):
    with pytest.raises(InputError, match=f"{name}: .*{widest} a side at most; save it as .png"):
        write_image(Path(name), Image.new("RGB", (widest + 1, 1)))
    assert os.listdir() == []
    write_image(Path(name), Image.new("RGB", (widest, 1)))
    with Image.open(name) as saved:
        assert saved.width == widest


@pytest.mark.parametrize("name", ["x.txt", "x.psd", "x.xbm"])
def test_a_format_that_cannot_hold_the_picture_is_refused(name):
    with pytest.raises(InputError, match=rf"{name}: .*\.png"):
        write_image(Path(name), Image.new("RGB", (1, 1)))
