"""One attempt of a step: check that it may start, record its intent, wait for the commit, and call its function."""

import functools
from collections.abc import Awaitable, Callable
from hashlib import sha256
from typing import Any, Final, Protocol

from msgspec import Raw, Struct

from jalon.journal.errors import Unstorable
from jalon.journal.format import entries as e
from jalon.journal.values import waivers
from jalon.statemachine.core.failures import capture
from jalon.statemachine.core.operations import doubts
from jalon.statemachine.core.operations.limiter import Limiters
from jalon.statemachine.core.operations.limiting import Admission
from jalon.statemachine.core.operations.methods import Snapshot
from jalon.statemachine.core.operations.retry import Retry
from jalon.statemachine.core.operations.signature import Arguments, Signature
from jalon.statemachine.core.runtime import turns
from jalon.statemachine.core.runtime.context import StepContext
from jalon.statemachine.core.runtime.execution import Execution
from jalon.statemachine.core.runtime.invocation import Invocation, InvocationResult
from jalon.statemachine.core.runtime.raises import Raises
from jalon.statemachine.core.runtime.scheduler import StopLevel
from jalon.statemachine.core.runtime.scope import Scope
from jalon.statemachine.core.state.budgets import ATTEMPTS
from jalon.statemachine.core.state.records import StepRecord
from jalon.statemachine.core.text import storable_text

# Asked before each intent. It returns None, or why the step may not run.
Authority = Callable[[], Awaitable[str | Exception | None]]

NOT_AUTHORIZED: Final = "NotAuthorized"
NO_VALUE: Final = object()


class StepDefinition(Protocol):
    """What `@jalon.step` declares."""

    name: str
    fn: Callable[..., Any]
    is_async: bool
    signature: Signature
    effect: e.Effect
    retry: Retry
    timeout_us: int | None
    lock: str | None
    raises: Raises | None
    limiters: Limiters | None
    reconciler: Callable[..., Any] | None
    counts_toward: str
    tokens: Callable[[Any], int] | None


