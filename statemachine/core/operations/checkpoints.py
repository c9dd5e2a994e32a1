"""Records each transition of a declared machine, and starts a resume at the last one."""

from typing import Any, Final

from msgspec import Raw

from jalon.journal.errors import Unstorable
from jalon.journal.format import entries as e
from jalon.journal.values import diff
from jalon.journal.values.codec import JSON, Codec
from jalon.statemachine.core.errors import Unwind
from jalon.statemachine.core.operations import doubts
from jalon.statemachine.core.runtime.scope import Scope
from jalon.statemachine.core.state import compaction
from jalon.statemachine.core.state.records import StateRecord, StepRecord
from jalon.statemachine.core.text import excerpt, excerpts_apart

# The history is summarized once reading it takes this much, and several times what reading a summary would.
_SUM_AFTER_BYTES: Final = 8192
_SUM_AFTER_RATIO: Final = 4
_MOVES_PER_FLUSH: Final = 64


class Checkpoints:
    def __init__(self, scope: Scope, codec: Codec) -> None:
        self._scope = scope
        self._execution = scope.execution
        self._record = scope.record
        self._codec = codec
        self._visit: StateRecord
        self._data = b""
        self._notes = e.NULL

    def begin(self, initial: str, given: object) -> tuple[str, Any]:
        """The earliest state that the history has kept, and its data: the last one, unless this is an audit."""
        scope, record = self._scope, self._record
        if not record.operations:
            data, notes = self._store(given, "The data")
            scope.begin()
            self._execution.append(e.StateEntered(scope.path, 0, initial, diff.whole(data), notes=self._noted(notes)))
        visits = [operation for operation in record.operations.values() if isinstance(operation, StateRecord)]
        if not visits:
            raise scope.diverge(next(iter(record.operations)), "is now a declared machine")
        data = diff.rebuild(record.changes[: len(record.changes) - len(visits) + 1])
        loaded = self._enter(visits[0], data, record.notes_at(visits[0].position))
        if self._execution.is_auditing and visits[0].state != initial:
            raise self.diverge(f"now starts in {initial!r}")
        if not (scope.stop_level or self._execution.is_verifying):
            self._doubt_left_behind()
        return visits[0].state, loaded

    async def move(self, trigger: str, state: str, carried: object) -> Any:
        """Record a transition or check it against its record, and give the data as a resume would get it."""
        scope, execution = self._scope, self._execution
        if scope.unwinding:
            raise Unwind
        scope.check_for_mistakes()
        data, notes = self._store(carried, f"The data that the state {self._visit.state!r} returned")
        position = scope.position
        if position in self._record.operations:
            return self._follow(position, trigger, state, data, notes)
        if execution.is_verifying:
            scope.overrun = f"goes on to the state {state!r}"
        scope.withdraw_leftovers()
        scope.begin()
        difference = diff.changes_between(self._data, data)
        unfinished = self._unfinished_positions()
        execution.append(
            e.StateEntered(scope.path, position, state, difference, trigger, unfinished, self._noted(notes))
        )
        assert self._record.visit
        loaded = self._enter(self._record.visit, data, notes)
        if execution.lease.bytes_since_summary > _SUM_AFTER_BYTES + _SUM_AFTER_RATIO * max(
            execution.history.summary_bytes, len(data)
        ):
            execution.append(compaction.summarize(execution.history))
        await self._settle_answered_doubts()
        if not self._visit.number % _MOVES_PER_FLUSH:
            # States with no steps never wait, and would starve the disk, a stop and the other branches.
            with execution.scheduler.awaiting_io:
                await execution.flush()
        return loaded

    def diverge(self, now: str) -> Unwind:
        return self._scope.diverge(self._visit.position, now)

    def _store(self, value: object, what: str) -> tuple[bytes, Raw]:
        try:
            data, notes, _ = self._codec.record(value)
        except Unstorable as error:
            raise Unstorable(f"{what} can't be stored: {error}") from None
        return bytes(data), notes

    def _noted(self, notes: Raw) -> Raw:
        return e.NULL if notes == self._notes else diff.changes_between(bytes(self._notes), bytes(notes))

    def _enter(self, visit: StateRecord, data: bytes, notes: Raw) -> Any:
        """Nothing of the state before may count from here on, since a resume would not see it."""
        scope = self._scope
        self._visit, self._data, self._notes = visit, data, notes
        scope.position, scope.patches, scope.logged = visit.position + 1, {}, None
        self._record.patches = visit.patches
        try:
            return self._codec.load(data, notes)
        except Unstorable as error:
            raise self.diverge(f"can no longer read its data, {excerpt(data)}: {error}") from None

    def _follow(self, position: int, trigger: str, state: str, data: bytes, notes: Raw) -> Any:
        visit = self._record.operations[position]
        if not isinstance(visit, StateRecord) or (visit.trigger, visit.state) != (trigger, state):
            raise self._scope.diverge(position, f"now goes to the state {state!r} by {trigger!r}")
        # Only an audit gets here, and its history has the changes of every transition.
        recorded = diff.rebuild([diff.whole(self._data), self._record.changes[visit.number]])
        noted = self._notes
        if change := self._record.note_changes.get(position):
            noted = Raw(diff.rebuild([diff.whole(bytes(noted)), change]))
        loaded = self._enter(visit, recorded, noted)
        if not self._codec.is_same((recorded, noted), (data, notes)):
            was, now = excerpts_apart(recorded, data)
            raise self._scope.diverge_from(
                f"At position {position} of {self._record.name} ({self._scope.path}) the journal has the state "
                f"{state!r} with the data {was}, but the code now carries {now}"
            )
        return loaded

    def _place_of(self, path: str) -> int | None:
        """The position in this machine of the operation that the machine at `path` is under."""
        prefix = f"{self._scope.path.rstrip('/')}/"
        below = path.removeprefix(prefix) if path.startswith(prefix) else ""
        return int(below.split("/")[0].split(".")[0]) if below else None

    def _unfinished_positions(self) -> tuple[int, ...]:
        """The operations that entries may still come for: a race's loser is still running, or an effect is in doubt."""
        paths = [child.path for child in self._scope.children]
        paths += [step.intent.path for step in self._scope.history.unsettled.values()]
        return tuple(sorted({place for path in paths if (place := self._place_of(path)) is not None}))

    def _left_behind(self) -> list[StepRecord]:
        """The steps with no outcome, in states already left, that no task is still running."""
        live = {self._place_of(child.path) for child in self._scope.children}
        return [
            step
            for step in self._scope.history.unsettled.values()
            if (place := self._place_of(step.intent.path)) is not None
            and place < self._visit.position
            and place not in live
        ]

    def _doubt_left_behind(self) -> None:
        """The code that could reconcile these is not run again, and a machine may never end: so ask now."""
        for step in self._left_behind():
            if step.doubt is None:
                why = f"{doubts.why_open(step)}, in a state that {self._record.name} has left."
                doubts.open_doubt(self._execution, step, why, step.intent.input, JSON)

    async def _settle_answered_doubts(self) -> None:
        for step in self._left_behind():
            if step.doubt and not step.doubt.is_open:
                await doubts.await_resolution(self._scope, step, JSON)
