"""The plumbing: errors, writes, checkpoints, devices, downloads and figures."""

import errno
import io
import json
import os
import subprocess
import sys
from email.message import Message
from itertools import pairwise
from pathlib import Path
from unittest.mock import Mock, patch

import matplotlib
import numpy as np
import pytest
import torch
from conftest import QUICK, ROOT, contents
from PIL import Image, ImageColor

from support import devices, figures, files, networks
from support.checkpoints import Checkpoint, step_seed
from support.files import InputError

pytestmark = pytest.mark.usefixtures("quick_resnets")


@pytest.mark.parametrize("script", ["train", "sample", "evaluate"])
@pytest.mark.parametrize("error", [RuntimeError, KeyError])
@pytest.mark.parametrize("edited", ["Transformer.__init__", "Block.forward"])
def test_a_mistake_in_the_model_keeps_its_traceback(cli, tiny_run, photo, edited, error, script):
    inputs = {"sample": ["--image", photo], "evaluate": ["--task", "i2t", "--limit", 1]}
    with patch(f"model.{edited}", side_effect=error("typo")), pytest.raises(error, match="typo"):
        cli(script, *QUICK if script == "train" else ["--run", tiny_run, *inputs[script]])


@pytest.mark.skipif(sys.platform == "win32", reason="Windows reports a closed pipe another way")
def test_a_closed_pipe_ends_a_command_quietly():
    reader, writer = os.pipe()
    os.close(reader)
    script = "from support.files import command; command()(print)('a result')"
    line = [sys.executable, "-E", "-B", "-c", script]  # -E: output is buffered, as by default
    result = subprocess.run(line, cwd=ROOT, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (result.returncode, result.stderr) == (141, b"")


def test_an_error_is_one_line_that_shows_what_a_terminal_would_obey():
    with pytest.raises(SystemExit) as stop, files.command():
        raise InputError("C:\\été 🙂\r\n\x1b\x9b\ud83d")
    assert stop.value.code == r"error: C:\été 🙂\r\n\u001b\u009b\ud83d"


@pytest.mark.parametrize("function", ["os.fsync", "pathlib.Path.replace"])
def test_a_write_that_fails_leaves_the_old_file_whole_and_no_litter(function):
    files.write(Path("weights"), b"old")
    full = patch(function, side_effect=OSError(errno.ENOSPC, "No space left"))
    with full, pytest.raises(InputError, match="weights.*No space"):
        files.write(Path("weights"), b"new")
    assert [file.read_bytes() for file in Path().iterdir()] == [b"old"]


def test_an_output_that_gets_nothing_leaves_the_earlier_file_in_its_place():
    Path("ours").write_text("earlier")
    with pytest.raises(KeyboardInterrupt), files.output(Path("ours")):
        raise KeyboardInterrupt
    assert contents() == {Path("ours"): b"earlier"}


def test_no_two_seeds_or_processes_share_a_step_of_the_papers_schedule(monkeypatch):
    monkeypatch.setattr("support.checkpoints.WORLD_SIZE", 8)
    spans = []
    for rank in range(8):
        monkeypatch.setattr("support.checkpoints.RANK", rank)
        spans += [(step_seed(seed, 1), step_seed(seed, 200_000)) for seed in range(3)]
    assert all(last < first for (_, last), (first, _) in pairwise(sorted(spans)))


def test_a_checkpoint_restores_its_step_and_the_weights_that_a_kill_kept_from_being_written():
    saved, restored = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
    Checkpoint(Path(), "net", {"net": saved}).save(3)
    whole = contents()
    Path("net.safetensors").unlink()
    assert list(Checkpoint(Path(), "net", {"net": restored}).steps_until(5)) == [4, 5]
    assert restored.weight.equal(saved.weight) and contents().keys() == whole.keys()


@pytest.mark.parametrize(
    ("version", "has_cuda", "chosen"),
    [("2.9.1", False, "cpu"), ("2.13.0", False, "mps"), ("2.13.0", True, "cuda")],
)
def test_the_default_is_cuda_and_from_torch_2_13_apples_gpu(version, has_cuda, chosen):
    with (
        patch("torch.empty", lambda _, device: Mock(device=device)),
        patch("torch.__version__", torch.torch_version.TorchVersion(version)),
        patch("torch.cuda.is_available", return_value=has_cuda),
        patch("torch.backends.mps.is_available", return_value=True),
    ):
        assert devices.choose_device() == chosen


@pytest.mark.parametrize(("has_nccl", "backend"), [(True, "nccl"), (False, "gloo")])
def test_each_process_takes_its_own_gpu(monkeypatch, has_nccl, backend):
    group = Mock(is_nccl_available=lambda: has_nccl)
    monkeypatch.setenv("LOCAL_RANK", "1")
    second_of_two = patch.multiple(devices, dist=group, WORLD_SIZE=2, choose_device=torch.device)
    with second_of_two, patch("torch.cuda.set_device"), devices.process_group("cuda") as device:
        assert (str(device), *group.init_process_group.call_args.args) == ("cuda:1", backend)


@pytest.fixture
def offline(tmp_path, monkeypatch):
    """Empty caches, and no network."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    connect = Mock(side_effect=AssertionError("the network was asked"))
    monkeypatch.setattr("socket.getaddrinfo", connect)
    monkeypatch.setattr("socket.socket.connect", connect)
    return connect


def test_a_cached_model_is_opened_with_no_network_and_named_if_damaged(offline):
    repository = Path("hub/models--timm--resnet18.a1_in1k")
    snapshot = repository / "snapshots/491b427b45c94c7fb0e78b5474cc919aff584bbf"
    files.write(snapshot / "model.safetensors", b"cut sho")
    with pytest.raises(InputError, match="model.safetensors: damaged"):
        networks.faster_rcnn_body("resnet18", "imagenet")
    assert not offline.called


def test_a_failed_download_is_named_and_the_run_can_go_on_without_it(cli, offline, no_report):
    with patch("huggingface_hub.hf_hub_download", side_effect=ConnectionError("no\nroute")):
        cli("train", *QUICK[1:], fails="timm/resnet18")
    cli("train", "--resume", "--random-weights")
    assert cli("sample", "--run", "runs/scenes", "--image", "cache/scenes/0.png").out


def test_a_cut_download_is_not_kept_and_prints_no_result(offline, capsys):
    response = io.BytesIO(b"cut sho")
    response.info = Message
    with patch("torch.hub.urlopen", return_value=response), pytest.raises(InputError, match="hash"):
        networks.faster_rcnn_body("resnet18", "coco")
    assert not contents("torch") and capsys.readouterr().out == ""


@pytest.mark.parametrize("held", [Path("an object"), [torch.zeros(1)]], ids=["pickle", "list"])
def test_a_file_that_holds_no_weights_is_refused(held):
    torch.save(held, "own.pth")
    with pytest.raises(InputError, match="own.pth: not a file of weights"):
        networks.faster_rcnn_body("resnet18", "own.pth")


def test_a_picture_too_wide_for_its_format_is_refused():
    with pytest.raises(InputError, match="x.webp: .*png"):
        figures.save(Image.new("RGB", (16_384, 1)), Path("x.webp"))
    assert os.listdir() == []


def test_a_sheet_fits_pictures_to_160_pixels_and_lines_up_its_columns():
    def box_of(colour):
        found = (np.array(sheet) == ImageColor.getrgb(colour)).all(axis=2)
        return Image.fromarray(found).getbbox()

    sizes = {"red": (640, 320), "blue": (64, 64), "lime": (10, 20), "yellow": (64, 64)}
    a, b, c, d = (Image.new("RGB", size, colour) for colour, size in sizes.items())
    sheet = figures.sheet([[a, ["$5 or $6^"], b], [c, ["a long caption " * 9] * 5, d]], "abc")
    red, blue, lime, yellow = map(box_of, sizes)
    shown = [(right - left, bottom - top) for left, top, right, bottom in (red, blue, lime)]
    assert shown == [(160, 80), (160, 160), (80, 160)]
    assert red[0] == lime[0] and blue[0] == yellow[0] and blue[3] < yellow[1]


def test_text_is_drawn_in_the_users_font(monkeypatch):
    usual = figures.sheet([[["a dog"]]], [""])
    serif = Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSerif.ttf")
    monkeypatch.setenv("THOUSAND_WORDS_FONT", str(serif))
    assert figures.sheet([[["a dog"]]], [""]) != usual


def test_each_loss_has_a_panel_that_shows_whether_it_falls_or_rises():
    log = [{"step": 0, "caption": 9, "paint": 1}, {"step": 10, "caption": 1, "paint": 9}]
    Path("transformer.log.jsonl").write_text("\n".join(map(json.dumps, log)))
    chart = np.array(figures.curves({"run": [Path()]})).astype(int)[40:]  # under its legend
    is_blue = chart[..., 2] - chart[..., 0] > 50
    slopes = [np.corrcoef(half.nonzero())[0, 1] for half in np.hsplit(is_blue, 2)]
    assert slopes == pytest.approx([1, -1], abs=0.01)  # rows count downwards
