"""The decision on one tool call. It runs nothing, and reads the disk only to resolve links and wildcards."""

import functools
import os
import re
from collections.abc import Callable, Mapping
from glob import iglob
from itertools import islice
from typing import Literal, Protocol

from msgspec import Struct

from jalon.specs.permissions import commands
from jalon.specs.permissions.operands import opened_by
from jalon.specs.permissions.paths import Place, Where, below, forms, locate, permits, restricts
from jalon.specs.permissions.protected import Protected, answers_a_request
from jalon.specs.permissions.rules import PATH_TOOLS, Rule, Rules, fits, parse_rule
from jalon.specs.shell.line import Line, Redirect
from jalon.specs.shell.parse import parse_line
from jalon.specs.shell.reach import reach
from jalon.specs.tools import names_tool, restricts_tool, split_entries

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
_IS_RUN_BY_OTHERS = "it writes a file that git, a shell or another program runs"
_MOST_MATCHES = 1000


class Decision(Struct, frozen=True):
    decision: Literal["allow", "ask", "deny"]
    rule: str | None = None
    needs_person: bool = False
    """This ask waits for a person even when the permission mode is `allow`."""
    reason: str | None = None
    """Why, when the rule alone doesn't say."""


def decide(rules: Rules, tool: str, arguments: Mapping[str, object], where: Where, full_name: str = "") -> Decision:
    """Deny beats ask, ask beats allow, and a call that no rule covers is asked for.

    A tool whose name was shortened for the model is also known by its `full_name`.
    """
    if not rules.offers(tool, full_name or tool):
        return Decision("deny", reason=f"this agent doesn't have the tool {tool}")
    try:
        call = _NamedCall(tool, [], full_name) if full_name else _read_call(tool, arguments, where)
    except ValueError as error:
        return Decision("deny", reason=str(error))
    allow, ask, deny = ([parse_rule(text) for text in kind] for kind in (rules.allow, rules.ask, rules.deny))
    if rule := next(filter(call.is_restricted_by, deny), None):
        return Decision("deny", rule.text)
    if rule := next(filter(call.writes_what_is_hidden_by, deny), None):
        return Decision("deny", rule.text, reason="a file that may not be read may not be written")
    if rules.writes_stay_inside and isinstance(call, _FileCall) and call.writes and not call.is_inside:
        return Decision("deny", reason="the settings block writes outside the project")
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

    def writes_what_is_hidden_by(self, rule: Rule) -> bool:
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

    def __init__(self, tool: str, subjects: list[str], full_name: str = "") -> None:
        self._tool = tool
        self._names = {tool, full_name or tool}
        self._subjects = subjects

    def _fits(self, pattern: str | None, fold: Callable[[str], str]) -> bool:
        if pattern is None:
            return True
        names = split_entries(pattern) if self._tool in ("Agent", "Schedule") else [pattern.removeprefix("/")]
        # `review:*` also reads as every skill whose name starts with `review:`.
        names += [f"{name}*" for name in names if name.endswith(":*")]
        return any(fits(fold(name), fold(subject)) for name in names for subject in self._subjects)

    def is_restricted_by(self, rule: Rule) -> bool:
        is_named = any(restricts_tool(rule.tool, name) for name in self._names)
        return is_named and (not self._subjects or self._fits(rule.pattern, str.lower))

    def allowed_by(self, rules: list[Rule]) -> Decision | None:
        own = [rule for rule in rules if any(names_tool(rule.tool, name) for name in self._names)]
        return _first_allow(own, lambda rule: self._fits(rule.pattern, str))


class _FileCall(_Call):
    def __init__(self, tool: str, path: str, where: Where) -> None:
        self._tool = tool
        self.path = path
        self._forms = forms(path)
        self._where = where
        self._searches = tool in ("Glob", "Grep")
        self.writes = tool in ("Edit", "Write")

    @property
    def is_inside(self) -> bool:
        roots = forms(self._where.project_root)
        return all(any(below(root, form) is not None for root in roots) for form in self._forms)

    def _is_about(self, rule: Rule) -> bool:
        return names_tool(rule.tool, self._tool) or (rule.tool, self._tool) == ("Edit", "Write")

    def is_restricted_by(self, rule: Rule) -> bool:
        if not self._is_about(rule) and not (self._searches and rule.tool == "Read"):
            return False
        if rule.pattern is None or rule.tool not in PATH_TOOLS:
            return True
        return any(map(restricts(rule.pattern, self._where), self._forms))

    def writes_what_is_hidden_by(self, rule: Rule) -> bool:
        pattern = rule.pattern if self.writes and rule.tool == "Read" else None
        return pattern is not None and any(map(restricts(pattern, self._where), self._forms))

    def allowed_by(self, rules: list[Rule]) -> Decision | None:
        own = [rule for rule in rules if self._is_about(rule) and (rule.tool in PATH_TOOLS or not rule.pattern)]
        own += [rule for rule in rules if self._searches and rule.tool == "Read" and rule.pattern]
        found = [self._allows(own, form) for form in self._forms]
        return found[0] if all(found) else None

    def _allows(self, rules: list[Rule], form: str) -> Decision | None:
        return _first_allow(
            rules, lambda rule: not rule.pattern or permits(rule.pattern, form, self._where, as_folder=self._searches)
        )

    def why_a_person(self) -> str | None:
        if not self.writes:
            return None
        if (protected := Protected(self._where)).holds(self.path):
            return _CHANGES_CONFIGURATION
        return _IS_RUN_BY_OTHERS if protected.is_run_by_others(self.path) else None


class _ShellCall(_Call):
    def __init__(self, text: str, where: Where) -> None:
        self._text = text
        self._where = where
        self._line = parse_line(text)
        self._reach = reach(self._line)
        self._written = self._opened(self._reach.redirects, writes=True)
        self._named = [*self._reach.redirects, *opened_by(self._reach)]

    @functools.cached_property
    def _files(self) -> list[_FileCall]:
        return [
            _FileCall(tool, path, self._where)
            for tool in ("Write", "Read")
            for place in self._opened(self._named, writes=tool == "Write")
            for path in [place.path, *(islice(iglob(place.path), _MOST_MATCHES) if place.is_glob else ())]
        ]

    def _opened(self, named: list[Redirect], *, writes: bool) -> list[Place]:
        redirects = dict.fromkeys(redirect for redirect in named if redirect.writes == writes)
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

    def writes_what_is_hidden_by(self, rule: Rule) -> bool:
        return any(file.writes_what_is_hidden_by(rule) for file in self._files)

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
        if (protected := Protected(self._where)).is_written_by(self._reach):
            return _CHANGES_CONFIGURATION
        written = (file.path for file in self._files if file.writes)
        return _IS_RUN_BY_OTHERS if any(map(protected.is_run_by_others, written)) else None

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
        written, read = (self._opened(self._line.redirects, writes=writes) for writes in (True, False))
        if any(
            # Bash turns these two into network connections.
            place.is_glob or not place.is_known or place.path.startswith(("/dev/tcp/", "/dev/udp/"))
            for place in [*written, *read]
        ):
            return False
        tees = Line(
            [command for command in self._reach.commands if command.words[:1] and command.words[0].program == "tee"]
        )
        others = [_FileCall("Write", it.path, self._where) for it in self._opened(opened_by(tees), writes=True)]
        others += [_FileCall("Read", place.path, self._where) for place in read]
        files = [_FileCall("Write", place.path, self._where) for place in written]
        return all(file.allowed_by(rules) for file in [*files, *(file for file in others if not file.is_inside)])
