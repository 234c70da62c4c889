"""The plumbing: errors and notes, devices, writes, downloads and figures."""

import errno
import hashlib
import io
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from email.message import Message
from pathlib import Path
from unittest.mock import Mock, patch

import matplotlib
import numpy as np
import pytest
import torch
import torchvision
from conftest import QUICK, ROOT
from PIL import Image, ImageColor

from extras.siglip import SigLIP
from features import Backbone
from support import devices, figures, reports
from support.bert import load_bert
from support.console import InputError, command, command_line, note, printable
from support.distance_networks import FeatureExtractor
from support.downloads import COMMITS, hub_file
from support.writes import save, write

pytestmark = pytest.mark.usefixtures("quick_resnets")
CPU = torch.device("cpu")


# The console


def raising(error):
    return Mock(side_effect=error)


def compile_without_a_compiler():
    from torch._dynamo.exc import BackendCompilerFailed  # a slow import

    cause = RuntimeError("No working C++ compiler found")
    raise BackendCompilerFailed.__new__(BackendCompilerFailed, cause)


@pytest.mark.parametrize(
    ("work", "advice"),
    [
        (raising(torch.OutOfMemoryError("Tried to allocate 2.00 GiB")), "2.00 GiB.*--device cpu"),
        (raising(RuntimeError("CUDA error: no kernel image\nFor debugging ...")), "--device cpu"),
        (raising(RuntimeError("cuDNN error: CUDNN_STATUS_NOT_INITIALIZED")), "--device cpu"),
        (raising(RuntimeError("MPS backend out of memory (MPS allocated: 9 GB)")), "--device cpu"),
        (raising(NotImplementedError("'x' is not implemented for the MPS device")), "--device cpu"),
        (lambda: torch.empty(10**17), "out of memory; ask for a smaller.*"),
        (lambda: torch.empty(10**12, 10**12), "out of memory.*"),
        (lambda: torch.empty(10**30), "out of memory.*"),
        (lambda: bytearray(10**18), "out of memory.*"),
        (compile_without_a_compiler, "; leave out --compile"),
    ],
)
def test_what_the_machine_lacks_ends_in_one_line_with_a_way_out(work, advice):
    with pytest.raises(SystemExit) as stop, command():
        work()
    assert re.fullmatch(f"error: .*{advice}", stop.value.code)


def test_a_bug_keeps_its_traceback():
    with pytest.raises(RuntimeError, match="same device"), command():
        raise RuntimeError("Expected all tensors to be on the same device, found cuda:0 and cpu")


@pytest.mark.skipif(sys.platform == "win32", reason="Windows reports a closed pipe another way")
def test_a_closed_pipe_ends_a_command_quietly():
    reader, writer = os.pipe()
    os.close(reader)
    script = "from support.console import command; command()(print)('a result')"
    line = [sys.executable, "-E", "-B", "-c", script]  # -E: output is buffered, as by default
    result = subprocess.run(line, cwd=ROOT, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (result.returncode, result.stderr) == (141, b"")


@pytest.mark.parametrize(
    ("program", "start"),
    [
        ("train.py", ["python", "sample.py"]),
        ("bin/thousand-words-train", ["thousand-words-sample"]),
    ],
)
def test_a_shell_reads_a_printed_command_back_word_for_word(monkeypatch, program, start):
    monkeypatch.setattr(sys, "argv", [program])
    words = ["--text", "a man's $5 hat", "", "my photos/a&b.png"]
    assert shlex.split(command_line("sample", *words)) == start + words


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("\x1b]0;title\x07a.jpg", r"\u001b]0;title\u0007a.jpg"),
        ("a\r\nb\x7f\x9b2J", r"a\r\nb\u007f\u009b2J"),
        ("\udc9b2J and half an emoji \ud83d", r"\udc9b2J and half an emoji \ud83d"),
        ("C:\\été 🙂 می\u200cرود", "C:\\été 🙂 می\u200cرود"),
    ],
    ids=["title", "controls", "halves", "plain"],
)
def test_notes_and_errors_show_what_a_terminal_would_obey(text, shown, capsys):
    note(text)
    assert capsys.readouterr().err == f"{shown}\n"
    with pytest.raises(SystemExit) as stop, command():
        raise InputError(text)
    assert stop.value.code == f"error: {shown}"
    assert json.loads(printable(json.dumps(text, ensure_ascii=False))) == text


