"""The decision on one tool call. It runs nothing, and reads the disk only to resolve links."""

import os
import re
from collections.abc import Callable, Mapping
from typing import Literal, Protocol

from msgspec import Struct

from jalon.specs.permissions import commands
from jalon.specs.permissions.paths import Place, Where, forms, locate, permits, restricts
from jalon.specs.permissions.protected import Protected, answers_a_request
from jalon.specs.permissions.rules import PATH_TOOLS, Rule, Rules, fits, parse_rule
from jalon.specs.shell.line import Line
from jalon.specs.shell.parse import parse_line
from jalon.specs.shell.reach import reach
from jalon.specs.tools import names_tool, split_entries

MAX_COMMAND_CHARACTERS = 100_000
MAX_PATH_CHARACTERS = 4096
_NOT_FILES = ("/dev/null", "/dev/stdout", "/dev/stderr")
_SUBJECTS = {
    "Bash": "command",
    "Agent": "subagent_type",
    "Skill": "skill",
    "Schedule": "action",
    "Glob": "pattern",
    "Grep": "pattern",
}
_CHANGES_CONFIGURATION = "it may change Jalon's configuration or journal"


class Decision(Struct, frozen=True):
    decision: Literal["allow", "ask", "deny"]
    rule: str | None = None
    needs_person: bool = False
    """This ask waits for a person even when the permission mode is `allow`."""
    reason: str | None = None
    """Why, when the rule alone doesn't say."""


def decide(rules: Rules, tool: str, arguments: Mapping[str, object], where: Where) -> Decision:
    """Deny beats ask, ask beats allow, and a call that no rule covers is asked for."""
    if not rules.offers(tool):
        return Decision("deny", reason=f"this agent doesn't have the tool {tool}")
    try:
        call = _read_call(tool, arguments, where)
    except ValueError as error:
        return Decision("deny", reason=str(error))
    allow, ask, deny = ([parse_rule(text) for text in kind] for kind in (rules.allow, rules.ask, rules.deny))
    if rule := next(filter(call.is_restricted_by, deny), None):
        return Decision("deny", rule.text)
    if outside := _outside_agent_tools(rules, tool, call):
        return outside
    asking = next(filter(call.is_restricted_by, ask), None)
    if reason := call.why_a_person():
        return Decision("ask", asking.text if asking else None, needs_person=True, reason=reason)
    if asking:
        return Decision("ask", asking.text)
    if rule := next(filter(call.might_be_restricted_by, [*deny, *ask]), None):
        return Decision("ask", rule.text, reason="it can't be told from the text whether this rule applies")
    return call.allowed_by(allow) or Decision("allow" if tool == "RequestIntervention" else "ask")


def hider(rules: Rules, where: Where) -> Callable[[str], bool]:
    """A test for the files that Grep and Glob must leave out: those that a Read deny covers."""
    patterns = [rule.pattern for rule in map(parse_rule, rules.deny) if names_tool(rule.tool, "Read")]
    if None in patterns:
        return lambda path: True
    tests = [restricts(pattern, where) for pattern in patterns if pattern]
    return lambda path: (
        bool(tests) and any(test(form) for form in forms(os.path.join(where.working_directory, path)) for test in tests)
    )


class _Call(Protocol):
    def is_restricted_by(self, rule: Rule) -> bool: ...

    def allowed_by(self, rules: list[Rule]) -> Decision | None: ...

    def might_be_restricted_by(self, rule: Rule) -> bool:
        return False

    def why_a_person(self) -> str | None:
        return None


def _read_call(tool: str, arguments: Mapping[str, object], where: Where) -> _Call:
    if tool not in _SUBJECTS and tool not in PATH_TOOLS:
        return _NamedCall(tool, [])
    parameter = _SUBJECTS.get(tool, "file_path")
    subject, folder = arguments.get(parameter), arguments.get("path") or "."
    if not isinstance(subject, str):
        raise ValueError(f"{tool} needs `{parameter}`, as text")
    limit = MAX_PATH_CHARACTERS if parameter == "file_path" else MAX_COMMAND_CHARACTERS
    if len(subject) > limit:
        raise ValueError(f"`{parameter}` is longer than {limit:,} characters")
    if tool == "Bash":
        return _ShellCall(subject, where)
    if tool not in PATH_TOOLS:
        name = subject.strip().removeprefix("/")
        return _NamedCall(tool, [name, f"{name} {arguments.get('args') or ''}".strip()])
    if parameter == "file_path":
        return _FileCall(tool, where.absolute(subject), where)
    if not isinstance(folder, str) or len(folder) > MAX_PATH_CHARACTERS:
        raise ValueError(f"`path` must be text of at most {MAX_PATH_CHARACTERS:,} characters")
    path = where.absolute(folder)
    if tool == "Glob":
        # The pattern can lead out of `path`, so the search starts at its fixed part.
        fixed, *wild = re.split(r"[^/]*[*?\[{]", subject[:MAX_PATH_CHARACTERS], maxsplit=1)
        path = "/" if ".." in "".join(wild) else os.path.join(path, fixed)
    return _FileCall(tool, path, where)


def _outside_agent_tools(rules: Rules, tool: str, call: _Call) -> Decision | None:
    """`tools: Bash(git *)` gives an agent that much of Bash and no more."""
    scopes = [rule for rule in map(parse_rule, (t for t in rules.tools or () if "(" in t)) if rule.tool == tool]
    has_it_whole = any(names_tool(entry, tool) for entry in rules.tools or () if "(" not in entry)
    # Whether a redirect may write is left to the rules.
    if not scopes or has_it_whole or call.allowed_by(scopes + [parse_rule("Edit")] * (tool == "Bash")):
        return None
    return Decision("deny", reason=f"this agent has only {', '.join(rule.text for rule in scopes)}")


