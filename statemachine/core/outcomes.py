"""Running a machine's code to its end, and recording how it ended."""

import asyncio
from collections.abc import Awaitable, Callable

from jalon.journal import entries as e
from jalon.journal.codec import Codec
from jalon.journal.errors import Unstorable
from jalon.statemachine.core import doubts, endings
from jalon.statemachine.core.calls import RUNNING, never_run
from jalon.statemachine.core.errors import Cancelled, Unwind
from jalon.statemachine.core.failures import OperationFailed, capture, cause_of, is_interrupt, to_exception
from jalon.statemachine.core.machine import Freeze, Machine
from jalon.statemachine.core.records import MachineRecord, excerpt


async def conclude(machine: Machine, body: Callable[[], Awaitable[object]], result: Codec | None) -> object:
    """Run `body` as `machine` and record its outcome, or raise Unwind. Gives what it returned or raised.

    With no `result` codec the machine is a branch whose calls' own entries hold its value.
    """
    machine.task = asyncio.current_task()
    if machine.record.state != "waiting" and not machine.frozen:
        machine.wake()
    token = RUNNING.set(machine)
    ending: object
    machine.is_in_own_code = True
    try:
        ending = await body()
        if machine.mistake or machine.unrun:
            raise machine.mistake or machine.refuse(never_run(next(iter(machine.unrun.values()))))
    except (Cancelled, Unwind) as error:
        ending = error
    except asyncio.CancelledError as error:
        if machine.task and machine.task.cancelling() and not machine.forced_out:
            raise
        ending = error
    except BaseException as error:
        if is_interrupt(error):
            raise
        ending = _unwrapped(error)
    finally:
        machine.is_in_own_code = False
        if machine.task and machine.forced_out:
            machine.task.uncancel()
        RUNNING.reset(token)
    _check_replay_is_complete(machine, ending)
    if machine.run.replay:
        return machine.run.replay.conclude(machine, ending, result)
    # Even if the code swallowed the Unwind: what it went on to return rests on nothing.
    if machine.unwinding or machine.fault or machine.frozen is Freeze.HALT:
        _record_fault(machine)
    elif not machine.record.has_outcome:
        await _record_outcome(machine, ending, result)
    return ending


def _unwrapped(error: BaseException) -> BaseException:
    """What a durable call raised, if an `asyncio.TaskGroup` around it has put that in a group."""
    inner = error
    while isinstance(inner, BaseExceptionGroup) and len(inner.exceptions) == 1:
        inner = inner.exceptions[0]
    return inner if isinstance(inner, OperationFailed | Cancelled | Unwind) else error


def _check_replay_is_complete(machine: Machine, ending: object) -> None:
    operations = machine.record.operations
    if max(operations, default=-1) >= machine.position and not machine.unwinding:
        how = f"raises {capture(ending).describe()}" if isinstance(ending, BaseException) else "returns"
        machine.diverge(next(at for at in operations if at >= machine.position), f"now {how} before it")


def _record_fault(machine: Machine) -> None:
    """A child that ran out of its own budget or time fails, which its parent may handle."""
    parent, fault, record = machine.parent, machine.fault, machine.record
    if fault is None or parent is None or parent.frozen is Freeze.HALT or record.has_outcome:
        raise Unwind
    machine.wake()
    machine.run.extend(endings.halt(record, fault, spare_top=True))
    machine.run.append(endings.move(record, "fail", fault))


async def _record_outcome(machine: Machine, ending: object, result: Codec | None) -> None:
    run, record = machine.run, machine.record
    data, notes, failure, cause = e.NULL, e.NULL, None, None
    if isinstance(ending, BaseException):
        failure, cause = capture(ending), cause_of(ending, machine.path)
    elif result and not record.visit:
        try:
            data, notes, _ = result.record(ending)
        except Unstorable as error:
            failure = capture(Unstorable(f"the result of {record.name} can't be stored: {error}"))
    if failure is None:
        machine.withdraw_leftovers()
    if machine is run.root:
        await _tidy_up(machine, failure)
    if run.history.cancel and machine is run.root:
        is_clean = failure is None or isinstance(ending, Cancelled)
        note = "" if is_clean or failure is None else f"Its clean-up failed: {failure.describe()}."
        run.extend(endings.cancel_run(run.history, note))
    elif run.history.cancel and isinstance(ending, Cancelled):
        run.append(endings.move(record, "cancel", e.Failure("cancelled", "")))
    else:
        machine.wake()
        run.append(
            endings.move(record, "fail" if failure else "finish", failure, result=data, cause=cause, notes=notes)
        )


async def _tidy_up(root: Machine, failure: e.Failure | None) -> None:
    """A run ends only after its last step in flight, and ends for good only with no effect in doubt."""
    run = root.run
    if others := run.tasks - {root.task}:
        with run.outside:
            await asyncio.wait(others)
    if root.frozen is Freeze.HALT:
        raise Unwind
    if (failure is None or failure.stands) and not run.history.cancel:
        if len(run.history.machines) > 1 or run.history.open_requests():
            run.extend(endings.withdraw(root.record))
        try:
            await doubts.settle_leftovers(root)
        except Cancelled:
            return


def outcome_of(parent: Machine, record: MachineRecord, result: Codec) -> object:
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
