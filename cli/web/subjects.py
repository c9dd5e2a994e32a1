"""Choosing how to show a value, so that it reads well and no part of it is silently left out."""

import difflib
import json
import re
from collections import Counter
from typing import Any, Final, NamedTuple

from jalon.common.wording import count_of

_MOST_CHARACTERS: Final = 200_000
_MOST_PARTS: Final = 5000
_DEEPEST: Final = 6
_MOST_COLUMNS: Final = 8
# Beyond this, comparing two texts line by line can take seconds.
_MOST_COMPARED_LINES: Final = 1000
_COMMAND_KEYS: Final = ("command", "cmd", "shell", "script")
_HUNK: Final = re.compile(r"^@@ -\d+(,\d+)? \+\d+(,\d+)? @@", re.MULTILINE)
_SIGNS: Final = {"+": "added", "-": "removed", "@": "hunk"}


class View(NamedTuple):
    """`kind` names a branch of the `value` macro, which says what `content` is."""

    kind: str
    content: Any


class Call(NamedTuple):
    """An agent's tool call, or a step, with the rest of what its request says."""

    name: str
    input: View
    why: str
    more: dict[Any, Any]


def as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, indent=2)


def view(value: object, *, most: int = _MOST_CHARACTERS) -> View:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    if len(text) > most:
        return View("cut", (text[:most], len(text)))
    if not isinstance(value, str) and text.count(",") > _MOST_PARTS:
        return View("code", text)
    return _view(value, "", 0)


def _view(value: Any, key: str, depth: int) -> View:
    match value:
        case str() if key.lower() in _COMMAND_KEYS:
            return View("command", value)
        case str() if _HUNK.search(value):
            return View("diff", [(_SIGNS.get(line[:1], ""), line) for line in value.rstrip("\n").split("\n")])
        case str() if key == "content":
            return View("code", value)
        case str() if value.strip():
            return View("text", value)
        case dict() | list() if value and depth == _DEEPEST:
            return View("code", as_json(value))
        case {"old_string": str(old), "new_string": str(new), **rest}:
            return View("record", [*_fields(rest, depth), ("change", View("diff", _changes(old, new)))])
        case dict() if value:
            return View("record", _fields(value, depth))
        case [dict() as first, _, *_] if _is_table(value, list(first)):
            return View("table", (list(first), _cells(value, depth)))
        case list() if value:
            return View("list", [_view(item, "", depth + 1) for item in value])
    return View("literal", json.dumps(value, ensure_ascii=False))


def _fields(record: dict[Any, Any], depth: int) -> list[tuple[str, View]]:
    return [(name, _view(part, name, depth + 1)) for name, part in record.items()]


def _cells(rows: Any, depth: int) -> list[list[View]]:
    return [[_view(cell, "", depth) for cell in row.values()] for row in rows]


def _is_table(rows: Any, columns: list[str]) -> bool:
    return 0 < len(columns) <= _MOST_COLUMNS and all(
        isinstance(row, dict) and list(row) == columns and not any(isinstance(c, dict | list) for c in row.values())
        for row in rows
    )


def _changes(old: str, new: str) -> list[tuple[str, str]]:
    before, after = old.split("\n"), new.split("\n")
    spans: list[Any] = [("replace", 0, len(before), 0, len(after))]
    if max(len(before), len(after)) <= _MOST_COMPARED_LINES:
        spans = difflib.SequenceMatcher(None, before, after).get_opcodes()
    lines = []
    for how, start, end, new_start, new_end in spans:
        if how == "equal":
            lines += [("", f" {line}") for line in before[start:end]]
        else:
            lines += [("removed", f"-{line}") for line in before[start:end]]
            lines += [("added", f"+{line}") for line in after[new_start:new_end]]
    return lines


def _extent(tool: str, subject: dict[Any, Any]) -> str:
    """How much a change to a file does, in words."""
    signs = Counter(line[:1] for line in str(subject["diff"]).split("\n")[2:])
    lines = f"{count_of(signs['-'], 'line')} removed, {signs['+']:,} added"
    if tool == "Edit":
        return f"It replaces {count_of(subject.get('occurrences', 1), 'occurrence')}: {lines}."
    return f"It {'replaces a file that exists' if subject.get('fileDigest') else 'makes a new file'}: {lines}."


def call_in(kind: str, subject: object) -> Call | None:
    """Only where the subject has exactly the fields that the page will show."""
    match kind, subject:
        case "approval", {"agent": str(agent), "tool": str(tool), "input": given, "why": str(why), **rest} if (
            rest.keys() <= {"folder", "diff", "fileDigest", "problem", "occurrences"}
            and isinstance(rest.get("occurrences", 1), int)
        ):
            # The diff has all that the call would do to the file.
            is_diff = isinstance(given, dict) and _HUNK.search(str(rest.get("diff", "")))
            shown = {"file_path": given.get("file_path"), "change": rest["diff"]} if is_diff else given
            more = {"folder": rest.get("folder"), "note": None if is_diff else rest.get("diff") or rest.get("problem")}
            return Call(
                tool, view(shown), why, {"agent": agent, "extent": _extent(tool, rest) if is_diff else ""} | more
            )
        case "doubt", {"step": str(step), "input": given, "why": str(why), **rest}:
            return Call(step, view(given), why, rest)
    return None


def is_plan(kind: str, subject: object) -> bool:
    return kind == "approval" and isinstance(subject, dict) and subject.keys() == {"agent", "task", "plan"}
