"""Column names: which are the same to a person, and how repeated ones are told apart."""

import re
import unicodedata
from collections.abc import Sequence
from typing import Final

_INVISIBLE: Final = "\ufeff\u200b\u200e\u200f\u2060"
_IGNORED: Final = re.compile(rf"[\s_\-\u00ad\u2010-\u2015{_INVISIBLE}]+")


def trim(text: str) -> str:
    return text.strip().strip(_INVISIBLE).strip()


def fold(name: str) -> str:
    """Equal for names that differ only in case, spaces, dashes, underscores or Unicode form."""
    return _IGNORED.sub("", unicodedata.normalize("NFKC", name).casefold())


def number_repeats(names: Sequence[str]) -> tuple[str, ...]:
    """`a, a` becomes `a, a (2)`."""
    taken = set(names)
    unique: dict[str, None] = {}
    for name in names:
        candidate, count = name, 1
        while candidate in unique or (count > 1 and candidate in taken):
            count += 1
            candidate = f"{name} ({count})"
        unique[candidate] = None
    return tuple(unique)
