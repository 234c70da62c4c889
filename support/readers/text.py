"""A file of UTF-8 -> its lines, and remarks on them, told briefly however long the file."""

import re
import unicodedata
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from support.console import InputError, note

_EXCERPT = 80  # characters of a line that a message shows
_EXAMPLES = 3  # remarks of one kind that are printed; the rest are counted
_HOW_TO_SAVE = 'save it as UTF-8 (in Excel: Save As, "CSV UTF-8"; in Notepad: Save As, Encoding)'
_CODE_FENCE = re.compile(r"^```\w* *$", re.MULTILINE)  # around a file that was pasted from a chat
Lines = list[tuple[str, str]]  # where each line with text stands, and the line


def read_text(path: Path) -> str:
    """Every line ends in \\n. Byte-order marks go: files that were joined have several."""
    try:
        text = path.read_text(encoding="utf-8")
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror})") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: not UTF-8 text; {_HOW_TO_SAVE}") from None
    if "\0" in text.partition("\n")[0]:  # English in UTF-16 is also valid UTF-8
        raise InputError(f"{path}, line 1: not text, as it holds zero bytes; {_HOW_TO_SAVE}")
    return _CODE_FENCE.sub("", text.replace("\ufeff", ""))


def numbered_lines(path: Path, text: str) -> Lines:
    lines = enumerate(text.split("\n"), 1)
    return [(f"{path}, line {number}", line) for number, line in lines if line.strip()]


def composed(name: str) -> str:
    """One spelling for a name with accents, which macOS writes as marks of their own."""
    return unicodedata.normalize("NFC", name)


def folded(name: str) -> str:
    """A path as file systems that ignore case compare it."""
    return composed(name).casefold()


def has_words(text: str) -> bool:
    return re.search(r"\w", text) is not None


def excerpt(text: str) -> str:
    """The start of a text, quoted and on one line."""
    text = text.strip()
    return repr(text[:_EXCERPT] + "..." if len(text) > _EXCERPT else text)


@dataclass
class Remark:
    where: str  # the file and its line
    what: str  # what was skipped or mended, in the same words for all remarks of a kind
    text: str = ""  # what stands there

    def __str__(self) -> str:
        shown = f": {excerpt(self.text)}" if self.text else ""
        return f"{self.where}: {self.what}{shown}"


def summarise(remarks: list[Remark]) -> None:
    counts: Counter[str] = Counter()
    for remark in remarks:
        counts[remark.what] += 1
        if counts[remark.what] <= _EXAMPLES:
            note(str(remark))
    for what, count in counts.items():
        if count > _EXAMPLES:
            note(f"and {count - _EXAMPLES} more, {count} in all: {what}")
