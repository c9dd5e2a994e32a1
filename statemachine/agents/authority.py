"""Whether an agent may make a tool call, by the rules as they are on disk at this moment."""

import asyncio
import os
import re
from pathlib import Path
from typing import Final, Literal

from msgspec import Struct
from msgspec.structs import replace

from jalon.journal.values.codec import Codec
from jalon.providers.models.messages import ToolCall
from jalon.providers.sandbox import Confinement
from jalon.providers.tools.catalog import check_arguments, describe_call
from jalon.providers.tools.results import ToolResult
from jalon.providers.tools.workspace import Workspace
from jalon.specs.agent import Agent, read_agent
from jalon.specs.folders import SETTINGS_FILES
from jalon.specs.permissions import Rules, decide, hider
from jalon.specs.permissions.narrow import narrow_rule
from jalon.specs.permissions.protected import protected_paths
from jalon.specs.project import rules_for
from jalon.specs.settings import Settings
from jalon.specs.text import InvalidFile, read_text
from jalon.specs.tools import OPTIONAL_TOOLS
from jalon.statemachine import connections
from jalon.statemachine.agents.role import ARGUMENTS, Role
from jalon.statemachine.agents.setup import check_sandbox
from jalon.statemachine.core.frontend import Call, find_out, journal_path, recorded_path

_RESTRICTS: Final = re.compile(r"\b(deny|ask|disallowed.?tools)\W*:", re.IGNORECASE)
_NO_RULE: Final = "no rule covers it"


class Ruling(Struct, frozen=True, omit_defaults=True):
    """`invalid` is a call that couldn't be made whatever the rules said.

    For an ask, `always` is a narrow rule that would allow it, and the settings file for that rule.
    """

    decision: Literal["allow", "ask", "deny", "invalid"]
    why: str = ""
    always: tuple[str, str] | None = None

    def as_refusal(self, tool: str) -> str:
        if self.decision == "invalid":
            return self.why
        return f"Permission denied for this {tool} call: {self.why}. Don't try it another way; go on without it."


RULING_NAME: Final = "permission"
_RULING: Final = Codec(Ruling)


class Authority:
    def __init__(self, role: Role) -> None:
        self._role = role
        # So that requests are numbered as the calls were made.
        self._in_order = asyncio.Lock()
        self._project = role.setup.project
        self._where = self._project.where(str(journal_path()), role.setup.agent)

    def _rules(self, settings: Settings) -> Rules:
        parents = [_tightened(parent) for parent in self._role.parents]
        return rules_for(settings, _tightened(self._role.agent), parents)

    def workspace(self) -> Workspace:
        project, settings, sandbox = self._project, self._project.read_settings(), None
        hides = hider(self._rules(settings), self._where)
        if settings.sandbox.is_enabled:
            # The global settings may hold a key.
            hidden = (*settings.sandbox.hidden, *(os.path.join(project.global_folder, it) for it in SETTINGS_FILES))
            sandbox = Confinement(
                replace(settings.sandbox, hidden=hidden), Path(project.root), protected_paths(self._where)
            )
        return Workspace(Path(project.working_directory), lambda path: hides(str(path)), connections.secrets(), sandbox)

    def ruling(self, call: ToolCall) -> Call[Ruling]:
        """The decision on a call, as an entry."""

        async def look() -> tuple[Ruling, str]:
            # In a thread, since a long shell line can take seconds to judge.
            async with self._in_order:
                ruling = await asyncio.to_thread(self._rule_on, call)
            return ruling, f"{describe_call(call.name, call.arguments)} {ruling.decision}: {ruling.why}"

        return find_out(RULING_NAME, _RULING, look)

    async def refusal(self, call: ToolCall, *, is_approved: bool) -> str | None:
        """Why a call that was allowed or approved earlier may not start now, if so."""
        ruling = await asyncio.to_thread(self._rule_on, call)
        if ruling.decision == "ask" and not is_approved:
            return f"This {call.name} call now needs approval ({ruling.why}). Make it again to ask for that."
        return None if ruling.decision in ("allow", "ask") else ruling.as_refusal(call.name)

    def _rule_on(self, call: ToolCall) -> Ruling:
        if fault := self._fault_of(call):
            return Ruling("invalid", fault)
        if call.name == "NextRound":
            return Ruling("allow", "it needs no rule")
        role, settings = self._role, self._project.read_settings()
        rules = self._rules(settings)
        if is_implied := call.name in OPTIONAL_TOOLS and call.name not in role.added:
            rules = replace(rules, tools=None, allow=(call.name,))
        if call.name == "Bash":
            check_sandbox(settings, self._project)
        found = decide(rules, call.name, call.arguments, self._where, role.full_name(call.name))
        why = "; ".join(filter(None, (found.rule and f"the rule {found.rule}", found.reason)))
        if found.decision == "allow" and (is_implied or not why):
            return Ruling("allow", "it needs no rule")
        if found.decision != "ask":
            return Ruling(found.decision, why)
        mode = "wait" if role.mode == "allow" and settings.forbids_allow_mode else role.mode
        if mode == "deny" or (mode == "allow" and not found.needs_person):
            return Ruling(mode, f"{why or _NO_RULE}, and the permission mode is {mode}")
        rule = None if why else narrow_rule(rules, call.name, call.arguments, self._where)
        file = recorded_path(str(self._project.own_folder / SETTINGS_FILES[-1]))
        return Ruling("ask", why or _NO_RULE, (rule, file) if rule else None)

    def _fault_of(self, call: ToolCall) -> str | None:
        role = self._role
        if call.name not in role.tools:
            why = " here, where you may only read" if role.is_read_only else ""
            return f"You have no tool {call.name}{why}. Your tools: {', '.join(role.tools) or 'none'}."
        checked = None if call.name in role.added else check_arguments(ARGUMENTS[call.name], call.arguments)
        if isinstance(checked, ToolResult):
            return checked.text
        for tool, key, names in (("Agent", "subagent_type", role.sub_agents), ("Skill", "skill", role.skills)):
            if call.name == tool and call.arguments[key] not in names:
                return f"There is no {tool.lower()} {call.arguments[key]!r}. Available: {', '.join(names) or 'none'}."
        return None


def _tightened(recorded: Agent) -> Agent:
    """An edit to an agent's file can restrict a run under way, and change nothing else in it."""
    try:
        now = read_agent(recorded.path)
    except InvalidFile:
        # A file that is gone or rewritten disturbs nothing, unless it may hold a restriction that we can't read.
        if os.path.isfile(recorded.path) and _RESTRICTS.search(read_text(Path(recorded.path))):
            raise
        return recorded
    was = recorded.permissions
    rules = Rules(was.allow, was.ask + now.permissions.ask, was.deny + now.permissions.deny)
    return replace(recorded, permissions=rules, disallowed_tools=recorded.disallowed_tools + now.disallowed_tools)