@pytest.mark.skipif(sys.platform == "win32", reason="Windows allows no such name")
@pytest.mark.filterwarnings("error")
def test_no_name_in_a_report_or_a_table_steers_the_terminal(cli):
    name = "run\x1b[2J狗"
    report = cli("train", *QUICK, "--limit", 2, "--out", name)
    table = cli("evaluate", "--run", name, name, "--split", "train", "--out", "shown")
    for printed in (report.out, table.out, table.err):
        assert "run\\u001b[2J" in printed and "\x1b" not in printed


@pytest.mark.parametrize(
    ("asked", "unread"),
    [
        ("--image photo.png", "guidance seed size"),
        ("--image photo.png --temperature 1", "guidance size"),
        ("--image photo.png --text 'a [MASK]'", "guidance n seed size"),
        ("--image photo.png --out x.png", "size"),
        ("--image photo.png photo.png --out x.png", "guidance seed size"),
        ("--text circle --out x.png --diversity 1", "diversity json order"),
        ("--text-file c.jsonl --out x --trace", "json n order trace"),
        ("--edit photo.png --box 0 0 1 1 --text circle --out x.png", "json order"),
        ("--edit photo.png --out x.png --plain", "guidance json n order plain steps"),
    ],
)
def test_a_flag_that_is_noted_as_unread_changes_nothing(cli, tiny_run, photo, asked, unread):
    def outcome(line):
        result = cli("sample", "--run", tiny_run, *shlex.split(line))
        pictures = {path: path.read_bytes() for path in Path().rglob("*.png")}
        return sorted(re.findall(r"--(\w+) has no effect", result.err)), result.out, pictures

    Path("c.jsonl").write_text(json.dumps({"image": "a.jpg", "captions": ["a circle"]}))
    line = f"{asked} --n 2 --size 40 --json --steps 3 --order left --seed 1 --guidance 3"
    noted, *results = outcome(line)
    assert noted == unread.split()
    without = re.sub(rf" --({'|'.join(noted)})\b( [^-]\S*)?", "", line)
    assert outcome(without) == ([], *results)


# Devices


@pytest.mark.parametrize(
    ("version", "has_cuda", "asked", "chosen"),
    [
        ("2.9.1", False, None, "cpu"),
        ("2.12.1", False, None, "cpu"),
        ("2.13.0", False, None, "mps"),
        ("3.0.0+cpu", False, None, "mps"),
        ("2.9.1", False, "mps", "mps"),
        ("2.13.0", True, None, "cuda"),
    ],
)
def test_the_default_is_cuda_and_from_torch_2_13_apples_gpu(version, has_cuda, asked, chosen):
    with (
        patch("torch.empty", lambda _, device: Mock(device=device)),
        patch("torch.__version__", torch.torch_version.TorchVersion(version)),
        patch("torch.cuda.is_available", return_value=has_cuda),
        patch("torch.backends.mps.is_available", return_value=True),
    ):
        assert devices.choose_device(asked) == chosen


@pytest.mark.parametrize(
    ("name", "has_nccl", "device", "backend"),
    [
        ("cuda", True, "cuda:1", "nccl"),
        ("cuda", False, "cuda:1", "gloo"),
        ("cpu", 1, "cpu", "gloo"),
    ],
)
def test_each_process_takes_its_own_gpu(monkeypatch, name, has_nccl, device, backend):
    group = Mock(is_nccl_available=lambda: has_nccl)
    monkeypatch.setattr(devices, "dist", group)
    monkeypatch.setattr(devices, "WORLD_SIZE", 2)
    monkeypatch.setattr(devices, "choose_device", torch.device)
    monkeypatch.setattr("torch.cuda.set_device", Mock())
    monkeypatch.setenv("LOCAL_RANK", "1")
    with devices.process_group(name) as chosen:
        assert (str(chosen), *group.init_process_group.call_args.args) == (device, backend)
    with pytest.raises(InputError, match="process on one GPU"), devices.process_group("cuda:0"):
        pass


