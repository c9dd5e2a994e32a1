"""A live machine: it numbers its operations, checks each against the journal, and can be frozen."""

import asyncio
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Final, TypeVar

from msgspec import Raw

from jalon.journal.errors import Unstorable
from jalon.journal.format import entries as e
from jalon.journal.values import waivers
from jalon.statemachine.core.errors import Cancelled, InvalidInput, OperationFailed, Unwind
from jalon.statemachine.core.runtime.scheduler import Slots, StopLevel, Wait
from jalon.statemachine.core.state import decisions
from jalon.statemachine.core.state.budgets import Budget
from jalon.statemachine.core.state.lifecycle import trigger_to_run
from jalon.statemachine.core.state.records import MachineRecord, describe
from jalon.statemachine.core.text import excerpt

if TYPE_CHECKING:
    from jalon.statemachine.core.runtime.call import Call, Origin
    from jalon.statemachine.core.runtime.execution import Execution
    from jalon.statemachine.core.runtime.invocation import Invocation

T = TypeVar("T")

# How long an effectful step may go on after a stop or a time-out. Cutting it short leaves a doubt.
GRACE_SECONDS: Final = 3.0
OTHER_NOTES: Final = (
    "with a difference that JSON doesn't show: a class, which fields are set, a secret or a private attribute"
)
_POSITIONS_PER_TURN: Final = 256
_MAX_UNWINDS: Final = 10_000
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


