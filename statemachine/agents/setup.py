"""What a run of an agent starts from. It is recorded once, so that an edit doesn't disturb a paused run."""

import asyncio
from collections.abc import Callable
from pathlib import Path
from typing import Final

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from jalon.journal.format.entries import Effect
from jalon.providers.mcp import McpError, McpTool
from jalon.providers.models.messages import ToolDefinition
from jalon.providers.sandbox import NoSandbox, require_bubblewrap
from jalon.specs.agent import Agent
from jalon.specs.mcp import McpServer
from jalon.specs.model_options import Options
from jalon.specs.permissions import decide
from jalon.specs.project import Project, load_agent, rules_for
from jalon.specs.settings import Settings
from jalon.specs.skill import Skill
from jalon.specs.tiers import Ceiling, TierName
from jalon.specs.tools import names_tool, server_rule
from jalon.statemachine import connections, models
from jalon.statemachine.agents import custom
from jalon.statemachine.core.frontend import InvalidInput, local_path, recorded_path, run_folder, step, to_microseconds

SETUP_STEP: Final = "read agents"


class CustomTool(Struct, frozen=True):
    definition: ToolDefinition
    effect: Effect


class Setup(Struct, frozen=True):
    """`model` is the parent's, as it was named: the server has not been asked yet.

    `tiers` has those that were chosen for single agents, by name.
    """

    agent: Agent
    project: Project
    model: str | None
    custom_tools: tuple[CustomTool, ...]
    mcp_tools: tuple[McpTool, ...]
    warnings: tuple[str, ...]
    tiers: dict[str, TierName]
    default_tier: TierName | None
    ceiling: Ceiling
    context_windows: dict[str, int]
    model_options: Options = {}
    # What each MCP server says about using it.
    instructions: dict[str, str] = {}

    @property
    def added_tools(self) -> tuple[CustomTool | McpTool, ...]:
        return (*self.custom_tools, *self.mcp_tools)

    def moved(self, move: Callable[[str], str]) -> "Setup":
        project = self.project
        project = replace(
            project,
            root=move(project.root),
            working_directory=move(project.working_directory),
            config_folders=tuple(map(move, project.config_folders)),
            agents=tuple(replace(agent, path=move(agent.path)) for agent in project.agents),
            skills=tuple(replace(skill, path=move(skill.path)) for skill in project.skills),
            tool_files=tuple(map(move, project.tool_files)),
            mcp_files=tuple(map(move, project.mcp_files)),
        )
        return replace(self, agent=replace(self.agent, path=move(self.agent.path)), project=project)


def timeout_of(agent: Agent) -> int | None:
    try:
        return None if agent.timeout is None else to_microseconds(agent.timeout)
    except InvalidInput as error:
        raise InvalidInput(f"{agent.path}: `timeout`: {error}") from None


def named_model(agent: Agent, project: Project, given: str | None) -> str | None:
    return given or models.anchored(agent.model or project.read_settings().default_model, project.working_directory)


def chosen_tier(agent: Agent, project: Project, settings: Settings) -> TierName | None:
    """What `jalon agent set` wrote, else its own field. A project's agent is not a global one of the same name."""
    is_the_projects = any(Path(agent.path).is_relative_to(folder) for folder in project.config_folders)
    for folder, name, tier in reversed(settings.agent_tiers):
        if name == agent.name and not (is_the_projects and folder == project.global_folder):
            return tier
    return agent.autonomy


def skill_named(name: str, agent: Agent, project: Project) -> Skill:
    """A person may choose any of the project's skills, unless a rule denies it."""
    skills = {skill.name: skill for skill in project.skills}
    if name not in skills:
        raise InvalidInput(f"There is no skill {name!r:.80}. The skills here: {', '.join(skills) or 'none'}.")
    rules = replace(rules_for(project.read_settings(), agent), tools=None, withheld=())
    if (found := decide(rules, "Skill", {"skill": name}, project.where())).decision == "deny":
        raise InvalidInput(f"The rule {found.rule} denies the skill {name}. Choose another, or change the rule.")
    return skills[name]


def check_sandbox(settings: Settings, project: Project) -> None:
    if settings.sandbox.is_enabled:
        require_bubblewrap()
        if Path.home().resolve().is_relative_to(Path(project.root).resolve()):
            raise NoSandbox(
                f"The sandbox would let commands write anywhere in {project.root}, which holds your home. "
                "Start the agent in a project's folder."
            )


def enabled_servers(agent: Agent, project: Project, settings: Settings, warnings: list[str]) -> dict[str, McpServer]:
    declared = connections.declared_servers(project.mcp_files, warnings)
    servers = {name: server for name, server in declared.items() if name not in settings.disabled_servers}
    prefixes = {f"{server_rule(name)}__" for name in servers}
    expected = project.named_by(agent)
    for each in (agent, *(other for other in project.agents if other.name in expected)):
        named = ("__".join(entry.split("__")[:2]) for entry in each.tools or () if entry.startswith("mcp__"))
        for server in dict.fromkeys(named):
            if not any(names_tool(server, prefix) for prefix in prefixes):
                warnings.append(f"{each.path}: `tools` names {server}, and no such server is declared and enabled.")
    return servers


@step(effect="none", name=SETUP_STEP)
async def read_setup(file: str, model: str | None = None, skill: str | None = None) -> Setup:
    launched_from = local_path(run_folder())
    agent, project = await asyncio.to_thread(load_agent, local_path(file), launched_from)
    timeout_of(agent)
    if skill:
        skill_named(skill, agent, project)
    settings = project.read_settings()
    await asyncio.to_thread(check_sandbox, settings, project)
    named = named_model(agent, project, models.anchored(model, launched_from))
    models.hide_keys_of([named, *(each.model for each in project.agents)])
    warnings = [*agent.warnings, *project.warnings, *settings.warnings]
    tools = custom.custom_tools(project.tool_files, warnings)
    servers = enabled_servers(agent, project, settings, warnings)
    listed = await asyncio.gather(*(_ask_server(project, name, warnings) for name in servers))
    found = Setup(
        replace(agent, in_plan_mode=agent.in_plan_mode or settings.in_plan_mode),
        project,
        named,
        tuple(CustomTool(custom.define(tool), tool.effect) for tool in tools.values()),
        tuple(tool for its_tools, _ in listed for tool in its_tools),
        tuple(dict.fromkeys(warnings)),
        {each.name: tier for each in (*project.agents, agent) if (tier := chosen_tier(each, project, settings))},
        settings.autonomy,
        settings.ceiling,
        settings.context_windows,
        settings.model_options,
        {name: text for name, (_, text) in zip(servers, listed, strict=True) if text},
    ).moved(recorded_path)
    # A context file or a tool's import error may quote a key.
    return msgspec.json.decode(connections.secrets().redact(msgspec.json.encode(found).decode()), type=Setup)


async def _ask_server(project: Project, server: str, warnings: list[str]) -> tuple[tuple[McpTool, ...], str]:
    """Its tools and its instructions."""
    try:
        servers = await connections.mcp_servers(project)
        return await servers.list_tools(server), await servers.instructions(server)
    except McpError as error:
        warnings.append(f"{error} This run goes on without its tools.")
        return (), ""
