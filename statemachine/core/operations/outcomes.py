"""Runs a scope's code to its end, and records how it ended."""

import asyncio
from collections.abc import Awaitable, Callable

from jalon.journal.errors import Unstorable
from jalon.journal.format import entries as e
from jalon.journal.values.codec import Codec
from jalon.statemachine.core.errors import Cancelled, OperationFailed, Unwind
from jalon.statemachine.core.failures import capture, cause_of, is_interrupt, to_exception
from jalon.statemachine.core.operations import doubts
from jalon.statemachine.core.operations.verification import verify_ending
from jalon.statemachine.core.runtime.context import RUNNING
from jalon.statemachine.core.runtime.scope import Scope
from jalon.statemachine.core.state import decisions
from jalon.statemachine.core.state.records import MachineRecord
from jalon.statemachine.core.text import excerpt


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
        ending = await body()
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
    """What a durable call raised, if an `asyncio.TaskGroup` around it has put that in a group."""
    inner = error
    while isinstance(inner, BaseExceptionGroup) and len(inner.exceptions) == 1:
        inner = inner.exceptions[0]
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
    if others := root.scheduler.branch_tasks:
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
