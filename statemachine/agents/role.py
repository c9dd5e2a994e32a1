"""One agent's place in a run: who it is, who started it, and what it is offered."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Final, Literal

from msgspec import Meta

from jalon.journal.format.entries import Effect
from jalon.providers import mcp
from jalon.providers.models.messages import ToolDefinition
from jalon.providers.tools import catalog
from jalon.providers.tools.background import BashOutput
from jalon.providers.tools.workspace import Arguments
from jalon.specs import agent as agent_files
from jalon.specs.project import rules_for
from jalon.specs.settings import Settings
from jalon.specs.skill import Skill as SkillFile
from jalon.specs.tiers import DEFAULT_TIER, TIERS, TierName
from jalon.specs.tools import tool_of
from jalon.statemachine.agents.setup import CustomTool, Setup
from jalon.statemachine.core.frontend import WorkflowCall

# Levels of sub-agents under the agent that was run.
MAX_AGENT_DEPTH: Final = 4


class Agent(Arguments, frozen=True):
    """Give a task to a sub-agent and get its summary back. It sees nothing of your conversation, so put all that
    it needs in the prompt. Several calls in one reply run side by side."""

    subagent_type: Annotated[str, Meta(description="The sub-agent's name.")]
    prompt: Annotated[str, Meta(description="The whole task: files, goal and constraints.")]
    description: Annotated[str, Meta(description="The task in a few words, for whoever follows the run.")] = ""


class Skill(Arguments, frozen=True):
    """Load a skill's instructions, then follow them."""

    skill: Annotated[str, Meta(description="The skill's name.")]
    args: Annotated[str, Meta(description="What to apply it to.")] = ""


class RequestIntervention(Arguments, frozen=True):
    """Ask a person, and wait for the answer. Use it when your instructions call for one, or you can't go on alone."""

    question: Annotated[str, Meta(description="The question, with all that is needed to answer it.")]
    who: Annotated[str, Meta(description="The person or team that should answer.")] = ""


class Schedule(Arguments, frozen=True):
    """Have yourself run on a task later, once or again and again, or manage the schedules that you made.
    Each run sees the result of the one before and its own notes, and nothing of this conversation."""

    action: Literal["add", "list", "show", "runs", "update", "pause", "resume", "remove"]
    name: Annotated[str, Meta(description="The schedule's name, such as nightly-check.")] = ""
    task: Annotated[str, Meta(description="The whole task of each run.")] = ""
    cron: Annotated[str, Meta(description="A cron expression, such as 30 9 * * MON-FRI.")] = ""
    every: Annotated[str, Meta(description="Or an interval from the end of each run, such as 5m.")] = ""
    at: Annotated[str, Meta(description="Or one time, in ISO 8601.")] = ""
    tz: Annotated[str, Meta(description="A zone such as Europe/Paris. The default is UTC.")] = ""


class NextRound(Arguments, frozen=True):
    """End this round of the loop, sleep, and start another. To end the loop, answer without calling it."""

    after: Annotated[str, Meta(description="How long to sleep, such as 30s, 5m or 2h.")]
    report: Annotated[str, Meta(description="Where things stand: all that your next round needs to know.")]


class Memory(Arguments, frozen=True):
    """Keep a note for the later runs of this schedule, each of which is shown all the notes at its start."""

    name: Annotated[str, Meta(min_length=1, max_length=100, description="A note of this name is replaced.")]
    text: Annotated[str, Meta(description="The whole note. Leave it empty to delete the note.")] = ""


ARGUMENTS: Final[dict[str, type[Arguments]]] = catalog.BUILT_IN | {
    tool.__name__: tool for tool in (Agent, Skill, RequestIntervention, Schedule, NextRound, Memory, BashOutput)
}
_define = functools.cache(catalog.define)


