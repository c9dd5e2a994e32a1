"""The host's limits on what one group writes to the journal."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Final

from jalon.journal.format import entries as e
from jalon.statemachine.core.runtime.scope import Scope
from jalon.statemachine.core.state.budgets import UNLIMITED, Budget, exceeded
from jalon.statemachine.core.state.records import GroupRecord, MachineRecord, child_path

_ENTRIES: Final = "max_group_entries"
_BYTES: Final = "max_group_bytes"


class _GroupBudget(Budget):
    def __init__(self, group: GroupRecord, limits: dict[str, int]) -> None:
        self._branches = f"{child_path(group.opened.path, group.opened.position)}."
        super().__init__(MachineRecord(e.ROOT, f"The group at {self._branches[:-1]}"), limits, None)

    def count(self, entry: e.Entry) -> None:
        if getattr(entry, "path", "").startswith(self._branches):
            self.spent.update({_ENTRIES: 1, _BYTES: len(e.encode_entry(entry))})

    def refusal(self, names: tuple[str, ...]) -> e.Failure | None:
        passed = (exceeded(self._record, name, most) for name, most in self._limits.items() if self.spent[name] > most)
        return next(passed, None)


@asynccontextmanager
async def bounded(scope: Scope, group: GroupRecord) -> AsyncIterator[None]:
    """Once the group's branches have written more than they may, nothing new starts and it gives no result."""
    execution, outer = scope.execution, scope.budgets
    limits = {name: limit for name in (_ENTRIES, _BYTES) if (limit := execution.host_limit(name)) != UNLIMITED}
    is_past = execution.is_verifying or group.opened.position < scope.record.last_position
    # A group inside a bounded one can't write more than that one does.
    if not limits or is_past or any(isinstance(budget, _GroupBudget) for _, budget in outer):
        yield
        return
    written = _GroupBudget(group, limits)
    if group.branches:
        with execution.scheduler.awaiting_io:
            await execution.flush()
            for entry in await execution.services.journal.read(lambda reader: reader.entries(execution.id)):
                written.count(entry)
    scope.budgets = (*outer, (scope.root, written))
    execution.recorder.watchers += (written.count,)
    try:
        yield
        if written.refusal(()):
            scope.begin()
    finally:
        execution.recorder.watchers = tuple(watch for watch in execution.recorder.watchers if watch != written.count)
        scope.budgets = outer
