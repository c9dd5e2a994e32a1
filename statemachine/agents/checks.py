"""Questions about agent files and rules that need no model and run nothing."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path

from jalon.specs.errors import InvalidFile
from jalon.specs.permissions import Decision, decide
from jalon.specs.project import find_project, load_agent, rules_for
from jalon.statemachine.agents.setup import timeout_of
from jalon.statemachine.connections import declared_servers
from jalon.statemachine.core.frontend import InvalidInput


@dataclasses.dataclass
class Check:
    """`tools` is the declared list, or None for no restriction."""

    ok: bool = False
    name: str | None = None
    tools: tuple[str, ...] | None = None
    errors: list[str] = dataclasses.field(default_factory=list)
    warnings: list[str] = dataclasses.field(default_factory=list)


def check_agent(file: str) -> Check:
    check = Check()
    try:
        agent, project = load_agent(file)
        check.name, check.tools, check.warnings = agent.name, agent.tools, [*agent.warnings, *project.warnings]
        timeout_of(agent)
        check.warnings += project.read_settings().warnings
    except (InvalidFile, InvalidInput) as error:
        check.errors = str(error).splitlines()
        return check
    declared_servers(project.mcp_files, check.warnings)
    for tool_file in project.tool_files:
        try:
            compile(Path(tool_file).read_bytes(), tool_file, "exec")
        except (OSError, SyntaxError) as error:
            check.warnings.append(f"{tool_file} can't be loaded: {error}")
    for other in project.agents:
        try:
            timeout_of(other)
        except InvalidInput as error:
            check.warnings.append(str(error))
    check.ok = True
    return check


def permit(tool: str, arguments: Mapping[str, object], agent_file: str | None, journal: Path) -> Decision:
    """What the rules say of a call, for an agent or for the project in the working directory."""
    agent, project = load_agent(agent_file) if agent_file else (None, find_project())
    return decide(rules_for(project.read_settings(), agent), tool, arguments, project.where(str(journal), agent))
