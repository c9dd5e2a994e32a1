"""What a run is waiting for."""

from collections.abc import Iterator
from datetime import datetime
from typing import Literal, NotRequired, TypedDict

from jalon.common.times import to_datetime
from jalon.statemachine.core.state.history import History
from jalon.statemachine.core.state.records import MachineRecord, SignalRecord, StepRecord, TimerRecord


class Wait(TypedDict):
    """`name` is a signal's, a request's id or a limiter's. For a timer, it is the workflow's or the step's.

    A step that waits to be tried again has `why`: the error of its last attempt.
    """

    kind: Literal["signal", "timer", "request", "limiter"]
    name: str
    until: datetime | None
    why: NotRequired[str]


def waits_of_machines(history: History) -> Iterator[tuple[MachineRecord, Wait]]:
    for machine in history.machines.values():
        if machine.awaited:
            yield from ((machine, Wait(kind="limiter", name=name, until=None)) for name in machine.awaited.limiters)
            continue
        match machine.operations.get(machine.last_position) if machine.state == "waiting" else None:
            case SignalRecord(number=None, expired=False, awaited=wait) if not history.unread_signals.get(wait.name):
                until = None if wait.deadline is None else to_datetime(wait.deadline)
                yield machine, Wait(kind="signal", name=wait.name, until=until)
            case TimerRecord(expired=False, deadline=deadline):
                yield machine, Wait(kind="timer", name=machine.shown_name, until=to_datetime(deadline))
            case StepRecord(status="ready", retry_at=int(retry_at), intent=intent, failure=failure):
                why = failure.describe() if failure else ""
                yield machine, Wait(kind="timer", name=intent.name, until=to_datetime(retry_at), why=why)
