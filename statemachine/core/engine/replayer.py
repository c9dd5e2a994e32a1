"""A pass through a run's code that only compares it with the history: it starts nothing and records nothing.

The machines are the ordinary ones. Each unwinds where its record ends, and `Replay` judges how it ended.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Final, cast

from jalon.journal.errors import Unstorable
from jalon.journal.format import entries as e
from jalon.journal.format.chain import Chain
from jalon.journal.lease import Lease
from jalon.journal.values.codec import Codec
from jalon.statemachine.core.clock import Clock
from jalon.statemachine.core.engine.loading import AnyWorkflow
from jalon.statemachine.core.engine.supervisor import Supervisor
from jalon.statemachine.core.errors import Cancelled, InvalidInput, OperationFailed, Unwind
from jalon.statemachine.core.failures import capture
from jalon.statemachine.core.runtime.call import Call
from jalon.statemachine.core.runtime.execution import Execution
from jalon.statemachine.core.runtime.recorder import Recorder
from jalon.statemachine.core.runtime.scheduler import StopLevel
from jalon.statemachine.core.runtime.scope import Scope
from jalon.statemachine.core.state.history import History
from jalon.statemachine.core.state.records import MachineRecord
from jalon.statemachine.core.text import excerpt, excerpts_apart

if TYPE_CHECKING:
    from jalon.statemachine.core.engine.host import Host

# These end a machine wherever its code has got to.
_FROM_OUTSIDE: Final = ("budget", "timeout", "cancelled")


class _NoRecorder(Recorder):
    """It has no writer, so that no mistake of ours can reach the journal."""

    def __init__(self, run_id: str, history: History) -> None:
        self.lease = Lease(run_id, 0, 0, b"", Chain())
        self.history = history
        self.watchers = []
        self.flush = self.flush_at_once = cast(Callable[[], Any], None)

    def append(self, entry: e.Entry) -> None:
        pass

    def extend(self, entries: Iterable[e.Entry]) -> None:
        pass


class _Dawn(Clock):
    """Before every deadline: those that passed are in the history."""

    def now(self) -> int:
        return 0


class Replay:
    """A `thorough` replay also enters what a resume skips: finished children, and branches left behind."""

    def __init__(self, host: "Host", run_id: str, history: History, *, thorough: bool) -> None:
        self.is_thorough = thorough
        # Where a cancellation was raised is recorded, and one that is yet to be raised is not history.
        history.cancel = None
        self._run = Execution(host, _NoRecorder(run_id, history))
        self._run.replay, self._run.clock = self, _Dawn()
        self._beyond: dict[Scope, str] = {}

    async def find_divergence(self, workflow: AnyWorkflow) -> str | None:
        """Both sides of the first difference between the code and the history, if there is one."""
        run, root = self._run, self._run.root
        try:
            call = workflow.recall(run.history)
        except InvalidInput as error:
            return f"The run's recorded input no longer fits its workflow. {error}".rstrip(".")
        # It only starts the code. The rest of its work is with time and messages, and a replay has neither.
        Supervisor(run, run.flush, stays=False).start(call)
        try:
            await self._watch()
        finally:
            root.freeze(StopLevel.HALT)
            await run.cache.aclose()
        if run.crash:
            raise run.crash
        return root.fault.message if root.fault else None

    async def _watch(self) -> None:
        """Only latches are waited for. One that is still shut when all is idle was never opened."""
        run, root = self._run, self._run.root
        while root.busy or run.waits.listeners or not root.closed:
            run.changed.clear()
            # Code that swallows every Unwind has been set aside, as a stuck thread is.
            if root.forced and root.busy == run.threads:
                return
            if root.busy:
                await run.changed.wait()
            elif run.waits.first():
                run.waits.keep_first()
            else:
                for scope in [scope for scope in root.subtree() if scope.wait]:
                    scope.freeze(StopLevel.DRAIN)

    def note_beyond(self, scope: Scope, now: str) -> None:
        """The code goes on where the machine's record ends, which is a difference only if it had ended."""
        self._beyond[scope] = now

    async def look_into(self, scope: Scope, call: Call[Any], position: int) -> None:
        """Check the call that a cancellation cut short. Its children may have cleaned up."""
        if self.is_thorough and position in scope.record.operations:
            with suppress(Unwind, Cancelled, OperationFailed):
                await call.perform(scope, position)
            scope.unwinding = False

    def conclude(self, scope: Scope, ending: object, result: Codec | None) -> object:
        """Compare how a machine's code ended with its recorded outcome. With no outcome, it unwinds."""
        record, beyond = scope.record, self._beyond.pop(scope, "does not get that far")
        if not record.has_outcome or scope.stop_level:
            raise Unwind
        if scope.unwinding:
            ending = Unwind()
        if not (record.failure and record.failure.reason in _FROM_OUTSIDE):
            sides = (_outcome(record), beyond) if scope.unwinding else _compare(record, ending, result)
            if sides:
                raise scope.diverge_from(
                    f"At {record.path} the journal has {sides[0]} of {record.name}, but the code now {sides[1]}"
                )
        return ending


def _outcome(record: MachineRecord) -> str:
    if record.failure:
        return f"the failure ({record.failure.describe()})"
    return "the end" if record.result == e.NULL else f"the result {excerpt(record.result)}"


def _compare(record: MachineRecord, ending: object, result: Codec | None) -> tuple[str, str] | None:
    """The recorded ending and the code's, if they differ. An error's wording may hold an address, and is let be."""
    data = notes = e.NULL
    if result and not isinstance(ending, BaseException):
        try:
            data, notes, _ = result.record(ending)
        except Unstorable as error:
            ending = error
    if isinstance(ending, BaseException):
        now, was = capture(ending), record.failure
        is_same = was is not None and (was.reason, was.type, was.step) == (now.reason, now.type, now.step)
        return None if is_same else (_outcome(record), f"raises {now.describe()}")
    if record.failure:
        return _outcome(record), f"returns {excerpt(data)}" if result else "returns"
    if result and not result.is_same((record.result, record.notes), (data, notes)):
        recorded, returned = excerpts_apart(record.result, data)
        return f"the result {recorded}", f"returns {returned}"
    return None
