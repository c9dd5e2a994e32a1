"""Column names: which are the same to a person, and how repeated ones are told apart."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from typing import Final

_INVISIBLE: Final = "\ufeff\u200b\u200e\u200f\u2060"
_IGNORED: Final = re.compile(rf"[\s_\-\u00ad\u2010-\u2015{_INVISIBLE}]+")


def trim(text: str) -> str:
    return text.strip().strip(_INVISIBLE).strip()


def fold(name: str) -> str:
    """Equal for names that differ only in case, spaces, dashes, underscores or Unicode form."""
    return _IGNORED.sub("", unicodedata.normalize("NFKC", name).casefold())


def loosen(name: str) -> str:
    """Equal for names that differ in punctuation too."""
    return "".join(it for it in fold(name) if unicodedata.category(it)[0] not in "PS") or fold(name)


def number_repeats(names: Sequence[str], key: Callable[[str], str] = str) -> tuple[str, ...]:
    """`a, a` becomes `a, a (2)`."""
    taken = set(map(key, names))
    unique: dict[str, str] = {}
    for name in names:
        candidate, count = name, 1
        while key(candidate) in unique or (count > 1 and key(candidate) in taken):
            count += 1
            candidate = f"{name} ({count})"
        unique[key(candidate)] = candidate
    return tuple(unique.values())
