"""Small things that could differ next time, and so are recorded: the hour, ids and patches."""

import uuid as uuids
from collections.abc import Callable, Generator
from datetime import datetime
from typing import Any, Final, TypeVar, cast

from jalon.common.times import to_datetime
from jalon.journal.format import entries as e
from jalon.journal.values.codec import Codec
from jalon.statemachine.core.errors import InvalidInput
from jalon.statemachine.core.runtime.call import Call
from jalon.statemachine.core.runtime.context import RUNNING
from jalon.statemachine.core.runtime.scope import Scope
from jalon.statemachine.core.text import storable_text

T = TypeVar("T")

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
    """Await this in a workflow for the current time in UTC. The time is recorded, so a replay gets the same one."""
    return ValueCall("now", _DATETIME, lambda scope: (to_datetime(scope.execution.now()), ""))


def uuid() -> Call[uuids.UUID]:
    """Await this in a workflow for a random UUID. The UUID is recorded, so a replay gets the same one."""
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
            if name not in record.patches and scope.position > record.last_position and not scope.is_catching_up:
                if scope.stop_level:
                    raise scope.unwind()
                scope.execution.append(e.PatchApplied(scope.path, scope.position, name))
            scope.patches[name] = name in record.patches
        return scope.patches[name]

    def __bool__(self) -> bool:
        raise InvalidInput("jalon.patched must be awaited: `if await jalon.patched(...)`.")


def patched(name: str) -> _Patched:
    """Guard a change to a workflow that has unfinished runs, as in `if await jalon.patched("ask first"):`.

    The result is False if this workflow or branch had already passed this point before the change, and True otherwise.
    Adding the check itself never makes a run diverge.
    """
    return _Patched(storable_text(name))
