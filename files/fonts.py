"""Text in any script -> the fonts that can draw it. Pillow's own font has little beyond English."""

import os
from collections.abc import Iterator
from functools import cache, partial
from itertools import takewhile
from typing import cast

from PIL import ImageFont

from console import InputError, note

Font = ImageFont.FreeTypeFont

VARIABLE = "THOUSAND_WORDS_FONT"  # names a font's file, which then comes before all others
PILLOWS = ""  # stands for the font that comes with Pillow
NOTO_SCRIPTS = (
    *("Devanagari", "Bengali", "Gujarati", "Gurmukhi", "Kannada", "Malayalam", "Tamil", "Telugu"),
    *("Thai", "Lao", "Khmer", "Myanmar", "Arabic", "Hebrew"),
)
# Pillow looks for these in the system's folders of fonts.
SYSTEM_FONTS = (
    *("DejaVuSans.ttf", "NotoSans-Regular.ttf", "NotoSansCJK-Regular.ttc"),  # Linux
    *(f"NotoSans{script}-Regular.ttf" for script in NOTO_SCRIPTS),
    "Arial Unicode.ttf",  # macOS
    *("arial.ttf", "msyh.ttc", "malgun.ttf", "LeelawUI.ttf"),  # Windows
    *("Nirmala.ttf", "Nirmala.ttc"),
)
NO_CHARACTER = "\uffff"  # no font has it, so it shows what a font draws for all that it lacks
PROBE_SIZE = 16  # in pixels: large enough to tell a letter from that box


def font_runs(text: str, size: int) -> Iterator[tuple[str, Font]]:
    """Cut `text` into stretches that one font can draw, each as long as possible."""
    while text:
        name, length = best_font(text)
        if length == 0:
            say_a_font_is_missing()
            length = 1
        yield text[:length], load(name, size)
        text = text[length:]


def best_font(text: str) -> tuple[str, int]:
    """The first font that gets furthest into `text`, and how many characters that is."""
    reach = {}
    for name in font_names():
        reach[name] = len(list(takewhile(partial(has_glyph, name), text)))
        if reach[name] == len(text):
            break
    best = max(reach, key=reach.__getitem__)
    return best if reach[best] else PILLOWS, reach[best]


def font_names() -> Iterator[str]:
    """The fonts that are here, in order of preference. English never gets past Pillow's."""
    chosen = os.environ.get(VARIABLE)
    if chosen:
        if not is_installed(chosen):
            raise InputError(f"{chosen}: not a font that can be read, but {VARIABLE} names it")
        yield chosen
    yield PILLOWS
    yield from filter(is_installed, SYSTEM_FONTS)


@cache
def is_installed(name: str) -> bool:
    try:
        load(name, PROBE_SIZE)
    except OSError:
        return False
    return True


@cache
def load(name: str, size: int) -> Font:
    if name == PILLOWS:
        return cast(Font, ImageFont.load_default(size))
    return ImageFont.truetype(name, size)


@cache
def has_glyph(name: str, character: str) -> bool:
    """Pillow cannot be asked, so draw the character and see whether it is the font's empty box."""
    # The basic layout draws a lone vowel sign as it is, without a dotted circle to carry it.
    font = load(name, PROBE_SIZE).font_variant(layout_engine=ImageFont.Layout.BASIC)
    return bytes(font.getmask(character)) != bytes(font.getmask(NO_CHARACTER))


@cache  # so that it is said once
def say_a_font_is_missing() -> None:
    note(
        "a font is missing, so some characters in the figure are boxes: "
        f"install the Noto fonts, or set {VARIABLE} to a font's file"
    )
