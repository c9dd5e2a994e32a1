"""Bounded groups of calls: `parallel`, `gather` and `race`."""

import itertools
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Any, Final, Literal, TypeVar, cast, overload

from jalon.journal.format import entries as e
from jalon.journal.format.entries import GroupKind, GroupOpened
from jalon.journal.values.sets import SortedFrozenset, SortedSet
from jalon.statemachine.core.errors import Expired, InvalidInput, Rejected, StepFailed
from jalon.statemachine.core.operations.branches import Branches
from jalon.statemachine.core.operations.workflow import MAX_NESTING, WorkflowCall
from jalon.statemachine.core.runtime.call import Call
from jalon.statemachine.core.runtime.raises import as_declared
from jalon.statemachine.core.runtime.scope import Scope
from jalon.statemachine.core.state.budgets import UNLIMITED, Budget, exceeded
from jalon.statemachine.core.state.records import GroupRecord, MachineRecord, child_path, describe_group

T = TypeVar("T")
Item = TypeVar("Item")

DEFAULT_CONCURRENCY: Final = 16
_ENTRIES: Final = "max_group_entries"
_BYTES: Final = "max_group_bytes"


class GroupCall(Call[T]):
    def __init__(self, kind: GroupKind, calls: Sequence[Call[Any]], width: int, *, collects: bool = False) -> None:
        self._kind = kind
        self._calls = _take(kind, calls)
        self._width = min(width, len(calls))
        self._collects = collects
        names = tuple(call.name for call in calls)
        self._names = names[:1] if len(set(names)) == 1 else names
        super().__init__(kind)

    def prepare(self) -> None:
        for index, call in enumerate(self._calls):
            try:
                call.prepare()
            except InvalidInput as error:
                raise InvalidInput(f"Item {index} of jalon.{self._kind}: {error}") from None

    def describe(self) -> str:
        return describe_group(self._kind, len(self._calls), self._names)

    async def perform(self, scope: Scope, position: int) -> T:
        opened = GroupOpened(scope.path, position, self._kind, len(self._calls), self._names)
        if position not in scope.record.operations:
            self._check_limits(scope)
            scope.begin()
            scope.execution.append(opened)
        record = self.recorded(scope, position, GroupRecord)
        was = record.opened if record else None
        if not record or not was or (was.kind, was.size, was.names) != (opened.kind, opened.size, opened.names):
            raise self.mismatch(scope, position)
        width = min(self._width, scope.execution.host_limit("max_branches"))
        async with _within_write_limits(scope, record):
            ends = await Branches(scope, record, self._calls, width, collects=self._collects).run()
        if self._collects:
            ends = [as_declared(scope, it) if isinstance(it, StepFailed) and it.failure.fields else it for it in ends]
        return cast(T, ends)

    def _check_limits(self, scope: Scope) -> None:
        limit = scope.execution.host_limit("max_branches")
        if self._width > limit and self._kind in ("gather", "race"):
            raise InvalidInput(
                f"jalon.{self._kind} of {self._width:,} calls is past the limit of {limit:,} live branches. "
                "Use jalon.parallel, or raise the limit with --limit max_branches=N or jalon.Limits(max_branches=N)."
            )
        if scope.depth >= MAX_NESTING and any(isinstance(call, WorkflowCall) for call in self._calls):
            raise InvalidInput(f"jalon.{self._kind} can't start: machines nest at most {MAX_NESTING} deep.")


def _take(kind: str, calls: Sequence[object]) -> list[Call[Any]]:
    durable = [call for call in calls if isinstance(call, Call)]
    for call in durable:
        call.take()
    for stray in (call for call in calls if not isinstance(call, Call)):
        raise InvalidInput(
            f"jalon.{kind} runs calls of steps, workflows and Jalon's own waits, and got a "
            f"{type(stray).__name__}. Decorate the function with @jalon.step or @jalon.workflow."
        )
    return durable


@overload
def parallel(
    fn: Callable[[Item], Call[T]],
    items: Iterable[Item],
    max_concurrency: int = DEFAULT_CONCURRENCY,
    max_items: int | None = None,
    errors: Literal["raise"] = "raise",
) -> Call[list[T]]: ...
@overload
def parallel(
    fn: Callable[[Item], Call[T]],
    items: Iterable[Item],
    max_concurrency: int = DEFAULT_CONCURRENCY,
    max_items: int | None = None,
    *,
    errors: Literal["collect"],
) -> Call[list[T | StepFailed | Rejected | Expired]]: ...
def parallel(
    fn: Callable[[Item], Call[Any]],
    items: Iterable[Item],
    max_concurrency: int = DEFAULT_CONCURRENCY,
    max_items: int | None = None,
    errors: Literal["raise", "collect"] = "raise",
) -> Call[list[Any]]:
    """Run a step or a workflow on each item concurrently. Awaiting the call returns the results in the items' order.

    Args:
        max_concurrency: How many items run at a time.
        max_items: If there are more items than this, raise `InvalidInput` and start none.
        errors: With `"raise"`, no new items start after one fails, and its error is raised once the running steps end.
            With `"collect"`, a failed item's result is its exception, and the others continue.
    """
    if type(max_concurrency) is not int or max_concurrency < 1:
        raise InvalidInput(f"max_concurrency must be a whole number from 1, not {max_concurrency!r}.")
    if errors not in ("raise", "collect"):
        raise InvalidInput(f'errors must be "raise" or "collect", not {errors!r}.')
    if isinstance(items, set | frozenset) and not isinstance(items, SortedSet | SortedFrozenset):
        raise InvalidInput("A set's order changes from one process to the next. Pass sorted(items).")
    listed = list(itertools.islice(items, None if max_items is None else max_items + 1))
    if max_items is not None and len(listed) > max_items:
        raise InvalidInput(f"jalon.parallel got more than max_items={max_items} items, and started none.")
    return GroupCall("parallel", [fn(item) for item in listed], max_concurrency, collects=errors == "collect")


def gather(*calls: Call[T]) -> Call[list[T]]:
    """Run several calls concurrently. Awaiting the call returns their results in the order given.

    If one fails, its error is raised once the running steps end.
    """
    return GroupCall("gather", calls, len(calls))


def race(*calls: Call[T]) -> Call[tuple[int, T]]:
    """Run several calls concurrently. Awaiting the call returns the index and the result of the first to end.

    If that call failed, its error is raised. The other calls start nothing new, and their waits are withdrawn.
    """
    if not calls:
        raise InvalidInput("jalon.race needs at least one call.")
    return GroupCall("race", calls, len(calls))


class _GroupBudget(Budget):
    """The host's limits on what one group writes to the journal."""

    def __init__(self, group: GroupRecord, limits: Mapping[str, int]) -> None:
        self._branches = f"{child_path(group.opened.path, group.opened.position)}."
        super().__init__(MachineRecord(e.ROOT, f"The group at {self._branches[:-1]}"), limits, None)

    def count(self, entry: e.Entry) -> None:
        if getattr(entry, "path", "").startswith(self._branches):
            self.spent.update({_ENTRIES: 1, _BYTES: len(e.encode_entry(entry))})

    def refusal(self, names: tuple[str, ...]) -> e.Failure | None:
        passed = (exceeded(self._record, name, most) for name, most in self._limits.items() if self.spent[name] > most)
        return next(passed, None)


@asynccontextmanager
async def _within_write_limits(scope: Scope, group: GroupRecord) -> AsyncIterator[None]:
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
