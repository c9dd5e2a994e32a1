"""A generous reading of text that can't be parsed. It finds what to refuse, and never what to allow."""

import re
import shlex
from collections.abc import Iterator
from contextlib import suppress
from itertools import dropwhile

from jalon.specs.shell.line import Word, Words, unknown

KEYWORDS = frozenset(
    {"!", "{", "}", "[[", "]]", "case", "coproc", "do", "done", "elif", "else", "esac", "fi", "for"}
    | {"function", "if", "in", "select", "then", "until", "while"}
)
_REDIRECT = re.compile(r"(?:(?<!\S)(?:\d+|\{\w+\}))?(<>|>>?[|&]?|<{1,3}&?)[ \t]*([^\s;&|()<>`]+)")
_SEPARATOR = re.compile(r"[;&|()`\n\r]|\s\{\s")
_QUOTING = re.compile(r"""\$?['"]|\\""")


def guess_commands(text: str) -> Iterator[Words]:
    """Whatever stands where a command could, whether or not it is inside quotes."""
    for reading in _readings(text):
        for piece in _SEPARATOR.split(_REDIRECT.sub(" ", reading)):
            splits = [_QUOTING.sub("", piece).split()]
            with suppress(ValueError):  # A separator inside quotes leaves them unbalanced.
                splits.append(shlex.split(piece))
            for split in dict.fromkeys(map(tuple, splits)):
                if words := tuple(map(_word, dropwhile(KEYWORDS.__contains__, split))):
                    yield words


def guess_redirects(text: str) -> Iterator[tuple[Word, bool]]:
    """Each file that seems to be opened, and whether for writing."""
    for reading in _readings(text):
        for operator, target in _REDIRECT.findall(reading):
            if not operator.startswith("<<") and not (operator.endswith("&") and target.isdigit()):
                yield _word(_QUOTING.sub("", target)), ">" in operator


def _readings(text: str) -> list[str]:
    # A backslash joins two lines, except in a comment or after another backslash.
    return list(dict.fromkeys([text.replace("\\\n", ""), text]))


def _word(text: str) -> Word:
    return Word(re.sub(r"\$\{?(\w*)\}?", lambda match: unknown(match[1] or "_"), text), text)
