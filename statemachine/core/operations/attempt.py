"""Seeing one step through: its attempts, its retries, and what follows an intent left with no outcome."""

import functools
import inspect
import signal
from collections.abc import Awaitable, Callable
from hashlib import sha256
from typing import TYPE_CHECKING, Any, Final

from msgspec.structs import replace

from jalon.common.times import SECOND
from jalon.journal.errors import Unstorable
from jalon.journal.format import entries as e
from jalon.journal.values import waivers
from jalon.statemachine.core.errors import NotApplied, OutcomeUnknown, StepFailed
from jalon.statemachine.core.failures import capture
from jalon.statemachine.core.operations import doubts
from jalon.statemachine.core.operations.methods import Snapshot
from jalon.statemachine.core.operations.signature import Arguments
from jalon.statemachine.core.runtime.context import StepContext
from jalon.statemachine.core.runtime.invocation import Invocation, InvocationResult, warn
from jalon.statemachine.core.runtime.scheduler import StopLevel
from jalon.statemachine.core.runtime.scope import Scope
from jalon.statemachine.core.state.records import StepRecord
from jalon.statemachine.core.text import storable_text

if TYPE_CHECKING:
    from jalon.statemachine.core.operations.step import StepCall

Authority = Callable[[], Awaitable[str | Exception | None]]

NOT_AUTHORIZED: Final = "NotAuthorized"
_STRICTNESS: Final = ("none", "idempotent", "once")
_NOT_REPEATED: Final = (
    'It was not retried, since it may have taken effect: a step with effect="once" is repeated only after '
    "jalon.NotApplied, from it or its reconcile"
)
_UNSET: Final = object()