class Attempts(Struct, eq=False):
    """Makes the attempts of the step at one position, and records how each one ends."""

    execution: Execution
    scope: Scope
    position: int
    step: StepDefinition
    # The declared effect, or the recorded one if that is stricter.
    effect: e.Effect
    given: dict[str, Any]
    arguments: Arguments
    # The step's result, once it has one that did not come from the journal.
    value: object = NO_VALUE
    # The permits that the present attempt has asked for.
    admission: Admission | None = None
    # That of the latest call of its function or its reconcile.
    _context: StepContext | None = None
    _receiver: Snapshot | None = None

    @property
    def record(self) -> StepRecord:
        record = self.scope.record.operations[self.position]
        assert isinstance(record, StepRecord)
        return record

    def is_unsettled(self, record: StepRecord) -> bool:
        """Whether an earlier attempt may have taken effect."""
        unsettled = self.execution.history.unsettled
        return self.effect != "none" and (record.status == "open" or record.intent.key in unsettled)

    async def attempt(self, earlier: StepRecord | None, authority: Authority | None) -> InvocationResult | None:
        """Return how the function ended, or None if it was not called."""
        scope, execution, step = self.scope, self.execution, self.step
        settles = earlier is not None and self.is_unsettled(earlier)
        if authority and await self._is_refused(authority, earlier, settles):
            return None
        if earlier is None or not earlier.intent.attempt:
            scope.begin("max_steps", ATTEMPTS, step.counts_toward)
        elif not settles:
            scope.begin(ATTEMPTS)
        elif not scope.stop_level:
            scope.wake()
        execution.append(intent := self._intent(earlier))
        if not execution.flush_at_once():
            await execution.flush()
        has_thread = step.is_async or await self.await_thread(settles=settles)
        # This process may have been suspended since the commit, for long enough to lose the run.
        while execution.lease.may_have_lapsed and not scope.is_halted:
            await execution.confirm_ownership()
        if settles and (scope.is_halted or not has_thread):
            raise scope.unwind()
        if not settles and (scope.stop_level >= StopLevel.ABANDON or scope.must_cancel or not has_thread):
            self.void("it was not started")
            return None
        return await self.invoke(step.fn, step.is_async, intent, earlier.failures if earlier else 0)

    async def await_thread(self, *, settles: bool) -> bool:
        """Wait for an idle thread, since queued work could start after a stop. False if the scope is stopped first."""
        scope, threads = self.scope, self.execution.threads
        if threads.ensure_idle():
            return True
        if threads.size < threads.limit:
            scope.log_from_step(self.position, f"{self.step.name} waits for a thread: this process can start no more")
        while not threads.ensure_idle():
            if scope.stop_level or (scope.must_cancel and not settles):
                return False
            await threads.await_room()
        # The intent is old by now, and the run may have been taken over.
        await self.execution.confirm_ownership()
        return not scope.is_halted

    async def _is_refused(self, authority: Authority, earlier: StepRecord | None, settles: bool) -> bool:
        scope, refusal = self.scope, await authority()
        if scope.is_halted:
            raise scope.unwind()
        if refusal is None:
            return False
        scope.wake()
        if settles:
            # Calling it failed would hide what the earlier attempt may have done.
            self.doubt(f"{doubts.why_open(self.record)}, and it may no longer be run again: {refusal}")
            return True
        intent = self._intent(earlier)
        if isinstance(refusal, str):
            failure = e.Failure("failed", storable_text(refusal), type=NOT_AUTHORIZED, step=intent.name)
        else:
            failure = capture(refusal, step=intent.name)
        self.execution.append(
            e.StepRefused(intent.path, intent.position, intent.name, intent.key, intent.digest, intent.input, failure)
        )
        return True

    def _intent(self, earlier: StepRecord | None) -> e.StepStarted:
        path, arguments, step = self.scope.path, self.arguments, self.step
        # The key is not copied from the earlier attempt, since in a fork that one is the original run's.
        place = f"{self.execution.history.created.nonce}:{path}:{self.position}"
        return e.StepStarted(
            path,
            self.position,
            step.name,
            self.effect,
            sha256(place.encode()).hexdigest()[:32],
            arguments.digest,
            arguments.shown,
            earlier.intent.attempt + 1 if earlier else 1,
            step.counts_toward,
            arguments.notes_digest,
        )

    def invoke(
        self, fn: Callable[..., Any], is_async: bool, intent: e.StepStarted, failures: int
    ) -> Awaitable[InvocationResult]:
        """Call the step's function, or its reconcile, with the step's arguments."""
        step, signature = self.step, self.step.signature
        # Each call gets fresh copies, since the one before may have changed its own.
        values = (self._copy_arguments() if self._context else self.arguments).values
        context = self._context = StepContext(self.scope, intent, signature)
        if signature.receiver:
            self._receiver = Snapshot(values[signature.receiver])
        invoke = functools.partial(signature.invoke, self.execution.services.code_to_run(step, fn), values)
        if self.admission:
            self.admission.begin()
        is_last = failures >= step.retry.retries
        return Invocation(self.execution, self.scope, context, intent.effect, step.timeout_us, is_last).run(
            invoke, is_async
        )

    def _copy_arguments(self) -> Arguments:
        return waivers.under(waivers.WAS_ACCEPTED, self.step.signature.prepare, self.given)

    def finish(self, value: object, reconciled: bool = False) -> None:
        step = self.step
        if self._receiver and (warning := self._receiver.report_changes(step.name)):
            self.scope.log_from_step(self.position, warning)
        try:
            data, notes, self.value = step.signature.result.record(value)
        except Unstorable as error:
            unstorable = Unstorable(f"the result of {step.name} can't be stored: {error}")
            if self.effect == "once":
                self.doubt(f"It ran, but {unstorable}.")
            else:
                self.fail(unstorable, None)
            return
        tokens = self._spend(self.value, data) if step.tokens or (self._context and self._context.turns) else 0
        self.execution.append(e.StepFinished(self.scope.path, self.position, data, reconciled, tokens, notes))

    def retry_at(self, error: BaseException) -> int | None:
        """When the step's policy would try again after this error, if it would."""
        wait_us = self.step.retry.wait_after(self.record.failures + 1, error)
        return None if wait_us is None else self.execution.now() + wait_us

    def fail(
        self, error: BaseException, retry_at: int | None, *, note: str = "", may_have_applied: bool = False
    ) -> None:
        failure, tokens = capture(error, step=self.step.name, note=note), self._spend(error)
        if self.step.raises:
            failure = self.step.raises.add_fields(failure, error)
        failed = e.AttemptFailed(self.scope.path, self.position, failure, retry_at, tokens, may_have_applied)
        self.execution.append(failed)
        self.execution.failure_log.attempt_failed(failed, self.record.intent.attempt, self._to_log(error))

    def _to_log(self, error: BaseException | None) -> BaseException | None:
        """The traceback of a step that was handed secrets may show them."""
        return None if self._context and self._context.redact is not str else error

    def end_admission(self) -> None:
        admission, self.admission = self.admission, None
        if admission:
            admission.end()

    def void(self, why: str) -> None:
        self.execution.append(e.AttemptVoided(self.scope.path, self.position, why))

    def doubt(self, why: str, error: BaseException | None = None) -> None:
        signature = self.step.signature
        arguments = signature.to_json(self._copy_arguments().values, whole=True)
        doubts.open_doubt(self.execution, self.record, why, arguments, signature.result, self._to_log(error))

    def _spend(self, outcome: object, result: Raw = e.NULL) -> int:
        tokens = self.step.tokens(outcome) if self.step.tokens else 0
        for turn in self._context.turns if self._context else ():
            tokens += turn.input_tokens + turn.output_tokens
            self.execution.append(turns.to_entry(turn, self.execution.history, self.scope.path, self.position, result))
        for _, budget in self.scope.budgets:
            budget.spent["max_tokens"] += tokens
        return tokens
