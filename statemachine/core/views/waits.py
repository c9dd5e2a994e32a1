"""What a run is waiting for."""

from collections.abc import Iterator
from datetime import datetime
from typing import Literal, TypedDict

from jalon.common.times import to_datetime
from jalon.statemachine.core.state.history import History
from jalon.statemachine.core.state.records import MachineRecord, SignalRecord, StepRecord, TimerRecord


class Wait(TypedDict):
    """`name` is a signal's, a request's id or, for a timer, that of the workflow that sleeps or the step to retry."""

    kind: Literal["signal", "timer", "request"]
    name: str
    until: datetime | None


def signals_and_timers(history: History) -> Iterator[tuple[MachineRecord, Wait]]:
    for machine in history.machines.values():
        match machine.operations.get(machine.last_position) if machine.state == "waiting" else None:
            case SignalRecord(number=None, expired=False, awaited=wait) if not history.unread_signals.get(wait.name):
                until = None if wait.deadline is None else to_datetime(wait.deadline)
                yield machine, Wait(kind="signal", name=wait.name, until=until)
            case TimerRecord(expired=False, deadline=deadline):
                yield machine, Wait(kind="timer", name=machine.shown_name, until=to_datetime(deadline))
            case StepRecord(status="ready", retry_at=int(retry_at), intent=intent):
                yield machine, Wait(kind="timer", name=intent.name, until=to_datetime(retry_at))
