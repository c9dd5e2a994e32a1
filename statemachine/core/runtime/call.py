"""The base of everything that a workflow awaits. A call does nothing until then, and the `await` gives it a position.

A resume runs the workflow's code again from the top. Each call looks in the journal at its own position, checks that
what is recorded there is the same call, and returns the recorded outcome if there is one.
"""

import asyncio
import os
import sys
import weakref
from collections.abc import Awaitable, Coroutine, Generator
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Final, Generic, NoReturn, TypeVar

from jalon.journal.format import entries as e
from jalon.journal.values import waivers
from jalon.statemachine.core import errors
from jalon.statemachine.core.errors import Cancelled, InvalidInput, OperationFailed, StepFailed, Unwind
from jalon.statemachine.core.runtime.activity import EMBEDDED
from jalon.statemachine.core.runtime.context import RUNNING
from jalon.statemachine.core.runtime.raises import Raises, as_declared
from jalon.statemachine.core.runtime.scheduler import StopLevel
from jalon.statemachine.core.runtime.scope import Scope, never_run
from jalon.statemachine.core.runtime.suspension import detach
from jalon.statemachine.core.state import decisions

T_co = TypeVar("T_co", covariant=True)
R = TypeVar("R")

OTHER_NOTES: Final = (
    "with a difference that JSON doesn't show: a class, which fields are set, a secret or a private attribute"
)
_CORE_FOLDER: Final = os.path.dirname(errors.__file__) + os.sep
_POSITIONS_PER_TURN: Final = 256
_SWALLOWS_UNWIND: Final = e.Failure(
    "failed",
    "The workflow catches BaseException and goes on, so it can neither park nor stop",
    type="InvalidInput",
    note="Write `except Exception:`, then resume",
)
_FOREIGN_CANCEL: Final = e.Failure(
    "failed",
    "asyncio cancelled a durable call, which no replay could repeat",
    type="InvalidInput",
    note="Use the call's own timeout=, or jalon.race with jalon.sleep, in place of asyncio's time-outs",
)

if TYPE_CHECKING:
    _Coroutine = Coroutine[Any, Any, T_co]
else:
    # Its methods alone make it a Coroutine. An abstract base would slow every `isinstance` of a kind of call.
    _Coroutine = Generic