# Writes


@pytest.mark.parametrize(("durable", "waits"), [(True, 1), (False, 0)])
def test_only_a_durable_write_waits_for_the_disk(durable, waits):
    with patch("os.fsync") as fsync:
        write(Path("file"), b"new", durable=durable)
    assert fsync.call_count == waits
    assert [file.read_bytes() for file in Path().iterdir()] == [b"new"]


@pytest.mark.parametrize(
    ("function", "error"),
    [
        ("os.fsync", OSError(errno.ENOSPC, "No space left on device")),
        ("os.replace", PermissionError(errno.EACCES, "Access is denied")),
    ],
)
def test_a_write_that_fails_leaves_the_old_file_whole_and_no_litter(function, error):
    write(Path("weights"), b"old")
    failure = pytest.raises(InputError, match=f"weights.*{error.strerror}")
    with patch(function, raising(error)), patch("time.sleep"), failure:
        write(Path("weights"), b"new")
    assert [file.read_bytes() for file in Path().iterdir()] == [b"old"]


def test_training_outlasts_a_virus_scanner_that_holds_each_file_for_five_seconds(cli, no_report):
    waited = []

    def replace(source, target, real=os.replace):
        if sum(waited) < 5:
            raise PermissionError(errno.EACCES, "Access is denied")
        waited.clear()
        real(source, target)

    with patch("os.replace", replace), patch("time.sleep", waited.append):
        cli("train", *QUICK)
    assert cli("sample", "--run", "runs/scenes", "--image", "cache/scenes/0.png").out


def test_files_are_told_apart_where_every_inode_is_zero(cli, no_report, own_photos, monkeypatch):
    Path("mine/deeper").mkdir()
    Path("mine/3.jpg").rename("mine/deeper/3.jpg")

    def without_inode(real):
        def stat(*args, **keywords):
            kind, (values, others) = real(*args, **keywords).__reduce__()
            return kind((values[0], 0, *values[2:]), others)

        return stat

    for name in ("stat", "lstat", "fstat"):
        monkeypatch.setattr(os, name, without_inode(getattr(os, name)))
    assert os.path.samefile("mine/0.jpg", "mine/1.jpg")
    cli("train", *QUICK, "--data", own_photos, "--limit", 0)
    assert len(json.loads(Path("runs/mine/dataset.json").read_text())) == 20
    for _ in range(2):
        cli("sample", "--run", "runs/mine", "--image", own_photos, "--n", 1, "--out", "ours.jsonl")
    assert len(Path("ours.jsonl").read_text().splitlines()) == 20


def test_a_file_is_replaced_only_if_it_is_empty_or_as_we_left_it():
    path = Path("ours.jsonl")
    path.touch()
    for caption in ("a cat", "a dgo"):
        save(path, [{"caption": caption}])
    shutil.copy(path, "kept.jsonl")
    path.write_text(path.read_text().replace("dgo", "dog"))
    for theirs in (path, Path("kept.jsonl"), "new/.." / path):
        with pytest.raises(InputError, match="not as we left it"):
            save(theirs, [])
    assert json.loads(path.read_text()) == {"caption": "a dog"}


@pytest.mark.parametrize(("name", "widest"), [("x.webp", 16_383), ("x.jpg", 65_500)])
def test_a_picture_too_wide_for_its_format_is_refused(name, widest):
    with pytest.raises(InputError, match=f"{name}: .*{widest} a side at most; save it as .png"):
        save(Path(name), Image.new("RGB", (widest + 1, 1)))
    assert os.listdir() == []
    save(Path(name), Image.new("RGB", (widest, 1)))
    with Image.open(name) as saved:
        assert saved.width == widest


@pytest.mark.parametrize("name", ["x.txt", "x.psd", "x.xbm"])
def test_a_format_that_cannot_hold_the_picture_is_refused(name):
    with pytest.raises(InputError, match=rf"{name}: .*\.png"):
        save(Path(name), Image.new("RGB", (1, 1)))


