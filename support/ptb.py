"""The words in which captions are compared.

Published CIDEr-D figures split text by the Penn Treebank's rules, as Stanford's tokenizer applies
them, and other rules give other figures.
"""

import re
import unicodedata

from support.scripts import MARKS, lower_case, space_characters

_ABBREVIATIONS = (
    "mr|mrs|ms|dr|prof|st|mt|ft|jr|sr|ave|blvd|rd|inc|co|corp|ltd|bros|dept|etc|vs|capt|lt|sgt|gen"
    "|jan|feb|mar|apr|jun|jul|aug|sept?|oct|nov|dec|mon|tues?|wed|thu|thurs|fri"
)
_CLITIC = r"(?:n't|'(?:s|re|ve|ll|d|m))\b"
_ALNUM = r"[^\W_]"
_REST = rf"(?:{_ALNUM}|[{MARKS}])*"  # of a word, after its first letter or digit
_WORD = _ALNUM + _REST
_AMPERSAND = "\ue000"  # stands for the & of AT&T. It is a private character, so no text has it
_MOST_GROUPS = 16  # of "1,000,000-ton". Without a bound, "a,b,c,..." would take quadratic time
_TOKEN = re.compile(
    rf"""  [a-z]+?(?=n't\b) | {_CLITIC}                                    # do n't, man 's
    | can(?=not\b) | (?:gon|wan)(?=na\b) | got(?=ta\b) | (?:lem|gim)(?=me\b)
    | '(?:n'|n\b|em\b|til\b|cause\b|[2-9]0s\b|\d\d(?=\s|$))               # rock 'n' roll, '90s
    | (?:[a-z](?:\.[a-z])*|{_ABBREVIATIONS})\.(?![a-z]) | no\.(?=\ ?\d)    # u.s., st.
    | {_ALNUM}+(?:[.,]{_ALNUM}+){{1,{_MOST_GROUPS}}}(?:-{_WORD})+           # 2.5-inch
    | [-+]?\d*(?:[.:,]\d+)+ | [-+]\d+                                     # 3.5, 1,000, 10:30
    | [a-z]{_ALNUM}*(?:[.!?@][a-z]{_ALNUM}*)+                               # example.com
    | [a-z]+[aeiouy]'[aeiou][a-z]*                                        # ma'am
    | (?:[dlo]'(?=\w\w))?{_WORD}                                          # dog, o'clock
      (?:[-_/](?:[dlo]')?{_WORD}|{_AMPERSAND}{_WORD})*                    # t-shirt, and/or, at&t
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
    """Words without punctuation. Brackets stay, as they do in pycocoevalcap.

    Not in the paper: a script without spaces is split into characters, as it is for training.
    """
    caption = caption.replace("&amp;", "&")
    caption = re.sub(r"(?<=[A-Z])&(?=[A-Z])", _AMPERSAND, caption)
    caption = lower_case(caption).casefold().translate(_SPELLING)
    tokens = _TOKEN.findall(space_characters(caption))
    return [token.replace(_AMPERSAND, "&") for token in tokens if not _is_punctuation(token)]


def _is_punctuation(token: str) -> bool:
    """pycocoevalcap's list for English, which spares such signs as % and §, and other scripts'."""
    first = token[0]
    if first <= "\u00ff" or "\u2000" <= first <= "\u206f":  # the two blocks that English draws on
        return not token.strip(".-") or token in ",;:?!'`\"" or token in _OTHER_PUNCTUATION
    return unicodedata.category(first).startswith("P") or token in _OTHER_PUNCTUATION
