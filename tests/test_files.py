import errno
import struct
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps

from console import InputError
from files import find_photos, hub_file, open_photo, to_rgb, write

GREY = Image.fromarray(np.arange(240, dtype=np.uint8).reshape(12, 20))


def save_rotated(path):
    exif = Image.Exif()
    exif[0x0112] = 6  # "turn me clockwise"
    GREY.transpose(Image.Transpose.ROTATE_90).save(path, exif=exif)


def save_16_bit(path):
    Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257).save(path)


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("grey.png", GREY.save),
        ("un été.PNG", GREY.convert("RGB").save),
        ("palette.gif", GREY.convert("P").save),
        ("alpha.png", GREY.convert("RGBA").save),
        ("grey-alpha.png", GREY.convert("LA").save),
        ("cmyk.tif", GREY.convert("CMYK").save),
        ("plain.bmp", GREY.save),
        ("deep.png", save_16_bit),
        ("deep.tif", save_16_bit),
        ("deep.pgm", save_16_bit),
        ("integers.tif", GREY.convert("I").save),
        ("floats.tif", Image.fromarray(np.asarray(GREY, np.float32) / 255).save),
        ("rotated.png", save_rotated),
    ],
)
def test_the_same_pixels_read_the_same_however_they_are_stored(name, save):
    save(name)
    assert find_photos(Path()) == [Path(name)]
    assert np.array_equal(open_photo(Path(name)), GREY.convert("RGB"))


def test_transparency_becomes_white():
    Image.new("RGBA", (2, 2), (255, 0, 0, 0)).save("clear.png")
    assert open_photo(Path("clear.png")).getpixel((0, 0)) == (255, 255, 255)


def test_other_things_in_a_folder_are_passed_over():
    for name in (".DS_Store", "._x.jpg", "notes.txt", "paper.pdf", ".thumbs/x.jpg", "trip/x.JPG"):
        write(Path(name), b"")
    assert find_photos(Path()) == [Path("trip/x.JPG")]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("x.heic", b"\0\0\0\x18ftypheic", "convert it"),
        ("x.jpg", b"<html>", "not a picture"),
        ("x.pgm", b"P5 4 4 255 ab", "broken picture"),
        ("x.pgm", b"P5 12000 12000 255 ", "120 megapixels"),
        ("x.pgm", b"P5 90000 90000 255 ", "120 megapixels"),
    ],
)
def test_a_bad_photo_is_named_with_its_cause(name, content, cause):
    Path(name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name}.*{cause}"):
        open_photo(Path(name))


def test_a_full_disk_leaves_the_old_file_whole(monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    write(Path("weights"), b"old")
    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(InputError, match="weights.*No space"):
        write(Path("weights"), b"new")
    assert [file.read_bytes() for file in Path().iterdir()] == [b"old"]


def test_a_failed_download_names_the_flag_that_needs_none(monkeypatch):
    def offline(*_):
        raise ConnectionError

    monkeypatch.setattr("huggingface_hub.hf_hub_download", offline)
    with pytest.raises(
        InputError, match="could not download model.safetensors of timm/resnet18.*--random-weights"
    ):
        hub_file("timm/resnet18.a1_in1k", "model.safetensors")
    with pytest.raises(InputError, match=r"\); go online once$"):
        hub_file("timm/resnet18.a1_in1k", "model.safetensors", advice="go online once")


@pytest.mark.parametrize("name", ["x.png", "x.jpg", "x.tif", "x.webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_photo_is_turned_once_and_as_pillow_turns_it(name, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    GREY.convert("RGB").save(name, exif=exif)
    with Image.open(name) as image:
        upright = ImageOps.exif_transpose(image)
    assert np.array_equal(open_photo(Path(name)), upright)
    assert np.array_equal(to_rgb(open_photo(Path(name))), upright)


def test_a_tag_of_the_wrong_type_does_not_stop_a_photo_from_turning():
    turn_clockwise = struct.pack(">HHIH2x", 0x0112, 3, 1, 6)
    resolution_as_text = struct.pack(">HHI4s", 0x011A, 2, 3, b"72")
    tags = struct.pack(">IH", 8, 2) + turn_clockwise + resolution_as_text + bytes(4)
    GREY.save("x.jpg", exif=b"Exif\0\0MM\0*" + tags)
    assert open_photo(Path("x.jpg")).size == (12, 20)


def test_unreadable_tags_do_not_spoil_good_pixels():
    GREY.save("x.png", exif=b"Exif\0\0not tags at all")
    assert np.array_equal(open_photo(Path("x.png")), GREY.convert("RGB"))