class Call(_Coroutine[T_co]):
    """A durable call that has not run yet. Calling a step, a workflow or a function such as `jalon.sleep` returns one.

    Await it in a workflow, or pass it to a group such as `jalon.gather`. You can also pass a workflow's call to
    `Engine.run`. A call runs only once. If a workflow builds a call and never runs it, the workflow fails.
    """

    # A subclass implements `perform`.
    # It is a coroutine only so that asyncio accepts it as a task, and we can then say what to use instead.

    # The scope that built it, until it is run. `__del__` reads this even if a subclass's constructor has raised.
    _builder: Scope | None = None

    def __init__(self, name: str) -> None:
        self.name = name
        self._is_taken = False
        scope = RUNNING.get()
        if type(scope) is Scope:
            self._builder = scope
            # The first three frames are ours: the two constructors, and the function that called them.
            frame = sys._getframe(3)
            while frame.f_code.co_filename.startswith(_CORE_FOLDER) and frame.f_back:
                frame = frame.f_back
            scope.unrun[id(self)] = name, frame.f_code, frame.f_lasti

    @property
    def raises(self) -> Raises | None:
        return None

    def __del__(self) -> None:
        if self._builder and not self._builder.unwinding:
            self._builder.refuse(never_run(self._builder.unrun.pop(id(self))))

    def __repr__(self) -> str:
        return f"<call of {self.name}>"

    def prepare(self) -> None:
        """Check and copy the arguments, once. A call that fails here takes no position."""

    def perform(self, scope: Scope, position: int) -> Awaitable[T_co]:
        """Return the outcome recorded at `position`, or else call `scope.begin`, do the work and record it."""
        raise NotImplementedError

    def describe(self) -> str:
        return f"jalon.{self.name}()"

    def recorded(self, scope: Scope, position: int, kind: type[R]) -> R | None:
        """What the journal has at `position`. If that is of another kind, the code has diverged."""
        operation = scope.record.operations.get(position)
        if operation is None or isinstance(operation, kind):
            return operation
        raise self.mismatch(scope, position)

    def mismatch(self, scope: Scope, position: int) -> Unwind:
        return scope.diverge(position, f"now asks for {self.describe()}")

    def check_notes(self, scope: Scope, position: int, recorded: str, now: str) -> None:
        if not scope.history.has_same_notes(recorded, now):
            raise scope.diverge(position, f"now asks for {self.describe()}, {OTHER_NOTES}")

    def __await__(self) -> Generator[Any, Any, T_co]:
        scope = RUNNING.get()
        if type(scope) is not Scope or asyncio.current_task(scope.scheduler.loop) is not scope.task:
            self._refuse()
        self.take()
        return self.run_in(scope).__await__()

    async def run_in(self, scope: Scope) -> T_co:
        """Take the scope's next position, and perform the call there."""
        execution = scope.execution
        scope.is_in_own_code = False
        try:
            if scope.unwinding or (scope.stop_level and scope.is_halted):
                if not scope.count_refusal():
                    scope.root.end_with(_SWALLOWS_UNWIND, StopLevel.HALT)
                    await detach()
                raise scope.unwind()
            if scope.mistake:
                raise scope.mistake
            position = scope.position
            try:
                self.prepare()
            except InvalidInput:
                if position not in scope.record.operations:
                    raise
                waivers.under(waivers.WAS_ACCEPTED, self.prepare)
            scope.position += 1
            if scope.failed_at is not None:
                scope.withdraw_leftovers()
            if position == scope.record.cancelled_at:
                await self._audit_cancelled(scope, position)
                raise Cancelled
            if execution.is_verifying and position not in scope.record.operations:
                scope.overrun = f"asks for {self.describe()}"
            try:
                if not scope.position % _POSITIONS_PER_TURN:
                    # A long replay must not starve the other runs on the loop.
                    await asyncio.sleep(0)
                result = await self.perform(scope, position)
            except (OperationFailed, Cancelled, asyncio.CancelledError) as error:
                _note_error(scope, position, error)
                if isinstance(error, StepFailed) and error.failure.fields:
                    raise as_declared(scope, error, self.raises) from None
                raise
            if scope.stop_level or execution.history.cancel:
                _raise_if_stopped(scope, position)
            return result
        except Unwind as unwind:
            scope.last_unwind = weakref.ref(unwind)
            raise
        finally:
            scope.is_in_own_code = True

    async def _audit_cancelled(self, scope: Scope, position: int) -> None:
        """An audit checks even the call that a cancellation interrupted, since its children may have cleaned up."""
        if scope.execution.is_auditing and position in scope.record.operations:
            with suppress(Unwind, Cancelled, OperationFailed):
                await self.perform(scope, position)
            scope.unwinding = False

    def take(self) -> None:
        """Mark the call as being run, by an `await` or by a group."""
        if self._is_taken:
            raise InvalidInput(f"This call of {self.name} has already been run. Call it again for a new one.")
        self._is_taken = True
        self.close()

    def close(self) -> None:
        if builder := self._builder:
            self._builder = None
            del builder.unrun[id(self)]

    def send(self, value: object) -> NoReturn:
        self._refuse()

    def throw(self, error: Any, *_: Any) -> NoReturn:
        self.close()
        raise error

    def _refuse(self) -> NoReturn:
        self.close()
        running = RUNNING.get()
        if running is None:
            raise InvalidInput(
                f"{self.name} is a durable call, and was awaited outside any workflow. Run a workflow with "
                "jalon.run(...) or engine.run(...); a step's plain function is its `.fn`."
            )
        if isinstance(running, Scope) and (code := EMBEDDED.get()):
            code.note_run()
            raise running.refuse(
                f"{self.name} was awaited in embedded code with no key, so a replay could not find it again. "
                f'Write: await jalon.keyed("a key", {"..." if self.name == "embed" else self.name + "(...)"})'
            )
        if isinstance(running, Scope):
            raise running.refuse(
                f"{self.name} was run in a bare asyncio task, whose timing no replay could repeat. "
                "Use jalon.gather, jalon.parallel or jalon.race, or else jalon.embed."
            )
        raise InvalidInput(
            f"{self.name} was awaited inside the step {running.name}, and a step can't make durable calls. "
            "Await it in the workflow (with jalon.gather, to run several at once), or call a step's `.fn`."
        )


def _note_error(scope: Scope, position: int, error: BaseException) -> None:
    if isinstance(error, asyncio.CancelledError):
        scope.root.end_with(_FOREIGN_CANCEL, StopLevel.HALT)
        raise scope.unwind() from None
    if isinstance(error, OperationFailed):
        error.origin = (scope.path, e.Cause(position, error.origin[1].branch if error.origin else None))
        scope.failed_at = position
    _raise_if_stopped(scope, position)


def _raise_if_stopped(scope: Scope, position: int) -> None:
    """A halt or a cancellation that came during a call takes the place of its outcome."""
    if scope.is_halted:
        raise scope.unwind()
    if scope.must_cancel and position >= scope.record.last_position:
        if position in scope.record.operations:
            scope.execution.extend(decisions.withdraw(scope.record.operations[position]))
        scope.execution.append(e.CancelDelivered(scope.path, position))
        raise Cancelled from None
