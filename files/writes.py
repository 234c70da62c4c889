"""Writes that cannot be left half done: to a partial file first, which then takes the name."""

import io
import os
import platform
import time
import zlib
from contextlib import suppress
from functools import cache
from pathlib import Path

from PIL import Image
from safetensors.torch import save
from torch import Tensor

from console import InputError, failing_as

MACHINE = f"{zlib.crc32(os.fsencode(platform.node())):x}"  # several may share one folder
ABANDONED_AFTER = 3600  # seconds. No write stands still for this long
# Pixels a side. Past these, the encoders fail obscurely or print messages of their own.
LONGEST_SIDE = {"WEBP": 16_383, "JPEG": 65_500, "GIF": 65_535}


def write(path: Path, content: bytes, durable: bool = True) -> None:
    """Replace a file in one move, so that a kill or a full disk leaves the old one whole.

    A durable write also survives a power cut, at the price of waiting for the disk.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    remove_abandoned(path.parent.absolute())
    partial = path.with_name(f".{path.name}.{os.getpid()}@{MACHINE}.partial")
    try:
        with open(partial, "wb") as file:
            file.write(content)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise InputError(f"{path}: could not be written ({error.strerror})") from None
    finally:
        with suppress(OSError):
            partial.unlink()


def write_tensors(
    path: Path, tensors: dict[str, Tensor], metadata: dict | None = None, durable: bool = True
) -> None:
    on_cpu = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    write(path, save(on_cpu, metadata), durable)


def write_image(path: Path, image: Image.Image) -> None:
    """Save a picture in the format that the path's suffix names."""
    kind = Image.registered_extensions().get(path.suffix.lower(), "")
    if kind not in Image.SAVE:
        raise InputError(f"{path}: not the name of a picture; end it in .png or .jpg")
    if kind in LONGEST_SIDE and max(image.size) > LONGEST_SIDE[kind]:
        raise InputError(
            f"{path}: the picture is {image.width} x {image.height} pixels, and {kind} holds "
            f"{LONGEST_SIDE[kind]} a side at most; save it as .png"
        )
    buffer = io.BytesIO()
    with failing_as(f"{path}: could not be saved as {kind} ({{cause}}); save it as .png"):
        image.save(buffer, kind)
    write(path, buffer.getvalue())


@cache  # once a folder in each process: the feature cache holds a file for every photo
def remove_abandoned(folder: Path) -> None:
    """Delete the partial files that killed processes left in a folder."""
    for partial in folder.glob(".*.*.partial"):
        with suppress(OSError):  # it was finished meanwhile, or is not ours to delete
            if is_abandoned(partial):
                partial.unlink()


def is_abandoned(partial: Path) -> bool:
    writer = partial.name.split(".")[-2]
    process, _, machine = writer.partition("@")
    if not process.isdecimal():
        return False  # some other program's file
    if time.time() - partial.stat().st_mtime > ABANDONED_AFTER:
        return True
    elsewhere = machine not in ("", MACHINE)
    if elsewhere or os.name != "posix":  # on Windows, os.kill interrupts what it asks about
        return False
    try:
        os.kill(int(process), 0)  # signal 0 only asks whether the process is there
    except (ProcessLookupError, OverflowError):
        return True
    return False