class Attempts:
    def __init__(self, scope: Scope, position: int, call: "StepCall[Any]") -> None:
        self._scope = scope
        self._run = scope.execution
        self._position = position
        self._call = call
        self._step = call.step
        self._effect = call.step.effect
        self._has_flown = False
        self._receiver: Snapshot | None = None
        self._value: object = _UNSET

    @property
    def _record(self) -> StepRecord:
        record = self._scope.record.operations[self._position]
        assert isinstance(record, StepRecord)
        return record

    async def see_through(self) -> Any:
        """The step's result, or StepFailed. Each turn acts on what is recorded, so a resume joins anywhere."""
        scope = self._scope
        if self._position not in scope.record.operations:
            scope.check_may_go_on()
            await self._in_turn(self._attempt, None)
            if self._value is not _UNSET:
                return self._value
        while (record := self._record).status != "done":
            if record.status == "failed":
                assert record.failure
                raise StepFailed(record.failure)
            await self._advance(record)
        if self._value is _UNSET:
            return scope.load(self._position, self._step.signature.result.load, record.result, record.notes)
        return self._value

    async def _advance(self, record: StepRecord) -> None:
        scope = self._scope
        if scope.stop_level is StopLevel.HALT or self._run.replay:
            raise scope.unwind()
        # Relabelling a step doesn't make what it may have done any safer to repeat.
        self._effect = max(record.intent.effect, self._step.effect, key=_STRICTNESS.index)
        if record.doubt:
            await doubts.await_resolution(scope, record, self._step.signature.result)
        elif self._effect == "once" and self._is_unsettled(record):
            if (ends_at := self._lapsed_attempt_ends_at) and ends_at > self._run.clock.now():
                await scope.rest(None, ends_at)
            await self._in_turn(self._find_out, record)
        elif record.status == "open" and self._effect == "idempotent":
            # Not new work but the settling of old, so even a frozen or cancelled machine does it.
            await self._in_turn(self._attempt, record)
        else:
            if record.retry_at is not None:
                await scope.rest(None, record.retry_at)
            scope.check_may_go_on()
            was_tried = record.status == "lifted" and record.intent.attempt
            may_have_applied = was_tried and self._effect == "once" and self._step.reconciler
            await self._in_turn(self._find_out if may_have_applied else self._attempt, record)

    def _is_unsettled(self, record: StepRecord) -> bool:
        return self._effect != "none" and (record.status == "open" or record.intent.key in self._run.history.unsettled)

    @property
    def _lapsed_attempt_ends_at(self) -> int | None:
        """When reconcile can tell what became of an attempt that a silent owner began. It began none later."""
        lapsed_at, timeout_us = self._record.lapsed_at, self._step.timeout_us
        return lapsed_at + timeout_us if lapsed_at and timeout_us and self._step.reconciler else None

    async def _in_turn(self, work: Callable[[Any], Any], record: StepRecord | None) -> None:
        """The lock comes first, so that steps queued behind it don't use up the outside calls."""
        scope, calls = self._scope, self._run.calls
        lock = None if self._step.lock is None else self._run.locks[self._step.lock]
        if lock:
            await lock.enter(scope)
        try:
            await calls.enter(scope)
            try:
                if scope.stop_level is StopLevel.HALT:
                    raise scope.unwind()
                await work(record)
            finally:
                calls.leave()
        finally:
            if lock:
                lock.leave()

    async def _attempt(self, earlier: StepRecord | None) -> None:
        scope, step = self._scope, self._step
        settles = earlier is not None and self._is_unsettled(earlier)
        if self._call.authority and await self._is_refused(self._call.authority, earlier, settles):
            return
        if earlier is None or not earlier.intent.attempt:
            scope.begin(*(("max_steps", step.counts_toward) if step.counts_toward else ("max_steps",)))
        elif not settles:
            scope.begin()
        elif not scope.stop_level:
            scope.wake()
        self._run.append(self._intent(earlier))
        if not (self._run.root.busy == 1 and self._run.flush_at_once()):
            with self._run.awaiting_io:
                await self._run.flush()
        has_thread = step.is_async or self._run.host.threads.ensure_idle() or await self._await_thread(settles=settles)
        # This process may have been frozen since the commit, for long enough to lose the run.
        while self._run.lease.may_have_lapsed and scope.stop_level is not StopLevel.HALT:
            with self._run.awaiting_io:
                await self._run.host.owners[self._run.id].confirm()
        if settles and (scope.stop_level is StopLevel.HALT or not has_thread):
            raise scope.unwind()
        if not settles and (scope.stop_level >= StopLevel.ABANDON or scope.must_cancel or not has_thread):
            self._void("it was not started")
            return
        result = await self._invoke(step.fn, is_async=step.is_async)
        if result.how == "returned":
            self._finish(result.value)
        elif result.how == "interrupted":
            if self._effect == "none":
                self._void("it was interrupted")
        elif result.how == "timed out":
            await self._after_time_out()
        else:
            await self._after_error(result.value)

    async def _await_thread(self, *, settles: bool) -> bool:
        """False if the machine was frozen or cancelled first. Queued work could start after a stop."""
        scope, threads = self._scope, self._run.host.threads
        if threads.size < threads.limit:
            warn(scope, self._position, f"{self._step.name} waits for a thread: this process can start no more")
        with self._run.awaiting_io:
            while not threads.ensure_idle():
                if scope.stop_level or (scope.must_cancel and not settles):
                    return False
                await threads.await_room()
            # The intent is old by now, and the journal may have changed.
            await self._run.host.owners[self._run.id].confirm()
        return scope.stop_level is not StopLevel.HALT

    async def _is_refused(self, authority: Authority, earlier: StepRecord | None, settles: bool) -> bool:
        scope = self._scope
        with self._run.awaiting_io:
            refusal = await authority()
        if scope.stop_level is StopLevel.HALT:
            raise scope.unwind()
        if refusal is not None and settles:
            # Calling it failed would hide what the earlier attempt may have done.
            scope.wake()
            self._doubt(f"{doubts.why_open(self._record)}, and it may no longer be run again: {refusal}")
        elif refusal is not None:
            scope.wake()
            intent = self._intent(earlier)
            if isinstance(refusal, str):
                failure = e.Failure("failed", storable_text(refusal), type=NOT_AUTHORIZED, step=intent.name)
            else:
                failure = capture(refusal, step=intent.name)
            self._run.append(
                e.StepRefused(
                    intent.path, intent.position, intent.name, intent.key, intent.digest, intent.input, failure
                )
            )
        return refusal is not None

    def _intent(self, earlier: StepRecord | None) -> e.StepStarted:
        path, arguments, step = self._scope.path, self._call.arguments, self._step
        # Not the earlier attempt's key: in a fork, that is the original's.
        place = f"{self._run.history.created.nonce}:{path}:{self._position}"
        key, attempt = sha256(place.encode()).hexdigest()[:32], earlier.intent.attempt + 1 if earlier else 1
        return e.StepStarted(
            path,
            self._position,
            step.name,
            self._effect,
            key,
            arguments.digest,
            arguments.shown,
            attempt,
            step.counts_toward,
            arguments.notes_digest,
        )

    def _invoke(self, fn: Callable[..., Any], *, is_async: bool) -> Awaitable[InvocationResult]:
        step, record = self._step, self._record
        # Fresh copies each time: an attempt may have changed the ones it got.
        arguments = self._copy_arguments() if self._has_flown else self._call.arguments
        self._has_flown = True
        if step.signature.receiver:
            self._receiver = Snapshot(arguments.values[step.signature.receiver])
        fn = self._run.host.code_to_run(step, fn)
        intent = record.intent
        context = StepContext(self._scope, self._position, step.name, intent.key, intent.attempt, self._effect)
        invocation = Invocation(context, step.timeout_us, hurried=record.failures >= step.retry.retries)
        return invocation.run(functools.partial(step.signature.invoke, fn, arguments.values), is_async=is_async)

    def _copy_arguments(self) -> Arguments:
        return waivers.under(waivers.WAS_ACCEPTED, self._step.signature.prepare, self._call.given)

    def _finish(self, value: object, *, reconciled: bool = False) -> None:
        step = self._step
        if self._receiver and (warning := self._receiver.report_changes(step.name)):
            warn(self._scope, self._position, warning)
        try:
            data, notes, self._value = step.signature.result.record(value)
        except Unstorable as error:
            unstorable = Unstorable(f"the result of {step.name} can't be stored: {error}")
            if self._effect == "once":
                self._doubt(f"It ran, but {unstorable}.")
            else:
                self._fail(unstorable, may_retry=False)
            return
        tokens = self._spend(self._value)
        self._run.append(e.StepFinished(self._scope.path, self._position, data, reconciled, tokens, notes))

    def _spend(self, outcome: object) -> int:
        tokens = self._step.tokens(outcome) if self._step.tokens else 0
        for _, budget in self._scope.budgets:
            budget.spent["max_tokens"] += tokens
        return tokens

    async def _after_error(self, error: BaseException) -> None:
        step = self._step
        is_once = self._effect == "once"
        # Ctrl-C reaches a step's subprocess too, at times before it reaches us.
        was_interrupted = is_once and getattr(error, "returncode", None) == -signal.SIGINT
        if was_interrupted or (self._scope.stop_level is StopLevel.HALT and not isinstance(error, NotApplied)):
            # The stop may be what made it raise, so its intent stays open.
            return
        if isinstance(error, OutcomeUnknown) and self._effect != "none":
            if is_once or not self._retry_unknown(error):
                self._doubt(f"It raised {capture(error).describe()}")
            return
        if is_once and step.retry.retries and not isinstance(error, NotApplied):
            if step.reconciler is None:
                self._fail(error, may_retry=False, note=_NOT_REPEATED)
                return
            if not await self._is_known_unapplied(f"It raised {capture(error).describe()}"):
                return
        self._fail(error)

    async def _after_time_out(self) -> None:
        error = TimeoutError(f"it took more than {(self._step.timeout_us or 0) / SECOND:g} s")
        if self._effect == "idempotent":
            if not self._retry_unknown(error):
                self._doubt("It timed out, and has no retry left. Running it again is safe.")
        elif self._effect == "none" or await self._is_known_unapplied("It timed out"):
            self._fail(error)

    async def _find_out(self, record: StepRecord) -> None:
        if not self._scope.stop_level:
            self._scope.wake()
        why = "It failed, and is to be retried" if record.status == "lifted" else doubts.why_open(record)
        if not await self._is_known_unapplied(why):
            return
        if record.lapsed_at and not self._lapsed_attempt_ends_at:
            self._doubt(f"{why}. Its reconcile found it not applied so far, and it has no timeout to wait out.")
        else:
            self._void("its reconcile found that it had not been applied")

    async def _is_known_unapplied(self, why: str) -> bool:
        """Ask the step's reconcile. On any answer but NotApplied, record a result or open a doubt."""
        reconcile = self._step.reconciler
        if self._scope.stop_level is StopLevel.HALT:
            raise self._scope.unwind()
        if reconcile is None:
            self._doubt(f"{why}, and it has no reconcile.")
            return False
        is_async = inspect.iscoroutinefunction(reconcile)
        if not (is_async or self._run.host.threads.ensure_idle() or await self._await_thread(settles=True)):
            raise self._scope.unwind()
        result = await self._invoke(reconcile, is_async=is_async)
        if result.how == "returned":
            self._finish(result.value, reconciled=True)
        elif result.how == "timed out":
            self._doubt(f"{why}, and its reconcile timed out.")
        elif result.how == "raised" and isinstance(result.value, OutcomeUnknown):
            self._doubt(f"{why}. {capture(result.value).message}".strip())
        elif result.how == "raised" and not isinstance(result.value, NotApplied):
            self._doubt(f"{why}, and its reconcile raised {capture(result.value).describe()}")
        return result.how == "raised" and isinstance(result.value, NotApplied)

    def _fail(self, error: BaseException, *, may_retry: bool = True, note: str = "") -> None:
        self._run.append(self._failed(error, self._retry_at(error) if may_retry else None, note))

    def _retry_unknown(self, error: BaseException) -> bool:
        """If there is a retry for it. The step stays unsettled, since its branch may be left behind before then."""
        if (retry_at := self._retry_at(error)) is not None:
            self._run.append(replace(self._failed(error, retry_at), may_have_applied=True))
        return retry_at is not None

    def _retry_at(self, error: BaseException) -> int | None:
        wait_us = self._step.retry.wait_after(self._record.failures + 1, error)
        return None if wait_us is None else self._run.clock.now() + wait_us

    def _failed(self, error: BaseException, retry_at: int | None, note: str = "") -> e.AttemptFailed:
        failure = capture(error, step=self._step.name, note=note)
        return e.AttemptFailed(self._scope.path, self._position, failure, retry_at, self._spend(error))

    def _void(self, why: str) -> None:
        self._run.append(e.AttemptVoided(self._scope.path, self._position, why))

    def _doubt(self, why: str) -> None:
        signature = self._step.signature
        arguments = signature.to_json(self._copy_arguments().values, whole=True)
        doubts.open_doubt(self._run, self._record, why, arguments, signature.result)
