"""Not in the paper: what a word is in any script."""

import re
import unicodedata


def _mark_ranges() -> str:
    """Unicode's combining marks, as ranges for a character class. `re` has no name for them."""
    characters = map(chr, range(0x20000))  # every alphabet lies in these first two planes
    kinds = "".join(unicodedata.category(character)[0] for character in characters)
    return "".join(f"{chr(run.start())}-{chr(run.end() - 1)}" for run in re.finditer("M+", kinds))


# `\w` leaves out what belongs to the letter before it: marks, such as the vowel signs of Hindi and
# Thai, and the two joiners, which shape letters in Persian and in the Indic scripts.
MARKS = _mark_ranges()
MARKS += "\N{ZERO WIDTH NON-JOINER}\N{ZERO WIDTH JOINER}"
MARKS += "\U000e0100-\U000e01ef"  # these choose among the forms of a Chinese character

WORD = re.compile(rf"\w[\w{MARKS}]*(?:['-]\w[\w{MARKS}]*)*")  # "t-shirt" and "man's" are one

# These scripts put no spaces between words. Finding the words would take a dictionary, so each
# character, with its marks, counts as one.
UNSPACED = (
    "\u0e00-\u0eff"  # Thai and Lao
    "\u1000-\u109f\ua9e0-\ua9ff\uaa60-\uaa7f"  # Myanmar
    "\u1780-\u17ff"  # Khmer
    "\u3040-\u30ff\u31f0-\u31ff\uff66-\uff9f"  # Japanese kana
    "\u3005-\u3007\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"  # Chinese characters
)
CHARACTER = re.compile(f"[{UNSPACED}][{MARKS}]*")
_SPACED_CHARACTER = re.compile(f" ?({CHARACTER.pattern}) ?")


def space_characters(caption: str) -> str:
    """Put spaces around each character of an unspaced script, which makes it a word."""
    return CHARACTER.sub(r" \g<0> ", caption)


def join_characters(caption: str) -> str:
    """Take those spaces out again: "一 只 dog 在 跑" -> "一只dog在跑"."""
    return _SPACED_CHARACTER.sub(r"\1", caption)


def lower_case(text: str) -> str:
    """Python gives the Turkish "İ" a second dot, which would make "İki" and "iki" two words."""
    return unicodedata.normalize("NFC", text).lower().replace("i\N{COMBINING DOT ABOVE}", "i")
