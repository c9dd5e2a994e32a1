"""Runs a group: starts its branches as slots come free, and records which one won the race or failed first."""

import functools
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from jalon.journal.format import entries as e
from jalon.statemachine.core.errors import Cancelled, OperationFailed, Unwind
from jalon.statemachine.core.failures import capture, to_exception
from jalon.statemachine.core.operations.outcomes import conclude
from jalon.statemachine.core.operations.workflow import WorkflowCall
from jalon.statemachine.core.runtime.call import Call
from jalon.statemachine.core.runtime.scheduler import Slots, StopLevel, Wait
from jalon.statemachine.core.runtime.scope import Scope
from jalon.statemachine.core.state import decisions
from jalon.statemachine.core.state.budgets import exceeded
from jalon.statemachine.core.state.records import GroupRecord, MachineRecord, child_path, holds_slot


class InlineBranch(Call[Any]):
    """A branch that is a few calls in a row. Like one around a single call, it records no result of its own."""

    def __init__(self, name: str, body: Callable[[], Awaitable[object]]) -> None:
        super().__init__(name)
        self.body = body


class Branches:
    def __init__(
        self, parent: Scope, record: GroupRecord, calls: Sequence[Call[Any]], width: int, *, collects: bool
    ) -> None:
        self._parent = parent
        self._execution = parent.execution
        self._record = record
        self._position = record.opened.position
        self._is_race = record.opened.kind == "race"
        self._calls = calls
        self._width = width
        self._collects = collects
        self._slots = Slots(width, self._admit)
        # The branches that had a slot when the run last stopped get it back before any other starts.
        has_slot = [index for index, branch in record.branches.items() if holds_slot(branch)]
        self._unadmitted = deque(dict.fromkeys([*has_slot, *range(len(calls))]))
        self._live: dict[int, Scope] = {}
        self._outcomes: dict[int, object] = {}
        self._wait: Wait | None = None

    async def run(self) -> Any:
        """The results in order or, for a race, the winner's index and value."""
        if self._record.decided is None:
            self._admit()
        else:
            self._start(self._record.decided)
            self._settle_left_behind()
        if not self._is_over():
            self._wait = Wait(self._parent)
            self._execution.count_group(self._width, +1)
            try:
                await self._wait.suspend()
            finally:
                self._execution.count_group(self._width, -1)
        return self._result()

    def _is_over(self) -> bool:
        return not self._live or (self._is_race and self._record.decided in self._outcomes)

    def _result(self) -> Any:
        decided = self._record.decided
        if decided in self._outcomes:
            outcome = self._outcomes[decided]
            if not isinstance(outcome, OperationFailed):
                return decided, outcome
            self._execution.extend(decisions.suspend(self._record))
            raise outcome
        if len(self._outcomes) == len(self._calls) and not self._is_race:
            return [self._outcomes[index] for index in range(len(self._calls))]
        self._parent.check_may_go_on()
        raise self._parent.unwind()

    def _admit(self) -> None:
        parent = self._parent
        while self._slots.free and self._unadmitted:
            if self._record.decided is not None or parent.is_halted:
                return
            index = self._unadmitted.popleft()
            if index in self._record.branches or not (
                parent.stop_level or parent.must_cancel or self._execution.is_verifying
            ):
                self._start(index)

    def _start(self, index: int, stop_level: StopLevel = StopLevel.NO) -> None:
        parent, call = self._parent, self._calls[index]
        try:
            record = self._record.branches.get(index) or self._record_start(index, call)
            if isinstance(call, WorkflowCall):
                call.check(parent, record)
                if not (
                    record.is_entered(is_stopped=bool(stop_level or parent.stop_level)) or self._execution.is_auditing
                ):
                    self._settle(index, call.outcome(parent, record))
                    return
            elif record.digest or record.name != call.name:
                raise parent.diverge_from(
                    f"At {record.path} the journal has {record.name}, but the code now asks for {call.describe()}"
                )
        except (OperationFailed, Unwind, Cancelled) as ending:
            self._settle(index, ending)
            return
        branch = self._live[index] = Scope(self._execution, parent, record)
        branch.stop_level = max(branch.stop_level, stop_level)
        branch.racing |= self._is_race and self._record.decided is None
        if not stop_level:
            branch.slots = self._slots
            self._slots.take(branch)
        branch.count_in()
        self._execution.scheduler.spawn(self._run_branch(index, branch))

    def _record_start(self, index: int, call: Call[Any]) -> MachineRecord:
        execution, path = self._execution, child_path(self._parent.path, self._position, index)
        if execution.scheduler.live_branches >= (limit := execution.host_limit("max_branches")):
            self._parent.root.end_with(exceeded(execution.history.root, "max_branches", limit), StopLevel.DRAIN)
        if isinstance(call, WorkflowCall):
            return call.start(self._parent, path)
        self._parent.begin()
        return self._parent.record_child(e.MachineStarted(path, call.name))

    async def _run_branch(self, index: int, branch: Scope) -> None:
        call = self._calls[index]
        ending: object = Unwind()
        try:
            if isinstance(call, WorkflowCall):
                await call.enter(branch)
                if self._record.decided in (None, index):
                    ending = call.outcome(self._parent, branch.record)
            else:
                body = call.body if isinstance(call, InlineBranch) else functools.partial(call.run_in, branch)
                ending = await conclude(branch, body, None)
        except (OperationFailed, Unwind, Cancelled) as error:
            ending = error
        except BaseException as crash:
            branch.crash(crash)
        del self._live[index]
        self._settle(index, ending)
        branch.close()
        # Others are counted in before this task is counted out, so that the run never looks idle.
        if branch.slots:
            branch.slots = None
            self._slots.give_back(branch)
        if self._wait and self._is_over():
            self._wait.interrupt()
        branch.count_out()

    def _settle(self, index: int, ending: object) -> None:
        if isinstance(ending, Unwind | Cancelled):
            return
        record = self._record
        if isinstance(ending, BaseException):
            ending = ending if isinstance(ending, OperationFailed) else to_exception(capture(ending))
            ending.origin = (self._parent.path, e.Cause(self._position, index))
        self._outcomes[index] = ending
        has_failed = isinstance(ending, OperationFailed)
        if has_failed and self._collects:
            self._execution.extend(decisions.withdraw(record.branches[index]))
        elif (has_failed or self._is_race) and record.decided is None and not self._parent.must_cancel:
            self._decide(index)

    def _decide(self, index: int) -> None:
        self._execution.append(e.GroupDecided(self._parent.path, self._position, index))
        for branch in list(self._live.values()):
            branch.stop(StopLevel.ABANDON if self._is_race else StopLevel.DRAIN)
        if self._is_race:
            for rival, record in self._record.branches.items():
                if rival != index:
                    self._execution.extend(decisions.abandon(record, "It lost the race."))
        self._settle_left_behind()

    def _settle_left_behind(self) -> None:
        """Run the branches that a crash left with an open intent, in stopped scopes: only they can reconcile it."""
        if self._execution.is_verifying:
            for index in self._record.branches if self._execution.is_auditing else ():
                if self._record.decided not in (None, index):
                    self._start(index)
            return
        paths = [f"{step.intent.path}/" for step in self._parent.history.unsettled.values() if not step.doubt]
        unadmitted = set(self._unadmitted)
        for index, record in self._record.branches.items() if paths else ():
            is_idle = index != self._record.decided and index not in self._live and index in unadmitted
            has_intent = is_idle and any(path.startswith(f"{record.path}/") for path in paths)
            if has_intent and record.is_entered(is_stopped=True):
                self._start(index, StopLevel.DRAIN)
