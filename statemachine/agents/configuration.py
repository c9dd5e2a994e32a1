"""Checks agent files and rules, and saves a person's choice of tier or rule. None of it needs a model."""

import dataclasses
import importlib.util
import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec

from jalon.common.wording import missing_extra
from jalon.journal.format.entries import ValueRecorded
from jalon.providers.tools.files import replace_file
from jalon.providers.tools.workspace import ToolFailure
from jalon.specs import folders
from jalon.specs.endpoint import protocol_of
from jalon.specs.mcp import McpServer
from jalon.specs.permissions import Decision, decide
from jalon.specs.project import find_project, load_agent, rules_for
from jalon.specs.settings import read_settings
from jalon.specs.text import InvalidFile, read_text
from jalon.specs.tiers import CHOICES, tier_named
from jalon.specs.tools import split_entries
from jalon.statemachine.agents.authority import RULING_NAME, Ruling
from jalon.statemachine.agents.occasions import is_value
from jalon.statemachine.agents.planning import PLAN
from jalon.statemachine.agents.setup import check_sandbox, enabled_servers, named_model, timeout_of
from jalon.statemachine.core.frontend import History, InvalidInput, local_path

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
        check.warnings += (settings := project.read_settings()).warnings
        check_sandbox(settings, project)
    except (InvalidFile, InvalidInput) as error:
        check.errors = str(error).splitlines()
        return check
    for server in enabled_servers(agent, project, settings, check.warnings).values():
        check.warnings += _missing_parts(server, project.working_directory)
    for tool_file in project.tool_files:
        try:
            compile(Path(tool_file).read_bytes(), tool_file, "exec")
        except (OSError, SyntaxError) as error:
            check.warnings.append(f"{tool_file} can't be loaded: {error}")
    if protocol_of(model := named_model(agent, project, None)) and importlib.util.find_spec("pydantic_ai") is None:
        check.warnings.append(
            missing_extra(f"The model {model}", "models", ImportError("No module named 'pydantic_ai'"))
        )
    expected = project.named_by(agent)
    for other in project.agents:
        check.warnings += other.warnings if other.name in expected else ()
        try:
            timeout_of(other)
        except InvalidInput as error:
            check.warnings.append(str(error))
    check.ok = True
    return check


def _missing_parts(server: McpServer, folder: str) -> Iterator[str]:
    """What can be told of a server without starting it."""
    about = f"MCP server {server.name!r}"
    if importlib.util.find_spec("mcp") is None:
        yield missing_extra(about, "mcp", ImportError("No module named 'mcp'", name="mcp"))
    try:
        expanded = server.expand(os.environ)
    except InvalidFile as error:
        yield str(error)
        return
    command = os.path.expanduser(expanded.command)
    place = os.path.join(folder, os.path.expanduser(expanded.cwd), command) if "/" in command else command
    if command and not shutil.which(place, path=expanded.env.get("PATH")):
        yield f"{about} can't start: the program {server.command} is missing. Install it, or correct {server.file}."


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
    home = folders.folder_holding(Path(agent.path)) or Path([*project.config_folders, project.global_folder][0])
    file = home / folders.SETTINGS_FILES[-1]
    with _editing(file) as settings:
        agents = _section(settings, "agents")
        if not isinstance(agents, dict) or not isinstance(fields := agents.setdefault(agent.name, {}), dict):
            raise InvalidInput(f'{file}: `agents` holds something else. Make it like {{"{agent.name}": {{}}}}.')
        fields.update(autonomy=tier) if tier else fields.pop("autonomy", None)
    return file


def rule_for(history: History, request_id: str) -> tuple[str, Path] | None:
    """The rule that would spare a person an agent's request like this one, and the file to add it to."""
    opened = history.requests[request_id].opened
    earlier = (it for at, it in history.machines[opened.path].operations.items() if at < opened.position)
    last = next((it for it in reversed(list(earlier)) if not is_value(PLAN)(it)), None)
    if opened.kind != "approval" or not isinstance(last, ValueRecorded) or last.name != RULING_NAME:
        return None
    always = msgspec.json.decode(last.value, type=Ruling).always
    return always and (always[0], Path(local_path(always[1])))


def add_allow_rule(rule: str, file: Path) -> None:
    with _editing(file) as settings:
        permissions = _section(settings, "permissions")
        allowed = permissions.get("allow") or []
        permissions["allow"] = list(
            dict.fromkeys([*(split_entries(allowed) if isinstance(allowed, str) else allowed), rule])
        )


def _section(settings: dict[str, Any], name: str) -> Any:
    key = next((key for key in settings if key.lower().strip() == name), name)
    settings[key] = {} if settings.get(key) is None else settings[key]
    return settings[key]


@contextmanager
def _editing(file: Path) -> Iterator[dict[str, Any]]:
    # It refuses a file that can't be read, which rewriting would destroy.
    read_settings([file.parent])
    yield (settings := json.loads(read_text(file)) if file.exists() else {})
    try:
        replace_file(file, f"{json.dumps(settings, indent=2, ensure_ascii=False)}\n".encode(errors="backslashreplace"))
    except (OSError, ToolFailure) as error:
        raise InvalidInput(f"Can't write {file}: {error}") from None
