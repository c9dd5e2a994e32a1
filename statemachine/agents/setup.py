"""What a run of an agent starts from. It is recorded once, so that an edit doesn't disturb a paused run."""

import asyncio
from typing import Final

from msgspec import Struct

from jalon.journal.entries import Effect
from jalon.providers.mcp import McpError, McpTool
from jalon.providers.models.messages import ToolDefinition
from jalon.specs.agent import Agent
from jalon.specs.project import Project, load_agent
from jalon.statemachine.agents import custom, outside
from jalon.statemachine.core.clock import to_microseconds
from jalon.statemachine.core.errors import InvalidInput
from jalon.statemachine.core.flights import current
from jalon.statemachine.core.steps import step

SETUP_STEP: Final = "read agents"


class CustomTool(Struct, frozen=True):
    definition: ToolDefinition
    effect: Effect


class Setup(Struct, frozen=True):
    """`model` is the parent's, as it was named: the server has not been asked yet."""

    agent: Agent
    project: Project
    model: str | None
    custom_tools: tuple[CustomTool, ...]
    mcp_tools: tuple[McpTool, ...]
    warnings: tuple[str, ...]


def timeout_of(agent: Agent) -> int | None:
    try:
        return None if agent.timeout is None else to_microseconds(agent.timeout)
    except InvalidInput as error:
        raise InvalidInput(f"{agent.path}: `timeout`: {error}") from None


def named_model(agent: Agent, project: Project, given: str | None) -> str | None:
    return given or outside.anchored(agent.model or project.read_settings().default_model, project.working_directory)


@step(effect="none", name=SETUP_STEP)
async def read_setup(file: str, model: str | None = None) -> Setup:
    run = current().machine.run
    launched_from = run.history.created.cwd
    agent, project = await asyncio.to_thread(load_agent, file, launched_from)
    timeout_of(agent)
    warnings = [*agent.warnings, *project.warnings, *project.read_settings().warnings]
    tools = custom.custom_tools(project.tool_files, warnings)
    listed = await asyncio.gather(
        *(_list_tools(project, name, warnings) for name in outside.declared_servers(project.mcp_files, warnings))
    )
    return Setup(
        agent,
        project,
        named_model(agent, project, outside.anchored(model, launched_from)),
        tuple(CustomTool(custom.define(tool), tool.effect) for tool in tools.values()),
        tuple(tool for server in listed for tool in server),
        tuple(dict.fromkeys(warnings)),
    )


async def _list_tools(project: Project, server: str, warnings: list[str]) -> tuple[McpTool, ...]:
    try:
        return await (await outside.mcp_servers(current().machine.run, project)).list_tools(server)
    except McpError as error:
        warnings.append(f"{error} This run goes on without its tools.")
        return ()
