"""Photos as people store them -> upright RGB pictures -> tensors, and back."""

import io
import os
import struct
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import numpy as np
import torch
from PIL import ExifTags, Image, ImageCms, ImageOps, PngImagePlugin
from torch import Tensor

from support.console import InputError, note

MAX_PIXELS = 120_000_000  # above a phone's 108 megapixels; as RGB, about half a gigabyte
_MAX_TEXT = 64 * 2**20  # bytes of a PNG's texts. Image generators save whole workflows in them
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY = _MAX_TEXT
_APPLE_FORMATS = (".heic", ".heif")
# Photos that Pillow may not read, such as cameras' raw files. They are named, and not overlooked.
OTHER_FORMATS = (
    *(*_APPLE_FORMATS, ".hif", ".jxl", ".jxr", ".dng", ".raw", ".cr2", ".cr3", ".crw", ".nef"),
    *(".nrw", ".arw", ".sr2", ".raf", ".orf", ".rw2", ".rwl", ".pef", ".srw", ".x3f", ".3fr"),
)
_NOT_PHOTOS = {".h5", ".hdf", ".mpg", ".mpeg", ".ps", ".eps"}  # although Pillow knows them
# Floats and 32-bit integers declare no range. Shadows and highlights may overshoot ours, but a
# picture with a tenth of its pixels beyond these, in units of white, was saved on another scale.
_DARKEST = -0.25
_BRIGHTEST = 2
_MOST_BEYOND = 0.1
_FLOAT_LEVELS = 255.9  # just short of 256, as the cast to bytes rounds down


class _UnknownRange(Exception):
    """A picture's numbers do not fit the range that their type has by custom."""


@cache
def _photo_suffixes() -> set[str]:
    """Without cameras' raw files, which often lie beside a JPEG of the same name."""
    known = Image.registered_extensions()
    readable = {suffix for suffix, kind in known.items() if kind in Image.OPEN}
    return (readable - _NOT_PHOTOS) | {".mpo", ".avif", *_APPLE_FORMATS}


def has_photo_suffix(name: str) -> bool:
    return os.path.splitext(name.strip())[1].lower() in _photo_suffixes()


@contextmanager
def _decoding(path: str | Path) -> Iterator[None]:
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
            cause = f"carries more text than the limit of {_MAX_TEXT // 2**20} MB; save it without"
        elif isinstance(error, _UnknownRange):
            cause = str(error)
        elif suffix in OTHER_FORMATS and os.path.isfile(path):
            cause = f"{suffix[1:].upper()} cannot be read; convert it to JPEG"
        elif isinstance(error, Image.UnidentifiedImageError):
            cause = "not a picture"
        else:
            cause = getattr(error, "strerror", None) or f"broken picture ({error})"
        raise InputError(f"{path}: {cause}") from None


def open_photo(path: Path) -> Image.Image:
    """Read a photo as upright RGB."""
    with _decoding(path), Image.open(path) as image:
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


def shorter_side(path: Path) -> int:
    """From the photo's header: no pixels are decoded."""
    with _decoding(path), Image.open(path) as image:
        return min(image.size)


def to_rgb(image: Image.Image) -> Image.Image:
    """A picture in any mode -> upright sRGB, on white where it was transparent."""
    with _decoding(os.fsdecode(getattr(image, "filename", "") or "the image")):
        image.load()  # Pillow reads the pixels only now. It also turns a TIFF, and drops its tag
        profile = image.info.get("icc_profile")
        is_16_bit = "16" in image.mode or image.format in ("PNG", "PPM")  # if it is over 8 bits
        image = _turn_upright(image)
        if image.mode[0] in "IF":
            image = _to_8_bits(image, is_16_bit)
        if profile:
            image = _to_srgb(image, profile)
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        image = image.convert("RGB")
        image.info.pop("icc_profile", None)  # or it would be applied again
        return image


def _turn_upright(image: Image.Image) -> Image.Image:
    """`exif_transpose` writes every other tag anew, and fails on any odd one. So it gets none."""
    try:
        orientation = image.getexif()[ExifTags.Base.Orientation]
    except (KeyError, SyntaxError, ValueError, struct.error):  # also broken tags by good pixels
        return image
    untagged = image.copy()
    untagged.info = {key: value for key, value in image.info.items() if key == "transparency"}
    untagged.getexif()[ExifTags.Base.Orientation] = orientation
    return ImageOps.exif_transpose(untagged)


def _to_8_bits(image: Image.Image, is_16_bit: bool) -> Image.Image:
    """Deep grey, which `convert` would clip. The type of its numbers says what white is."""
    grey = np.nan_to_num(np.asarray(image))
    white = 1 if image.mode == "F" else 65535 if is_16_bit else 255
    is_beyond = (grey < _DARKEST * white) | (grey > _BRIGHTEST * white)
    if is_beyond.mean() > _MOST_BEYOND:
        ranges = f"0 to {white} or {min(0, grey.min()):g} to {grey.max():g}"
        raise _UnknownRange(f"its range may be {ranges}; save it with 8 or 16 bits")
    scale = _FLOAT_LEVELS if image.mode == "F" else 256 / (white + 1)
    levels = (grey * scale).clip(0, 255)
    return Image.fromarray(levels.astype(np.uint8))


def _to_srgb(image: Image.Image, profile: bytes) -> Image.Image:
    """Apply a colour profile. Like a browser, ignore one that is broken or for another mode."""
    mode = "CMYK" if image.mode == "CMYK" else "L" if image.mode in ("1", "L", "LA") else "RGB"
    try:
        srgb = ImageCms.createProfile("sRGB")
        transform = ImageCms.buildTransform(io.BytesIO(profile), srgb, mode, "RGB")
    except ImageCms.PyCMSError:
        return image
    colours = transform.apply(image.convert(mode))
    if image.has_transparency_data:
        colours.putalpha(image.convert("RGBA").getchannel("A"))
    return colours


def to_pixels(image: Image.Image, size: int) -> Tensor:
    """Squeeze an RGB picture to a square, so that nothing is cropped: (3, size, size), 0 to 255."""
    square = image.resize((size, size), Image.Resampling.BICUBIC)
    return torch.from_numpy(np.array(square)).permute(2, 0, 1)


def to_image(pixels: Tensor) -> Image.Image:
    """(3, H, W), 0 to 1 -> a picture."""
    levels = (pixels.clamp(0, 1) * 255).round().byte()
    return Image.fromarray(levels.permute(1, 2, 0).cpu().numpy())
