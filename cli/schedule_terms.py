"""The flags that `schedule add` and `schedule update` share, and the call that they make or change."""

import dataclasses
import inspect
import json
import os
from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

import typer

from jalon.cli import calls, foreground, inputs, programs
from jalon.cli.running import Limit
from jalon.specs.orders import Order, read_order
from jalon.statemachine.core.errors import InvalidInput
from jalon.statemachine.core.operations.workflow import WorkflowCall

Name = Annotated[str, typer.Argument(metavar="NAME", help="The schedule's name, which its runs have too.")]
Zone = Annotated[str | None, typer.Option("--tz", metavar="ZONE", help="Such as Europe/Paris. Default: UTC.")]
_Cron = Annotated[str | None, typer.Option(metavar="EXPR", help="Five fields; six with seconds; seven with the year.")]
_Every = Annotated[str | None, typer.Option(metavar="5m", help="An interval, counted from the end of each run.")]
_Plan = Annotated[
    bool | None, typer.Option("--plan/--no-plan", help="Require an approved plan, or don't. Default: the tier's.")
]
_PerDay = Annotated[int | None, typer.Option(metavar="N", help="Start no more runs than this in a day.")]


class Terms(NamedTuple):
    """As typed: what was not given is None. `bounds` has keywords for `Schedules.add` and `update`."""

    name: str
    target: str | None
    shell: str | None
    flags: calls.Flags
    when: str | None
    bounds: dict[str, Any]


@programs.with_program_flags
def _read_terms(
    name: Name,
    target: Annotated[str | None, typer.Argument(metavar="TARGET", help="What runs, as for `run`.")] = None,
    shell: Annotated[str | None, typer.Option(metavar="CMD", help="A line for bash, in place of a target.")] = None,
    cron: _Cron = None,
    every: _Every = None,
    at: Annotated[str | None, typer.Option(metavar="TIME", help="Once, at a time in ISO 8601.")] = None,
    tz: Zone = None,
    input: calls.Input = None,
    task: calls.Task = None,
    model: calls.Model = None,
    model_option: calls.ModelOption = None,
    permission_mode: calls.PermissionMode = None,
    autonomy: calls.Autonomy = None,
    plan: _Plan = None,
    goal: calls.Goal = False,
    skill: calls.Skill = None,
    max_rounds: calls.MaxRounds = None,
    check: calls.Check = None,
    timeout: Annotated[str | None, typer.Option(metavar="30m", help="The time-out of each run.")] = None,
    limit: Limit = None,
    max_runs_per_day: _PerDay = None,
    *,
    program: programs.ProgramFlags,
) -> Terms:
    forms = (("cron ", cron), ("every ", every and every.removeprefix("every ")), ("at ", at))
    times = [word + text for word, text in forms if text is not None]
    if len(times) > 1:
        raise InvalidInput("Give only one of --cron, --every and --at.")
    flags = calls.Flags(input, task, model, permission_mode, autonomy, plan, goal, False, skill, max_rounds, program)
    flags = dataclasses.replace(flags, model_options=inputs.read_model_options(model_option), check=check)
    bounds = {"tz": tz, "timeout": timeout, "limits": inputs.read_limits(limit), "max_runs_per_day": max_runs_per_day}
    return Terms(name, target, shell, flags, next(iter(times), None), bounds)


with_terms = programs.expand_parameter("terms", list(inspect.signature(_read_terms).parameters.values()), _read_terms)


def new_call(target: str | None, shell: str | None, flags: calls.Flags) -> WorkflowCall[Any]:
    from jalon.statemachine.schedules.shell import shell_call

    if shell is None and target is not None:
        return calls.call_for(target, flags)
    if shell is None or target is not None or flags != calls.Flags():
        raise InvalidInput("Give either a TARGET, with its --input or --task, or else --shell CMD alone.")
    return shell_call(shell)


