"""A file of UTF-8 -> text."""

from pathlib import Path

from support.console import InputError

HOW_TO_SAVE = 'save it as UTF-8 (in Excel: Save As, "CSV UTF-8"; in Notepad: Save As, Encoding)'


def read_text(path: Path) -> str:
    """Every line ends in \\n. Byte-order marks go: files that were joined have several."""
    try:
        text = path.read_text(encoding="utf-8")
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror})") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: not UTF-8 text; {HOW_TO_SAVE}") from None
    if "\0" in text.partition("\n")[0]:  # English in UTF-16 is also valid UTF-8
        raise InputError(f"{path}, line 1: not text, as it holds zero bytes; {HOW_TO_SAVE}")
    return text.replace("\ufeff", "")
