"""Signals and timers. A restart moves no deadline and loses no signal."""

from typing import Any, TypeVar, cast, overload

from jalon.journal.errors import Unstorable
from jalon.journal.format import entries as e
from jalon.journal.values.codec import Codec
from jalon.statemachine.core.clock import Duration, optional_microseconds, to_microseconds
from jalon.statemachine.core.errors import Expired, InvalidInput
from jalon.statemachine.core.operations.requests import answer_codec, load_received, record_received
from jalon.statemachine.core.runtime.call import Call
from jalon.statemachine.core.runtime.scope import Scope
from jalon.statemachine.core.state.records import SignalRecord, TimerRecord
from jalon.statemachine.core.text import storable_text

T = TypeVar("T")


class _SignalCall(Call[T]):
    def __init__(self, signal: str, codec: Codec, timeout_us: int | None) -> None:
        self._signal = signal
        self._codec = codec
        self._timeout_us = timeout_us
        super().__init__("signal")

    def describe(self) -> str:
        return f"signal {self._signal!r}"

    async def perform(self, scope: Scope, position: int) -> T:
        execution = scope.execution
        if position not in scope.record.operations:
            scope.begin()
            deadline = execution.deadline_after(self._timeout_us)
            execution.append(e.SignalAwaited(scope.path, position, self._signal, self._codec.answer_schema, deadline))
        record = self.recorded(scope, position, SignalRecord)
        if record is None or record.awaited.name != self._signal:
            raise self.mismatch(scope, position)
        while record.number is None and not record.expired:
            await self._receive(scope, position, record.awaited.deadline)
        if record.number is None:
            raise Expired(f"The signal {self._signal!r} did not come in time")
        return cast(
            T, load_received(scope, position, self._codec, record, execution.history.signals[record.number].value)
        )

    def _first_unread(self, scope: Scope, deadline: int | None) -> tuple[int, e.SignalSent] | None:
        history = scope.history
        for number in history.unread_signals.get(self._signal, [])[:1]:
            if deadline is None or history.signals[number].at <= deadline:
                return number, history.signals[number]
        return None

    async def _receive(self, scope: Scope, position: int, deadline: int | None) -> None:
        scope.check_may_go_on()
        unread, timed_out = self._first_unread(scope, deadline), False
        if unread is None or scope.is_racing_at(position):
            timed_out = await scope.suspend(("signal", self._signal), deadline, unread[1].at if unread else None)
            # Another branch may have taken it meanwhile.
            unread = self._first_unread(scope, deadline)
        if unread:
            number, sent = unread
            try:
                value = self._codec.receive(sent.value, sent.notes, self._codec.read)
            except Unstorable as error:
                scope.execution.append(e.SignalDiscarded(scope.path, position, number, storable_text(str(error))))
            else:
                scope.execution.append(e.SignalReceived(scope.path, position, number))
                record_received(scope, position, self._codec, sent.value, value)
        elif timed_out:
            scope.execution.append(e.DeadlinePassed(scope.path, position))


class _SleepCall(Call[None]):
    def __init__(self, duration_us: int) -> None:
        self._duration_us = duration_us
        super().__init__("sleep")

    async def perform(self, scope: Scope, position: int) -> None:
        execution = scope.execution
        if position not in scope.record.operations:
            scope.begin()
            execution.append(e.TimerSet(scope.path, position, execution.now() + self._duration_us))
        timer = self.recorded(scope, position, TimerRecord)
        if timer and not timer.expired:
            await scope.suspend(None, timer.deadline)
            execution.append(e.DeadlinePassed(scope.path, position))


@overload
def signal(name: str, type: type[T], timeout: Duration | None = None) -> Call[T]: ...
@overload
def signal(name: str, type: Any = Any, timeout: Duration | None = None) -> Call[Any]: ...
def signal(name: str, type: Any = Any, timeout: Duration | None = None) -> Call[Any]:
    """Wait for a signal sent with `Engine.signal`. Awaiting the call returns its value, as a value of `type`.

    Signals that arrive early are kept in order. Raises `Expired` if `timeout` passes first.
    """
    if not isinstance(name, str) or not name.isprintable() or not name:
        raise InvalidInput(f"A signal's name is a line of text, not {name!r}.")
    return _SignalCall(name, answer_codec(type), optional_microseconds(timeout))


def sleep(duration: Duration) -> Call[None]:
    """Wait for a number of seconds, a `timedelta`, or a duration such as `"30m"`.

    The deadline is recorded, so time counts even while no process is running.
    """
    return _SleepCall(to_microseconds(duration))
