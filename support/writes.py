"""Writes that are never left half done, and the one rule for what the commands write for people:

    a file is replaced only if it is empty, or as we left it.

A hidden list beside such files holds a digest of each. A run's own files are not on it.
"""

import hashlib
import io
import json
import os
import time
import uuid
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from PIL import Image

from support.console import InputError, failing_as, note

_LEDGER = ".thousand-words"
_PAUSES = (0.1, 0.5, 2, 5, 10)  # seconds. A virus scanner holds a large new file for several
# Pixels a side. Past these, the encoders fail obscurely or print messages of their own.
_LONGEST_SIDE = {".webp": 16_383, ".jpg": 65_500, ".jpeg": 65_500}


def write(path: Path, content: bytes, durable: bool = True) -> None:
    """Replace a file in one move, so that a kill or a full disk leaves the old one whole.

    A durable write also survives a power cut, at the price of waiting for the disk.
    """
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(partial, "wb") as file:
            file.write(content)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        _replace(partial, path)
    except OSError as error:
        raise InputError(f"{path}: could not be written ({error.strerror})") from None
    finally:
        with suppress(OSError):
            partial.unlink()


def _replace(source: Path, target: Path) -> None:
    """Windows refuses while another program has either file open."""
    for pause in _PAUSES:
        with suppress(PermissionError):
            return os.replace(source, target)
        time.sleep(pause)
    os.replace(source, target)


def image_bytes(path: Path, image: Image.Image) -> bytes:
    """A picture in the format that the path's suffix names."""
    require_room(path, max(image.size))
    buffer = io.BytesIO()
    with failing_as(f"{path}: could not be saved ({{cause}}); save it as .png"):
        image.save(buffer, Image.registered_extensions()[path.suffix.lower()])
    return buffer.getvalue()


def require_room(path: Path, side: int) -> None:
    longest = _LONGEST_SIDE.get(path.suffix.lower(), side)
    if side > longest:
        raise InputError(
            f"{path}: the picture needs {side} pixels, and this format holds {longest} a side at "
            "most; save it as .png"
        )


def is_ours(path: Path) -> bool:
    """Whether one of our commands wrote this file, and nobody has changed or renamed it since."""
    ledger = path.parent / _LEDGER
    if not (ledger.is_file() and path.is_file()):
        return False
    return _digest(path.name, path.read_bytes()) in ledger.read_bytes()


def _digest(name: str, content: bytes) -> bytes:
    return hashlib.sha256(os.fsencode(name) + content).hexdigest().encode()


def require_writable(paths: Iterable[Path], inputs: Iterable[str | Path | None] = ()) -> None:
    """Refuse, before the work starts, what may not or cannot be written.

    A file of our own could be replaced, unless it is among the `inputs` that the command reads.
    """
    read = {Path(path).resolve() for path in inputs if path}
    for path in paths:
        with failing_as(f"{path}: cannot be written ({{cause}})"):
            _require_replaceable(path)
            if path.resolve() in read:
                raise InputError(f"{path}: --out would overwrite an input; name another")
            path.parent.mkdir(parents=True, exist_ok=True)
            if not os.access(path.parent, os.W_OK):
                raise InputError(f"{path}: cannot be written, since its folder is read-only")


def _require_replaceable(path: Path) -> None:
    file = path.parent.resolve() / path.name  # "new/../x.png" is x.png, once new/ is made
    if file.exists() and (file.is_dir() or file.stat().st_size) and not is_ours(file):
        raise InputError(
            f"{path}: --out would overwrite a file that is not as we left it; "
            "move it away, or name another"
        )


def save(path: Path, content: Image.Image | list[dict]) -> None:
    """Write a picture, or JSON lines, for people. A byte that is not UTF-8 becomes an escape."""
    if isinstance(content, Image.Image):
        data = image_bytes(path, content)
    else:
        lines = [json.dumps(record, ensure_ascii=False) + "\n" for record in content]
        data = "".join(lines).encode(errors="backslashreplace")
    require_writable([path])  # someone may have changed it while we worked
    with open(path.parent / _LEDGER, "ab") as ledger:
        ledger.write(_digest(path.name, data) + b"\n")
    write(path, data)


def remove_ours(paths: Iterable[Path]) -> None:
    """Results of an earlier command that would pass for this one's. Others' files stay."""
    for path in paths:
        if is_ours(path):
            path.unlink()
        else:
            note(f"{path} stays, but is not of these results")
