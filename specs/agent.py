"""An agent's file: `<name>/AGENT.md`, which is strict, or a flat `<name>.md`."""

import re
from collections.abc import Collection
from itertools import pairwise
from pathlib import Path
from typing import Literal

from msgspec import Struct

from jalon.specs.folders import absolute, is_claude_file
from jalon.specs.header import read_document
from jalon.specs.model_options import Options, read_model_options
from jalon.specs.permissions.rules import Rules, parse_rule, read_rules
from jalon.specs.text import InvalidFile
from jalon.specs.tiers import CHOICES, TierName, tier_named
from jalon.specs.tools import BUILT_IN_TOOLS, OPTIONAL_TOOLS, split_entries, tool_of

AGENT_FILE = "AGENT.md"
EFFORT_STEPS = {"low": 10, "medium": 25, "high": 50}
DEFAULT_STEPS = EFFORT_STEPS["medium"]
REQUIRED_SECTIONS = ("Instructions system", "Missions", "Output")
FIELDS = (
    *("name", "description", "model", "effort", "maxTurns", "timeout", "tools", "disallowedTools"),
    *("skills", "permissionMode", "permissions", "omitMd", "trace", "autonomy", "planning", "modelOptions"),
)

PermissionMode = Literal["wait", "deny", "allow"]
_MODES: dict[str, PermissionMode] = {"wait": "wait", "deny": "deny", "allow": "allow"}
Planning = Literal["never", "auto", "always"]
_PLANNING: dict[str, Planning] = {"never": "never", "auto": "auto", "always": "always"}
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


class Agent(Struct, frozen=True, kw_only=True):
    name: str
    description: str
    path: str
    prompt: str
    """The whole body."""
    model: str | None = None
    """None inherits."""
    max_steps: int | None = None
    """From `maxTurns`, else `effort`. None when the file doesn't choose."""
    timeout: str | None = None
    """As written."""
    tools: tuple[str, ...] | None = None
    """As declared, with `Agent` for `Task`. None is no restriction."""
    disallowed_tools: tuple[str, ...] = ()
    skills: tuple[str, ...] | None = None
    """None is every skill."""
    permission_mode: PermissionMode = "wait"
    permissions: Rules = Rules()
    omit_context: bool = False
    autonomy: TierName | None = None
    planning: Planning = "never"
    warnings: tuple[str, ...] = ()
    model_options: Options = {}
    preloaded: tuple[str, ...] = ()
    """The skills whose instructions it has from the start."""
    in_plan_mode: bool = False
    """It only reads until its plan is approved, and a sub-agent has nobody to approve one."""


def read_agent(file: str | Path, custom_tools: Collection[str] = ()) -> Agent:
    """Raises InvalidFile. Tools that are not built in, from MCP or in `custom_tools` are a warning."""
    path = agent_path(file)
    fields, unknown, body = read_document(path, FIELDS)
    header = _Header(path, fields)
    name, description = header.required("name"), header.required("description")
    if not name.isprintable():
        raise InvalidFile(f"{path}: `name` must be one line of printable text.")
    if path.name == AGENT_FILE:
        _check_strict_form(path, name, body)
    elif not body:
        header.warn("there is no prompt. Write one below the header.")
    for key in unknown:
        if key in ("allow", "ask", "deny"):
            raise InvalidFile(f"{path}: `{key}` belongs to `permissions:`. Indent it under that line.")
        is_tool_list = re.fullmatch(r"allowed.?tools|tool", key, re.IGNORECASE)
        header.warn(f"the field `{key}` is ignored." + (" Use `tools` to limit tools." if is_tool_list else ""))

    tools, disallowed = header.tools("tools"), header.tools("disallowedTools") or ()
    if tools is None and "tools" in fields:
        header.warn("`tools` is blank, which limits nothing. Write `tools: []` for no tools.")
    known = {*BUILT_IN_TOOLS, *OPTIONAL_TOOLS, *custom_tools, "*"}
    for key, entries in (("tools", tools or ()), ("disallowedTools", disallowed)):
        if lacking := [e for e in entries if tool_of(e) not in known and not e.startswith("mcp__")]:
            header.warn(f"`{key}` names tools that Jalon doesn't have: {', '.join(lacking)}.")
    model, skills = header.text("model"), header.names("skills")
    return Agent(
        name=name,
        description=description,
        path=str(path),
        prompt=body,
        model=None if model is None or model.lower() == "inherit" else model,
        max_steps=header.max_steps(),
        timeout=header.text("timeout"),
        tools=None if tools is None or "*" in tools else tools,
        disallowed_tools=disallowed,
        # To Claude Code, the list only says what to load first.
        skills=None if skills is None or "*" in skills or is_claude_file(path) else tuple(skills),
        preloaded=tuple(name for name in skills or () if name != "*"),
        model_options=header.model_options(),
        in_plan_mode=(header.text("permissionMode") or "").lower() == "plan",
        permission_mode=header.permission_mode(),
        permissions=read_rules(fields.get("permissions"), str(path), header.warnings),
        omit_context=header.flag("omitMd"),
        autonomy=header.autonomy(),
        planning=header.planning(),
        warnings=tuple(header.warnings),
    )


