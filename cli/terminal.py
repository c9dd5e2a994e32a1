"""Writing to the terminal. Control characters in a run's text are escaped, so the terminal never acts on them."""

import functools
import io
import json
import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import Final

from rich.console import Console
from rich.text import Text

_BRIEF_CHARACTERS: Final = 200
# Control characters but for newline and tab, and those that reorder text or can't be seen.
_UNSAFE: Final = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\xad\u034f\u061c\u115f\u1160\u180e\u200b\u200e\u200f\u2028-\u202e\u2060-\u206f"
    "\u3164\ud800-\udfff\ufeff\uffa0\ufff9-\ufffb\U000e0000-\U000e0fff]"
)


def prepare_streams() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")


def _spell(found: re.Match[str]) -> str:
    return f"\\u{code:04x}" if (code := ord(found[0])) <= 0xFFFF else f"\\U{code:08x}"


def safe(text: str) -> str:
    return _UNSAFE.sub(_spell, text.replace("\r\n", "\n"))


def line(*parts: str | tuple[str, str]) -> Text:
    """One line, from texts and (text, style) pairs. A newline in them can't start a line that looks like ours."""
    styled = ((part, "") if isinstance(part, str) else part for part in parts)
    return Text.assemble(*((safe(text).replace("\n", "\\n"), style) for text, style in styled))


@functools.cache
def console(*, stderr: bool) -> Console:
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)


def show(lines: Iterable[Text], *, stderr: bool = False) -> None:
    output = console(stderr=stderr)
    if output.is_terminal and not output.no_color:
        for text in lines:
            output.print(text)
    else:
        output.file.write("".join(f"{text.plain}\n" for text in lines))
        output.file.flush()


def note(text: str) -> None:
    show([line(text)], stderr=True)


def log(*lines: Text) -> None:
    """Write to stderr, ignoring errors: a reader that has gone away is no reason to stop a run or a server."""
    with suppress(OSError):
        show(lines, stderr=True)


def warning_lines(warnings: Iterable[str]) -> list[Text]:
    return [line(("warning: ", "yellow"), text) for text in warnings]


def complain(message: str) -> None:
    first, *rest = message.split("\n")
    show([line(("error: ", "bold red"), first), *(line("  ", more) for more in rest)], stderr=True)


def complain_of(error: Exception) -> None:
    """A compiler's faults come already laid out."""
    if hasattr(error, "faults"):
        show(map(line, str(error).split("\n")), stderr=True)
    else:
        complain(str(error))


def print_json(value: object) -> None:
    print(json.dumps(value), flush=True)


def as_text(value: object) -> str:
    """Text bare, and anything else as JSON."""
    if isinstance(value, str):
        return value
    compact = json.dumps(value, ensure_ascii=False)
    return compact if len(compact) <= 100 else json.dumps(value, ensure_ascii=False, indent=2)


def brief(value: object) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _BRIEF_CHARACTERS else f"{text[:_BRIEF_CHARACTERS]}…"


def print_result(value: object, *, as_json: bool) -> None:
    if as_json:
        print_json(value)
    elif value is not None:
        print(safe(as_text(value)), flush=True)
