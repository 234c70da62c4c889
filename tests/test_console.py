import json
import os
import shlex
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

import console
from console import InputError, choose_device, command, note, printable


@pytest.mark.skipif(sys.platform == "win32", reason="Windows reports a closed pipe another way")
def test_a_closed_pipe_ends_a_command_quietly():
    reader, writer = os.pipe()
    os.close(reader)
    script = "import console; console.command()(print)('a result')"
    result = subprocess.run(
        [sys.executable, "-E", "-c", script],  # -E: output is buffered, whatever the environment
        cwd=Path(console.__file__).parent,
        stdout=writer,
        stderr=subprocess.PIPE,
    )
    os.close(writer)
    assert (result.returncode, result.stderr) == (141, b"")


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("Tried to allocate 2.00 GiB"),
        RuntimeError("CUDA error: no kernel image is available\nFor debugging consider ..."),
        RuntimeError("cuDNN error: CUDNN_STATUS_NOT_INITIALIZED"),
        RuntimeError("MPS backend out of memory (MPS allocated: 9 GB)"),
        NotImplementedError("The operator 'aten::x' is not implemented for the MPS device."),
    ],
)
def test_a_gpu_that_fails_midway_ends_in_one_line_with_a_way_out(error):
    with pytest.raises(SystemExit) as stop, command():
        raise error
    assert stop.value.code.endswith("--device cpu") and "\n" not in stop.value.code
    assert str(error)[:10] in stop.value.code


def test_a_bug_keeps_its_traceback():
    with pytest.raises(RuntimeError, match="same device"), command():
        raise RuntimeError("Expected all tensors to be on the same device, found cuda:0 and cpu")


def test_a_gpu_that_allocates_but_cannot_compute_is_refused_at_once(monkeypatch):
    tensor = torch.zeros(2, 2)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "zeros", lambda *_, **__: tensor)
    monkeypatch.setattr(torch.Tensor, "__matmul__", Mock(side_effect=RuntimeError("no kernel")))
    with pytest.raises(InputError, match="cuda cannot be used.*no kernel.*--device cpu"):
        choose_device()


@pytest.mark.parametrize(
    ("version", "asked", "chosen"),
    [
        ("2.9.1", None, "cpu"),
        ("2.12.1", None, "cpu"),
        ("2.13.0", None, "mps"),
        ("3.0.0+cpu", None, "mps"),
        ("2.9.1", "mps", "mps"),
    ],
)
def test_apples_gpu_is_the_default_only_from_torch_2_13(monkeypatch, version, asked, chosen):
    zeros = Mock(return_value=torch.zeros(2, 2))
    monkeypatch.setattr(torch, "zeros", zeros)
    monkeypatch.setattr(torch, "__version__", version)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    choose_device(asked)
    assert zeros.call_args.kwargs["device"] == chosen


def test_a_posix_shell_reads_a_printed_command_back_word_for_word(monkeypatch):
    monkeypatch.setattr(sys, "platform", "linux")
    words = ["python", "--text", "a man's $5 hat", "", "my photos/a&b.png"]
    assert shlex.split(console.shell_line(words)) == words


@pytest.mark.parametrize(
    ("word", "quoted"),
    [
        (r"C:\runs\my-run", r"C:\runs\my-run"),
        ("a man's hat", '"a man\'s hat"'),
        ("a&b.png", '"a&b.png"'),  # bare, cmd would run b.png
        ("a,b", '"a,b"'),  # bare, PowerShell would make a list
        ('a "big" dog', '"a ""big"" dog"'),
        ("my photos\\", '"my photos\\\\"'),
        ("", '""'),
    ],
)
def test_on_windows_a_printed_command_has_only_double_quotes(monkeypatch, word, quoted):
    monkeypatch.setattr(sys, "platform", "win32")
    assert console.shell_line(["python", word]) == f"python {quoted}"


@pytest.mark.parametrize(
    "allocate",
    [
        lambda: torch.empty(10**17),
        lambda: torch.empty(10**12, 10**12),
        lambda: torch.empty(10**30),
        lambda: bytearray(10**18),
    ],
)
def test_running_out_of_memory_ends_in_one_line(allocate):
    with pytest.raises(SystemExit, match=r"^error: out of memory; ask for a smaller.*$"):
        command()(allocate)()


def test_compiling_without_a_compiler_ends_in_one_line(tmp_path):
    script = "import console, torch; console.command()(torch.compile(torch.sin))(torch.ones(3))"
    result = subprocess.run(
        [sys.executable, "-c", script],
        cwd=Path(console.__file__).parent,
        env=os.environ | {"CXX": "no-such-compiler", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert result.stderr.endswith("; leave out --compile\n")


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
