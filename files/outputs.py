"""The one rule for what the commands write for people.

An input or a run is never written. A file that --out names is replaced, unless it holds people's
captions. A file whose name we chose is replaced or removed only if it is as we left it.
"""

import hashlib
import json
import os
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from console import InputError, failing_as
from files.writes import write

_MARKS = ".thousand-words"  # beside the files whose names we chose: a digest of each
_RUN_FILES = ("*.json", "*.safetensors", "*.log.jsonl", "figure.png")
_MODELS_KEYS = {"image", "captions", "confidence"}  # of each line that sample.py writes


def require_safe(inputs: list[Path], named: Path | None, chosen: Sequence[Path] = ()) -> None:
    """Refuse, before the work starts, what may not or cannot be written. All are in one folder."""
    paths = [named, *chosen] if named else chosen
    folder = paths[0].parent
    with failing_as(f"{named or folder}: cannot be written ({{cause}})"):
        read = set(map(_identity, inputs))
        ledger = folder.resolve() / _MARKS
        marks = set(ledger.read_bytes().split()) if ledger.exists() else set()
        for path in paths:
            file = ledger.with_name(path.name)  # "new/../x.png" is x.png, once new/ is made
            if path == named and _identity(file) in read:
                raise InputError(f"{path}: is read, so --out must be another file than that photo")
            if _identity(file) in read or _is_of_a_run(file.resolve()):
                raise InputError(f"{path}: --out would overwrite an input, or a file of a run")
            if path == named and file.suffix.lower() == ".jsonl" and _is_peoples(file):
                raise InputError(f"{path}: holds captions that are not a model's; change --out")
            if path != named and file.exists() and (file.is_dir() or _digest(file) not in marks):
                raise InputError(f"{path}: --out would overwrite a file that is not as we left it")
        folder.mkdir(parents=True, exist_ok=True)
        longest = max((path.name for path in paths), key=lambda name: len(os.fsencode(name)))
        with TemporaryDirectory(dir=folder) as trial:
            write(Path(trial, longest), b"", durable=False)


def mark(path: Path) -> None:
    """Record that we wrote this file, and chose its name."""
    with open(path.with_name(_MARKS), "ab") as ledger:
        ledger.write(_digest(path) + b"\n")


def write_records(path: Path, records: list[dict]) -> None:
    """JSON lines in UTF-8. A byte of a file's name that is not UTF-8 becomes a JSON escape."""
    lines = [json.dumps(record, ensure_ascii=False) + "\n" for record in records]
    write(path, "".join(lines).encode(errors="backslashreplace"))


def _identity(path: Path) -> tuple[int, int] | str:
    """The same for every spelling of a path, and for every link to its file."""
    real = os.path.realpath(path)
    return (os.stat(real).st_dev, os.stat(real).st_ino) if os.path.exists(real) else real


def _digest(file: Path) -> bytes:
    return hashlib.sha256(os.fsencode(file.name) + file.read_bytes()).hexdigest().encode()


def _is_of_a_run(file: Path) -> bool:
    return file.with_name("codebook.safetensors").exists() and any(map(file.match, _RUN_FILES))


def _is_peoples(file: Path) -> bool:
    lines = filter(bytes.strip, file.read_bytes().splitlines() if file.exists() else [])
    try:
        return any(json.loads(line).keys() != _MODELS_KEYS for line in lines)
    except (ValueError, AttributeError):  # not JSON, or not an object
        return True
