"""One agent's place in a run: who it is, who started it, and what it is offered."""

import dataclasses
import functools
from typing import Annotated, Final

from msgspec import Meta

from jalon.providers.models.messages import ToolDefinition
from jalon.providers.tools import catalog
from jalon.providers.tools.workspace import Arguments
from jalon.specs import agent as agent_files
from jalon.specs.project import rules_for
from jalon.specs.settings import Settings
from jalon.specs.skill import Skill as SkillFile
from jalon.statemachine.agents.setup import Setup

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


ARGUMENTS: Final[dict[str, type[Arguments]]] = catalog.BUILT_IN | {
    tool.__name__: tool for tool in (Agent, Skill, RequestIntervention)
}
_define = functools.cache(catalog.define)


@dataclasses.dataclass(frozen=True)
class Role:
    """All of it comes from what the run recorded, so it is the same on every replay."""

    setup: Setup
    agent: agent_files.Agent
    parents: tuple[agent_files.Agent, ...]
    mode: agent_files.PermissionMode

    def delegate(self, agent: agent_files.Agent) -> "Role":
        return Role(self.setup, agent, (*self.parents, self.agent), self.mode)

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
        added = (tool.definition for tools in (self.setup.custom_tools, self.setup.mcp_tools) for tool in tools)
        tools |= {definition.name: definition for definition in added}
        rules = rules_for(Settings(), self.agent, self.parents)
        return {name: definition for name, definition in tools.items() if rules.offers(name)}


def _listing(tool: ToolDefinition, choices: dict[str, str]) -> ToolDefinition:
    lines = "".join(f"\n- {name}: {' '.join(text.split())}" for name, text in choices.items())
    return ToolDefinition(tool.name, f"{tool.description}\nAvailable:{lines or ' none.'}", tool.parameters)
