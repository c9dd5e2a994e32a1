"""A scope is one workflow or branch while its code runs. It holds the position, the budgets and any reason to stop.

Scopes form a tree, with the run's own workflow at the root. The journal's record of a scope is a `MachineRecord`.
"""

import asyncio
import logging
import weakref
from collections import Counter
from collections.abc import Callable
from types import CodeType
from typing import Any, Final, Protocol

from msgspec import Raw

from jalon.journal.errors import Unstorable
from jalon.journal.format import entries as e
from jalon.journal.store.writer import defer_interrupt
from jalon.statemachine.core.errors import Cancelled, InvalidInput, Unwind
from jalon.statemachine.core.runtime.execution import Execution
from jalon.statemachine.core.runtime.scheduler import StopLevel, TaskCounter, Topic, Wait
from jalon.statemachine.core.state import decisions
from jalon.statemachine.core.state.budgets import Budget
from jalon.statemachine.core.state.lifecycle import trigger_to_run
from jalon.statemachine.core.state.money import COST, to_nanos
from jalon.statemachine.core.state.records import MachineRecord, describe
from jalon.statemachine.core.text import excerpt

# A call's name, and the code and instruction that built it. Its line is looked up only if it is never awaited.
Origin = tuple[str, CodeType, int]

# How long a step with an effect may go on after a stop or a time-out. Interrupting it leaves a doubt.
GRACE_SECONDS: Final = 3.0
# How many durable calls code may make while it is being unwound.
_MOST_REFUSALS: Final = 10_000
# How many Unwinds it may swallow once it has been cancelled too.
_MOST_SWALLOWED_ONCE_FORCED: Final = 10
_NO_BUCKETS: Final[frozenset[str]] = frozenset()
_LATE_SPEND: Final = "Run %s had ended or parked when its step %s spent %s, so that is not recorded."


class RunningStep(Protocol):
    effect: e.Effect

    def interrupt(self) -> None: ...


