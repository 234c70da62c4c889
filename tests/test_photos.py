"""A photo gives the same upright RGB pixels however it is stored, or is named with its fault."""

import struct
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageCms, ImageOps

from support.files import InputError
from support.photos import on_white, open_photo, open_photos, open_transparent, to_image, to_pixels

LEVELS = np.arange(240, dtype=np.uint8).reshape(12, 20)
GREY = Image.fromarray(LEVELS)
DEEP = Image.fromarray(LEVELS.astype(np.uint16) * 257)


def reopened(image, name="x.png", **options):
    image.save(name, **options)
    return open_photo(name)


def turned(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif


@pytest.mark.parametrize(
    ("name", "image", "options"),
    [
        *((f"{mode} été.TIF", GREY.convert(mode), {}) for mode in ("L", "LA", "RGBA", "CMYK")),
        *((f"deep.{suffix}", DEEP, {}) for suffix in ("png", "tif", "pgm")),
        ("palette.gif", GREY.convert("P"), {}),
        ("turned.png", GREY.transpose(Image.Transpose.ROTATE_90), {"exif": turned(6)}),
        ("broken-tags.png", GREY, {"exif": b"Exif\0\0not tags at all"}),
        ("broken-profile.png", GREY, {"icc_profile": b"no profile"}),
    ],
)
def test_the_same_pixels_read_the_same_however_they_are_stored(name, image, options):
    assert np.array_equal(reopened(image, name, **options), GREY.convert("RGB"))


def test_transparency_is_kept_for_an_edit_and_is_otherwise_white():
    white = Image.new("RGB", (2, 4), "white")
    assert np.array_equal(reopened(Image.new("P", (4, 2)), exif=turned(6), transparency=0), white)
    half_red = open_transparent(Image.new("RGBA", (2, 4), (255, 0, 0, 128)))
    assert half_red.getpixel((0, 0)) == (255, 0, 0, 128)
    assert on_white(half_red).getpixel((0, 0)) == (255, 127, 127)
    assert open_transparent(GREY).mode == "RGB"


@pytest.mark.parametrize("name", ["x.png", "x.jpg", "x.tif", "x.webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_photo_is_turned_once_and_as_pillow_turns_it(name, orientation):
    photo = reopened(GREY.convert("RGB"), name, exif=turned(orientation))
    with Image.open(name) as image:
        assert np.array_equal(open_photo(image), photo)
        upright = ImageOps.exif_transpose(image)  # the caller's image is as it was
    assert np.array_equal(photo, upright)
    assert np.array_equal(open_photo(photo), upright)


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
    assert np.array_equal(open_photo(photo), photo)


@pytest.mark.parametrize("mode", ["I", "F"])
def test_floats_and_32_bit_integers_are_refused_since_nothing_says_what_white_is(mode):
    with pytest.raises(InputError, match="x.tif: 32-bit pixels"):
        reopened(GREY.convert(mode), "x.tif")


@pytest.mark.parametrize("content", [b"", b"<html>", b"P5 4 4 255 ab", b"P5 90000 90000 255 "])
def test_a_bad_photo_is_named_and_skipped(content, capsys):
    Path("x.pgm").write_bytes(content)
    GREY.save("good.png")
    opened = open_photos(map(Path, ["x.pgm", "missing.png", "a\0.png", "good.png"]))
    assert [path.name for path, _ in opened] == ["good.png"]
    assert "skipped x.pgm: not a readable picture" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["x.jpg", "x.png", "x.gif", "x.jp2"])
def test_a_damaged_photo_that_the_caller_opened_is_bad_input(name):
    Image.fromarray(np.random.default_rng(0).integers(256, size=(64, 64), dtype="u1")).save(name)
    Path(name).write_bytes(Path(name).read_bytes()[:1500])
    with Image.open(name) as image, pytest.raises(InputError, match=f"{name}: not a readable"):
        open_photo(image)


def test_a_photo_is_squeezed_to_a_square_and_not_cropped():
    photo = Image.new("RGB", (80, 8), "blue")
    photo.paste("red", (0, 0, 20, 8))
    square = to_image(to_pixels(photo, 16) / 255)
    assert [square.getpixel((x, 15)) for x in (0, 15)] == [(255, 0, 0), (0, 0, 255)]
