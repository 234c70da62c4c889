"""What every command shares: notes on standard error, one-line errors, and the choice of device."""

import argparse
import io
import math
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn

import torch

RANK = int(os.environ.get("RANK", 0))  # torchrun sets these; only rank 0 speaks and writes
WORLD_SIZE = int(os.environ.get("WORLD_SIZE", 1))


class InputError(Exception):
    """Something the user can mend. The message names the file or flag, and the cause."""


@contextmanager
def failing_as(message: str) -> Iterator[None]:
    """For foreign files and networks, which can fail in any way. The cause takes the place of `{cause}`."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:100]
        raise InputError(message.replace("{cause}", cause)) from error


def note(message: str) -> None:
    if RANK == 0:
        print(message, file=sys.stderr)


@contextmanager
def command() -> Iterator[None]:
    """Decorates a `main`: text is UTF-8, and bad input ends in one line instead of a traceback."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="surrogateescape")
    try:
        yield
    except (InputError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


class Parser(argparse.ArgumentParser):
    def __init__(self, description: str | None) -> None:
        super().__init__(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
        self.add_argument("--device", help="cpu, cuda or mps (default: the best one here)")

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see --help)")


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
    name = name or ("cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu")
    with failing_as(f"--device {name} cannot be used ({{cause}})"):
        return torch.zeros(1, device=name).device