class Scope(TaskCounter):
    __slots__ = (
        "budgets", "children", "depth", "execution", "failed_at", "fault", "forced_out", "held_buckets", "history",
        "invocation", "is_catching_up", "is_in_own_code", "last_unwind", "logged", "mistake", "overrun", "patches",
        "path", "position", "racing", "refusals_left", "root", "task", "unrun", "unwind_timer", "unwinding",
    )  # fmt: skip

    def __init__(self, execution: Execution, parent: "Scope | None", record: MachineRecord) -> None:
        super().__init__(execution.scheduler, parent, record)
        self.execution = execution
        self.history = execution.history
        self.root: Scope = parent.root if parent else self
        self.children: dict[Scope, None] = {}
        self.path = record.path
        self.depth: int = parent.depth if parent else 0
        # The scopes, from the root down to this one, whose limits hold here.
        self.budgets: tuple[tuple[Scope, Budget], ...] = parent.budgets if parent else ()
        # The limiters' buckets in which it or a workflow above it holds one of a bounded number of permits.
        self.held_buckets: frozenset[str] = parent.held_buckets if parent else _NO_BUCKETS
        # Under an undecided race, even answers that have already come are taken in the order of their times.
        self.racing: bool = parent.racing if parent else False

        # Where its code has got to.
        self.position = 0
        self.task: asyncio.Task[object] | None = None
        self.invocation: RunningStep | None = None
        self.is_in_own_code = False
        # It is in an embed, whose code has yet to get as far as an earlier execution did.
        self.is_catching_up = False
        self.patches: dict[str, bool] = {}
        self.logged: Counter[str] | None = None
        # The position of the last call that raised, until the code is seen to have handled that.
        self.failed_at: int | None = None
        # The calls that it has built and not yet awaited.
        self.unrun: dict[int, Origin] = {}
        # When verifying: what the code asked for past the end of the record.
        self.overrun = ""

        # Why it must end, whatever its code does.
        self.fault: e.Failure | None = None
        self.mistake: Exception | None = None
        self.unwinding = self.forced_out = False
        self.refusals_left = _MOST_REFUSALS
        self.last_unwind: weakref.ref[Unwind] | None = None
        self.unwind_timer: asyncio.TimerHandle | None = None
        if parent:
            parent.children[self] = None
        else:
            self.scheduler.root = self

    def begin(self, *limits: str) -> None:
        """Call this before recording anything new. It checks that new work may start, and uses a unit of each limit."""
        self.check_may_go_on()
        if self.budgets:
            self._reserve(limits)
        if self.record.state != "running":
            self.wake()

    def check_may_go_on(self, *, when_verifying: bool = False) -> None:
        if self.stop_level or (self.execution.is_verifying and not when_verifying):
            raise self.unwind()
        if self.history.cancel and self.must_cancel:
            raise Cancelled

    def check_may_settle(self) -> None:
        """Before waiting to settle an earlier attempt. If the whole run is stopping, that is left to its next owner."""
        if self.is_halted or self.root.stop_level:
            raise self.unwind()

    @property
    def must_cancel(self) -> bool:
        """Whether the run was cancelled, and `Cancelled` has yet to be raised in this scope."""
        if self.history.cancel is None:
            return False
        return not (self.record.cleans_up or self.record.has_outcome or self.record.cancelled_at is not None)

    @property
    def is_halted(self) -> bool:
        return self.stop_level is StopLevel.HALT

    @property
    def is_replaying(self) -> bool:
        """Whether its code is somewhere that an earlier execution got past, or is being unwound."""
        awaited = self.record.awaited
        is_past = self.position <= max(self.record.last_position, awaited.position if awaited else -1)
        return is_past or self.is_catching_up or self.unwinding or self.is_halted or self.execution.is_verifying

    def wake(self) -> None:
        """Record that the scope is running. A resume that only finds it still waiting records nothing."""
        record = self.record
        if record.state != "running" and not record.has_outcome:
            if self.parent:
                self.parent.wake()
            self.execution.append(decisions.move(record, trigger_to_run(record.state)))
            if self.execution.timed:
                self.scheduler.notify()

    async def suspend(
        self, topic: Topic | None, deadline: int | None, due: int | None = None, *, settles: bool = False
    ) -> bool:
        """Wait for `topic`, and return True if the deadline comes first. `due` is its time, if it has come already."""
        # A latch is opened by the run's own code, so it is the one thing worth waiting for when verifying.
        is_latch = topic is not None and topic[0] == "latch"
        self.check_may_settle() if settles else self.check_may_go_on(when_verifying=is_latch)
        waits = self.scheduler.waits
        wait = self.wait = Wait(self, keeps_slot=topic is None)
        if topic is not None:
            waits.listeners[topic][wait] = None
        elif deadline is not None:
            waits.sleepers[wait] = deadline
        for at, is_deadline in ((due, False), (deadline, True)):
            if at is not None:
                waits.add(wait, at, is_deadline=is_deadline)
                self.scheduler.notify()
        try:
            await wait.suspend()
        finally:
            waits.remove(wait, topic)
            self.wait = None
        self.check_may_settle() if settles else self.check_may_go_on(when_verifying=is_latch)
        return wait.timed_out

    def is_racing_at(self, position: int) -> bool:
        """Whether the outcome at `position`, though known, must wait its turn among the other branches of a race."""
        is_live = not (self.stop_level or self.execution.is_verifying)
        return self.racing and is_live and position >= self.record.last_position

    def withdraw_leftovers(self) -> None:
        """The workflow has caught an error and gone on, so withdraw the requests that the failed call left open."""
        if self.failed_at is not None:
            self.execution.extend(decisions.withdraw(self.record.operations[self.failed_at]))
            self.failed_at = None

    def record_child(self, started: e.MachineStarted) -> MachineRecord:
        self.execution.append(started)
        return self.history.machines[started.path]

    def log_from_step(self, position: int, message: str) -> None:
        """Say something about a step, in its run's log."""
        self.execution.append(e.MessageLogged(self.path, position, message, in_step=True))

    def spend(self, step: str, amount: float) -> None:
        """Record money. A step's thread may have outlived its machine, so one that is still running is charged."""
        scope = self
        while scope.parent and scope.closed:
            scope = scope.parent
        if scope.closed and not scope.busy:
            logging.getLogger("jalon").warning(_LATE_SPEND, self.execution.id, step, amount)
            return
        self.execution.append(e.CostRecorded(scope.path, step, amount))
        for _, budget in scope.budgets:
            budget.spent[COST] += to_nanos(amount)

    def spend_unknown(self, step: str, what: str) -> None:
        is_limited = any(budget.bounds(COST) for _, budget in self.budgets)
        if not self.closed and self.history.unpriced.get(what) not in (is_limited, True):
            self.execution.append(e.CostRecorded(self.path, step, 0, what, is_limited))

    def keep_within(self, budget: Budget) -> None:
        self.budgets = (*self.budgets, (self, budget))
        if budget.is_timed:
            self.execution.timed[budget] = self._check_time
            self.scheduler.notify()
            self._check_time(budget)

    def _reserve(self, limits: tuple[str, ...]) -> None:
        # A spent budget must not keep a cancelled run from cleaning up.
        for owner, budget in () if self.history.cancel else self.budgets:
            if failure := budget.refusal(limits):
                owner.end_with(failure, StopLevel.DRAIN)
                raise self.unwind()
        for _, budget in self.budgets:
            budget.spent.update(limits)

    def _check_time(self, budget: Budget) -> int | None:
        """Halt the scope if its time has run out. Otherwise return the moment at which it will."""
        now = self.execution.now()
        end = None if self.is_halted or self.history.cancel else budget.runs_out_at(now)
        if end is None or end > now:
            return end
        self.end_with(budget.time_failure(now), StopLevel.HALT)
        return None

    def load(self, position: int, decode: Callable[..., Any], data: Raw, *notes: Raw) -> Any:
        """Decode a recorded result. Code that no longer can has diverged."""
        try:
            return decode(data, *notes)
        except Unstorable as error:
            raise self.diverge(position, f"can no longer read its result, {excerpt(data)}: {error}") from None

    def diverge(self, position: int, now: str) -> Unwind:
        """End the run because the code differs from the record at `position`. Raise what this returns."""
        recorded = describe(self.record.operations[position])
        return self.diverge_from(
            f"At position {position} of {self.record.name} ({self.path}) the journal has {recorded}, but the code {now}"
        )

    def diverge_from(self, message: str) -> Unwind:
        # A stopped scope is only settling its open intents. If its code no longer fits, they become doubts.
        if not self.stop_level:
            note = "Restore the code, or guard the change with jalon.patched, then resume"
            self.root.end_with(e.Failure("diverged", message, note=note), StopLevel.DRAIN)
        return self.unwind()

    def refuse(self, message: str) -> InvalidInput:
        """Note a mistake in the workflow's code, which fails it even if the code catches the error."""
        error = InvalidInput(message)
        self.mistake = self.mistake or error
        return error

    def check_for_mistakes(self) -> None:
        """At the end of its code: raise any mistake that it caught, or that of a call which it never awaited."""
        if self.mistake or self.unrun:
            raise self.mistake or self.refuse(never_run(next(iter(self.unrun.values()))))

    def unwind(self) -> Unwind:
        self.unwinding = True
        return Unwind()

    def count_refusal(self) -> bool:
        """Its code has made a call while being unwound. False if it has made so many that it will never end."""
        # Clean-up keeps the Unwind, to raise it again, and may take its time. `sys.exception()` can't tell us that,
        # since an AsyncExitStack keeps it in a variable.
        has_swallowed = self.last_unwind is not None and self.last_unwind() is None
        if has_swallowed and not self.unwind_timer:
            # It may be pausing between its calls.
            self.unwind_timer = self.scheduler.loop.call_later(GRACE_SECONDS, self._force_out)
        self.refusals_left -= _MOST_REFUSALS // _MOST_SWALLOWED_ONCE_FORCED if has_swallowed and self.forced_out else 1
        return self.refusals_left >= 0

    def end_with(self, fault: e.Failure, how: StopLevel) -> None:
        if self.fault is None or how > self.stop_level:
            self.fault = fault
        self.stop(how)

    def crash(self, error: BaseException) -> None:
        """End the whole run as the death of its process would, since nothing more can be recorded."""
        error = defer_interrupt(error)
        self.execution.crash = self.execution.crash or error
        self.root.stop(StopLevel.HALT)

    def stop(self, how: StopLevel) -> None:
        """Stop this scope and all those under it."""
        if how is StopLevel.HALT and self.stop_level < how and self.busy:
            self.scheduler.loop.call_later(GRACE_SECONDS, self.force)
        scopes = self.subtree()
        for scope in scopes:
            scope.stop_level = max(scope.stop_level, how)
        for scope in scopes:
            if scope.wait:
                scope.wait.interrupt()
            if scope.queued and not scope.queued.done():
                scope.queued.set_result(False)
            if scope.invocation and how >= StopLevel.ABANDON and scope.invocation.effect == "none":
                scope.invocation.interrupt()

    def force(self) -> None:
        """Interrupt every step under a halted scope, whatever its effect."""
        self.forced = True
        for scope in self.subtree():
            if scope.invocation:
                scope.invocation.interrupt()
            else:
                scope._force_out()
        self.scheduler.notify()

    def _force_out(self) -> None:
        """Cancel its code if that awaits something of asyncio's, which knows nothing of stops."""
        if self.is_in_own_code and self.task and not self.forced_out:
            self.forced_out = self.task.cancel()

    def subtree(self) -> list["Scope"]:
        found = [self]
        for scope in found:
            found.extend(scope.children)
        return found

    def close(self) -> None:
        """Its code has ended. It stays in the tree while a race's loser under it runs, so that a stop reaches that."""
        self.closed = True
        if self.unwind_timer:
            self.unwind_timer.cancel()
        for owner, budget in self.budgets:
            if owner is self:
                self.execution.timed.pop(budget, None)
        scope = self
        while scope.parent and scope.closed and not scope.children:
            del scope.parent.children[scope]
            scope = scope.parent


def never_run(origin: Origin) -> str:
    name, code, offset = origin
    line = next(line for start, end, line in code.co_lines() if start <= offset < end)
    return f"The call of {name} ({code.co_filename}:{line}) was never run. Await it, or pass it to jalon.gather."
