"""A program's `on schedule` triggers, as schedules."""

from typing import Any

from jalon.statemachine.core.frontend import Duration, InvalidInput, Limits
from jalon.statemachine.schedules.service import Schedules
from jalon.statemachine.strategies.launch import LoadedProgram


async def schedule_triggers(
    schedules: Schedules,
    name: str,
    loaded: LoadedProgram,
    *,
    tz: str | None,
    timeout: Duration | None,
    limits: Limits | None,
    max_runs_per_day: int | None,
) -> list[dict[str, Any]]:
    """One trigger takes `name`, and several each take `name.Trigger`. If one can't be added, none is left."""
    triggers = [trigger for trigger in loaded.program.triggers.values() if trigger.schedule]
    if not triggers:
        raise InvalidInput(f"{loaded.program.module} has no `on schedule` trigger. Say when, as with --every 5m.")
    added: list[dict[str, Any]] = []
    try:
        for trigger in triggers:
            shown = await schedules.add(
                name if len(triggers) == 1 else f"{name}.{trigger.name}",
                loaded.call_on(trigger),
                trigger.schedule or "",
                tz=tz,
                timeout=timeout or (trigger.timeout_ms and trigger.timeout_ms / 1000),
                limits=limits,
                max_runs_per_day=max_runs_per_day or trigger.max_runs_per_day,
            )
            added.append(shown)
    except InvalidInput as error:
        for shown in added:
            await schedules.remove(shown["name"])
        raise InvalidInput(f"In the trigger {triggers[len(added)].name}: {error}") from None
    return added