def _first_allow(rules: list[Rule], covers: Callable[[Rule], bool]) -> Decision | None:
    return next((Decision("allow", rule.text) for rule in rules if covers(rule)), None)


class _NamedCall(_Call):
    """A sub-agent, skill or action, which patterns match by name, or a tool with nothing for them to match."""

    def __init__(self, tool: str, subjects: list[str]) -> None:
        self._tool = tool
        self._subjects = subjects

    def _fits(self, pattern: str | None, fold: Callable[[str], str]) -> bool:
        if pattern is None:
            return True
        names = split_entries(pattern) if self._tool in ("Agent", "Schedule") else [pattern.removeprefix("/")]
        # `review:*` also reads as every skill whose name starts with `review:`.
        names += [f"{name}*" for name in names if name.endswith(":*")]
        return any(fits(fold(name), fold(subject)) for name in names for subject in self._subjects)

    def is_restricted_by(self, rule: Rule) -> bool:
        is_named = names_tool(rule.tool.lower(), self._tool.lower())
        return is_named and (not self._subjects or self._fits(rule.pattern, str.lower))

    def allowed_by(self, rules: list[Rule]) -> Decision | None:
        return _first_allow(rules, lambda rule: names_tool(rule.tool, self._tool) and self._fits(rule.pattern, str))


class _FileCall(_Call):
    def __init__(self, tool: str, path: str, where: Where) -> None:
        self._tool = tool
        self._path = path
        self._forms = forms(path)
        self._where = where
        self._searches = tool in ("Glob", "Grep")

    def _is_about(self, rule: Rule) -> bool:
        return names_tool(rule.tool, self._tool) or (rule.tool, self._tool) == ("Edit", "Write")

    def is_restricted_by(self, rule: Rule) -> bool:
        if not self._is_about(rule) and not (self._searches and rule.tool == "Read"):
            return False
        if rule.pattern is None or rule.tool not in PATH_TOOLS:
            return True
        return any(map(restricts(rule.pattern, self._where), self._forms))

    def allowed_by(self, rules: list[Rule]) -> Decision | None:
        own = [rule for rule in rules if self._is_about(rule) and (rule.tool in PATH_TOOLS or not rule.pattern)]
        found = [self._allows(own, form) for form in self._forms]
        return found[0] if all(found) else None

    def _allows(self, rules: list[Rule], form: str) -> Decision | None:
        return _first_allow(
            rules, lambda rule: not rule.pattern or permits(rule.pattern, form, self._where, as_folder=self._searches)
        )

    def why_a_person(self) -> str | None:
        is_protected = self._tool in ("Edit", "Write") and Protected(self._where).holds(self._path)
        return _CHANGES_CONFIGURATION if is_protected else None


class _ShellCall(_Call):
    def __init__(self, text: str, where: Where) -> None:
        self._text = text
        self._where = where
        self._line = parse_line(text)
        self._reach = reach(self._line)
        self._written = self._opened(self._reach, writes=True)
        self._files = [_FileCall("Write", place.path, where) for place in self._written]
        self._files += [_FileCall("Read", place.path, where) for place in self._opened(self._reach, writes=False)]

    def _opened(self, line: Line, *, writes: bool) -> list[Place]:
        redirects = dict.fromkeys(redirect for redirect in line.redirects if redirect.writes == writes)
        places = (place for target, _, routes in redirects for place in locate(target, routes, self._where))
        return [place for place in places if place.path not in _NOT_FILES]

    def is_restricted_by(self, rule: Rule) -> bool:
        if not names_tool(rule.tool, "Bash"):
            return any(file.is_restricted_by(rule) for file in self._files)
        pattern = rule.pattern
        return (
            pattern is None
            or commands.restricts_line(pattern, self._text)
            or any(commands.restricts_command(pattern, command) for command in self._reach.commands)
        )

    def might_be_restricted_by(self, rule: Rule) -> bool:
        if rule.tool in ("Edit", "Write"):
            return any(place.is_glob or not place.is_known for place in self._written)
        pattern = rule.pattern
        if rule.tool != "Bash" or pattern is None:
            return False
        return self._reach.is_garbled or any(
            commands.might_restrict_command(pattern, command) for command in self._reach.commands
        )

    def why_a_person(self) -> str | None:
        if answers_a_request(self._reach):
            return "it answers a request, or configures an agent or a schedule"
        return _CHANGES_CONFIGURATION if Protected(self._where).is_written_by(self._reach) else None

    def allowed_by(self, rules: list[Rule]) -> Decision | None:
        if whole := _first_allow(rules, lambda rule: not rule.pattern and names_tool(rule.tool, "Bash")):
            return whole
        if not self._line.is_understood or not self._line.commands or not self._may_redirect(rules):
            return None
        patterns = {rule.pattern: rule.text for rule in rules if rule.tool == "Bash" and rule.pattern}
        if exact := patterns.get(self._text.strip()):
            return Decision("allow", exact)
        used = None
        for command in self._line.commands:
            covering = next((p for p in patterns if commands.permits_command(p, command)), None)
            if covering:
                used = used or patterns[covering]
            elif (command.words or command.assignments) and not commands.needs_no_rule(command, self._where):
                return None
        return Decision("allow", used)

    def _may_redirect(self, rules: list[Rule]) -> bool:
        written, read = (self._opened(self._line, writes=writes) for writes in (True, False))
        if any(
            # Bash turns these two into network connections.
            place.is_glob or not place.is_known or place.path.startswith(("/dev/tcp/", "/dev/udp/"))
            for place in [*written, *read]
        ):
            return False
        return all(_FileCall("Write", place.path, self._where).allowed_by(rules) for place in written)