def agent_path(file: str | Path) -> Path:
    """An agent's folder stands for the AGENT.md in it."""
    path = absolute(file)
    return path / AGENT_FILE if path.is_dir() else path


class _Header:
    def __init__(self, path: Path, fields: dict[str, object]) -> None:
        self._path = path
        self._fields = fields
        self.warnings: list[str] = []

    def warn(self, message: str) -> None:
        self.warnings.append(f"{self._path}: {message}")

    def _invalid(self, key: str, expected: str) -> InvalidFile:
        return InvalidFile(f"{self._path}: `{key}` must be {expected}, not {self._fields[key]!r:.80}.")

    def text(self, key: str) -> str | None:
        value = self._fields.get(key)
        if value is not None and not isinstance(value, str):
            raise self._invalid(key, "text (put it in quotes)")
        return (value or "").strip() or None

    def required(self, key: str) -> str:
        if value := self.text(key):
            return value
        raise InvalidFile(f"{self._path}: the header has no `{key}`. Add a `{key}:` line.")

    def flag(self, key: str) -> bool:
        value = (self.text(key) or "false").lower()
        if value not in _BOOLEANS:
            raise self._invalid(key, "true or false")
        return _BOOLEANS[value]

    def names(self, key: str) -> list[str] | None:
        value = self._fields.get(key)
        if value is None:
            return None
        items = value if isinstance(value, list) else [value]
        if not all(isinstance(item, str) for item in items):
            raise self._invalid(key, "a list of names, such as `a, b` or `[a, b]`")
        # Joined first, since YAML cuts `[Agent(a, b)]` at its comma.
        return [name.strip("\"'") for name in split_entries(",".join(map(str, items)))]

    def tools(self, key: str) -> tuple[str, ...] | None:
        entries = self.names(key)
        if entries is None:
            return None
        tools = []
        for written in entries:
            pieces = re.split(r"[\s;]+", written)
            is_spaced = "(" not in written and all(tool_of(piece) in BUILT_IN_TOOLS for piece in pieces)
            for entry in pieces if is_spaced else [written]:
                tools.append(re.sub(r"^Task(?=\(|$)", "Agent", entry))
                if key == "disallowedTools" or ("(" in entry and tool_of(entry) in BUILT_IN_TOOLS):
                    try:
                        parse_rule(entry)
                    except ValueError as error:
                        raise InvalidFile(f"{self._path}: {entry!r} in `{key}` can't be read: {error}.") from None
        return tuple(dict.fromkeys(tools))

    def max_steps(self) -> int | None:
        effort, turns = self.text("effort"), self.text("maxTurns")
        steps = EFFORT_STEPS.get(effort.lower()) if effort else None
        if effort and steps is None:
            if self._path.name == AGENT_FILE:
                raise self._invalid("effort", "low, medium or high")
            self.warn(f"`effort: {effort}` is ignored. Use low, medium or high.")
        if turns is None:
            return steps
        if not re.fullmatch(r"[1-9][0-9]{0,8}", turns):
            raise self._invalid("maxTurns", "a whole number above 0")
        return int(turns)

    def autonomy(self) -> TierName | None:
        """A slip here could lift a gate, so it is an error."""
        text = self.text("autonomy")
        if text and not tier_named(text):
            raise self._invalid("autonomy", CHOICES)
        return tier_named(text)

    def model_options(self) -> Options:
        try:
            return read_model_options(self._fields.get("modelOptions"))
        except ValueError as error:
            raise InvalidFile(f"{self._path}: `modelOptions` can't be read: {error}.") from None

    def planning(self) -> Planning:
        mode = (self.text("planning") or "never").lower()
        if mode not in _PLANNING:
            raise self._invalid("planning", "never, auto or always")
        return _PLANNING[mode]

    def permission_mode(self) -> PermissionMode:
        mode = self.text("permissionMode") or "wait"
        if mode.lower() not in (*_MODES, "plan", "default"):
            self.warn(f"`permissionMode: {mode}` is taken as `wait`. Use wait, deny, allow or plan.")
        return _MODES.get(mode.lower(), "wait")


def _check_strict_form(path: Path, name: str, body: str) -> None:
    faults = []
    if name != path.parent.name:
        faults.append(f"`name` is {name!r} but its folder is {path.parent.name!r}; make them the same")
    sections = _sections(body)
    for title in REQUIRED_SECTIONS:
        text = sections.get(frozenset(title.lower().split()))
        if not text:
            faults.append(f"the section `# {title}` is {'missing; add it' if text is None else 'empty; fill it in'}")
    if faults:
        raise InvalidFile("\n".join(f"{path}: {fault}." for fault in faults))


def _sections(body: str) -> dict[frozenset[str], str]:
    """The text under each `# ` heading, by its title's words, so `System instructions` counts too."""
    from markdown_it import MarkdownIt

    lines = body.split("\n")
    tokens = MarkdownIt("commonmark", {"html": False}).disable("inline").parse(body)
    headings = [
        (token.map[0], title.content)
        for token, title in pairwise(tokens)
        if token.type == "heading_open" and token.markup == "#" and token.level == 0 and token.map
    ]
    return {
        frozenset(re.findall(r"\w+", title.partition("(")[0].lower())): "\n".join(lines[start + 1 : end]).strip()
        for (start, title), (end, _) in pairwise([*headings, (len(lines), "")])
    }
