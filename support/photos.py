"""Photos as people store them -> upright sRGB pictures -> tensors, and back."""

import io
import os
import struct
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from PIL import ExifTags, Image, ImageCms, ImageOps

from support.files import InputError, note


def open_photo(source: Image.Image | str | os.PathLike) -> Image.Image:
    """A photo as a viewer shows it: upright, in sRGB, on white."""
    return on_white(open_transparent(source))


def open_transparent(source: Image.Image | str | os.PathLike) -> Image.Image:
    """A photo upright and in sRGB: RGBA if it has transparency, and otherwise RGB."""
    if not isinstance(source, Image.Image | str | os.PathLike):
        raise InputError(f"a photo is a path or a PIL image, not {type(source).__name__}")
    name = getattr(source, "filename", "the image") if isinstance(source, Image.Image) else source
    try:
        stored = source if isinstance(source, Image.Image) else Image.open(source)
        image = stored.copy()
    except Exception as error:  # only Pillow runs here, and each decoder fails in its own way
        raise InputError(f"{name}: not a readable picture ({error})") from None
    if image.mode.startswith("I;16") or (image.mode, stored.format) == ("I", "PPM"):
        image = Image.fromarray((np.asarray(image) // 256).astype(np.uint8))
    if image.mode in ("I", "F"):
        raise InputError(f"{name}: 32-bit pixels do not say what white is; save it with 8 or 16")
    photo = image.convert("RGB")
    with suppress(KeyError, ImageCms.PyCMSError):  # as in a browser, a broken profile is ignored
        profile = io.BytesIO(stored.info["icc_profile"])
        colours = image.convert({"CMYK": "CMYK", "L": "L", "LA": "L"}.get(image.mode, "RGB"))
        srgb = ImageCms.createProfile("sRGB")
        photo = ImageCms.buildTransform(profile, srgb, colours.mode, "RGB").apply(colours)
    if image.has_transparency_data:
        photo.putalpha(image.convert("RGBA").getchannel("A"))
    photo.info = {}  # the profile is spent, and `exif_transpose` would fail on any odd tag
    with suppress(KeyError, SyntaxError, ValueError, struct.error):  # no tag, or broken ones
        photo.getexif()[ExifTags.Base.Orientation] = stored.getexif()[ExifTags.Base.Orientation]
    return ImageOps.exif_transpose(photo)


def on_white(image: Image.Image) -> Image.Image:
    white = Image.new("RGBA", image.size, "white")
    return Image.alpha_composite(white, image).convert("RGB") if image.mode == "RGBA" else image


def open_photos(paths: Iterable[Path]) -> Iterator[tuple[Path, Image.Image]]:
    """The photos that can be read, one at a time. The others are named and skipped."""
    for path in paths:
        try:
            yield path, open_photo(path)
        except InputError as error:
            note(f"skipped {error}")


def to_pixels(image: Image.Image, size: int) -> torch.Tensor:
    """Squeeze an RGB picture to a square, so that nothing is cropped: (3, size, size), 0 to 255."""
    square = image.resize((size, size), Image.Resampling.BICUBIC)
    return torch.from_numpy(np.array(square)).permute(2, 0, 1)


def to_image(pixels: torch.Tensor) -> Image.Image:
    """(3, H, W), 0 to 1 -> a picture."""
    levels = (pixels.clamp(0, 1) * 255).round().byte()
    return Image.fromarray(levels.permute(1, 2, 0).cpu().numpy())
