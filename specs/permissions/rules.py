"""Permission rules: their syntax, and reading them from a file's `permissions` block."""

import re
from collections.abc import Collection
from difflib import get_close_matches
from fnmatch import fnmatchcase
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

from msgspec import Struct

from jalon.specs.folders import is_claude_file
from jalon.specs.permissions.paths import check_pattern
from jalon.specs.text import InvalidFile
from jalon.specs.tools import BUILT_IN_TOOLS, OPTIONAL_TOOLS, names_tool, restricts_tool, split_entries, tool_of

PATH_TOOLS = ("Edit", "Glob", "Grep", "Read", "Write")
_TAKE_PATTERNS = (*PATH_TOOLS, "Agent", "Bash", "Schedule", "Skill")
_SPELLINGS = {name.lower(): name for name in (*BUILT_IN_TOOLS, "Task")}
_RULE = re.compile(r"([\w.*-]+)\s*(?:\((.*)\))?", re.DOTALL)


class Rules(Struct, frozen=True):
    """Rules as their files wrote them."""

    allow: tuple[str, ...] = ()
    ask: tuple[str, ...] = ()
    deny: tuple[str, ...] = ()
    tools: tuple[str, ...] | None = None
    """An agent's `tools`: a call that none of them covers is denied. None is no restriction."""
    withheld: tuple[str, ...] = ()
    """Tools that the agent doesn't have. Unlike a deny, `Edit` here says nothing of Write."""

    writes_stay_inside: bool = False
    """Write and Edit are denied outside the project."""

    def offers(self, *names: str) -> bool:
        """Whether the model should be shown the tool of these names. One whose name was shortened has two."""
        if any(restricts_tool(name, tool) for name in self.withheld for tool in names):
            return False
        return self.tools is None or any(names_tool(tool_of(entry), tool) for entry in self.tools for tool in names)


class Rule(NamedTuple):
    text: str
    tool: str
    pattern: str | None
    """None covers every call."""


@lru_cache(maxsize=4096)
def parse_rule(text: str) -> Rule:
    """Raises ValueError, with the cause, for a rule that could never match what it seems to."""
    match = _RULE.fullmatch(text.strip())
    if not match or _closes_early(match[2] or ""):
        raise ValueError("write one rule, as Tool or Tool(pattern), such as Bash or Bash(git push *)")
    if not "".join(text.split()).isprintable():
        raise ValueError("it holds an invisible character; type it again")
    tool = tool_of(_SPELLINGS.get(match[1].lower(), match[1]))
    pattern = None if match[2] is None else match[2].strip()
    if pattern == "":
        raise ValueError(f"its pattern is empty; write {tool} to cover every call")
    if pattern and tool in PATH_TOOLS:
        check_pattern(pattern)
    return Rule(text, tool, None if pattern in ("*", ":*") else pattern)


def _closes_early(pattern: str) -> bool:
    """As in `Bash(rm *) Bash(mv *)`, which would otherwise be one rule that matches nothing."""
    bare = re.sub(r"""\\.|'[^']*'|"[^"]*\"""", "", pattern)
    return any(depth < 0 for depth in accumulate((mark == "(") - (mark == ")") for mark in bare))


def fits(pattern: str, text: str) -> bool:
    """`*` is any text, nothing else is special, and a final ` *` or `:*` also stands for no arguments."""
    if pattern.endswith((" *", ":*")):
        start = pattern[:-2].rstrip()
        return _fits_whole(start, text) or _fits_whole(f"{start} *", text)
    return _fits_whole(pattern, text)


def _fits_whole(pattern: str, text: str) -> bool:
    return fnmatchcase(text, re.sub(r"[\[?]", r"[\g<0>]", pattern))


def read_rules(block: object, path: str, warnings: list[str], also_read: Collection[str] = ()) -> Rules:
    """The rules of a `permissions` block. A bad `allow` is a warning; a bad `deny` or `ask` is an error."""
    if block is None:
        return Rules()
    if not isinstance(block, dict):
        raise InvalidFile(f"{path}: `permissions` must hold the lists `allow`, `ask` and `deny`.")
    for key in block.keys() - {"allow", "ask", "deny", *also_read}:
        if meant := get_close_matches(key.lower(), ["ask", "deny", "denied", "disallow"], n=1, cutoff=0.7):
            kind = "ask" if meant == ["ask"] else "deny"
            raise InvalidFile(f"{path}: the rules in `permissions.{key}` would be lost. Name it `{kind}`.")
    warnings += [
        f"{path}: `permissions.{key}` is ignored." for key in block if key not in ("allow", "ask", "deny", *also_read)
    ]
    allow, ask, deny = (_read_list(block.get(kind), kind, path, warnings) for kind in ("allow", "ask", "deny"))
    return Rules(allow, ask, deny)


def _check_allow(rule: Rule, path: str) -> None:
    """Raises ValueError for a rule that allows nothing in Claude Code, and so must allow nothing here."""
    if "*" in rule.tool and not re.match(r"mcp__[^*]+__", rule.tool):
        raise ValueError("a `*` can stand only for the tools of one server, as in mcp__docs__*; name each other tool")
    if rule.pattern and rule.tool in ("Write", "Glob", "Grep") and is_claude_file(path):
        meant = "Edit" if rule.tool == "Write" else "Read"
        raise ValueError(f"in a .claude folder only Edit and Read take a path; write {meant}({rule.pattern})")


def _read_list(value: object, kind: str, path: str, warnings: list[str]) -> tuple[str, ...]:
    entries = split_entries(value) if isinstance(value, str) else [] if value is None else value
    if not isinstance(entries, list):
        raise InvalidFile(f'{path}: `permissions.{kind}` must be a list, such as ["Bash(git push *)"].')
    kept = []
    for entry in entries:
        try:
            if not isinstance(entry, str):
                raise ValueError("a rule is text; put it in quotes")
            rule = parse_rule(entry)
            if kind == "allow":
                _check_allow(rule, path)
        except ValueError as error:
            if kind != "allow":
                raise InvalidFile(f"{path}: the {kind} rule {entry!r} can't be read: {error}.") from None
            warnings.append(f"{path}: the allow rule {entry!r} is ignored: {error}.")
            continue
        kept.append(entry.strip())
        if rule.pattern is not None and rule.tool not in _TAKE_PATTERNS:
            effect = "allows nothing" if kind == "allow" else "covers every call of it"
            warnings.append(f"{path}: {rule.tool} is not a tool that takes a pattern, so {entry!r} {effect}.")
        elif (
            kind != "allow"
            and rule.tool not in (*BUILT_IN_TOOLS, *OPTIONAL_TOOLS)
            and not re.match(r"mcp__|.*\*", rule.tool)
        ):
            warnings.append(f"{path}: the {kind} rule {entry!r} names no built-in tool. Check its spelling.")
    return tuple(kept)