@dataclasses.dataclass(frozen=True)
class Role:
    """All of it comes from what the run recorded, so it is the same on every replay.

    `tier` is None unless someone chose one. One that `paces` itself is in a loop. `call_of` builds the call
    that starts an agent's run, and `given` has the arguments for another run like this one. `schedule` names the one
    that started this run, if one did.
    """

    setup: Setup
    agent: agent_files.Agent
    parents: tuple[agent_files.Agent, ...]
    mode: agent_files.PermissionMode
    call_of: Callable[..., WorkflowCall[Any]]
    given: Mapping[str, Any]
    tier: TierName | None = None
    is_read_only: bool = False
    paces: bool = False
    schedule: str | None = None

    def delegate(self, agent: agent_files.Agent) -> "Role":
        tier = self.setup.tiers.get(agent.name, self.tier)
        role = dataclasses.replace(self, agent=agent, parents=(*self.parents, self.agent), tier=tier, paces=False)
        return dataclasses.replace(role, schedule=None, is_read_only=self.is_read_only or agent.in_plan_mode)

    def reading_only(self) -> "Role":
        return dataclasses.replace(self, is_read_only=True)

    @property
    def steps(self) -> int:
        return self.agent.max_steps or (TIERS[self.tier].steps if self.tier else agent_files.DEFAULT_STEPS)

    @property
    def is_persistent(self) -> bool:
        return TIERS[self.tier or DEFAULT_TIER].is_persistent

    @property
    def is_verified(self) -> bool:
        return TIERS[self.tier or DEFAULT_TIER].is_verified

    def has_gate(self, decided: bool | None) -> bool:
        """For the agent that a run starts with. The run's decision beats the tier, which counts only if chosen."""
        if self.agent.in_plan_mode and not self.is_read_only:
            return True
        return bool(self.tier and TIERS[self.tier].has_gate) if decided is None else decided

    def effect_of(self, name: str) -> Effect:
        if name in catalog.BUILT_IN:
            return catalog.EFFECTS[catalog.BUILT_IN[name]]
        own: Effect = "idempotent" if name in ("Schedule", "Memory") else "none"
        return self.added[name].effect if name in self.added else own

    def full_name(self, name: str) -> str:
        """Empty, unless it is an MCP tool's: that may have been shortened for the model."""
        return mcp.full_name(tool) if isinstance(tool := self.added.get(name), mcp.McpTool) else ""

    @functools.cached_property
    def added(self) -> dict[str, CustomTool | mcp.McpTool]:
        return {tool.definition.name: tool for tool in self.setup.added_tools}

    @functools.cached_property
    def sub_agents(self) -> dict[str, agent_files.Agent]:
        above = {agent.name for agent in (*self.parents, self.agent)}
        return {agent.name: agent for agent in self.setup.project.agents if agent.name not in above}

    @functools.cached_property
    def skills(self) -> dict[str, SkillFile]:
        return {skill.name: skill for skill in self.setup.project.skills_of(self.agent)}

    @functools.cached_property
    def tools(self) -> dict[str, ToolDefinition]:
        tools = {name: _define(arguments) for name, arguments in ARGUMENTS.items()}
        tools["Agent"] = _listing(tools["Agent"], {n: agent.description for n, agent in self.sub_agents.items()})
        tools["Skill"] = _listing(tools["Skill"], {n: skill.description for n, skill in self.skills.items()})
        if len(self.parents) >= MAX_AGENT_DEPTH:
            del tools["Agent"]
        if not self.skills:
            del tools["Skill"]
        if self.parents and "Schedule" not in map(tool_of, self.agent.tools or ()):
            del tools["Schedule"]
        # These come with a loop, a schedule and Bash, so an agent's `tools` need not name them.
        implied = {name: tools.pop(name) for name in ("NextRound", "Memory", "BashOutput")}
        tools |= {name: tool.definition for name, tool in self.added.items()}
        rules = rules_for(Settings(), self.agent, self.parents)
        names = [name for name in tools if rules.offers(name, self.full_name(name) or name)]
        names = [name for name in names if not self.is_read_only or self.effect_of(name) == "none"]
        applies = {"NextRound": self.paces, "Memory": self.schedule, "BashOutput": "Bash" in names}
        kept = [name for name in implied if applies[name] and name not in (*self.added, *rules.withheld)]
        return {name: tools[name] for name in names} | {name: implied[name] for name in kept}


def _listing(tool: ToolDefinition, choices: dict[str, str]) -> ToolDefinition:
    lines = "".join(f"\n- {name}: {' '.join(text.split())}" for name, text in choices.items())
    return ToolDefinition(tool.name, f"{tool.description}\nAvailable:{lines or ' none.'}", tool.parameters)
