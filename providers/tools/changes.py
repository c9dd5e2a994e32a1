"""What a Write or an Edit would do to a file. It is worked out first, to be shown, checked and perhaps undone."""

import difflib
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Final

import msgspec

from jalon.providers.redaction import Secrets
from jalon.providers.text import storable
from jalon.providers.tools.files import WRITING, digest, digest_of_file, replace_file
from jalon.providers.tools.results import ToolResult
from jalon.providers.tools.workspace import FAILURES, ToolFailure, Workspace

MAX_MIB: Final = 16
MAX_BYTES: Final = MAX_MIB << 20
_MOST_KEPT_BYTES: Final = 2 << 20
# Beyond this, comparing line by line can take many seconds.
_MOST_COMPARED_LINES: Final = 5000
_CONTEXT_LINES: Final = 3
_LINE: Final = re.compile(rb"[^\n]*\n|[^\n]+")


class Undo(msgspec.Struct, frozen=True):
    """The file was as it is now, but with `removed` in place of the bytes from `start` to `end`."""

    start: int
    end: int
    removed: bytes

    def apply(self, data: bytes) -> bytes:
        return data[: self.start] + self.removed + data[self.end :]


class Change(msgspec.Struct, frozen=True, omit_defaults=True):
    """`before` and `after` are the file's SHA-256, or empty for no file. Format 1 has only the first three fields.

    `path` has its links resolved. There is no `undo` if what is replaced is too large to keep, or holds a key.
    """

    before: str
    after: str
    result: ToolResult
    path: str = ""
    diff: str = ""
    undo: Undo | None = None
    # How many places an Edit changes.
    occurrences: int = 1


def describe(path: Path, old: bytes | None, new: bytes, summary: str, workspace: Workspace) -> Change:
    """`old` is None if there is no file, or one that is too large to read."""
    real, before = os.path.realpath(path), digest_of_file(path) if old is None else digest(old)
    label, secrets = workspace.label(Path(os.path.normpath(path))), workspace.secrets
    if old is None and before:
        diff, undo = f"{label}, of over {MAX_MIB} MiB, is replaced by {len(new):,} bytes.\n", None
    else:
        diff, undo = _compare(old, new, label, secrets)
    return Change(before, digest(new), workspace.result(summary), real, storable(secrets.redact(diff)), undo)


def apply(
    named: str, change: Change, content: Callable[[], bytes], workspace: Workspace, *, is_repeat: bool = False
) -> ToolResult:
    """Write atomically, provided that the file is still as it was. Only a repeat may find its work done."""
    path, expected = workspace.locate(named), (change.before, change.after) if is_repeat else (change.before,)
    try:
        with WRITING:
            is_same_file = change.path in ("", os.path.realpath(path))
            if not is_same_file or (now := digest_of_file(path)) not in expected:
                raise ToolFailure(
                    f"{named} has changed since this call was made, so nothing was written. "
                    "Read it again, keep what was changed, and make a new call."
                )
            if now != change.after:
                replace_file(path, content())
    except FAILURES as error:
        return workspace.failure(error)
    return change.result


def _compare(old: bytes | None, new: bytes, label: str, secrets: Secrets) -> tuple[str, Undo | None]:
    before, after = _LINE.findall(old or b""), _LINE.findall(new)
    head = _count_equal(before, after)
    tail = _count_equal(before[head:][::-1], after[head:][::-1])
    start, removed = sum(map(len, before[:head])), b"".join(before[head : len(before) - tail])
    undo: Undo | None = Undo(start, len(new) - sum(map(len, after[len(after) - tail :])), removed)
    text = removed.decode(errors="replace")
    if len(removed) > _MOST_KEPT_BYTES or secrets.redact(text) != text:
        undo = None
    if b"\0" in removed or len(removed) > _MOST_KEPT_BYTES:
        return f"{len(removed):,} bytes of {label}, too many or too unlike text to show, are replaced.\n", undo
    first, spared = max(head - _CONTEXT_LINES, 0), max(tail - _CONTEXT_LINES, 0)
    was, now = ([it.decode(errors="replace") for it in side[first : len(side) - spared]] for side in (before, after))
    hunks = "".join(_hunks(was, now, first))
    return f"--- {os.devnull if old is None else label}\n+++ {label}\n{hunks}" if hunks or old is None else "", undo


def _count_equal(one: list[bytes], other: list[bytes]) -> int:
    return next((at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other)))


def _hunks(was: list[str], now: list[str], offset: int) -> list[str]:
    """In the unified format, for lines that start `offset` lines into their files."""
    if min(len(was), len(now)) > _MOST_COMPARED_LINES:
        lines = [f"@@ -1,{len(was)} +1,{len(now)} @@\n", *(f"-{it}" for it in was), *(f"+{it}" for it in now)]
    else:
        lines = list(difflib.unified_diff(was, now, n=_CONTEXT_LINES))[2:]
    for at, line in enumerate(lines):
        if line.startswith("@@"):
            lines[at] = re.sub(r"(?<=[-+])\d+", lambda number: str(int(number[0]) + offset), line)
        elif not line.endswith("\n"):
            lines[at] += "\n\\ No newline at end of file\n"
    return lines
