"""The schedules that agents make: with their Schedule tool, or from a `/loop` that names an interval."""

import json
from contextlib import suppress
from typing import Any, Final

from msgspec.structs import replace

from jalon.common.times import SECOND
from jalon.common.wording import utc_time
from jalon.journal.queries import scheduled
from jalon.providers.tools.results import present
from jalon.specs.orders import Order, read_order
from jalon.specs.timing import read_timing
from jalon.statemachine import connections
from jalon.statemachine.agents import judges, prompts
from jalon.statemachine.agents.digests import shortened
from jalon.statemachine.agents.occasions import comes_next, is_step
from jalon.statemachine.agents.role import Memory, Role, Schedule
from jalon.statemachine.agents.speaking import Speaker
from jalon.statemachine.core import frontend
from jalon.statemachine.core.frontend import InvalidInput, Limits, Refused, Step, WorkflowCall, current, log
from jalon.statemachine.core.runs import current_host
from jalon.statemachine.schedules.job import key_of
from jalon.statemachine.schedules.service import Schedules, UnknownSchedule

_LAST_RESULT_CHARACTERS: Final = 8000


def _call(role: Role, task: str, **changed: object) -> WorkflowCall[Any]:
    """A run of this very agent: under the same parents, so the same rules, and in the same permission mode."""
    delegates = [agent.name for agent in (*role.parents, role.agent)][1:]
    given = {**role.given, "task": task, "delegates": delegates or None, **changed}
    call = role.call_of(role.agent.name, **given)
    call.cwd = frontend.run_folder()
    return call


def _bounds() -> dict[str, Any]:
    """Those of this run, which hold for the runs that it schedules."""
    history = frontend.run_history()
    timeout_us = history.created.timeout_us
    return {"timeout": timeout_us and timeout_us / SECOND, "limits": Limits(**history.limits)}


async def _add(schedules: Schedules, name: str, call: WorkflowCall[Any], when: str, tz: str | None) -> dict[str, Any]:
    return await schedules.add(name, call, when, tz=tz, origin=current().key, **_bounds())


async def use_schedule_tool(role: Role, asked: Schedule) -> str:
    # Changing or resuming another's schedule would be using its authority.
    line = " > ".join(agent.name for agent in (*role.parents, role.agent))
    schedules = Schedules(current_host(), maker=f"{line} ({role.given['file']}, {role.mode} mode)")
    try:
        shown = await _carry_out(schedules, role, asked)
    except (ValueError, Refused) as error:
        return f"Error: {error}"
    return present(json.dumps(shown, ensure_ascii=False), connections.secrets()).text


async def _carry_out(schedules: Schedules, role: Role, asked: Schedule) -> object:
    times = [f"{word}{text}" for word, text in (("", asked.cron), ("every ", asked.every), ("at ", asked.at)) if text]
    if len(times) > 1 or (asked.action == "add" and not (times and asked.task)):
        raise InvalidInput("A schedule has a task, and one of cron, every and at.")
    if asked.task and read_order(asked.task).skill:
        raise InvalidInput("Only a person may use /skill. Say in the task which skill to load.")
    # A gate that a person armed holds for what this run leaves behind. Otherwise the tier decides.
    call = _call(role, asked.task, plan=role.given.get("plan") or None) if asked.task else None
    match asked.action:
        case "list":
            return await schedules.list()
        case "add" if call:
            return await _add(schedules, asked.name, call, times[0], asked.tz or None)
        case "update":
            return await schedules.update(asked.name, call, next(iter(times), None), tz=asked.tz or None, **_bounds())
    return await getattr(schedules, asked.action)(asked.name)


async def recall(schedule: str) -> list[str]:
    """For a scheduled run: its last result and its notes, as the agent is to read them. Format 1 has none."""

    async def read(schedule: str) -> str:
        host, own = current_host(), current().run_id
        rows = await host.read(lambda reader: scheduled.latest_slots(reader, key_of(schedule), 2))
        last, notes = None, {}
        if earlier := next((row for row in rows if row.id < own), None):
            run = (await host.inspect(earlier.id)).to_json()
            result = run["result"] if isinstance(run["result"], str) else json.dumps(run["result"], ensure_ascii=False)
            outcome = shortened(run["error"] or result, _LAST_RESULT_CHARACTERS)
            last = f"It began on {utc_time(earlier.created_at)}, and is {run['label']}:\n\n{outcome}"
        with suppress(UnknownSchedule):
            notes = (await Schedules(host).show(schedule))["notes"]
        return prompts.recalled(schedule, last, notes)

    if not comes_next(is_step("recall"), lambda: True):
        return []
    return [await Step(read, effect="none", name="recall")(schedule)]


async def use_memory_tool(role: Role, asked: Memory) -> str:
    assert role.schedule
    try:
        await Schedules(current_host(), by=role.agent.name).note(role.schedule, asked.name, asked.text)
    except InvalidInput as error:
        return f"Error: {error}"
    return f"The note {asked.name} is {'kept' if asked.text else 'deleted'}."


async def schedule_loop(role: Role, speaker: Speaker, order: Order, max_rounds: int | None) -> str | None:
    """Make the schedule that a loop's text asks for, and say so. None if it names no interval."""
    when, tz = order.interval, None
    if when is None and (stated := await judges.read_frequency(speaker, order.text)) and (stated.every or stated.cron):
        when, tz = stated.cron or f"every {str(stated.every).removeprefix('every ')}", stated.tz or None
        try:
            read_timing(when, tz)
        except ValueError as error:
            log(f"warning: the model's reading of the interval can't be used, so the agent paces itself. {error}")
            return None
        # Its words are taken out and never rewritten, so the task stays the person's.
        rest = order.text.replace(stated.words or "", "", 1).strip(" ,")
        order = replace(order, text=rest if rest and not rest.startswith("/") else order.text)
    if when is None:
        return None

    async def add(when: str, tz: str | None) -> str:
        name = f"loop-{current().key[:8]}"
        call = _call(role, order.as_task(), max_rounds=max_rounds if order.is_goal else None)
        shown = await _add(Schedules(current_host()), name, call, when, tz)
        notes = " Each run will wait for its plan to be approved." * role.has_gate(role.given.get("plan"))
        notes += " The most rounds doesn't bound a schedule." * bool(max_rounds and not order.is_goal)
        return (
            f"Made the schedule {name} ({shown['when']}), first due at {shown['nextAt']}.{notes} "
            f"`jalon worker` fires it, and `jalon schedule remove {name}` ends it."
        )

    return await Step(add, effect="idempotent", name="schedule")(when, tz)
