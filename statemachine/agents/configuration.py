"""Checks agent files and rules, and saves a person's choice of tier. None of it needs a model or runs anything."""

import dataclasses
import json
import os
from collections.abc import Mapping
from pathlib import Path

from jalon.providers.tools.files import replace_file
from jalon.providers.tools.workspace import ToolFailure
from jalon.specs import folders
from jalon.specs.permissions import Decision, decide
from jalon.specs.project import find_project, load_agent, rules_for
from jalon.specs.text import InvalidFile, read_text
from jalon.specs.tiers import CHOICES, tier_named
from jalon.statemachine.agents.setup import timeout_of
from jalon.statemachine.connections import declared_servers
from jalon.statemachine.core.frontend import InvalidInput

UNSET = "default"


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


def set_autonomy(reference: str, value: str) -> Path:
    """For an agent given by its name or its file. Gives the settings file that holds the choice."""
    if (tier := tier_named(value)) is None and value != UNSET:
        raise InvalidInput(f"The autonomy is {CHOICES}, or `{UNSET}` to take a choice back; not {value!r:.80}.")
    known = {agent.name: agent.path for agent in find_project().agents}
    if reference not in known and not os.path.exists(reference):
        raise InvalidInput(f"There is no agent {reference!r:.80}. The agents here: {', '.join(known) or 'none'}.")
    agent, project = load_agent(known.get(reference, reference))
    # It refuses a file that can't be read, which rewriting would destroy.
    project.read_settings()
    home = folders.folder_holding(Path(agent.path)) or Path([*project.config_folders, project.global_folder][0])
    file = home / folders.SETTINGS_FILES[-1]
    settings = json.loads(read_text(file)) if file.exists() else {}
    agents = settings.setdefault(next((key for key in settings if key.lower().strip() == "agents"), "agents"), {})
    if not isinstance(agents, dict) or not isinstance(fields := agents.setdefault(agent.name, {}), dict):
        raise InvalidInput(f'{file}: `agents` holds something else. Make it like {{"{agent.name}": {{}}}}.')
    fields.update(autonomy=tier) if tier else fields.pop("autonomy", None)
    try:
        replace_file(file, f"{json.dumps(settings, indent=2, ensure_ascii=False)}\n".encode(errors="backslashreplace"))
    except (OSError, ToolFailure) as error:
        raise InvalidInput(f"Can't write {file}: {error}") from None
    return file
