"""Text -> words: in any script, as BERT spells them, as users type them, as scores count them."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from config import CAPTIONS, MASK, UNK
from support.files import InputError, note

if TYPE_CHECKING:
    from data import Vocabulary

# `\w` leaves out what belongs to the letter before it: marks, such as the vowel signs of Hindi,
# the two joiners of Persian, and the selectors of a Chinese character's form.
_MARKS = "".join(c for c in map(chr, range(0x20000)) if unicodedata.category(c)[0] == "M")
_MARKS += "\u200c\u200d\U000e0100-\U000e01ef"
_WORD = re.compile(rf"\w[\w{_MARKS}]*(?:['-]\w[\w{_MARKS}]*)*")  # "t-shirt" and "man's" are one
_UNSPACED = (  # scripts with no spaces, in which each character with its marks counts as a word
    "\u0e00-\u0eff\u1780-\u17ff"  # Thai, Lao and Khmer
    "\u1000-\u109f\ua9e0-\ua9ff\uaa60-\uaa7f"  # Myanmar
    "\u3040-\u30ff\u31f0-\u31ff\uff66-\uff9f"  # Japanese kana
    "\u3005-\u3007\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"  # Chinese
)
_CHARACTER = re.compile(f" ?([{_UNSPACED}][{_MARKS}]*) ?")


def split(caption: str) -> list[str]:
    """Lower-case words without punctuation, so that no caption can spell a special token."""
    caption = _lower_case(caption).replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")
    caption = re.sub(r" (?='s\b|n't\b)", "", caption)  # Flickr writes "man 's"
    return _WORD.findall(_space_characters(caption))


def join(words: Iterable[str]) -> str:
    return _CHARACTER.sub(r"\1", " ".join(words))


def _space_characters(caption: str) -> str:
    return _CHARACTER.sub(r" \1 ", caption)


def _lower_case(text: str) -> str:
    """Python gives the Turkish "İ" a second dot, which would make "İki" and "iki" two words."""
    return unicodedata.normalize("NFC", text).lower().replace("i\N{COMBINING DOT ABOVE}", "i")


def bert_pieces(word: str, known: dict[str, int]) -> list[str]:
    """WordPiece takes the longest known piece, again and again: "snowy" -> snow ##y. Or none."""
    letters = unicodedata.normalize("NFD", word)  # BERT drops accents
    pieces = []
    for rest in re.split("['-]", "".join(c for c in letters if unicodedata.category(c) != "Mn")):
        prefix = ""
        while rest:
            ends = [end for end in range(1, len(rest[:100]) + 1) if prefix + rest[:end] in known]
            if not ends:
                return []
            pieces.append(prefix + rest[: ends[-1]])
            rest, prefix = rest[ends[-1] :], "##"
    return pieces


# What a user types


def checked(captions: str | Iterable[str], vocabulary: Vocabulary, length: int) -> list[str]:
    """The captions as a list. A note says what the model will not see as it was meant."""
    texts = [captions] if isinstance(captions, str) else list(captions)
    for text in texts:
        if not isinstance(text, str) or not (ids := encode_masks(text, vocabulary)):
            raise InputError(f"the caption {text!r} has no words")
        if MASK in ids[length:]:
            raise InputError(f"a [MASK] of {text!r} lies beyond this model's {length} words")
    typed = [word for text in texts for word in split(text.replace("[MASK]", " "))]
    if unknown := [word for word in dict.fromkeys(typed) if word not in vocabulary.words]:
        note(f"words that this model does not know: {', '.join(unknown[:30])}")
    if cut := sum(len(vocabulary.encode(text)) > length for text in texts):
        note(f"{cut} captions are longer than {length} words, and are cut")
    return texts


def require_paintable(prompt: Sequence[str], vocabulary: Vocabulary) -> None:
    if not 1 <= len(prompt) <= CAPTIONS:
        raise InputError(f"a painting takes one to {CAPTIONS} captions, not {len(prompt)}")
    if any("[MASK]" in text for text in prompt):
        raise InputError("a [MASK] is filled in from a photo, and cannot be painted")
    if all(token == UNK for text in prompt for token in vocabulary.encode(text)):
        raise InputError(f"this model knows no word of the prompt {' / '.join(prompt)!r}")


def encode_masks(template: str, vocabulary: Vocabulary) -> list[int]:
    first, *rest = map(vocabulary.encode, template.split("[MASK]"))
    return first + [token for ids in rest for token in (MASK, *ids)]


