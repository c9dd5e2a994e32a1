"""Runs a group of known calls: starts them as slots come free, and records which one won the race or failed first."""

from collections import deque
from collections.abc import Sequence
from typing import Any

from jalon.journal.format import entries as e
from jalon.statemachine.core.errors import OperationFailed
from jalon.statemachine.core.operations.branching import BranchRunner
from jalon.statemachine.core.runtime.call import Call
from jalon.statemachine.core.runtime.scheduler import Slots, StopLevel, Wait
from jalon.statemachine.core.runtime.scope import Scope
from jalon.statemachine.core.state import decisions
from jalon.statemachine.core.state.records import GroupRecord, holds_slot, unread_answers


def _in_order_of_answers(record: GroupRecord) -> list[int]:
    """A denial may end the group. A branch that was approved after it must not act first, as it wouldn't have live."""
    answers = [(it, index) for index, branch in record.branches.items() for it in unread_answers(branch)]
    has_denial = any(answer.verdict == "denied" for answer, _ in answers)
    return [index for _, index in sorted(answers, key=lambda each: each[0].at)] if has_denial else []


class Branches(BranchRunner):
    def __init__(
        self, parent: Scope, record: GroupRecord, calls: Sequence[Call[Any]], width: int, *, collects: bool
    ) -> None:
        super().__init__(parent, record, Slots(width, self._admit))
        self._is_race = record.opened.kind == "race"
        self._calls = calls
        self._width = width
        self._collects = collects
        # The branches that had a slot when the run last stopped get it back before any other starts.
        has_slot = [index for index, branch in record.branches.items() if holds_slot(branch)]
        self._unadmitted = deque(dict.fromkeys([*has_slot, *_in_order_of_answers(record), *range(len(calls))]))
        self._outcomes: dict[int, object] = {}
        self._wait: Wait | None = None

    async def run(self) -> Any:
        """The results in order or, for a race, the winner's index and value."""
        if self._record.decided is None:
            self._admit()
        else:
            self._start_branch(self._record.decided)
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
                self._start_branch(index)

    def _start_branch(self, index: int, stop_level: StopLevel = StopLevel.NO) -> None:
        if branch := self._start(index, self._calls[index], stop_level):
            branch.racing |= self._is_race and self._record.decided is None

    def _is_wanted(self, index: int) -> bool:
        return self._record.decided in (None, index)

    def _on_end(self) -> None:
        if self._wait and self._is_over():
            self._wait.interrupt()

    def _on_outcome(self, index: int, outcome: object) -> None:
        record = self._record
        self._outcomes[index] = outcome
        has_failed = isinstance(outcome, OperationFailed)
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
                    self._start_branch(index)
            return
        paths = self._open_intents()
        unadmitted = set(self._unadmitted)
        for index, record in self._record.branches.items() if paths else ():
            is_idle = index != self._record.decided and index not in self._live and index in unadmitted
            if is_idle and self._has_intent(record, paths):
                self._start_branch(index, StopLevel.DRAIN)
