"""What a reader skipped or mended, told in a few lines however long the file."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from support.console import note

EXAMPLES = 3  # remarks of one kind that are printed; the rest are counted
EXCERPT = 80  # characters of a line that a message shows


@dataclass
class Remark:
    where: str  # the file and its line
    what: str  # the same words for all remarks of a kind
    text: str = ""  # what stands there

    def __str__(self) -> str:
        shown = f": {excerpt(self.text)}" if self.text else ""
        return f"{self.where}: {self.what}{shown}"


def excerpt(text: str) -> str:
    """The start of a text, quoted and on one line."""
    text = text.strip()
    return repr(text[:EXCERPT] + "..." if len(text) > EXCERPT else text)


def summarise(remarks: Iterable[Remark]) -> None:
    kinds = defaultdict(list)
    for remark in remarks:
        kinds[remark.what].append(remark)
    for what, alike in kinds.items():
        for remark in alike[:EXAMPLES]:
            note(str(remark))
        if len(alike) > EXAMPLES:
            note(f"and {len(alike) - EXAMPLES} more, {len(alike)} in all: {what}")