def without(unset: Sequence[str], terms: Terms, was: dict[str, Any]) -> tuple[dict[str, Any], set[str]]:
    """The bounds to give `update` once these names are taken away, and the options that the call must lose."""
    names = {name.strip().replace("-", "_") for name in unset}
    options = _options_of(was)
    bounds = {"timeout": was["timeoutSeconds"], "max_runs_per_day": was["maxRunsPerDay"]}
    held = [*options, *(name for name, value in bounds.items() if value), *was["limits"]]
    if unknown := sorted(names.difference(held)):
        has = f"What it has: {', '.join(held)}" if held else "It has no option or limit"
        raise InvalidInput(f"{terms.name} has no {unknown[0]!r:.80} to unset. {has}.")
    limits = terms.bounds["limits"]
    typed = vars(terms.flags) | terms.flags.program | terms.bounds | (limits.as_dict() if limits else {})
    if both := sorted(name for name in names if typed.get(name) is not None and (name != "goal" or typed[name])):
        raise InvalidInput(f"{both[0]} is both given and unset. Leave one of them out.")
    lifted = dict.fromkeys(names & bounds.keys(), 0) | {"without_limits": names & was["limits"].keys()}
    return terms.bounds | lifted, names.intersection(options)


def _options_of(was: dict[str, Any]) -> list[str]:
    """The names of those that a schedule's call was given."""
    recorded = was["input"]
    if was["kind"] == "program":
        return list(programs.flags_of(recorded["options"]))
    if was["kind"] != "agent":
        return []
    order = read_order(recorded["task"])
    commands = {"goal": order.is_goal, "side": order.is_side, "skill": order.skill}
    return [name for name in commands if commands[name]] + [name for name in calls.AGENT_OPTIONS if name in recorded]


def changed_call(was: dict[str, Any], terms: Terms, dropped: set[str]) -> WorkflowCall[Any]:
    """What is neither given nor dropped stays, and so does the working directory. Paths that are typed start here."""
    from jalon.statemachine.models import anchored

    here, recorded, target, flags = os.getcwd(), was["input"], terms.target, terms.flags
    if target is not None and os.path.exists(target.partition(":")[0]):
        target = os.path.join(here, target)
    elif target is not None and was["kind"] == "agent":
        target = calls.file_of_agent(target) or target
    target = was["target"] if target is None and terms.shell is None else target
    given = flags.input and bytes(inputs.read_arguments(flags.input)).decode()
    flags = dataclasses.replace(flags, input=given, model=anchored(flags.model, here))
    is_agent = target is not None and calls.is_agent(target)
    if is_agent and was["kind"] == "agent":
        # Only a goal has rounds.
        gone = dropped | {"max_rounds", "check"} if "goal" in dropped else dropped
        recorded = {key: value for key, value in recorded.items() if key not in gone}
        flags = _over_agent(recorded, flags, dropped)
    elif target is not None and programs.split(target) and was["kind"] == "program":
        is_same_file = terms.target is None or target == os.path.join(was["cwd"], was["target"])
        flags = _over_program(recorded, flags, dropped, is_same_file=is_same_file)
    elif target is not None and not is_agent and was["kind"] == "python" and given is None:
        flags = dataclasses.replace(flags, input=json.dumps(recorded))
    foreground.enter_folder(was["id"], was["cwd"])
    call = new_call(target, terms.shell, flags)
    if is_agent and terms.target is None:
        # Such as the sub-agent that it is for, which no flag sets.
        call.given, call.name = recorded | call.given, was["workflow"]
    return call


def _over_agent(recorded: dict[str, Any], flags: calls.Flags, dropped: set[str]) -> calls.Flags:
    """New words leave a goal a goal, and a read-only task read-only."""
    from jalon.statemachine.agents.launch import order_of

    old = order_of(recorded["task"])
    new = Order(old.text) if flags.task is None else order_of(flags.task)
    is_side = new.is_side or (old.is_side and "side" not in dropped)
    return dataclasses.replace(
        flags,
        task=" ".join(["/side"] * is_side + [new.text]),
        goal=flags.goal or new.is_goal or (old.is_goal and "goal" not in dropped),
        loop=new.is_loop,
        skill=flags.skill or new.skill or (None if "skill" in dropped else old.skill),
        **{name: recorded[name] for name in calls.AGENT_OPTIONS if name in recorded and getattr(flags, name) is None},
    )


def _over_program(
    recorded: dict[str, Any], flags: calls.Flags, dropped: set[str], *, is_same_file: bool
) -> calls.Flags:
    kept = {name: value for name, value in programs.flags_of(recorded["options"]).items() if name not in dropped}
    model = kept.pop("model", None)
    entry = {"entry": recorded["entry"]} if is_same_file else {}
    return dataclasses.replace(
        flags,
        input=flags.input or json.dumps(recorded["inputs"]),
        model=flags.model or model,
        program=kept | entry | programs.from_here(flags.program),
    )
