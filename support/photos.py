"""Photos as people store them -> upright RGB pictures -> tensors, and back."""

import os
import struct
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps, PngImagePlugin
from support.console import InputError, note
from torch import Tensor

MAX_PIXELS = 120_000_000  # above a phone's 108 megapixels; as RGB, about half a gigabyte
MAX_TEXT = 64 * 2**20  # bytes of a PNG's texts. Image generators save whole workflows in them
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY = MAX_TEXT
APPLE_FORMATS = (".heic", ".heif")
# Photos that Pillow may not read, such as cameras' raw files. They are named, and not overlooked.
OTHER_FORMATS = (
    *(*APPLE_FORMATS, ".hif", ".jxl", ".jxr", ".dng", ".raw", ".cr2", ".cr3", ".crw", ".nef"),
    *(".nrw", ".arw", ".sr2", ".raf", ".orf", ".rw2", ".rwl", ".pef", ".srw", ".x3f", ".3fr"),
)
NOT_PHOTOS = {".h5", ".hdf", ".mpg", ".mpeg", ".ps", ".eps"}  # although Pillow knows them


@cache
def photo_suffixes() -> set[str]:
    """Without cameras' raw files, which often lie beside a JPEG of the same name."""
    known = Image.registered_extensions()
    readable = {suffix for suffix, kind in known.items() if kind in Image.OPEN}
    return (readable - NOT_PHOTOS) | {".mpo", ".avif", *APPLE_FORMATS}


def has_photo_suffix(name: str) -> bool:
    return os.path.splitext(name.strip())[1].lower() in photo_suffixes()


@contextmanager
def decoding(path: str | Path) -> Iterator[None]:
    """Each of Pillow's decoders fails in a way of its own."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except InputError:
        raise
    except Exception as error:
        suffix = Path(path).suffix.lower()
        if isinstance(error, Image.DecompressionBombError):
            cause = f"larger than the limit of {MAX_PIXELS // 10**6} megapixels; scale it down"
        elif isinstance(error, ValueError) and "MAX_TEXT" in str(error):
            cause = f"carries more text than the limit of {MAX_TEXT // 2**20} MB; save it without"
        elif suffix in OTHER_FORMATS and os.path.isfile(path):
            cause = f"{suffix[1:].upper()} cannot be read; convert it to JPEG"
        elif isinstance(error, Image.UnidentifiedImageError):
            cause = "not a picture"
        else:
            cause = getattr(error, "strerror", None) or f"broken picture ({error})"
        raise InputError(f"{path}: {cause}") from None


def open_photo(path: Path) -> Image.Image:
    """Read a photo as upright RGB."""
    with decoding(path), Image.open(path) as image:
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        image.load()  # here, a failure names the path as it was given
        return to_rgb(image)


def open_photos(paths: Iterable[Path]) -> Iterator[tuple[Path, Image.Image]]:
    """The photos that can be read, one at a time. The others are named and passed over."""
    for path in paths:
        try:
            yield path, open_photo(path)
        except InputError as error:
            note(f"skipped {error}")


def to_rgb(image: Image.Image) -> Image.Image:
    """A picture in any mode -> upright RGB, on white where it was transparent."""
    with decoding(os.fsdecode(getattr(image, "filename", "") or "the image")):
        image.load()  # Pillow reads the pixels only now. It also turns a TIFF, and drops its tag
        image = turn_upright(image)
        if image.mode[0] in "IF":
            image = to_8_bits(image)
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        return image.convert("RGB")


def turn_upright(image: Image.Image) -> Image.Image:
    """`exif_transpose` writes every other tag anew, and fails on any odd one. So it gets none."""
    try:
        orientation = image.getexif()[ExifTags.Base.Orientation]
    except (KeyError, SyntaxError, ValueError, struct.error):  # also broken tags by good pixels
        return image
    untagged = image.copy()
    untagged.info = {key: value for key, value in image.info.items() if key == "transparency"}
    untagged.getexif()[ExifTags.Base.Orientation] = orientation
    return ImageOps.exif_transpose(untagged)


def to_8_bits(image: Image.Image) -> Image.Image:
    """16-bit or 32-bit grey, which `convert` would clip. Its white may be 65535, 255 or 1."""
    grey = np.asarray(image)
    if "16" in image.mode or grey.max() > 255:
        grey = grey / 256
    elif grey.max() <= 1:
        grey = grey * 255.9  # just short of 256, as the cast rounds down
    return Image.fromarray(grey.clip(0, 255).astype(np.uint8))


def to_pixels(image: Image.Image, size: int) -> Tensor:
    """Squeeze an RGB picture to a square, so that nothing is cropped: (3, size, size), 0 to 255."""
    square = image.resize((size, size), Image.Resampling.BICUBIC)
    return torch.from_numpy(np.array(square)).permute(2, 0, 1)


def to_image(pixels: Tensor) -> Image.Image:
    """(3, H, W), 0 to 1 -> a picture."""
    levels = (pixels.clamp(0, 1) * 255).round().byte()
    return Image.fromarray(levels.permute(1, 2, 0).cpu().numpy())
