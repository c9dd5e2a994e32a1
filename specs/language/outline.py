"""A source as lines that hold lines. Each is parsed alone, so one that can't be read hides no fault in another."""

import math
import re
from collections.abc import Iterator
from typing import Final

from jalon.specs.language.faults import MAX_LEVELS, Report, Span
from jalon.specs.language.parsing import Node, parse_line
from jalon.specs.language.tokens import SPACES, Misspelt

_INDENT: Final = 4
_WORD: Final = re.compile(r"\w+")
_ENDING: Final = re.compile(r"[:;]\s*(#.*)?")
# The rule for the lines under each kind of line.
_HOLDS: Final = {
    "record": "field",
    "field": "constraints",
    "enum": "member",
    "routine": "clause",
    "trigger": "trigger_clause",
    "on_failure": "recovery",
    "match": "case",
    **dict.fromkeys(["limits", "trigger_limits"], "limit"),
    **dict.fromkeys(["call", "parallel", "show", "ask", "human"], "option"),
    **dict.fromkeys(["do", "if", "else_if", "else", "for", "while", "case", "on_rejected", "on_expired"], "statement"),
}
_MAY_BE_EMPTY: Final = frozenset({"record", "field", "routine", "call", "human", "show", "ask", "parallel"})
_OPENERS: Final = {"if": "if", "elif": "if", "else": "if", "for": "for", "while": "while", "match": "match", "do": "do"}


class Line:
    """One that can't be read has the kind `unread`. Its fault is reported, and what it may have meant is excused."""

    __slots__ = ("held", "kind", "level", "number", "parts", "source", "span")

    def __init__(self, number: int, source: str, start: int, level: int) -> None:
        self.number = number
        self.source = source
        self.level = level
        self.span = (number, start, len(source.rstrip()))
        self.kind = "unread"
        self.parts: list[Node] = []
        self.held: list[Line] = []

    @property
    def damaged(self) -> bool:
        return any(line.kind == "unread" for line in self.held)

    @property
    def words(self) -> list[str]:
        return _WORD.findall(self.source)

    def all(self, kind: str) -> "list[Line]":
        return [line for line in self.held if line.kind == kind]

    def walk(self) -> "Iterator[Line]":
        lines = [self]
        for line in lines:
            lines += line.held
            yield line

    def unread_words(self) -> set[str]:
        return {word for line in self.walk() if line.kind == "unread" for word in line.words}


def outline(report: Report) -> Line:
    """A line that holds the file's declarations."""
    root = Line(1, "", 0, -1)
    holders, lines = [root], _lines(report)
    if not any(line.level for line in lines) and (clause := next(filter(_is_clause, lines), None)):
        hint = "Indent each clause by four spaces, and what a line holds by four more than it."
        report(clause, "AstError", "No line of this file is indented. Was that lost in a copy?", hint)
        root.held = lines
        _parse(lines[0], "declaration", report, quietly=True)
        return root
    for line in lines:
        while holders[-1].level >= line.level:
            holders.pop()
        holders[-1].held.append(line)
        holders.append(line)
    _read(root, "declaration", report, 0)
    return root


def _is_clause(line: Line) -> bool:
    return line.words[:1] in (["takes"], ["gives"], ["do"])


def _lines(report: Report) -> list[Line]:
    """A habit, such as tabs or two spaces a level, is one fault for the whole file."""
    found = []
    for number, source in enumerate(report.lines, 1):
        if (content := source.lstrip(SPACES)) and content[0] != "#":
            start = len(source) - len(content)
            found.append((number, source, start, start + source.count("\t", 0, start) * (_INDENT - 1)))
    if tabbed := [Span((number, 0, start)) for number, _, start, width in found if width != start]:
        count = f" So are {len(tabbed) - 1:,} more." if tabbed[1:] else ""
        report(tabbed[0], "AstError", f"This line is indented with a tab.{count}", "Indent by four spaces a level.")
    unit = math.gcd(*(width for *_, width in found))
    number, _, start, width = next((it for it in found if it[3]), (0, "", 0, 0))
    if unit == width and unit in (2, 3, 8) and any(it[3] > unit or unit < _INDENT for it in found):
        message = f"This file is indented by {unit} spaces a level."
        report(Span((number, 0, start)), "AstError", message, "Indent by four spaces a level.")
    else:
        unit = _INDENT
    lines: list[Line] = []
    for number, source, start, width in found:
        level = (width + unit // 2) // unit
        if width % unit:
            message = f"This line is indented by {width} spaces, which is not a multiple of four."
            report(Span((number, 0, start)), "AstError", message, "Indent by four spaces a level.")
            level = min(level, lines[-1].level + 1) if lines else 0
        lines.append(Line(number, source, start, level))
    return lines


def _read(holder: Line, rule: str, report: Report, blocks: int) -> None:
    blocks += rule == "statement"
    if blocks > MAX_LEVELS:
        return report.too_deep(holder.held[0], "This block")
    if (first := holder.held[:1]) and first[0].level > holder.level + 1:
        spaces = (holder.level + 1) * _INDENT
        hint = f"Indent it by {spaces} spaces." if spaces else "Remove the spaces before it."
        report(first[0], "AstError", "This line is indented too far.", hint)
    previous = None
    for line in holder.held:
        # Lines that have slipped out of a block would each be a fault, and one of them says it all.
        slipped = previous is not None and _awaits_lines(previous)
        # A bracket that closes the lines above it has been told of with the first of them.
        closes = previous is not None and previous.kind == "unread" and line.source[line.span[1]] in ")]}"
        _parse(line, rule, report, quietly=slipped or closes)
        if previous and previous.kind == "call" and line.kind == "unread" and line.words[:1] == ["with"]:
            # It is told that it belongs under that call, which so lacks no argument.
            previous.held.append(_gap(previous))
            slipped = True
        inner = _HOLDS.get(line.kind if line.kind != "unread" else _opener(line, rule))
        if inner and line.held:
            _read(line, inner, report, blocks)
        elif inner and line.kind not in (*_MAY_BE_EMPTY, "unread"):
            report(line, "AstError", "There is nothing under this line.", "Indent its lines four spaces more than it.")
            line.held.append(_gap(line))
        elif line.held and line.kind != "unread":
            message = "This line is indented under one that holds none."
            report(line.held[0], "AstError", message, "Put it in line with the one above, or join the two.")
        if not (slipped and line.kind == "unread"):
            previous = line
    return None


def _gap(holder: Line) -> Line:
    """Stands for the lines that it lacks."""
    return Line(holder.number, "", 0, holder.level + 1)


def _awaits_lines(line: Line) -> bool:
    return bool(line.held) and not line.held[-1].source


def _opener(line: Line, rule: str) -> str:
    """The kind of a line that can't be read, where its first word tells what it holds."""
    return _OPENERS.get("".join(line.words[:1]), "") if rule in ("statement", "clause") else ""


def _parse(line: Line, rule: str, report: Report, *, quietly: bool, end: int | None = None) -> None:
    try:
        node = parse_line(line.source[:end], line.number, rule, explain=not quietly)
    except Misspelt as fault:
        if not quietly:
            report(Span((line.number, fault.start, fault.end)), fault.code, fault.message, fault.hint)
            # Without its last sign the line is likely right, and all that it holds can then be checked.
            if end is None and fault.start > line.span[1] and _ENDING.fullmatch(line.source, fault.start):
                _parse(line, rule, report, quietly=False, end=fault.start)
    else:
        line.kind, line.parts, line.span = str(node.data), node.parts, node.span