class Scope:
    # Past 30 attributes, Python gives each instance a dict of its own, and reads them slowly.
    __slots__ = (
        "_failed_at",
        "_unwinds",
        "active",
        "budgets",
        "busy",
        "children",
        "closed",
        "depth",
        "execution",
        "fault",
        "forced",
        "forced_out",
        "has_slot",
        "invocation",
        "is_in_own_code",
        "logged",
        "mistake",
        "parent",
        "patches",
        "path",
        "position",
        "queued",
        "racing",
        "record",
        "returning",
        "slots",
        "stop_level",
        "task",
        "unrun",
        "unwinding",
        "wait",
    )  # fmt: skip

    def __init__(self, run: "Execution", parent: "Scope | None", record: MachineRecord) -> None:
        self.execution = run
        self.parent = parent
        self.record = record
        self.path = record.path
        self.children: dict[Scope, None] = {}
        self.depth: int = parent.depth if parent else 0
        self.stop_level: StopLevel = parent.stop_level if parent else StopLevel.NO
        # Under an undecided race, even answers that are already in must come in the order of their times.
        self.racing: bool = parent.racing if parent else False
        # The machines, from the root down to this one, whose limits hold here.
        self.budgets: tuple[tuple[Scope, Budget], ...] = parent.budgets if parent else ()
        self.task: asyncio.Task[object] | None = None
        self.position = 0
        self.busy = self.active = 0
        self.slots: Slots | None = None
        self.returning: tuple[Wait, ...] = ()
        self.is_in_own_code = self.forced_out = False
        self._unwinds = 0
        self.has_slot = self.closed = self.unwinding = self.forced = False
        # Why it must end, whatever its code does.
        self.fault: e.Failure | None = None
        self.mistake: Exception | None = None
        self.unrun: dict[int, Origin] = {}
        self.wait: Wait | None = None
        self.queued: asyncio.Future[bool] | None = None
        self.invocation: Invocation | None = None
        self.patches: dict[str, bool] = {}
        self.logged: Counter[str] | None = None
        self._failed_at: int | None = None
        if parent:
            parent.children[self] = None

    async def perform(self, call: "Call[T]") -> T:
        """Run or replay `call` at the next position."""
        self.is_in_own_code = False
        try:
            if self.unwinding or self.stop_level is StopLevel.HALT:
                await self._check_it_lets_go()
                raise self.unwind()
            if self.mistake:
                raise self.mistake
            position = self.position
            try:
                call.prepare()
            except InvalidInput:
                if position not in self.record.operations:
                    raise
                waivers.under(waivers.WAS_ACCEPTED, call.prepare)
            self.position += 1
            if self._failed_at is not None:
                self.withdraw_leftovers()
            if self.execution.replay or position == self.record.cancelled_at:
                await self._look_before(call, position)
            try:
                if not self.position % _POSITIONS_PER_TURN:
                    # A long replay must not starve the other runs on the loop.
                    await asyncio.sleep(0)
                result = await call.perform(self, position)
            except (OperationFailed, Cancelled, asyncio.CancelledError) as error:
                self._after_error(error, position)
                raise
            if self.stop_level or self.execution.history.cancel:
                self._after(position)
            return result
        finally:
            self.is_in_own_code = True

    async def _check_it_lets_go(self) -> None:
        """Code that swallows every Unwind would hold the event loop for ever. It is left as a stuck thread is."""
        self._unwinds += 1
        if self._unwinds > _MAX_UNWINDS:
            self.execution.root.end_with(_SWALLOWS_UNWIND, StopLevel.HALT)
            self.execution.threads += 1
            self.execution.root.force()
            await self.execution.loop.create_future()

    async def _look_before(self, call: "Call[T]", position: int) -> None:
        replay = self.execution.replay
        if position == self.record.cancelled_at:
            if replay:
                await replay.look_into(self, call, position)
            raise Cancelled
        if replay and position not in self.record.operations:
            replay.note_beyond(self, f"asks for {call.describe()}")

    def _after_error(self, error: BaseException, position: int) -> None:
        if isinstance(error, asyncio.CancelledError):
            self.execution.root.end_with(_FOREIGN_CANCEL, StopLevel.HALT)
            raise self.unwind() from None
        if isinstance(error, OperationFailed):
            error.origin = (self.path, e.Cause(position, error.origin[1].branch if error.origin else None))
            self._failed_at = position
        self._after(position)

    def _after(self, position: int) -> None:
        if self.stop_level is StopLevel.HALT:
            raise self.unwind()
        if self.must_cancel and position >= self.record.last_position:
            if position in self.record.operations:
                self.execution.extend(decisions.withdraw(self.record.operations[position]))
            self.execution.append(e.CancelDelivered(self.path, position))
            raise Cancelled from None

    @property
    def must_cancel(self) -> bool:
        if self.execution.history.cancel is None:
            return False
        return not (self.record.cleans_up or self.record.has_outcome or self.record.cancelled_at is not None)

    def is_racing_at(self, position: int) -> bool:
        """Whether the outcome at `position`, though known, must wait for its turn among a race's rivals."""
        return self.racing and not (self.stop_level or self.execution.replay) and position >= self.record.last_position

    def withdraw_leftovers(self) -> None:
        """The workflow has caught an error and gone on, so what that error left waiting is of no more use."""
        if self._failed_at is not None:
            self.execution.extend(decisions.withdraw(self.record.operations[self._failed_at]))
            self._failed_at = None

    def unwind(self) -> Unwind:
        self.unwinding = True
        return Unwind()

    def check_may_go_on(self, *, in_replay: bool = False) -> None:
        if self.stop_level or (self.execution.replay and not in_replay):
            raise self.unwind()
        if self.must_cancel:
            raise Cancelled

    def begin(self, *limits: str) -> None:
        """Before anything new is recorded: check that it may start, and reserve a unit of each of `limits`."""
        self.check_may_go_on()
        if self.budgets:
            self._reserve(limits)
        if self.record.state != "running":
            self.wake()

    def _reserve(self, limits: tuple[str, ...]) -> None:
        # A spent budget must not keep a cancelled run from cleaning up.
        for owner, budget in () if self.execution.history.cancel else self.budgets:
            if failure := budget.refusal(limits):
                owner.end_with(failure, StopLevel.DRAIN)
                raise self.unwind()
        for _, budget in self.budgets:
            budget.spent.update(limits)

    def keep_within(self, budget: Budget) -> None:
        self.budgets = (*self.budgets, (self, budget))
        if budget.is_timed:
            self.execution.timed[budget] = self
            self.execution.changed.set()
            self.check_time(budget)

    def check_time(self, budget: Budget) -> int | None:
        """Halt the machine if its time has run out, or else give the moment at which it will."""
        now = self.execution.clock.now()
        end = None if self.stop_level is StopLevel.HALT or self.execution.history.cancel else budget.runs_out_at(now)
        if end is None or end > now:
            return end
        self.end_with(budget.time_failure(now), StopLevel.HALT)
        return None

    def wake(self) -> None:
        """Record that the machine runs. A resume that only finds it still waiting records nothing."""
        record = self.record
        if record.state != "running" and not record.has_outcome:
            if self.parent:
                self.parent.wake()
            self.execution.append(decisions.move(record, trigger_to_run(record.state)))
            if self.execution.timed:
                self.execution.changed.set()

    def recorded(self, position: int, kind: type[T], call: "Call[object]") -> T | None:
        """What the journal has at `position`, which must be of this kind."""
        operation = self.record.operations.get(position)
        if operation is None or isinstance(operation, kind):
            return operation
        raise self.mismatch(position, call)

    def mismatch(self, position: int, call: "Call[object]") -> Unwind:
        return self.diverge(position, f"now asks for {call.describe()}")

    def check_notes(self, position: int, call: "Call[object]", recorded: str, now: str) -> None:
        if not self.execution.history.has_same_notes(recorded, now):
            raise self.diverge(position, f"now asks for {call.describe()}, {OTHER_NOTES}")

    def diverge(self, position: int, now: str) -> Unwind:
        recorded = describe(self.record.operations[position])
        return self.diverge_from(
            f"At position {position} of {self.record.name} ({self.path}) the journal has {recorded}, but the code {now}"
        )

    def diverge_from(self, message: str) -> Unwind:
        # A frozen machine is only tidying up: its open intents become doubts if its code no longer fits.
        if not self.stop_level:
            note = "Restore the code, or guard the change with jalon.patched, then resume"
            self.execution.root.end_with(e.Failure("diverged", message, note=note), StopLevel.DRAIN)
        return self.unwind()

    def load(self, position: int, decode: Callable[..., Any], data: Raw, *notes: Raw) -> Any:
        try:
            return waivers.waiving(decode, data, *notes)
        except Unstorable as error:
            raise self.diverge(position, f"can no longer read its result, {excerpt(data)}: {error}") from None

    def refuse(self, message: str) -> InvalidInput:
        """A mistake in the workflow's code, which fails it even if the error is swallowed."""
        error = InvalidInput(message)
        self.mistake = self.mistake or error
        return error

    async def rest(self, topic: tuple[str, str] | None, deadline: int | None, due: int | None = None) -> bool:
        """Wait for news of `topic`, which is `due` if some is in already. True if the deadline came first."""
        # A latch is opened by the run's own code, so it is the one thing that a replay waits for.
        is_latch = topic is not None and topic[0] == "latch"
        self.check_may_go_on(in_replay=is_latch)
        waits = self.execution.waits
        wait = self.wait = Wait(self, keeps_slot=topic is None)
        if topic is not None:
            waits.listeners[topic][wait] = None
        elif deadline is not None:
            waits.sleepers[wait] = deadline
        for at, is_deadline in ((due, False), (deadline, True)):
            if at is not None:
                waits.add(wait, at, is_deadline=is_deadline)
                self.execution.changed.set()
        try:
            await wait.rest()
        finally:
            waits.forget(wait, topic)
            self.wait = None
        self.check_may_go_on(in_replay=is_latch)
        return wait.timed_out

    def subtree(self) -> list["Scope"]:
        found = [self]
        for scope in found:
            found.extend(scope.children)
        return found

    def end_with(self, fault: e.Failure, how: StopLevel) -> None:
        if self.fault is None or how > self.stop_level:
            self.fault = fault
        self.freeze(how)

    def freeze(self, how: StopLevel) -> None:
        if how is StopLevel.HALT and self.stop_level < how and self.busy:
            self.execution.loop.call_later(GRACE_SECONDS, self.force)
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
        """Interrupt every step under a halted machine, whatever its effect."""
        self.forced = True
        for scope in self.subtree():
            if scope.invocation:
                scope.invocation.interrupt()
            elif scope.is_in_own_code and scope.task and not scope.forced_out:
                # It awaits something of asyncio's, which knows nothing of stops.
                scope.forced_out = scope.task.cancel()
        self.execution.changed.set()

    def close(self) -> None:
        """It stays in its parent while a race's loser under it is still in flight, to be reached by a stop."""
        self.closed = True
        for owner, budget in self.budgets:
            if owner is self:
                self.execution.timed.pop(budget, None)
        scope = self
        while scope.parent and scope.closed and not scope.children:
            del scope.parent.children[scope]
            scope = scope.parent
