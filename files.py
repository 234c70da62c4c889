"""Files in and out: photos as people store them, downloads, and writes that cannot be left half done."""

import io
import os
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from safetensors.torch import save
from torch import Tensor

from console import InputError, failing_as, note

MAX_PIXELS = 120_000_000
APPLE_FORMATS = (".heic", ".heif")


def find_photos(path: Path) -> list[Path]:
    """The photos in and under a folder, by name. Anything but a folder is taken to be a photo."""
    if not path.is_dir():
        return [path]
    readable = {suffix for suffix, kind in Image.registered_extensions().items() if kind in Image.OPEN}
    suffixes = readable - {".h5", ".hdf", ".mpg", ".mpeg", ".ps", ".eps"} | {".mpo", *APPLE_FORMATS}
    visible = (file for file in sorted(path.rglob("*")) if "/." not in "/" + file.relative_to(path).as_posix())
    if not (found := [file for file in visible if file.suffix.lower() in suffixes and not file.is_dir()]):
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
        cause = "HEIC cannot be read; convert it to JPEG" if path.suffix.lower() in APPLE_FORMATS else "not a picture"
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
    image = ImageOps.exif_transpose(image)
    if image.mode[0] in "IF":  # 16-bit or 32-bit grey, which `convert` would clip. It may run to 65535, 255 or 1.
        grey, top = np.asarray(image), 65535 if "16" in image.mode else np.asarray(image).max()
        image = Image.fromarray((grey * (1 / 256 if top > 255 else 1 if top > 1 else 255.9)).clip(0, 255).astype("u1"))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def to_pixels(image: Image.Image, size: int) -> Tensor:
    """Squeeze an RGB picture to a square, so that nothing is cropped away: (3, size, size), 0 to 255."""
    return torch.from_numpy(np.array(image.resize((size, size), Image.Resampling.BICUBIC))).permute(2, 0, 1)


def to_image(pixels: Tensor) -> Image.Image:
    """(3, H, W), 0 to 1 -> a picture."""
    return Image.fromarray((pixels.clamp(0, 1) * 255).round().byte().permute(1, 2, 0).cpu().numpy())


def hub_file(repository: str, name: str) -> str:
    """A file of a model on the Hugging Face hub, downloaded once."""
    from huggingface_hub import hf_hub_download  # slow to import, and painting never needs it

    instead = "`train.py --random-weights` makes a run that needs no download"
    with failing_as(f"could not download {name} of {repository} from huggingface.co ({{cause}}); {instead}"):
        return hf_hub_download(repository, name)


def write(path: Path, content: bytes) -> None:
    """Replace a file in one move, so that a kill or a full disk leaves the old one whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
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


def write_tensors(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str] | None = None) -> None:
    write(path, save({name: tensor.cpu().contiguous() for name, tensor in tensors.items()}, metadata))


def write_image(path: Path, image: Image.Image) -> None:
    image.save(buffer := io.BytesIO(), Image.registered_extensions()[path.suffix.lower()])
    write(path, buffer.getvalue())
