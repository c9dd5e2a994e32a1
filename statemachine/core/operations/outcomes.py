"""Runs a scope's code to its end, and records how it ended. When verifying, it compares that with the record."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Final

from jalon.journal.errors import Unstorable
from jalon.journal.format import entries as e
from jalon.journal.values.codec import Codec
from jalon.statemachine.core.errors import Cancelled, OperationFailed, Unwind
from jalon.statemachine.core.failures import as_recorded, capture, cause_of, is_interrupt, to_exception
from jalon.statemachine.core.operations import doubts
from jalon.statemachine.core.runtime.context import RUNNING
from jalon.statemachine.core.runtime.scope import Scope
from jalon.statemachine.core.runtime.suspension import detachable
from jalon.statemachine.core.state import decisions
from jalon.statemachine.core.state.records import MachineRecord
from jalon.statemachine.core.text import excerpt, excerpts_apart

# These end a machine wherever its code has got to.
_FROM_OUTSIDE: Final = ("budget", "timeout", "cancelled")


async def conclude(scope: Scope, body: Callable[[], Awaitable[object]], result: Codec | None) -> object:
    """Run `body` in `scope` and record its outcome, or raise Unwind. Return what it returned or raised.

    There is no `result` codec for a branch around a call, since that call's own entries hold its value.
    """
    scope.task = asyncio.current_task()
    if scope.record.state != "waiting" and not scope.stop_level:
        scope.wake()
    token = RUNNING.set(scope)
    ending: object
    scope.is_in_own_code = True
    try:
        ending = await (detachable(body()) if result else body())
        scope.check_for_mistakes()
    except (Cancelled, Unwind) as error:
        ending = error
    except asyncio.CancelledError as error:
        if scope.task and scope.task.cancelling() and not scope.forced_out:
            raise
        ending = error
    except BaseException as error:
        if is_interrupt(error):
            raise
        ending = _unwrapped(error)
    finally:
        scope.is_in_own_code = False
        if scope.task and scope.forced_out:
            scope.task.uncancel()
        RUNNING.reset(token)
    _check_replay_is_complete(scope, ending)
    if scope.execution.is_verifying:
        return verify_ending(scope, ending, result)
    # If the code caught the Unwind and went on, what it returned is ignored.
    if scope.unwinding or scope.fault or scope.is_halted:
        _record_fault(scope)
    elif not scope.record.has_outcome:
        await _record_outcome(scope, ending, result)
    return ending


def _unwrapped(error: BaseException) -> BaseException:
    """What a durable call raised, in the engine's own form, even if an `asyncio.TaskGroup` has put it in a group."""
    inner = error
    while isinstance(inner, BaseExceptionGroup) and len(inner.exceptions) == 1:
        inner = inner.exceptions[0]
    inner = as_recorded(inner)
    return inner if isinstance(inner, OperationFailed | Cancelled | Unwind) else error


def _check_replay_is_complete(scope: Scope, ending: object) -> None:
    operations = scope.record.operations
    if max(operations, default=-1) >= scope.position and not scope.unwinding:
        how = f"raises {capture(ending).describe()}" if isinstance(ending, BaseException) else "returns"
        scope.diverge(next(at for at in operations if at >= scope.position), f"now {how} before it")


def _record_fault(scope: Scope) -> None:
    """A child that ran out of its own budget or time fails, which its parent may handle."""
    parent, fault, record = scope.parent, scope.fault, scope.record
    if fault is None or parent is None or parent.is_halted or record.has_outcome:
        raise Unwind
    scope.wake()
    scope.execution.extend(decisions.halt(record, fault, spare_top=True))
    scope.execution.append(decisions.move(record, "fail", fault))


async def _record_outcome(scope: Scope, ending: object, result: Codec | None) -> None:
    execution, record = scope.execution, scope.record
    data, notes, failure, cause = e.NULL, e.NULL, None, None
    if isinstance(ending, BaseException):
        failure, cause = capture(ending), cause_of(ending, scope.path)
        execution.failure_log.remember(failure, ending)
    elif result and not record.visit:
        try:
            data, notes, _ = result.record(ending)
        except Unstorable as error:
            failure = capture(Unstorable(f"the result of {record.name} can't be stored: {error}"))
    if failure is None:
        scope.withdraw_leftovers()
    if scope is scope.root:
        await _await_unfinished_work(scope, failure)
    if execution.history.cancel and scope is scope.root:
        is_clean = failure is None or isinstance(ending, Cancelled)
        note = "" if is_clean or failure is None else f"Its clean-up failed: {failure.describe()}."
        execution.extend(decisions.cancel_run(execution.history, note))
    elif execution.history.cancel and isinstance(ending, Cancelled):
        execution.append(decisions.move(record, "cancel", e.Failure("cancelled", "")))
    else:
        scope.wake()
        execution.append(
            decisions.move(record, "fail" if failure else "finish", failure, result=data, cause=cause, notes=notes)
        )


async def _await_unfinished_work(root: Scope, failure: e.Failure | None) -> None:
    """A run ends only after its last running step, and ends for good only when no effect is in doubt."""
    execution = root.execution
    # A branch that is waited for may start others, and end before them.
    while others := root.scheduler.branch_tasks:
        with execution.scheduler.awaiting_io:
            await asyncio.wait(others)
    if root.is_halted:
        raise Unwind
    if (failure is None or failure.stands) and not execution.history.cancel:
        if len(execution.history.machines) > 1 or execution.history.open_requests():
            execution.extend(decisions.withdraw(root.record))
        try:
            await doubts.settle_leftovers(root)
        except Cancelled:
            return


def outcome_of(parent: Scope, record: MachineRecord, result: Codec) -> object:
    """What a parent gets from a child's recorded outcome, on the first run as on a replay."""
    if record.failure is None:
        try:
            return result.load(record.result, record.notes)
        except Unstorable as error:
            raise parent.diverge_from(
                f"At {record.path} the journal has the result {excerpt(record.result)} of {record.name}, "
                f"but the code can no longer read it: {error}"
            ) from None
    if record.failure.reason != "cancelled":
        raise to_exception(record.failure, record.name)
    raise Cancelled if parent.must_cancel else parent.unwind()


def verify_ending(scope: Scope, ending: object, result: Codec | None) -> object:
    """Diverge if the ending is not the recorded one. A scope with no recorded outcome unwinds."""
    record = scope.record
    if not record.has_outcome or scope.stop_level:
        raise Unwind
    if scope.unwinding:
        ending = Unwind()
    if not (record.failure and record.failure.reason in _FROM_OUTSIDE):
        overrun = _outcome(record), scope.overrun or "does not get that far"
        if sides := overrun if scope.unwinding else _compare(record, ending, result):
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
