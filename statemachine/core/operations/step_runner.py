"""Takes a step from whatever is recorded of it to its outcome, as the tables in `state/recovery.py` direct."""

import asyncio
import inspect
import itertools
from typing import Any, Final

from msgspec.structs import replace

from jalon.common.times import SECOND
from jalon.statemachine.core.errors import NotApplied, OutcomeUnknown, StepFailed
from jalon.statemachine.core.failures import capture
from jalon.statemachine.core.operations import doubts
from jalon.statemachine.core.operations.attempt import NO_VALUE, Attempts, Authority, StepDefinition
from jalon.statemachine.core.operations.limiter import Limiters
from jalon.statemachine.core.operations.limiting import Admission
from jalon.statemachine.core.operations.retry import retry_after_us
from jalon.statemachine.core.runtime.scheduler import Semaphore
from jalon.statemachine.core.runtime.scope import Scope
from jalon.statemachine.core.state import recovery
from jalon.statemachine.core.state.records import StepRecord

_HANDOVER_SECONDS: Final = 0.005
_NOT_REPEATED: Final = (
    'It was not retried, since it may have taken effect: a step with effect="once" is repeated only after '
    "jalon.NotApplied, from it or its reconcile"
)


async def run_step(attempts: Attempts, record: StepRecord | None, authority: Authority | None) -> Any:
    """Return the step's result, or raise StepFailed. Each turn acts on the record alone, so a resume joins anywhere."""
    scope, step, execution = attempts.scope, attempts.step, attempts.execution
    calls, lock = execution.external_calls, None if step.lock is None else execution.locks[step.lock]
    while record is None or record.status != "done":
        if record is None:
            scope.check_may_go_on()
        action = await _await_next_action(attempts, record) if record else "retry"
        if action == "await answer":
            continue
        has_lock = has_call = False
        try:
            with scope.scheduler.awaiting_io:
                # The lock comes first, so that the steps queued behind it don't use up the external calls.
                has_lock = lock is not None and (lock.try_acquire() or await lock.wait(scope))
                has_call = (has_lock or not lock) and (calls.try_acquire() or await calls.wait(scope))
                if has_call and step.limiters and (action != "reconcile" or step.reconciler):
                    # It has them again when this returns, and not if this raises.
                    has_lock = has_call = False
                    semaphores = [lock, calls] if lock else [calls]
                    await _take_permits(attempts, step.limiters, semaphores, settles=action in ("repeat", "reconcile"))
                    has_lock = has_call = True
                if not has_call or (scope.stop_level and scope.is_halted):
                    raise scope.unwind()
                if action in ("reconcile", "recheck"):
                    await _reconcile_earlier(attempts)
                elif (result := await attempts.attempt(record, authority)) and result[0] == "returned":
                    attempts.finish(result[1])
                elif result:
                    await _after_attempt(attempts, *result)
        finally:
            if attempts.admission:
                attempts.end_admission()
            if has_call:
                calls.release()
            if lock and has_lock:
                lock.release()
        if attempts.value is not NO_VALUE:
            return attempts.value
        record = attempts.record
    return await recorded_result(scope, step, record)


async def _take_permits(attempts: Attempts, limiters: Limiters, semaphores: list[Semaphore], *, settles: bool) -> None:
    """For an attempt or a reconcile that holds the `semaphores`: its lock, and one of its run's external calls.

    It waits without them, or the steps at one key would hold up those at others, and keep the run from parking.
    A permit must not be idle, so it gives that back if they are not free when it comes.
    """
    scope, held = attempts.scope, list(semaphores)
    try:
        for given_back in itertools.count():
            admission = Admission(scope, limiters, attempts.arguments.values, attempts.step.name, attempts.position)
            admission.request("step")
            attempts.admission = admission
            if not await admission.is_granted() and given_back:
                # Two steps could swap the lock for the permit for ever, so each time this one keeps it a little longer.
                await asyncio.sleep(given_back * _HANDOVER_SECONDS)
            if admission.permit.is_held:
                return
            while held:
                held.pop().release()
            await admission.wait(settles=settles)
            for semaphore in semaphores:
                if not semaphore.try_acquire():
                    attempts.end_admission()
                    if not await semaphore.wait(scope):
                        raise scope.unwind()
                held.append(semaphore)
            if attempts.admission:
                return
    except BaseException:
        for semaphore in held:
            semaphore.release()
        raise


async def recorded_result(scope: Scope, step: StepDefinition, record: StepRecord) -> Any:
    return scope.load(record.intent.position, step.signature.result.load, record.result, record.notes)