# Downloads

ON_THE_HUB = {
    "timm/resnet18.a1_in1k": lambda: Backbone("resnet18", "imagenet"),
    "timm/resnet50.a1_in1k": lambda: Backbone("resnet50", "imagenet"),
    "google/siglip-base-patch16-224": lambda: SigLIP("imagenet", CPU, ""),
    "sentence-transformers/all-MiniLM-L6-v2": lambda: load_bert("minilm"),
    "google-bert/bert-base-uncased": lambda: load_bert("bert-base"),
}
ON_TORCH_HUB = {
    "coco": lambda: Backbone("resnet50", "coco"),
    "inception": lambda: FeatureExtractor("inception", CPU, 9999),
}


@pytest.fixture
def connections(tmp_path, monkeypatch):
    """Empty caches, and no network."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    connect = raising(AssertionError("the network was asked"))
    monkeypatch.setattr("socket.getaddrinfo", connect)
    monkeypatch.setattr("socket.socket.connect", connect)
    return connect


def serve(monkeypatch, content):
    response = io.BytesIO(content)
    response.info = Message
    monkeypatch.setattr("torch.hub.urlopen", lambda *_, **__: response)


@pytest.mark.parametrize("repository", ON_THE_HUB)
def test_a_cached_model_is_opened_with_no_network_and_named_if_damaged(repository, connections):
    snapshots = Path("hub", "models--" + repository.replace("/", "--"), "snapshots")
    file = (snapshots / COMMITS[repository] / "model.safetensors").resolve()
    write(file, b"cut sho")
    write(file.with_name("vocab.txt"), b"a")
    with pytest.raises(InputError, match=f"{re.escape(str(file))}: damaged.*delete it"):
        ON_THE_HUB[repository]()
    assert not connections.called


def test_a_failed_download_names_a_way_that_needs_none(cli, photo, monkeypatch):
    monkeypatch.setattr("huggingface_hub.hf_hub_download", raising(ConnectionError))
    with pytest.raises(InputError, match="download model.safetensors of timm/.*--random-weights"):
        hub_file("timm/resnet18.a1_in1k", "model.safetensors")
    cli("sample", "--image", photo, fails="--run pretrained/resnet")


@pytest.mark.parametrize("name", ON_TORCH_HUB)
def test_a_cut_download_is_not_kept_and_prints_no_result(name, connections, monkeypatch, capsys):
    serve(monkeypatch, b"cut sho")
    with pytest.raises(InputError, match="could not download.*invalid hash"):
        ON_TORCH_HUB[name]()
    assert not list(Path("torch").rglob("*.pth*"))
    assert capsys.readouterr().out == ""


def test_a_download_that_was_damaged_later_is_named(connections, monkeypatch):
    name = f"x-{hashlib.sha256(b'no weights').hexdigest()[:8]}.pth"
    monkeypatch.setattr("support.distance_networks._INCEPTION", f"https://example.invalid/{name}")
    serve(monkeypatch, b"no weights")
    for cause in ("could not download", f"{name}: damaged.*delete it"):
        with pytest.raises(InputError, match=cause):
            ON_TORCH_HUB["inception"]()


def test_a_users_detector_with_a_dead_channel_is_not_run_at_epsilon_zero():
    state = torchvision.models.resnet18().state_dict()
    state["bn1.running_var"][0] = 0
    body = {f"backbone.body.{key}": x for key, x in state.items() if not key.startswith("fc.")}
    torch.save(body, "detector.pth")
    assert Backbone("resnet18", "detector.pth")(torch.rand(1, 3, 64, 64))[-1].isfinite().all()


# Figures


def box_of(colour, image):
    """Left, top, right and bottom of the pixels of one colour."""
    found = (np.array(image) == ImageColor.getrgb(colour)).all(axis=2)
    return Image.fromarray(found).getbbox()


def square(colour, width=64, height=64):
    return Image.new("RGB", (width, height), colour)


@pytest.fixture
def font(monkeypatch):
    """Choose the font as a new process would, in which nothing has been said of it."""

    def choose(path):
        monkeypatch.setenv("THOUSAND_WORDS_FONT", str(path))
        for cached in (figures._font, figures._can_draw, figures._note_missing_font):
            cached.cache_clear()

    choose("")
    yield choose
    choose("")


def test_a_sheet_fits_pictures_to_160_pixels_and_lines_up_its_columns():
    rows = [
        [square("red", 640, 320), ["a dog"], square("blue")],
        [square("lime", 10, 20), ["a much longer caption than that"] * 5, square("yellow")],
        [square("cyan", 5000, 1), []],
    ]
    sheet = figures.sheet(rows, ["photo", "captions", "painting"])
    red, blue, lime, yellow = (box_of(c, sheet) for c in ("red", "blue", "lime", "yellow"))
    sizes = [(right - left, bottom - top) for left, top, right, bottom in (red, blue, lime)]
    assert sizes == [(160, 80), (160, 160), (80, 160)]
    assert red[0] == lime[0] == box_of("cyan", sheet)[0]
    assert blue[0] == yellow[0] and blue[3] < yellow[1]


def test_a_heading_stands_over_its_column():
    sheet = figures.sheet([[square("red"), square("blue")]], ["", "Hill"])
    heading, picture = box_of("black", sheet), box_of("blue", sheet)
    assert heading[3] < picture[1] and abs(heading[0] - picture[0]) < 40


def test_a_title_stands_over_its_picture_and_leaves_it_whole():
    figure = figures.titled("Hill " * 30, square("red", 300, 50))
    left, top, right, bottom = box_of("red", figure)
    assert (right - left, bottom - top) == (300, 50)
    assert box_of("black", figure)[3] <= top


def test_the_papers_figure_runs_from_the_photo_to_the_painting():
    figure = figures.paper_figure(square("red"), ["Hill"], square("blue"))
    assert box_of("red", figure)[2] < box_of("black", figure)[0] < box_of("blue", figure)[0]


@pytest.mark.parametrize("text", ["a wide meadow " * 9, "w" * 90, "一只狗在跑" * 20, "วิ่งที่นี่" * 40])
def test_text_wraps_within_its_width_with_or_without_spaces(text):
    lines = figures.wrap(text, 300, indent="")
    assert len(lines) > 1 and "".join(lines) == text
    assert {line[0] for line in lines} <= set("awm一只狗在跑วงทน")  # no word or mark is cut off
    ink = np.array(figures.draw_lines(lines, 900).convert("L")) < 255
    assert ink[:, 150:300].any() and not ink[:, 302:].any()


def test_characters_that_the_font_lacks_are_noted_once_with_the_way_to_name_another(font, capsys):
    figures.text_box(["1.  A man's T-shirt,\n(red)!", "été, собака"])
    assert capsys.readouterr().err == ""
    figures.text_box(["一只狗", "नीली गेंद"])
    figures.text_box(["在跑"])
    [line] = capsys.readouterr().err.splitlines()
    assert "THOUSAND_WORDS_FONT" in line


def test_the_users_font_comes_first_and_a_file_that_is_no_font_is_named(font):
    usual = figures.text_box(["a dog"])
    font(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSerif.ttf"))
    assert figures.text_box(["a dog"]) != usual
    Path("notes.txt").write_text("nothing")
    font("notes.txt")
    with pytest.raises(InputError, match="notes.txt: not a font"):
        figures.text_box(["a dog"])


def test_each_loss_has_a_panel_in_which_it_falls_from_the_top_left_to_the_bottom_right():
    log = [{"step": 0, "caption": 9, "paint": 1}, {"step": 10, "caption": 1, "paint": 9}]
    Path("transformer.log.jsonl").write_text("\n".join(map(json.dumps, log)))
    chart = np.array(reports.curves([("$5 or $6^", [Path()])])).astype(int)[40:]  # under its legend
    is_blue = chart[..., 2] - chart[..., 0] > 50
    slopes = [np.corrcoef(half.nonzero())[0, 1] for half in np.hsplit(is_blue, 2)]
    assert slopes == pytest.approx([1, -1], abs=0.01)  # rows count downwards
