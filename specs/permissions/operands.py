"""The files that well-known programs read or write, as far as their arguments name them."""

import itertools
import re
from collections.abc import Iterator

from jalon.specs.shell.line import Line, Redirect, Word

_READERS = frozenset(
    {".", "base64", "bat", "cat", "cmp", "comm", "cut", "diff", "fold", "head", "hexdump", "less", "more", "nl", "od"}
    | {"paste", "rev", "sort", "source", "strings", "tac", "tail", "uniq", "wc", "xxd", "zcat"}
)
_GREPS = frozenset({"egrep", "fgrep", "grep", "rg"})
# Their first operand is a pattern or a script, unless an option gives that.
_FILTERS = _GREPS | {"awk", "gawk", "jq", "mawk", "sed"}
_WRITERS = frozenset({"chmod", "mkdir", "rm", "shred", "tee", "touch", "truncate", "unlink"})
_COPIERS = frozenset({"cp", "install", "ln", "mv"})


def opened_by(line: Line) -> list[Redirect]:
    """Each as the redirect that would open it in the same way."""
    return [
        Redirect(word, writes, command.routes)
        for command in line.commands
        if command.words and not command.is_guess
        for word, writes in _opened(command.words[0].program, command.words[1:])
    ]


def _opened(program: str, arguments: tuple[Word, ...]) -> Iterator[tuple[Word, bool]]:
    options = [word.text for word in arguments if word.text.startswith("-")]
    operands = [word for word in arguments if word.shape and not word.text.startswith("-")]
    values = {option.text: word for option, word in itertools.pairwise(arguments) if option.text.startswith("-")}
    if program == "sort" and (output := values.get("-o") or values.get("--output")):
        yield output, True
    if program in _READERS or program in _WRITERS:
        yield from ((word, program in _WRITERS) for word in operands)
    elif program in _FILTERS:
        has_pattern = any(re.match(r"-[a-zA-Z]*f$|-e.|--(regexp|expression|file)=", option) for option in options)
        in_place = program == "sed" and any(re.match(r"-[a-zA-Z]*i|--in-place", option) for option in options)
        counts = [values.get(option) for option in ("-A", "-B", "-C", "-m")] if program in _GREPS else []
        operands = [word for word in operands if not any(word is count for count in counts)]
        yield from ((word, in_place) for word in operands[0 if has_pattern else 1 :])
    elif program in _COPIERS and operands:
        target = values.get("-t") or values.get("--target-directory") or operands[-1]
        sources = [word for word in operands if word is not target]
        yield target, True
        for source in sources:
            yield source, program == "mv"
            yield Word(f"{target.shape}/{source.shape.rstrip('/').rpartition('/')[2]}", target.source), True
    elif program == "dd":
        named = (word for word in operands if word.shape[:3] in ("if=", "of="))
        yield from ((Word(word.shape[3:], word.source), word.shape[0] == "o") for word in named)
