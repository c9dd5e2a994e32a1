"""Small things that could differ next time, and so are recorded: the hour, ids, patches and messages."""

import logging
import threading
import uuid as uuids
from collections import Counter
from collections.abc import Callable, Generator
from contextlib import suppress
from datetime import datetime
from typing import Any, Final, TypeVar, cast

from jalon.common.times import to_datetime
from jalon.journal.format import entries as e
from jalon.journal.values.codec import Codec
from jalon.statemachine.core.errors import InvalidInput
from jalon.statemachine.core.runtime.call import Call
from jalon.statemachine.core.runtime.context import RUNNING, StepContext
from jalon.statemachine.core.runtime.scope import Scope
from jalon.statemachine.core.text import storable_text

T = TypeVar("T")

_MAX_LOG_CHARACTERS: Final = 65536
_DATETIME: Final = Codec(datetime)
_UUID: Final = Codec(uuids.UUID)


class ValueCall(Call[T]):
    """`make` gives the value, and a line about it for the logs."""

    def __init__(self, name: str, codec: Codec, make: Callable[[Scope], tuple[T, str]]) -> None:
        super().__init__(name)
        self._codec = codec
        self._make = make

    async def perform(self, scope: Scope, position: int) -> T:
        if position not in scope.record.operations:
            scope.begin()
            value, note = self._make(scope)
            data, _ = self._codec.store(value)
            scope.execution.append(e.ValueRecorded(scope.path, position, self.name, data, note))
        record = self.recorded(scope, position, e.ValueRecorded)
        if record is None or record.name != self.name:
            raise self.mismatch(scope, position)
        return cast(T, scope.load(position, self._codec.load, record.value))


def now() -> Call[datetime]:
    """The time, in UTC, at which the run first got here."""
    return ValueCall("now", _DATETIME, lambda scope: (to_datetime(scope.execution.now()), ""))


def uuid() -> Call[uuids.UUID]:
    """A random UUID, the same on every replay."""
    return ValueCall("uuid", _UUID, lambda scope: (scope.execution.new_uuid(scope.path, scope.position), ""))


class _Patched:
    def __init__(self, name: str) -> None:
        self._name = name

    def __await__(self) -> Generator[Any, Any, bool]:
        yield from ()
        scope, name = RUNNING.get(), self._name
        if not isinstance(scope, Scope):
            raise InvalidInput("jalon.patched can only be awaited in a workflow.")
        if name not in scope.patches:
            record = scope.record
            if name not in record.patches and scope.position > record.last_position:
                if scope.stop_level:
                    raise scope.unwind()
                scope.execution.append(e.PatchApplied(scope.path, scope.position, name))
            scope.patches[name] = name in record.patches
        return scope.patches[name]

    def __bool__(self) -> bool:
        raise InvalidInput("jalon.patched must be awaited: `if await jalon.patched(...)`.")


def patched(name: str) -> _Patched:
    """False in a machine that had already gone past this line, and True in any other. Takes no position."""
    return _Patched(storable_text(name))


class _Logged:
    """Lets `await jalon.log(...)` work too, since everything around it is awaited."""

    def __await__(self) -> Generator[Any, Any, None]:
        yield from ()


def log(message: object) -> _Logged:
    """Record a line for `jalon logs`, once however often it is replayed. Takes no position."""
    running = RUNNING.get()
    redact = running.redact if isinstance(running, StepContext) else str
    text = storable_text(redact(str(message)), _MAX_LOG_CHARACTERS)
    if isinstance(running, StepContext) and running.thread == threading.get_ident():
        _log_from_step(running, text)
    elif isinstance(running, StepContext):
        # The loop is gone if this is a thread that was left behind.
        with suppress(RuntimeError):
            running.scope.scheduler.loop.call_soon_threadsafe(_log_from_step, running, text)
    elif running is None:
        logging.getLogger("jalon").info("%s", text)
    elif not running.unwinding and not running.is_halted:
        place = f"{running.position} {text}"
        running.logged = running.logged or Counter()
        running.logged[place] += 1
        if running.logged[place] > running.record.logged.get(place, 0):
            running.execution.append(e.MessageLogged(running.path, running.position, text))
    return _Logged()


def _log_from_step(step: StepContext, text: str) -> None:
    if not step.scope.closed:
        step.scope.log_from_step(step.position, text)
