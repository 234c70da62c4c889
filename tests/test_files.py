import errno
import struct
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps, PngImagePlugin

from console import InputError
from files import find_photos, hub_file, open_photo, to_rgb, write
from files.scoring import picture_sides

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
    def offline(*_, **__):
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


@pytest.mark.parametrize("suffix", ["jxl", "DNG", "cr3", "nef"])
def test_a_photo_in_a_format_that_cannot_be_read_is_named(suffix):
    Path(f"x.{suffix}").write_bytes(b"what a camera wrote")
    (found,) = find_photos(Path())
    with pytest.raises(InputError, match=f"x.{suffix}: {suffix.upper()} cannot be read; convert"):
        open_photo(found)


def save_with_text(megabytes):
    texts = PngImagePlugin.PngInfo()
    texts.add_text("workflow", "x" * megabytes * 2**20, zip=True)
    GREY.save("x.png", pnginfo=texts)
    return Path("x.png")


def test_a_png_may_carry_text_up_to_a_stated_limit():
    assert np.array_equal(open_photo(save_with_text(63)), GREY.convert("RGB"))
    with pytest.raises(InputError, match="x.png: carries more text than the limit of 64 MB"):
        open_photo(save_with_text(65))


@pytest.mark.parametrize("name", ["x.jpg", "x.png", "x.gif"])
def test_a_damaged_photo_that_the_caller_opened_is_bad_input(name):
    Image.effect_noise((64, 64), 50).save(name)
    Path(name).write_bytes(Path(name).read_bytes()[:1500])
    with Image.open(name) as image, pytest.raises(InputError, match=f"{name}: broken picture"):
        to_rgb(image)


@pytest.mark.parametrize("suffix", [".avif", ".webp", ".tif", ".jp2"])
def test_no_damage_to_a_photo_ends_in_a_decoders_own_error(suffix):
    if suffix not in Image.registered_extensions():
        pytest.skip(f"this Pillow has no {suffix}")
    path = Path(f"x{suffix}")
    GREY.convert("RGB").save(path)
    whole = path.read_bytes()
    refused = 0
    for start in range(0, min(len(whole), 400), 8):
        path.write_bytes(whole[:start] + bytes(8) + whole[start + 8 :])
        picture_sides(Path())
        try:
            open_photo(path)
        except InputError:
            refused += 1
    assert refused


def test_a_zero_in_a_photos_name_is_bad_input():
    with pytest.raises(InputError, match="null"):
        open_photo(Path("a\0.png"))


def test_a_turned_photo_keeps_its_transparency():
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("P", (4, 2)).save("x.png", exif=exif, transparency=0)
    assert np.array_equal(open_photo(Path("x.png")), Image.new("RGB", (2, 4), "white"))
