"""From a TARGET and its flags to a call, the same way for `run`, `batch` and `schedule`."""

import dataclasses
import os
import sys
from importlib.machinery import PathFinder
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Final

import typer

from jalon.cli import inputs, programs
from jalon.cli.terminal import note
from jalon.journal.values.codec import JSON, Codec
from jalon.statemachine.core.engine import loading
from jalon.statemachine.core.errors import InvalidInput
from jalon.statemachine.core.operations.workflow import WorkflowCall

if TYPE_CHECKING:
    from jalon.statemachine.strategies.launch import LoadedProgram

AGENT_OPTIONS: Final = ("model", "permission_mode", "autonomy", "plan", "max_rounds", "model_options", "check")
TARGETS: Final = "flow.py:name, module:name, an agent's name or .md file, or program.tb[:Strategy]."

Input = Annotated[
    str | None,
    typer.Option("--input", "--inputs-json", metavar="JSON|@FILE", help="The arguments, as an object by name."),
]
Task = Annotated[str | None, typer.Option(metavar="TEXT", help="An agent's task.")]
Model = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="An agent's model: a name, a piece of one, PROTOCOL:NAME or scripted:FILE."),
]
ModelOption = Annotated[
    list[str] | None, typer.Option(metavar="NAME=JSON", help="A field for each request to the model. Repeatable.")
]
Check = Annotated[str | None, typer.Option(metavar="COMMAND", help="A goal's round is complete only if this exits 0.")]
PermissionMode = Annotated[
    str | None, typer.Option(metavar="wait|deny|allow", help="What becomes of an agent's calls that need approval.")
]
Autonomy = Annotated[
    str | None,
    typer.Option(metavar="TIER", help="An agent's tier: assisted, supervised, bounded_autonomous or long_autonomous."),
]
Plan = Annotated[bool, typer.Option("--plan", help="The agent only reads until a person approves its plan.")]
Goal = Annotated[bool, typer.Option("--goal", help="Go on in rounds until a verifier finds the task complete.")]
Skill = Annotated[str | None, typer.Option(metavar="NAME", help="Have this skill handle the task.")]
MaxRounds = Annotated[int | None, typer.Option(metavar="N", help="The most rounds of a goal or a loop. Default: 20.")]


@dataclasses.dataclass(frozen=True)
class Flags:
    """As typed: what was not given is None or False. `plan` is None to follow the tier."""

    input: str | None = None
    task: str | None = None
    model: str | None = None
    permission_mode: str | None = None
    autonomy: str | None = None
    plan: bool | None = None
    goal: bool = False
    loop: bool = False
    skill: str | None = None
    max_rounds: int | None = None
    program: programs.ProgramFlags = dataclasses.field(default_factory=dict)
    model_options: dict[str, Any] | None = None
    check: str | None = None

    @property
    def for_an_agent(self) -> list[str]:
        given = (name for name, value in vars(self).items() if value is not None and value is not False)
        flags = [f"--{name.replace('_', '-')}" for name in given if name not in ("input", "program")]
        return [flag.replace("--model-options", "--model-option") for flag in flags]


def is_agent(target: str) -> bool:
    return target.lower().endswith(".md") or Path(target, "AGENT.md").is_file()


def file_of_agent(name: str) -> str | None:
    return _agents_for(name).get(name)


def _agents_for(target: str) -> dict[str, str]:
    """The files of the agents here and of the global ones, by name, if the target may be such a name."""
    if target.endswith(".py") or "/" in target or ":" in target:
        return {}
    from jalon.specs.project import find_project

    return {agent.name: agent.path for agent in find_project().agents}


def _agents_here(target: str) -> str:
    return f" The agents here: {', '.join(names)}." if (names := _agents_for(target)) else ""


def _may_hold_workflows(module: str) -> bool:
    """Told without importing it, since a script that only shares an agent's name would run."""
    found = PathFinder.find_spec(module, [os.getcwd(), *sys.path])
    return bool(found and found.origin and b"jalon" in Path(found.origin).read_bytes())


def call_for(target: str, flags: Flags, *, per_row: bool = False, warns: bool = True) -> WorkflowCall[Any]:
    """It carries the target and working directory to record. `per_row` leaves a workflow's arguments to a batch."""
    if programs.split(target):
        loaded, entry = program_for(target, flags, warns=warns)
        return loaded.call(entry, JSON.load(inputs.read_arguments(flags.input)), checked=not per_row)
    programs.refuse_flags(flags.program)
    if is_agent(target):
        return _agent_call(target, flags)
    unfit = flags.for_an_agent
    if (unfit or not _may_hold_workflows(target)) and (file := file_of_agent(target)):
        return _agent_call(file, flags)
    if unfit:
        takes = "gets the columns" if per_row else """takes --input, as in --input '{"count": 3}'"""
        are = "is" if len(unfit) == 1 else "are"
        raise InvalidInput(
            f"{', '.join(unfit)} {are} for an agent's .md file. A workflow {takes}.{_agents_here(target)}"
        )
    arguments = inputs.read_arguments(flags.input)
    try:
        workflow, place = loading.resolve(target)
    except InvalidInput as error:
        if file := file_of_agent(target):
            return _agent_call(file, flags)
        raise InvalidInput(f"{error}{_agents_here(target)}") from None
    call = workflow.call({} if per_row else workflow.signature.load(arguments, Codec.parse))
    call.target = place
    return call


def program_for(target: str, flags: Flags, *, warns: bool = True) -> tuple["LoadedProgram", str | None]:
    if unfit := [flag for flag in flags.for_an_agent if flag != "--model"]:
        raise InvalidInput(f"{unfit[0]} is for an agent's .md file. A program takes --input.")
    return programs.open_program(target, flags.program, flags.model, warns=warns)


def _agent_call(file: str, flags: Flags) -> WorkflowCall[Any]:
    from jalon.statemachine.agents.launch import from_command_line

    if flags.input is not None:
        raise InvalidInput("An agent takes --task, not --input.")
    if flags.skill is not None and len(flags.skill.split()) != 1:
        raise InvalidInput(f"--skill takes one skill's name, as in --skill release-notes, not {flags.skill!r:.80}.")
    commands = ["/loop"] * flags.loop + ["/goal"] * flags.goal + [f"/skill {flags.skill}"] * bool(flags.skill)
    task = " ".join([*commands, flags.task or ""])
    return from_command_line(file, task, **{name: getattr(flags, name) for name in AGENT_OPTIONS})


def tell_of_the_gate(call: WorkflowCall[Any], *, is_scheduled: bool = False) -> None:
    """Say when a run's own decision overrides a tier that someone chose, or when a schedule's runs will wait."""
    if call.target is None or call.target.kind != "agent":
        return
    from jalon.statemachine.agents.launch import gate_of

    (tier, has_gate), plan = gate_of(call), call.given.get("plan")
    if is_scheduled and (has_gate if plan is None else plan):
        why = "as --plan asks" if plan else f"as the tier {tier} asks; --no-plan lifts that"
        note(f"Each run will wait at the gate for its plan to be approved, {why}.")
    elif tier and plan is not None and plan != has_gate:
        lifted = "--no-plan lifts it" if is_scheduled else "it is off without --plan"
        how = "no plan gate, but --plan arms one" if plan else f"a plan gate, but {lifted}"
        note(f"The tier {tier} has {how}.")
