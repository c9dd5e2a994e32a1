"""The commands about agent files: `check`, `permit`, and `agent` with `new`, `list` and `set`.

They import what they need themselves, so that the other commands start without it.
"""

import dataclasses
import json
import shlex
from pathlib import Path
from typing import Annotated

import typer

from jalon.cli import calls, display, inputs, programs
from jalon.cli.context import Db, Json, context
from jalon.cli.terminal import complain, line, note, print_json, show, warning_lines
from jalon.statemachine.core.errors import InvalidInput

commands = typer.Typer()
agent = typer.Typer(no_args_is_help=True, help="Create, list and set agents.\n\nExample: jalon agent new reviewer")
commands.add_typer(agent, name="agent")


@commands.command()
def check(
    file: Annotated[str, typer.Argument(metavar="FILE", help="An agent's name or file, or a .tb program.")],
    source_root: programs.SourceRoot = None,
    manifest: programs.HostFile = None,
    secrets: programs.HostFile = None,
    resource_bindings: programs.HostFile = None,
    as_json: Json = False,
) -> None:
    """Validate a program, or an agent with its settings and its neighbours. Runs nothing.

    Example: jalon check .jalon/agents/Main/AGENT.md
    """
    from jalon.statemachine.agents.configuration import check_agent

    host_files = {"manifest": manifest, "secrets": secrets, "resource_bindings": resource_bindings}
    if programs.split(file):
        raise typer.Exit(0 if programs.check_program(file, source_root, as_json=as_json, **host_files) else 2)
    programs.refuse_flags({name: it for name, it in host_files.items() if it})
    if file.partition(".py:")[1] or file.endswith(".py"):
        raise InvalidInput(
            "`check` takes an agent's .md file or a .tb program. "
            "To check Python workflows against their unfinished runs, use: jalon replay --all"
        )
    found = check_agent(file if calls.is_agent(file) else calls.file_of_agent(file) or file)
    if as_json:
        print_json(dataclasses.asdict(found))
    else:
        show(warning_lines(found.warnings), stderr=True)
        for error in found.errors:
            complain(error)
        tools = "all" if found.tools is None else ", ".join(found.tools) or "none"
        show([line(f"{found.name} is valid. Tools: {tools}.")] if found.ok else [])
    raise typer.Exit(0 if found.ok else 2)


@commands.command()
def permit(
    tool: Annotated[str, typer.Argument(metavar="TOOL", help="Such as Bash, Read or mcp__server__tool.")],
    input: Annotated[str, typer.Argument(metavar="INPUT_JSON", help="The call's arguments.")],
    agent: Annotated[str | None, typer.Option(metavar="FILE", help="Add this agent's rules and tools.")] = None,
    as_json: Json = False,
    db: Db = None,
) -> None:
    """Say whether the rules allow, ask for or deny a tool call. Runs nothing.

    Example: jalon permit Bash '{"command": "git push"}'
    """
    from jalon.statemachine.agents import configuration

    arguments = json.loads(bytes(inputs.read_json(input, "INPUT_JSON")))
    if not isinstance(arguments, dict):
        raise InvalidInput("""INPUT_JSON is an object of the tool's arguments, as in '{"command": "ls"}'.""")
    found = configuration.permit(tool, arguments, agent, context.journal.path)
    if as_json:
        print_json({"decision": found.decision, "rule": found.rule})
    else:
        why = "; ".join(filter(None, (found.rule, found.reason)))
        show([line((found.decision, "bold"), f": {why}" if why else "")])


@agent.command()
def new(
    name: Annotated[str, typer.Argument(metavar="NAME", help="Also the name of its folder.")],
    everywhere: Annotated[bool, typer.Option("--global", help="In $JALON_HOME, for every project.")] = False,
) -> None:
    """Write a commented agent to fill in.

    Example: jalon agent new reviewer
    """
    from jalon.specs import folders
    from jalon.specs.agent import AGENT_FILE
    from jalon.specs.project import find_project
    from jalon.specs.template import agent_template

    try:
        text = agent_template(name)
    except ValueError as error:
        raise InvalidInput(str(error)) from None
    root = folders.find_root(Path.cwd())
    own = [folder for folder in folders.config_folders_in(root) if (folder / "agents").is_dir()]
    home = folders.global_folder() if everywhere else next(iter(own), root / ".jalon")
    file = home / "agents" / name / AGENT_FILE
    for other in find_project().agents:
        if other.name == name and Path(other.path) != file and Path(other.path).is_relative_to(home):
            raise InvalidInput(f"{other.path} is already named {name}. Choose another name, or edit that file.")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("x", encoding="utf-8") as written:
            written.write(text)
    except OSError as error:
        raise InvalidInput(f"Can't create {file}: {error.strerror}. Choose another name, or edit that file.") from None
    show([line(str(file))])
    note(f"Fill in its description and sections, then: jalon run {shlex.quote(name)} --task TEXT")


@agent.command("set")
def set_agent(
    name: Annotated[str, typer.Argument(metavar="NAME", help="An agent's name, or its file.")],
    setting: Annotated[str, typer.Argument(metavar="autonomy", help="What to set.")],
    value: Annotated[str, typer.Argument(metavar="TIER", help="A tier, or `default` to take the choice back.")],
) -> None:
    """Choose an agent's tier, in place of the one that its file recommends.

    Example: jalon agent set reviewer autonomy supervised
    """
    from jalon.statemachine.agents.configuration import set_autonomy

    if setting != "autonomy":
        raise InvalidInput(f"Only `autonomy` can be set, not {setting!r:.80}. Edit the agent's file for the rest.")
    note(f"Saved in {set_autonomy(name, value)}. It holds for the runs that start from now on.")


@agent.command("list")
def list_agents(as_json: Json = False) -> None:
    """List the agents of this project, and the global ones.

    Example: jalon agent list
    """
    from jalon.specs.project import find_project

    project = find_project()
    show(warning_lines(project.warnings), stderr=True)
    if as_json:
        print_json([{"name": a.name, "description": a.description, "path": a.path} for a in project.agents])
    elif project.agents:
        show(display.table([(a.name, "bold"), a.path, " ".join(a.description.split())[:80]] for a in project.agents))
    else:
        note("No agents here. Write one with: jalon agent new NAME")
