"""Watching steps from outside the journal: what really ran, how it ended, and whether its reconcile lied."""

import asyncio
import dataclasses
import inspect
import types
from collections import defaultdict
from collections.abc import Callable, Coroutine, Generator, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Literal

from jalon.journal.errors import JournalError, Unstorable
from jalon.journal.format.entries import NULL
from jalon.statemachine.core.engine.inbox import OwnResult
from jalon.statemachine.core.errors import NotApplied, OutcomeUnknown
from jalon.statemachine.core.failures import is_interrupt
from jalon.statemachine.core.operations.step import Step
from jalon.statemachine.core.runtime.context import current
from jalon.statemachine.core.views.run import Request
from jalon.statemachine.testing.points import Killed, KillSwitch, name_place
from jalon.statemachine.testing.script import Resolution


@dataclasses.dataclass
class _Execution:
    step: Step[Any, Any]
    attempt: int
    ending: Literal["unknown", "applied", "not applied", "failed"] = "unknown"
    resolution: Resolution | None = None


class Witness:
    """It outlives the crashes of one trial. `faults` says what went wrong, in the order seen."""

    def __init__(self) -> None:
        self.faults: list[str] = []
        self._executions: defaultdict[str, list[_Execution]] = defaultdict(list)
        self._in_flight: dict[_Watch, None] = {}

    def watch(self, switch: KillSwitch, step: Step[Any, Any], fn: Callable[..., Any]) -> Callable[..., Any]:
        """`fn`, with a crash point at its start, at its end, and at each line where it is suspended."""

        def blocking(*args: Any, **kwargs: Any) -> Any:
            with self._watching(switch, step, fn) as watch:
                watch.value = fn(*args, **kwargs)
                # A plain decorator around an async function makes it look synchronous.
                watch.is_deferred = inspect.iscoroutine(watch.value)
            return finish(watch) if watch.is_deferred else watch.value

        async def finish(watch: _Watch) -> Any:
            with watch.ending():
                return await self._follow(watch, watch.value)

        async def awaiting(*args: Any, **kwargs: Any) -> Any:
            with self._watching(switch, step, fn) as watch:
                return await self._follow(watch, fn(*args, **kwargs))

        return awaiting if inspect.iscoroutinefunction(fn) else blocking

    @contextmanager
    def _watching(self, switch: KillSwitch, step: Step[Any, Any], fn: Callable[..., Any]) -> Iterator["_Watch"]:
        watch = _Watch(switch, step, fn is not step.fn, self._executions[current().key], self.faults)
        watch.begin()
        with watch.ending():
            yield watch

    async def _follow(self, watch: "_Watch", coroutine: Coroutine[Any, Any, Any]) -> Any:
        self._in_flight[watch] = None
        watch.is_deferred = False
        try:
            watch.value = await _stepping(coroutine, watch.pause)
        finally:
            del self._in_flight[watch]
        return watch.value

    def cut_short(self) -> None:
        """The process is dead. A `once` step goes on, like a request already sent, so that its effect is known."""
        for watch in list(self._in_flight):
            if watch.may_be_cut and (invocation := watch.context.scope.invocation):
                invocation.interrupt()

    def truth(self, doubt: Request) -> Resolution | None:
        """What a person who looked would find; None if the step ended with no word on its effect."""
        for execution in self._executions[doubt.subject["key"]]:
            if execution.attempt == doubt.subject["attempt"]:
                is_harmless = execution.ending == "unknown" and execution.step.effect != "once"
                return {"retry": True} if is_harmless else execution.resolution
        return {"retry": True}


class _Watch:
    """One execution of a step's body or of its reconcile."""

    def __init__(
        self, switch: KillSwitch, step: Step[Any, Any], is_reconcile: bool, earlier: list[_Execution], faults: list[str]
    ) -> None:
        self.context = context = current()
        self.value: Any = None
        self.is_deferred = False
        self.may_be_cut = is_reconcile or step.effect != "once"
        self._switch = switch
        self._step = step
        self._is_reconcile = is_reconcile
        self._earlier = earlier
        self._faults = faults
        self._execution = _Execution(step, context.attempt)
        self._lines: set[int] = set()
        place = name_place(context.run_id, context.scope.path, context.position, context.attempt)
        self._name = f"{'the reconcile of ' if is_reconcile else ''}{step.name} {place}"

    @property
    def _was_applied(self) -> bool:
        return any(execution.ending == "applied" for execution in self._earlier)

    def begin(self) -> None:
        if not self._switch.survives([f"at the start of {self._name}"]):
            raise Killed
        if not self._is_reconcile:
            if self._step.effect == "once" and self._was_applied:
                self._faults.append(f"The `once` step {self._name} ran again, after it had taken effect.")
            self._earlier.append(self._execution)

    def pause(self, line: int) -> None:
        if line not in self._lines and not self._switch.is_dead:
            self._lines.add(line)
            if not self._switch.survives([f"at line {line} of {self._name}"]) and self._step.reconciler:
                # Half of a step is just what a reconcile is for.
                self.may_be_cut = True

    @contextmanager
    def ending(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            # A step that is told that it could not save has been cut short there, as a real kill would do.
            is_cut = isinstance(error, asyncio.CancelledError) or (
                self._switch.is_dead and isinstance(error, JournalError)
            )
            if not (is_cut or is_interrupt(error)):
                self._end(error)
            raise
        if not self.is_deferred:
            self._end(None)

    def _end(self, error: BaseException | None) -> None:
        if self._is_reconcile:
            self._judge(error)
        else:
            self._note(error)
        if not self._switch.survives([f"at the end of {self._name}"]):
            raise Killed

    def _note(self, error: BaseException | None) -> None:
        execution = self._execution
        if error is None:
            execution.ending = "applied"
            with suppress(Unstorable):
                data, notes, kept = self._step.signature.result.record(self.value)
                execution.resolution = {"applied": OwnResult(data if notes is NULL else kept)}
        elif isinstance(error, NotApplied):
            execution.ending, execution.resolution = "not applied", {"retry": True}
        elif not isinstance(error, OutcomeUnknown):
            execution.ending, execution.resolution = "failed", {"fail": True}

    def _judge(self, error: BaseException | None) -> None:
        name = self._name[0].upper() + self._name[1:]
        if isinstance(error, NotApplied) and self._was_applied:
            self._faults.append(f"{name} raised NotApplied, but the step had run to its end: its effect repeats.")
        elif error is None and all(execution.ending == "not applied" for execution in self._earlier):
            self._faults.append(f"{name} gave a result, but the step had not taken effect: its effect is lost.")
        elif error and not isinstance(error, NotApplied | OutcomeUnknown):
            self._faults.append(f"{name} raised {error!r}. It should return, or raise NotApplied or OutcomeUnknown.")


@types.coroutine
def _stepping(coroutine: Coroutine[Any, Any, Any], pause: Callable[[int], None]) -> Generator[Any, Any, Any]:
    """Await `coroutine`, and tell `pause` its line each time that it is suspended."""
    error: BaseException | None = None
    while True:
        try:
            awaited = coroutine.throw(error) if error else coroutine.send(None)
        except StopIteration as end:
            return end.value
        frame = getattr(coroutine, "cr_frame", None)
        pause(frame.f_lineno if frame else 0)
        try:
            error = None
            yield awaited
        except BaseException as thrown:
            error = thrown
