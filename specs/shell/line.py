"""The parts of a shell line: words, commands and redirects."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

MAX_BRACE_WORDS = 64

# In a word's shape, a quoted `*` or `{` is moved to a private plane so that it isn't taken for syntax,
# and a value that only the shell will know stands between two NULs.
_QUOTE = {ord(character): 0xF0000 + ord(character) for character in "*?[]{},~"}
_UNQUOTE = {moved: original for original, moved in _QUOTE.items()}
RESERVED_CHARACTERS = re.compile("[\0\U000f0000-\U000f007f]")
_VARIABLE = re.compile("\0([^\0]*)\0")
_ASSIGNMENT = re.compile(r"[A-Za-z_][A-Za-z0-9_]*\+?=")


def quoted(text: str) -> str:
    return text.translate(_QUOTE)


def unknown(variable: str = "_") -> str:
    return f"\0{variable}\0"


class Word(NamedTuple):
    shape: str
    source: str

    @property
    def text(self) -> str:
        """Without its quotes; what isn't known yet reads `${NAME}`."""
        shape = self.shape if self.is_known else _VARIABLE.sub(r"${\1}", self.shape)
        return shape if shape.isascii() else shape.translate(_UNQUOTE)

    @property
    def is_known(self) -> bool:
        return "\0" not in self.shape

    @property
    def known_start(self) -> str:
        return self.shape.partition("\0")[0].translate(_UNQUOTE)

    @property
    def is_glob(self) -> bool:
        return "*" in self.shape or "?" in self.shape or "]" in self.shape.partition("[")[2]

    @property
    def is_literal(self) -> bool:
        return self.is_known and not self.is_glob

    @property
    def assigns(self) -> str | None:
        """`NAME=` when the word has the form of an assignment."""
        match = _ASSIGNMENT.match(self.source)
        return match[0] if match else None

    @property
    def program(self) -> str:
        """As a program's name: without its folder, and in lower case since some file systems ignore case."""
        return self.text.rpartition("/")[2].lower()


ANY_WORD = Word(unknown(), "$_")

Words = tuple[Word, ...]
Route = tuple[Word, ...]
"""The arguments of the `cd` commands that lead to a directory."""


def expand_braces(word: Word) -> list[Word]:
    """`a{b,c}` gives `ab` and `ac`. Ranges, nests and long products give one unknown word."""
    start, _, rest = word.shape.partition("{")
    inside = rest.rpartition("}")[0]
    if "," not in inside and ".." not in inside:
        return [word]
    too_hard = [Word(start + unknown(), word.source)]
    shapes = [""]
    for index, piece in enumerate(re.split(r"\{([^{}]*)\}", word.shape)):
        choices = piece.split(",") if index % 2 else [piece]
        is_plain = len(choices) > 1 if index % 2 else "{" not in piece and "}" not in piece
        if not is_plain or len(shapes) * len(choices) > MAX_BRACE_WORDS:
            return too_hard
        shapes = [shape + choice for shape in shapes for choice in choices]
    return [Word(shape, Word(shape, "").text) for shape in shapes if shape]


class Command(NamedTuple):
    assignments: Words
    words: Words
    routes: frozenset[Route]
    """Every directory that it might run in."""
    reads_pipe: bool = False
    stdin: str | None = None
    """The text of its here-document or here-string."""
    is_guess: bool = False


class Redirect(NamedTuple):
    target: Word
    writes: bool
    routes: frozenset[Route]


@dataclass
class Line:
    commands: list[Command] = field(default_factory=list)
    redirects: list[Redirect] = field(default_factory=list)
    is_understood: bool = True
    """Only syntax that we know: these commands and redirects are all there is."""
    is_garbled: bool = False
    """Bash may split the line elsewhere than we did, so even a wide search may have missed a command."""
