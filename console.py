"""What every command shares: notes on standard error, one-line errors, and the choice of device.

None of this is the method. A script decorates its `main` with `@command()`, and raises InputError
for whatever the user can mend.
"""

import argparse
import io
import json
import math
import os
import re
import shlex
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch.torch_version import TorchVersion

RANK = int(os.environ.get("RANK", 0))  # torchrun sets these; only rank 0 speaks and writes
WORLD_SIZE = int(os.environ.get("WORLD_SIZE", 1))

_LONGEST_CAUSE = 100  # characters of a library's message, which can run to pages
_INTERRUPTED = 130  # the exit statuses by which a shell reports Ctrl-C and a closed pipe
_PIPE_CLOSED = 141
_FIRST_TORCH_FOR_MPS = "2.13"  # before it, some operations crash or are wrong on Apple's GPU

# What a terminal would obey, and halves of characters. A file name's bytes that are not UTF-8 are
# such halves too: those from \udca0 on are no controls, and are printed as they came.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udc9f\udd00-\udfff]")

_USE_THE_CPU = "try --device cpu"
# Torch reports what the machine lacks in plain errors, which only their words tell from our bugs.
_MACHINE_FAILURES = {
    r"\b(BackendCompilerFailed|InductorError|TritonMissing|GPUTooOldForTriton)\b": (
        "torch could not compile ({cause}); leave out --compile"
    ),
    r"\b(AcceleratorError|OutOfMemoryError|CUDA|cuDNN|HIP|MPS)\b": (
        f"the GPU failed ({{cause}}); {_USE_THE_CPU}"
    ),
    r"MemoryError|CPUAllocator|bad_alloc|size calculation overflowed|Overflow when unpacking": (
        "out of memory; ask for a smaller model, batch or picture"
    ),
}


class InputError(Exception):
    """Something the user can mend. The message names the file or flag, and the cause."""


@contextmanager
def failing_as(message: str) -> Iterator[None]:
    """For foreign files and networks, which can fail in any way. The cause replaces `{cause}`."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(message.replace("{cause}", _cause(error))) from error


def _cause(error: Exception) -> str:
    """An exception as one short line."""
    words = f"{type(error).__name__}: {error}".split()
    return " ".join(words)[:_LONGEST_CAUSE]


def printable(text: str) -> str:
    """Text on one line, which cannot steer a terminal. The escapes are JSON's own."""
    return _UNPRINTABLE.sub(lambda found: json.dumps(found[0]).strip('"'), text)


def note(message: str) -> None:
    """Tell the user something, in one line. Standard output is kept for results."""
    if RANK == 0:
        print(printable(message), file=sys.stderr)


@contextmanager
def command() -> Iterator[None]:
    """Decorates a `main`: text is UTF-8, and bad input ends in one line instead of a traceback."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="surrogateescape")
    try:
        try:
            yield
        finally:
            sys.stdout.flush()  # a closed pipe must show now, while it can still be caught
    except BrokenPipeError:  # as after `| head`, whose reader has all that it wants
        nowhere = os.open(os.devnull, os.O_WRONLY)
        for stream in (sys.stdout, sys.stderr):
            os.dup2(nowhere, stream.fileno())  # or Python fails again when it flushes at exit
        sys.exit(_PIPE_CLOSED)
    except (InputError, OSError) as error:
        _fail(str(error))
    except Exception as error:
        for words, message in _MACHINE_FAILURES.items():
            if re.search(words, f"{type(error).__name__}: {error}"):
                _fail(message.format(cause=_cause(error)))
        raise
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)


def _fail(message: str) -> NoReturn:
    sys.exit(f"error: {printable(message)}")


class Parser(argparse.ArgumentParser):
    """An argument parser that has --device, and whose errors are one line."""

    def __init__(self, description: str | None) -> None:
        super().__init__(
            description=description, formatter_class=argparse.RawDescriptionHelpFormatter
        )
        self.set_defaults(given=frozenset())
        self.register("action", None, _Store)
        self.add_argument("--device", help="cpu, cuda or mps (default: the best one here)")

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see --help)")


class _Store(argparse.Action):
    """Lists in `given` the flags that got a value, and notes one that a later one overrules."""

    def __call__(self, parser: Any, args: Any, value: Any, flag: Any = None) -> None:
        if self.dest in args.given and getattr(args, self.dest) != value:
            note(f"the earlier {flag} has no effect: of several, the last one counts")
        setattr(args, self.dest, value)
        args.given |= {self.dest}


def number(kind: type, low: float = 0, high: float = math.inf) -> Callable[[str], float]:
    """An argparse type for a finite number from `low` to `high`."""

    def parse(text: str) -> float:
        value = kind(text)
        if not low <= value <= high or value == math.inf:
            raise argparse.ArgumentTypeError(f"{text} is out of range ({low} to {high})")
        return value

    parse.__name__ = kind.__name__  # argparse quotes it: "invalid int value"
    return parse


def choose_device(name: str | None = None) -> torch.device:
    """The device asked for, else CUDA, else Apple's GPU, else the CPU."""
    name = name or _best_device()
    with failing_as(f"--device {name} cannot be used ({{cause}}); {_USE_THE_CPU}"):
        # A GPU that this torch was not built for still hands out memory. Only computing shows it.
        x = torch.zeros(2, 2, device=name)
        (x @ x).sum().item()
    return x.device


def _best_device() -> str:
    if torch.cuda.is_available():
        return "cuda"
    mps_is_sound = TorchVersion(torch.__version__) >= _FIRST_TORCH_FOR_MPS
    if mps_is_sound and torch.backends.mps.is_available():
        return "mps"
    return "cpu"


def shell_line(words: list[str]) -> str:
    """A command for the user to paste, quoted for this platform's shell."""
    if sys.platform == "win32":
        return " ".join(map(_windows_word, words))
    return shlex.join(words)


def _windows_word(word: str) -> str:
    """Quote with double quotes, the only kind that both cmd and PowerShell know.

    Inside them cmd still expands %NAME%, and PowerShell $ and `. No escape suits both.
    """
    if re.fullmatch(r"[\w./\\:-]+", word):
        return word
    word = re.sub(r'(\\+)(?="|$)', r"\1\1", word)  # a backslash would escape the quote after it
    return '"' + word.replace('"', '""') + '"'


def has_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def mixed_precision(device: torch.device) -> torch.autocast:
    """bfloat16 where the hardware has it. It has float32's range, so no loss scaling is needed."""
    kind = "cuda" if device.type == "cuda" else "cpu"
    return torch.autocast(kind, torch.bfloat16, enabled=has_bfloat16(device))
