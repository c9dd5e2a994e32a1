"""Starting an agent, from the command line or with `jalon.agent`."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, get_args

from jalon.journal.errors import Unstorable
from jalon.journal.format.entries import Target
from jalon.journal.values.codec import JSON, Codec
from jalon.providers.models.messages import Message
from jalon.providers.text import storable
from jalon.specs.agent import AGENT_FILE, PermissionMode
from jalon.specs.model_options import Options, read_model_options
from jalon.specs.orders import Order, read_order
from jalon.specs.project import load_agent
from jalon.specs.tiers import CHOICES, TIERS, TierName, tier_named
from jalon.statemachine import connections, models
from jalon.statemachine.agents.conversation import Output
from jalon.statemachine.agents.execution import LAUNCHES
from jalon.statemachine.agents.leading import Lead
from jalon.statemachine.agents.prompts import DEFAULT_TASK
from jalon.statemachine.agents.setup import check_sandbox, chosen_tier, named_model, skill_named, timeout_of
from jalon.statemachine.core.frontend import InvalidInput, Workflow, WorkflowCall, answer_codec, schema_problem


def _workflow(codec: Codec | None) -> Workflow[..., Any]:
    async def lead(
        file: str,
        task: str,
        model: str | None = None,
        permission_mode: PermissionMode | None = None,
        schema: dict[str, Any] | None = None,
        autonomy: TierName | None = None,
        plan: bool | None = None,
        max_rounds: int | None = None,
        # Whether the task is data, in which `/goal` is no command.
        verbatim: bool = False,
        # The sub-agents, each under the last, down to the one that is to work.
        delegates: list[str] | None = None,
        background: str | None = None,
        model_options: dict[str, Any] | None = None,
        check: str | None = None,
        # The conversation of a finished run, which this one continues.
        earlier: list[Message] | None = None,
    ) -> Any:
        output = None if schema is None else Output(schema, functools.partial(_read, schema))
        if codec:
            output = Output(JSON.load(codec.schema), codec.read)
        order = Order(task) if verbatim else order_of(task)
        leader = Lead(order, output, plan, max_rounds, background, call_of, model_options or {}, check, earlier or [])
        return await leader.lead(file, model, permission_mode, autonomy, delegates or [])

    lead.__annotations__["return"] = codec.annotation if codec else Any
    return Workflow(lead)


def _read(schema: dict[str, Any], data: bytes) -> object:
    value = JSON.load(data)
    if problem := schema_problem(value, schema, is_own=False):
        raise Unstorable(problem)
    return value


# What a run's target names. Stored runs rely on this name, and on these arguments.
lead = _workflow(None)
TARGET = Target("agent", "lead", module=__name__)


def call_of(name: str, workflow: Workflow[..., Any] = lead, /, **given: object) -> WorkflowCall[Any]:
    call = workflow.call({key: value for key, value in given.items() if value is not None})
    call.name, call.target, call.counts_toward = name, TARGET, LAUNCHES
    return call


def order_of(task: str) -> Order:
    try:
        order = read_order(task)
        if order.interval:
            from jalon.specs.timing import read_timing

            read_timing(order.interval)
    except ValueError as error:
        raise InvalidInput(str(error)) from None
    return order


def _checked(options: dict[str, Any]) -> dict[str, Any]:
    mode, autonomy, rounds = (options.get(name) for name in ("permission_mode", "autonomy", "max_rounds"))
    if mode is not None and mode not in get_args(PermissionMode):
        raise InvalidInput(f"The permission mode is wait, deny or allow, not {mode!r}.")
    if autonomy is not None and not tier_named(autonomy):
        raise InvalidInput(f"The autonomy is {CHOICES}, not {autonomy!r}.")
    if rounds is not None and (type(rounds) is not int or not 1 <= rounds < 2**53):
        raise InvalidInput(f"The most rounds is a whole number from 1, not {rounds!r}.")
    if not isinstance(options.get("plan"), bool | None):
        raise InvalidInput(f"plan is True, False or None, not {options['plan']!r}.")
    if (check := options.get("check")) is not None and not (isinstance(check, str) and check.strip()):
        raise InvalidInput(f'check is a command, such as "make test", not {check!r:.80}.')
    return options | {
        "autonomy": tier_named(autonomy),
        "model_options": checked_options(options.get("model_options")) or None,
    }


def checked_options(given: object) -> Options:
    try:
        return read_model_options(given)
    except ValueError as error:
        raise InvalidInput(f"The model's options can't be used: {error}.") from None


def _refuse_stray_check(options: dict[str, Any], task: str) -> None:
    if options.get("check") and not order_of(task).is_goal:
        raise InvalidInput("A check is for a goal. Add --goal, or start the task with /goal.")


def from_python(path: str | os.PathLike[str], output: Any, **options: Any) -> Callable[..., WorkflowCall[Any]]:
    options, file = _checked(options), Path(path)
    # From the path, not the file: workflow code must build the same call after the file has changed.
    name = file.parent.name or file.stem if file.name == AGENT_FILE else file.name.removesuffix(".md")
    codec = None if output is str else answer_codec(output)
    workflow = _workflow(codec) if codec else lead

    def call(task: str | None) -> WorkflowCall[Any]:
        if task is not None:
            _refuse_stray_check(options, task)
        made = call_of(name, workflow, file=os.fspath(path), task=DEFAULT_TASK if task is None else task, **options)
        # Only a run needs it, to be resumed without the type. In a child's digest, a new docstring would diverge.
        made.more_input = {"schema": JSON.load(codec.schema)} if codec else {}
        return made

    return call


def from_command_line(file: str, task: str | None, **options: Any) -> WorkflowCall[Any]:
    """Checks what it can first, so that a mistake is told at once and records nothing."""
    options = _checked(options)
    agent, project = load_agent(file)
    timeout_of(agent)
    check_sandbox(project.read_settings(), project)
    task = connections.secrets().redact(storable(task or DEFAULT_TASK))
    order = order_of(task)
    _refuse_stray_check(options, task)
    if order.skill:
        skill_named(order.skill, agent, project)
    if options.get("max_rounds") and not (order.is_goal or order.is_loop):
        raise InvalidInput("--max-rounds is for a goal or a loop. Add --goal or --loop.")
    if options.get("max_rounds") and order.interval and not order.is_goal:
        raise InvalidInput("A loop with an interval is a schedule, and runs until it is removed. Drop --max-rounds.")
    model = models.anchored(options.get("model"), os.getcwd())
    models.check_model(named_model(agent, project, model))
    call = call_of(agent.name, lead, **options | {"file": agent.path, "task": task, "model": model})
    call.cwd = project.working_directory
    return call


def gate_of(call: WorkflowCall[Any]) -> tuple[TierName | None, bool]:
    """The tier that someone chose for an agent's call, if any, and whether that tier has the gate."""
    agent, project = load_agent(call.given["file"], call.cwd or ".")
    settings = project.read_settings()
    tier = call.given.get("autonomy") or chosen_tier(agent, project, settings) or settings.autonomy
    return tier, tier is not None and TIERS[tier].has_gate
