"""What every command shares: notes on standard error, one-line errors, and the argument parser.

A script decorates its `main` with `@command()`, and raises InputError for what the user can mend.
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
from pathlib import Path
from typing import Any, NoReturn

RANK = int(os.environ.get("RANK", 0))  # torchrun sets these; only rank 0 speaks and writes
WORLD_SIZE = int(os.environ.get("WORLD_SIZE", 1))

_LONGEST_CAUSE = 100  # characters of a library's message, which can run to pages
_INTERRUPTED = 130  # the exit statuses by which a shell reports Ctrl-C and a closed pipe
_PIPE_CLOSED = 141

# What a terminal would obey, and halves of characters. A file name's bytes that are not UTF-8 are
# such halves too: those from \udca0 on are no controls, and are printed as they came.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udc9f\udd00-\udfff]")

# Torch reports what the machine lacks in plain errors, which only their words tell from our bugs.
_MACHINE_FAILURES = {
    r"\b(BackendCompilerFailed|InductorError|TritonMissing|GPUTooOldForTriton)\b": (
        "torch could not compile ({cause}); leave out --compile"
    ),
    r"\b(AcceleratorError|OutOfMemoryError|CUDA|cuDNN|HIP|MPS)\b": (
        "the GPU failed ({cause}); try --device cpu"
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


def command_line(script: str, *arguments: object) -> str:
    """A command for the user to paste, in the way that they run ours: installed, or by file."""
    is_installed = Path(sys.argv[0]).name.startswith("thousand-words")
    program = [f"thousand-words-{script}"] if is_installed else ["python", f"{script}.py"]
    return shlex.join([*program, *map(str, arguments)])


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


class Parser(argparse.ArgumentParser):
    """An argument parser that has --device, and whose errors are one line."""

    def __init__(self, description: str | None) -> None:
        super().__init__(
            description=description, formatter_class=argparse.RawDescriptionHelpFormatter
        )
        self.add_argument("--device", help="cpu, cuda or mps (default: the best one here)")

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see --help)")


def note_unread(args: Any, *names: str) -> None:
    """A command tells which flags it will not read. Each that was given gets a note."""
    for name in names:
        value = getattr(args, name)
        if value is not None and value is not False:
            note(f"{flag_of(name)} has no effect here")


def number(kind: type, low: float = 0, high: float = math.inf) -> Callable[[str], float]:
    """An argparse type for a finite number from `low` to `high`."""

    def parse(text: str) -> float:
        value = kind(text)
        if not low <= value <= high or value == math.inf:
            raise argparse.ArgumentTypeError(f"{text} is out of range ({low} to {high})")
        return value

    parse.__name__ = kind.__name__  # argparse quotes it: "invalid int value"
    return parse
