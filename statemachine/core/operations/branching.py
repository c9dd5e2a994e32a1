"""Starts the branches of a group, each in a task of its own, and tells a subclass how they end."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from contextvars import Context
from typing import Any

from jalon.journal.format import entries as e
from jalon.statemachine.core.errors import Cancelled, OperationFailed, Unwind
from jalon.statemachine.core.failures import capture, to_exception
from jalon.statemachine.core.operations.outcomes import conclude
from jalon.statemachine.core.operations.workflow import WorkflowCall
from jalon.statemachine.core.runtime.call import Call
from jalon.statemachine.core.runtime.scheduler import Slots, StopLevel
from jalon.statemachine.core.runtime.scope import Scope
from jalon.statemachine.core.state.budgets import exceeded
from jalon.statemachine.core.state.records import GroupRecord, MachineRecord, child_path


class InlineBranch(Call[Any]):
    """A branch that is a few calls in a row. Like one around a single call, it records no result of its own."""

    def __init__(self, name: str, body: Callable[[], Awaitable[object]]) -> None:
        super().__init__(name)
        self.body = body


class BranchRunner(ABC):
    def __init__(self, parent: Scope, record: GroupRecord, slots: Slots) -> None:
        self._parent = parent
        self._execution = parent.execution
        self._record = record
        self._position = record.opened.position
        self._slots = slots
        self._live: dict[int, Scope] = {}

    @abstractmethod
    def _is_wanted(self, index: int) -> bool:
        """False for a branch that the group has left behind."""

    @abstractmethod
    def _on_outcome(self, index: int, outcome: object) -> None:
        """`outcome` is the branch's result, or an OperationFailed."""

    @abstractmethod
    def _on_end(self) -> None:
        """A branch's task is ending, with or without an outcome."""

    def _start(
        self, index: int, call: Call[Any], stop_level: StopLevel = StopLevel.NO, context: Context | None = None
    ) -> Scope | None:
        """Return the branch's scope, unless it has no code to run."""
        parent = self._parent
        try:
            record = self._record.branches.get(index) or self._record_start(index, call)
            if isinstance(call, WorkflowCall):
                call.check(parent, record)
                if not (
                    record.is_entered(is_stopped=bool(stop_level or parent.stop_level)) or self._execution.is_auditing
                ):
                    self._settle(index, call.outcome(parent, record))
                    return None
            elif record.digest or record.name != call.name:
                raise parent.diverge_from(
                    f"At {record.path} the journal has {record.name}, but the code now asks for {call.describe()}"
                )
        except (OperationFailed, Unwind, Cancelled) as ending:
            self._settle(index, ending)
            return None
        branch = self._live[index] = Scope(self._execution, parent, record)
        branch.stop_level = max(branch.stop_level, stop_level)
        if not stop_level:
            branch.slots = self._slots
            self._slots.take(branch)
        branch.count_in()
        self._execution.scheduler.spawn(self._run_branch(index, call, branch), context)
        return branch

    def _record_start(self, index: int, call: Call[Any], key: str = "", after_us: int = 0) -> MachineRecord:
        execution, path = self._execution, child_path(self._parent.path, self._position, index)
        if execution.scheduler.live_branches >= (limit := execution.host_limit("max_branches")):
            self._parent.root.end_with(exceeded(execution.history.root, "max_branches", limit), StopLevel.DRAIN)
        if isinstance(call, WorkflowCall):
            started = call.begin(self._parent, path)
        else:
            self._parent.begin()
            started = e.MachineStarted(path, call.name)
        started.key, started.after_us = key, after_us
        return self._parent.record_child(started)

    async def _run_branch(self, index: int, call: Call[Any], branch: Scope) -> None:
        ending: object = Unwind()
        try:
            if isinstance(call, WorkflowCall):
                await call.enter(branch)
                if self._is_wanted(index):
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
        self._on_end()
        branch.count_out()

    def _settle(self, index: int, ending: object) -> None:
        if isinstance(ending, Unwind | Cancelled):
            return
        if isinstance(ending, BaseException):
            ending = ending if isinstance(ending, OperationFailed) else to_exception(capture(ending))
            ending.origin = (self._parent.path, e.Cause(self._position, index))
        self._on_outcome(index, ending)

    def _open_intents(self) -> list[str]:
        """The paths, each with a last slash, of the machines that have an intent which only their code can settle."""
        return [f"{step.intent.path}/" for step in self._parent.history.unsettled.values() if not step.doubt]

    @staticmethod
    def _has_intent(record: MachineRecord, paths: list[str]) -> bool:
        return any(path.startswith(f"{record.path}/") for path in paths) and record.is_entered(is_stopped=True)
