"""What is wrong with a source, and how it is shown."""

import unicodedata
from collections.abc import Iterable
from difflib import get_close_matches
from itertools import islice
from typing import Final, Protocol

from msgspec import Struct

from jalon.specs.text import InvalidFile

MAX_FAULTS: Final = 500
MAX_LEVELS: Final = 64

_SHOWN_CHARACTERS: Final = 160
_LONGEST_SENTENCE: Final = 600
_MOST_CANDIDATES: Final = 500


class Fault(Struct, frozen=True):
    """`line` and `column` count from 1. `length` characters are at fault, in the line whose text is `source`."""

    file: str
    line: int
    column: int
    code: str
    message: str
    hint: str
    source: str = ""
    length: int = 1

    def as_line(self) -> str:
        return f"{self.file}:{self.line}:{self.column}: {self.code}: {self.message}"

    def __str__(self) -> str:
        margin = " " * len(str(self.line))
        lines = [f"error[{self.code}]: {self.message}", f"{margin}--> {self.file}:{self.line}:{self.column}"]
        if self.source:
            text, carets = self._excerpt()
            lines += [f"{margin} |", f"{self.line} | {text}", f"{margin} | {carets}"]
        return "\n".join(map(_harmless, [*lines, f"{margin} = help: {self.hint}"]))

    def _excerpt(self) -> tuple[str, str]:
        at = self.column - 1
        start = 0 if at < _SHOWN_CHARACTERS - 20 else at - 60
        end = start + _SHOWN_CHARACTERS
        before = ("..." if start else "") + self.source[start:at]
        marked = self.source[at : min(at + self.length, end)]
        text = before + self.source[at:end] + ("..." if end < len(self.source) else "")
        return text, " " * _width(before) + "^" * max(_width(marked), 1)


class Faults(InvalidFile):
    """All that is wrong with a program, by file and line."""

    def __init__(self, faults: list[Fault]) -> None:
        super().__init__(faults)
        self.faults = faults

    def __str__(self) -> str:
        count = len(self.faults)
        total = f"Stopped at {count} faults." if count >= MAX_FAULTS else f"{count} fault{'s' * (count != 1)}."
        return "\n\n".join([*map(str, self.faults), total])


class Located(Protocol):
    @property
    def span(self) -> tuple[int, int, int]:
        """A line's number, and offsets in it from the first character to after the last."""


class Span(Struct, frozen=True):
    span: tuple[int, int, int]


class Report:
    """Gathers the faults of one file, in a list that all the files of a program share."""

    def __init__(self, file: str, found: list[Fault]) -> None:
        self.file = file
        self.lines: list[str] = []
        self.found = found
        self.warnings: list[Fault] = []

    def __call__(self, at: Located, code: str, message: str, hint: str) -> None:
        line, start, end = at.span
        source = self.lines[line - 1] if self.lines else ""
        self.found.append(Fault(self.file, line, start + 1, code, _short(message), _short(hint), source, end - start))
        if len(self.found) >= MAX_FAULTS:
            raise in_order(self.found)

    def warn(self, at: Located, code: str, message: str, hint: str) -> None:
        line, start, _ = at.span
        if len(self.warnings) < MAX_FAULTS:
            self.warnings.append(Fault(self.file, line, start + 1, code, _short(message), _short(hint)))

    def too_deep(self, at: Located, what: str) -> None:
        message = f"{what} is nested more than {MAX_LEVELS} levels deep, which is the limit."
        self(at, "NestingTooDeep", message, "Give an inner part a name or a declaration of its own.")


def in_order(found: list[Fault]) -> Faults:
    return Faults(sorted(found, key=lambda fault: (fault.file, fault.line, fault.column)))


def suggest(given: str, known: Iterable[str], otherwise: str) -> str:
    """A hint that names the nearest of `known`, if one is near."""
    given = given[:80].lower()
    alike = (name for name in known if abs(len(name) - len(given)) <= 4)
    lowered = {name.lower(): name for name in islice(alike, _MOST_CANDIDATES)}
    close = get_close_matches(given, lowered, n=1, cutoff=0.7)
    return f"Did you mean `{lowered[close[0]]}`?" if close else otherwise


def listed(names: Iterable[str], last: str = "or") -> str:
    *first, final = [f"`{name}`" for name in names] or ["none"]
    return f"{', '.join(first)} {last} {final}" if first else final


def _short(sentence: str) -> str:
    half = _LONGEST_SENTENCE // 2
    return sentence if len(sentence) <= _LONGEST_SENTENCE else f"{sentence[:half]}...{sentence[-half:]}"


def _harmless(text: str) -> str:
    return "".join(it if it.isprintable() else " " if it in "\t\xa0\u202f" else "\ufffd" for it in text)


def _width(text: str) -> int:
    return sum(
        0 if unicodedata.combining(it) else 2 if unicodedata.east_asian_width(it) in "WF" else 1
        for it in _harmless(text)
    )