def fill_in(templates: list[str], ids: list[int], vocabulary: Vocabulary) -> list[str]:
    """Put a word in each mask. The user's own stay as typed, known to the model or not."""
    tokens = (vocabulary.tokens[i] for i in ids)
    return [re.sub(r"\[MASK\]", lambda _: next(tokens), template) for template in templates]


# Published CIDEr-D figures split text by the Penn Treebank's rules, as Stanford's tokenizer applies
# them, and other rules give other figures.

_ABBREVIATIONS = (
    "mr|mrs|ms|dr|prof|st|mt|ft|jr|sr|ave|blvd|rd|inc|co|corp|ltd|bros|dept|etc|vs|capt|lt|sgt|gen"
    "|jan|feb|mar|apr|jun|jul|aug|sept?|oct|nov|dec|mon|tues?|wed|thu|thurs|fri"
)
_CLITIC = r"(?:n't|'(?:s|re|ve|ll|d|m))\b"
_ALNUM = r"[^\W_]"
_REST = rf"(?:{_ALNUM}|[{_MARKS}])*"  # of a word, after its first letter or digit
_PART = _ALNUM + _REST
_AMPERSAND = "\ue000"  # stands for the & of AT&T. It is a private character, so no text has it
_MOST_GROUPS = 16  # of "1,000,000-ton". Without a bound, "a,b,c,..." would take quadratic time
_TOKEN = re.compile(
    rf"""  [a-z]+?(?=n't\b) | {_CLITIC}                                    # do n't, man 's
    | can(?=not\b) | (?:gon|wan)(?=na\b) | got(?=ta\b) | (?:lem|gim)(?=me\b)
    | '(?:n'|n\b|em\b|til\b|cause\b|[2-9]0s\b|\d\d(?=\s|$))               # rock 'n' roll, '90s
    | (?:[a-z](?:\.[a-z])*|{_ABBREVIATIONS})\.(?![a-z]) | no\.(?=\ ?\d)    # u.s., st.
    | {_ALNUM}+(?:[.,]{_ALNUM}+){{1,{_MOST_GROUPS}}}(?:-{_PART})+           # 2.5-inch
    | [-+]?\d*(?:[.:,]\d+)+ | [-+]\d+                                     # 3.5, 1,000, 10:30
    | [a-z]{_ALNUM}*(?:[.!?@][a-z]{_ALNUM}*)+                               # example.com
    | [a-z]+[aeiouy]'[aeiou][a-z]*                                        # ma'am
    | (?:[dlo]'(?=\w\w))?{_PART}                                          # dog, o'clock
      (?:[-_/](?:[dlo]')?{_PART}|{_AMPERSAND}{_PART})*                    # t-shirt, and/or, at&t
    | [#@][a-z]\w* | [?!]+ | \.+ | -+ | \*+ | _+ | \#+ | \S""",
    re.VERBOSE,
)
# Curly quotes become straight ones, and long dashes and the ellipsis become spaces. The Turkish
# dotless i becomes "i", since both have the capital "I".
_SPELLING = str.maketrans("\u2018\u2019\u201c\u201d\u2013\u2014\u2026\u0131", '`\'""   i')
# Other languages' punctuation that Unicode files among English's, or under another kind: Spanish
# marks, low and angled quotes, the full-width tilde, and the invisible space and direction marks.
_OTHER_PUNCTUATION = "¡¿„«»\uff5e\u200b\u200e\u200f"


def ptb_tokenize(caption: str) -> list[str]:
    """Words without punctuation. Brackets stay, as they do in pycocoevalcap."""
    caption = caption.replace("&amp;", "&")
    caption = re.sub(r"(?<=[A-Z])&(?=[A-Z])", _AMPERSAND, caption)
    caption = _lower_case(caption).casefold().translate(_SPELLING)
    tokens = _TOKEN.findall(_space_characters(caption))
    return [token.replace(_AMPERSAND, "&") for token in tokens if not _is_punctuation(token)]


def _is_punctuation(token: str) -> bool:
    """pycocoevalcap's list for English, which spares such signs as % and §, and other scripts'."""
    first = token[0]
    if first <= "\u00ff" or "\u2000" <= first <= "\u206f":  # the two blocks that English draws on
        return not token.strip(".-") or token in set(",;:?!'`\"") or token in _OTHER_PUNCTUATION
    return unicodedata.category(first).startswith("P") or token in _OTHER_PUNCTUATION
