"""A photo gives the same upright RGB pixels however it is stored, or is named with its fault."""

import struct
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageCms, ImageOps, PngImagePlugin

from support.console import InputError
from support.photos import open_photo, open_photos, to_image, to_pixels, to_rgb

LEVELS = np.arange(240, dtype=np.uint8).reshape(12, 20)
GREY = Image.fromarray(LEVELS)
DEEP = Image.fromarray(LEVELS.astype(np.uint16) * 257)


@pytest.fixture(autouse=True)
def fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def reopened(image, name="x.png", **options):
    image.save(name, **options)
    return open_photo(Path(name))


def turned(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif


@pytest.mark.parametrize(
    ("name", "image", "options"),
    [
        ("grey.png", GREY, {}),
        ("un été.PNG", GREY.convert("RGB"), {}),
        ("palette.gif", GREY.convert("P"), {}),
        ("alpha.png", GREY.convert("RGBA"), {}),
        ("grey-alpha.png", GREY.convert("LA"), {}),
        ("cmyk.tif", GREY.convert("CMYK"), {}),
        ("plain.bmp", GREY, {}),
        ("deep.png", DEEP, {}),
        ("deep.tif", DEEP, {}),
        ("deep.pgm", DEEP, {}),
        ("integers.tif", GREY.convert("I"), {}),
        ("floats.tif", Image.fromarray(LEVELS.astype(np.float32) / 255), {}),
        ("turned.png", GREY.transpose(Image.Transpose.ROTATE_90), {"exif": turned(6)}),
        ("broken-tags.png", GREY, {"exif": b"Exif\0\0not tags at all"}),
        ("broken-profile.png", GREY, {"icc_profile": b"no profile"}),
    ],
)
def test_the_same_pixels_read_the_same_however_they_are_stored(name, image, options):
    assert np.array_equal(reopened(image, name, **options), GREY.convert("RGB"))


def test_transparency_becomes_white_even_in_a_turned_photo():
    white = Image.new("RGB", (2, 4), "white")
    assert np.array_equal(reopened(Image.new("RGBA", (2, 4), (255, 0, 0, 0))), white)
    assert np.array_equal(reopened(Image.new("P", (4, 2)), exif=turned(6), transparency=0), white)


@pytest.mark.parametrize("name", ["x.png", "x.jpg", "x.tif", "x.webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_photo_is_turned_once_and_as_pillow_turns_it(name, orientation):
    photo = reopened(GREY.convert("RGB"), name, exif=turned(orientation))
    with Image.open(name) as image:
        upright = ImageOps.exif_transpose(image)
    assert np.array_equal(photo, upright)
    assert np.array_equal(to_rgb(photo), upright)


def test_a_tag_of_the_wrong_type_does_not_stop_a_photo_from_turning():
    turn_clockwise = struct.pack(">HHIH2x", ExifTags.Base.Orientation, 3, 1, 6)
    resolution_as_text = struct.pack(">HHI4s", ExifTags.Base.XResolution, 2, 3, b"72")
    tags = struct.pack(">IH", 8, 2) + turn_clockwise + resolution_as_text + bytes(4)
    assert reopened(GREY, "x.jpg", exif=b"Exif\0\0MM\0*" + tags).size == (12, 20)


@pytest.mark.parametrize(("mode", "name"), [("RGB", "x.tif"), ("RGBA", "x.png"), ("P", "x.png")])
def test_a_colour_profile_is_applied_once(mode, name):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"----").replace(b"bXYZ", b"rXYZ").replace(b"----", b"bXYZ")
    photo = reopened(Image.new("RGB", (2, 2), "blue").convert(mode), name, icc_profile=swapped)
    assert photo.getpixel((0, 0)) == pytest.approx((255, 0, 0), abs=1)
    assert np.array_equal(to_rgb(photo), photo)


@pytest.mark.parametrize(
    ("kind", "usual", "odd", "level"),
    [
        (np.float32, 0.8, 1.02, 204),
        (np.float32, 0.8, 300, 204),
        (np.float32, 0.8, np.nan, 204),
        (np.int32, 204, 256, 204),
        (np.uint16, 204, 204, 0),
    ],
)
def test_the_type_of_its_numbers_and_not_its_content_says_what_white_is(kind, usual, odd, level):
    values = np.full((4, 4), usual, kind)
    values[0, 0] = odd
    assert reopened(Image.fromarray(values), "x.tif").getpixel((1, 1)) == (level,) * 3


def test_floats_on_another_scale_are_refused_with_both_ranges():
    with pytest.raises(InputError, match="x.tif: its range may be 0 to 1 or 0 to 239"):
        reopened(GREY.convert("F"), "x.tif")


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("x.heic", b"\0\0\0\x18ftypheic", "HEIC cannot be read; convert it"),
        ("x.DNG", b"what a camera wrote", "DNG cannot be read; convert it"),
        ("x.jpg", b"<html>", "not a picture"),
        ("x.pgm", b"P5 4 4 255 ab", "broken picture"),
        ("x.pgm", b"P5 12000 12000 255 ", "larger than the limit of 120 megapixels"),
        ("x.pgm", b"P5 90000 90000 255 ", "larger than the limit of 120 megapixels"),
    ],
)
def test_a_bad_photo_is_skipped_with_its_cause(name, content, cause, capsys):
    Path(name).write_bytes(content)
    GREY.save("good.png")
    opened = open_photos([Path(name), Path("a\0.png"), Path("good.png")])
    assert [path.name for path, _ in opened] == ["good.png"]
    assert f"skipped {name}: {cause}" in capsys.readouterr().err


def test_a_png_may_carry_text_up_to_a_stated_limit():
    texts = PngImagePlugin.PngInfo()
    texts.add_text("workflow", "x" * 63 * 2**20, zip=True)
    assert np.array_equal(reopened(GREY, pnginfo=texts), GREY.convert("RGB"))
    texts.add_text("prompt", "x" * 2 * 2**20, zip=True)
    with pytest.raises(InputError, match="x.png: carries more text than the limit of 64 MB"):
        reopened(GREY, pnginfo=texts)


@pytest.mark.parametrize("name", ["x.jpg", "x.png", "x.gif", "x.jp2"])
def test_a_damaged_photo_that_the_caller_opened_is_bad_input(name):
    Image.fromarray(np.random.default_rng(0).integers(256, size=(64, 64), dtype="u1")).save(name)
    Path(name).write_bytes(Path(name).read_bytes()[:1500])
    with Image.open(name) as image, pytest.raises(InputError, match=f"{name}: broken picture"):
        to_rgb(image)


def test_a_photo_is_squeezed_to_a_square_and_not_cropped():
    photo = Image.new("RGB", (80, 8), "blue")
    photo.paste("red", (0, 0, 20, 8))
    square = to_image(to_pixels(photo, 16) / 255)
    assert [square.getpixel((x, 15)) for x in (0, 15)] == [(255, 0, 0), (0, 0, 255)]
