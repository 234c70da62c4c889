"""Photos as people store them -> upright RGB pictures -> tensors, and back."""

import os
import struct
import warnings
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path

import numpy as np
import torch
from PIL import ExifTags, Image
from torch import Tensor

from console import InputError, note

MAX_PIXELS = 120_000_000  # above a phone's 108 megapixels; as RGB, about half a gigabyte
APPLE_FORMATS = (".heic", ".heif")
NOT_PHOTOS = {".h5", ".hdf", ".mpg", ".mpeg", ".ps", ".eps"}  # although Pillow knows them
# EXIF's orientation -> what sets the photo upright
UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


@cache
def photo_suffixes() -> set[str]:
    """Apple's are among them, so that such photos are named as unreadable and not overlooked."""
    known = Image.registered_extensions()
    readable = {suffix for suffix, kind in known.items() if kind in Image.OPEN}
    return (readable - NOT_PHOTOS) | {".mpo", *APPLE_FORMATS}


def has_photo_suffix(name: str) -> bool:
    return os.path.splitext(name)[1].lower() in photo_suffixes()


def find_photos(path: Path) -> list[Path]:
    """The photos in and under a folder, by name. Anything but a folder is taken to be a photo."""
    if not path.is_dir():
        return [path]
    found = []
    for file in sorted(path.rglob("*")):
        hidden = any(part.startswith(".") for part in file.relative_to(path).parts)
        if has_photo_suffix(file.name) and not hidden and not file.is_dir():
            found.append(file)
    if not found:
        raise InputError(f"{path}: no photos in this folder")
    return found


def open_photo(path: Path) -> Image.Image:
    """Read a photo as upright RGB."""
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            return to_rgb(image)
    except Image.DecompressionBombError:
        cause = f"larger than the limit of {MAX_PIXELS // 10**6} megapixels; scale it down"
    except Image.UnidentifiedImageError:
        is_apples = path.suffix.lower() in APPLE_FORMATS
        cause = "HEIC cannot be read; convert it to JPEG" if is_apples else "not a picture"
    except (OSError, ValueError, SyntaxError) as error:
        cause = getattr(error, "strerror", None) or f"broken picture ({error})"
    raise InputError(f"{path}: {cause}")


def open_photos(paths: Iterable[Path]) -> Iterator[tuple[Path, Image.Image]]:
    """The photos that can be read, one at a time. The others are named and passed over."""
    for path in paths:
        try:
            yield path, open_photo(path)
        except InputError as error:
            note(f"skipped {error}")


def to_rgb(image: Image.Image) -> Image.Image:
    """A picture in any mode -> upright RGB, on white where it was transparent."""
    image = turn_upright(image)
    if image.mode[0] in "IF":
        image = to_8_bits(image)
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGB")


def turn_upright(image: Image.Image) -> Image.Image:
    """Pillow's `exif_transpose` also writes every other tag anew, and fails on any odd one."""
    image.load()  # this turns a TIFF and drops its tag, so it comes first
    try:
        orientation = image.getexif().get(ExifTags.Base.Orientation)
    except (SyntaxError, ValueError, struct.error):  # broken tags beside good pixels
        return image
    if orientation not in UPRIGHT:
        return image
    upright = image.transpose(UPRIGHT[orientation])
    for block in ("exif", "Raw profile type exif", "xmp", "XML:com.adobe.xmp"):
        upright.info.pop(block, None)  # or it would be turned a second time
    return upright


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