async def _await_next_action(attempts: Attempts, record: StepRecord) -> recovery.NextAction:
    """Look up what comes next for a recorded step, and wait for the time or the answer that it needs."""
    scope, step = attempts.scope, attempts.step
    if record.status == "failed":
        assert record.failure
        raise StepFailed(record.failure)
    if scope.is_halted or scope.execution.is_verifying:
        raise scope.unwind()
    # Declaring a milder effect now doesn't make what the step may have done any safer to repeat.
    attempts.effect = effect = recovery.stricter(record.intent.effect, step.effect)
    is_unsettled, has_reconcile = attempts.is_unsettled(record), step.reconciler is not None
    action = recovery.next_action(record, effect, is_unsettled=is_unsettled, has_reconcile=has_reconcile)
    if action == "await answer":
        await doubts.await_resolution(scope, record, step.signature.result)
    elif action == "reconcile":
        if (ends_at := _lapsed_attempt_ends_at(attempts)) and ends_at > attempts.execution.now():
            await scope.suspend(None, ends_at)
    elif action != "repeat":
        if record.retry_at is not None:
            await scope.suspend(None, record.retry_at)
        scope.check_may_go_on()
    return action


async def _after_attempt(attempts: Attempts, how: str, error: Any) -> None:
    """Record what follows from an attempt that did not return."""
    step, is_halted = attempts.step, attempts.scope.is_halted
    if attempts.admission and (pause_us := retry_after_us(error)):
        attempts.admission.pause(pause_us)
    # A declared exception that is never retried is the step's answer. A reconcile could only turn it into a doubt.
    is_answer = step.raises is not None and step.raises.includes(error) and not isinstance(error, step.retry.on)
    has_retries, has_reconcile = bool(step.retry.retries) and not is_answer, step.reconciler is not None
    verdict = recovery.after_attempt(
        how, error, attempts.effect, is_halted=is_halted, has_retries=has_retries, has_reconcile=has_reconcile
    )
    if how == "timed out":
        error = TimeoutError(f"it took more than {(step.timeout_us or 0) / SECOND:g} s")

    def why() -> str:
        return "It timed out" if how == "timed out" else f"It raised {capture(error).describe()}"

    if verdict == "void":
        attempts.void("it was interrupted")
    elif verdict == "fail for good":
        attempts.fail(error, None, note=_NOT_REPEATED)
    elif verdict == "fail" or (verdict == "reconcile" and await _is_known_unapplied(attempts, why(), error)):
        attempts.fail(error, attempts.retry_at(error))
    elif verdict == "retry or doubt" and (retry_at := attempts.retry_at(error)) is not None:
        # The step stays unsettled, since its branch may be abandoned before the retry.
        attempts.fail(error, retry_at, may_have_applied=True)
    elif verdict in ("doubt", "retry or doubt"):
        attempts.doubt(
            why() + (", and has no retry left. Running it again is safe." if how == "timed out" else ""), error
        )


def _lapsed_attempt_ends_at(attempts: Attempts) -> int | None:
    """When an attempt must have ended, if it was begun by an owner that then fell silent and lost the run."""
    lapsed_at, step = attempts.record.lapsed_at, attempts.step
    return lapsed_at + step.timeout_us if lapsed_at and step.timeout_us and step.reconciler else None


async def _reconcile_earlier(attempts: Attempts) -> None:
    """Find out what became of an attempt that is not ours to watch, such as one from before a crash."""
    scope, record = attempts.scope, attempts.record
    if not scope.stop_level:
        scope.wake()
    why = "It failed, and is to be retried" if record.status == "lifted" else doubts.why_open(record)
    if not await _is_known_unapplied(attempts, why):
        return
    if record.lapsed_at and not _lapsed_attempt_ends_at(attempts):
        attempts.doubt(f"{why}. Its reconcile found it not applied so far, and it has no timeout to wait out.")
    else:
        attempts.void("its reconcile found that it had not been applied")


async def _is_known_unapplied(attempts: Attempts, why: str, error: BaseException | None = None) -> bool:
    """Ask the step's reconcile. For any answer but NotApplied, record its result or open a doubt."""
    scope, reconcile, record = attempts.scope, attempts.step.reconciler, attempts.record
    if scope.is_halted:
        raise scope.unwind()
    if reconcile is None:
        attempts.doubt(f"{why}, and it has no reconcile.", error)
        return False
    is_async = inspect.iscoroutinefunction(reconcile)
    if not (is_async or await attempts.await_thread(settles=True)):
        raise scope.unwind()
    intent = replace(record.intent, effect=attempts.effect)
    how, value = await attempts.invoke(reconcile, is_async, intent, record.failures)
    if how == "returned":
        attempts.finish(value, reconciled=True)
    elif how == "timed out":
        attempts.doubt(f"{why}, and its reconcile timed out.", error)
    elif how == "raised" and isinstance(value, OutcomeUnknown):
        attempts.doubt(f"{why}. {capture(value).message}".strip(), value)
    elif how == "raised" and not isinstance(value, NotApplied):
        attempts.doubt(f"{why}, and its reconcile raised {capture(value).describe()}", value)
    return how == "raised" and isinstance(value, NotApplied)
