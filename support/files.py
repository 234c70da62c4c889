"""Files and errors: writes that lose nothing, and bad input that ends in one line."""

import filecmp
import hashlib
import io
import itertools
import json
import os
import re
import sys
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import BinaryIO

import torch

RANK = int(os.environ.get("RANK", 0))  # torchrun sets it. Only process 0 speaks, and saves the run


class InputError(Exception):
    """Something that the user can mend. The message names the file or flag, and the cause."""


def printable(text: object) -> str:
    """Text on one line, which cannot steer a terminal. The escapes are JSON's."""
    controls = r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udc9f\udd00-\udfff]"
    return re.sub(controls, lambda found: json.dumps(found[0]).strip('"'), str(text))


def note(message: str) -> None:
    """Tell the user something. Standard output is kept for results."""
    if RANK == 0:
        print(printable(message), file=sys.stderr)


note_once = cache(note)


@contextmanager
def command() -> Iterator[None]:
    """Decorates a `main`. Bad input ends in one line, and any other error keeps its traceback."""
    os.environ.pop("MPLBACKEND", None)  # a notebook exports one that only its own Python has
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="surrogateescape")
    try:
        yield
        sys.stdout.flush()
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except KeyboardInterrupt:
        sys.exit(130)
    except (InputError, OSError) as error:
        sys.exit(f"error: {printable(error)}")
    except torch.OutOfMemoryError:
        advice = "to train, add --resume with a smaller --batch-size or --gan-batch-size"
        sys.exit(f"error: the GPU is out of memory; {advice}")


def digest(content: bytes) -> str:
    """96 bits, too many for two files to share by chance."""
    return hashlib.sha256(content).hexdigest()[:24]


def write(path: Path, content: bytes) -> None:
    """For a run's files and the cache: in one move, so that a kill leaves the old file whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with open(partial, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise InputError(f"{path}: could not be written ({error.strerror})") from None
    finally:
        partial.unlink(missing_ok=True)


def back_up(path: Path) -> Path:
    """Rename a file that holds something to NAME.~1~, NAME.~2~ and so on, as `cp --backup` does."""
    names = (Path(f"{path}.~{number}~") for number in itertools.count(1))
    backup = next(name for name in names if not os.path.lexists(name))
    if path.is_file() and path.stat().st_size:
        path.rename(backup)
    return backup


@contextmanager
def output(path: Path) -> Iterator[BinaryIO]:
    """For --out, to which no file is lost."""
    path.parent.mkdir(parents=True, exist_ok=True)
    backup = back_up(path)
    try:
        with open(path, "wb") as file:
            yield file
    finally:
        if backup.exists() and path.stat().st_size and not filecmp.cmp(path, backup, False):
            note(f"the earlier {path} is now {backup}")
        elif backup.exists():  # nothing new was written
            backup.replace(path)


def refuse_inputs(outputs: Iterable[Path], inputs: Iterable[str | Path]) -> None:
    read = [path for path in inputs if os.path.exists(path)]
    for path in filter(Path.exists, map(Path.resolve, outputs)):
        if any(map(path.samefile, read)):
            raise InputError(f"{path}: --out would replace an input; name another")


def json_line(record: dict) -> bytes:
    """A byte of a file's name that is not UTF-8 becomes an escape."""
    return json.dumps(record, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"
