"""Keeps the runs at a workflow's limiter in the order of their starts, though processes may claim them in another.

A run that first asks for its permits also queues the runs that were started before it and have yet to ask.
"""

import asyncio
from collections import OrderedDict
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from contextlib import asynccontextmanager, suppress
from contextvars import Context
from typing import Any, Final, Protocol

import msgspec

from jalon.journal.errors import JalonError, JournalError
from jalon.journal.format.entries import ROOT
from jalon.journal.limiters.records import Ticket, lane_id
from jalon.journal.queries import limiters
from jalon.journal.store.reader import Reader
from jalon.statemachine.core.errors import InvalidInput
from jalon.statemachine.core.operations.limiter import Limiters
from jalon.statemachine.core.runtime.scope import Scope
from jalon.statemachine.core.state.history import History, fold

_MOST_REMEMBERED: Final = 10_000


class LimitedWorkflow(Protocol):
    name: str
    version: str
    limiters: Limiters | None

    def arguments_of(self, history: History) -> dict[str, Any]: ...


class StartOrder:
    """One for an engine."""

    def __init__(self) -> None:
        self._one_at_a_time = asyncio.Lock()
        # The runs that this engine has lately asked for, which spares it reading them again.
        self._queued: OrderedDict[str, None] = OrderedDict()

    @asynccontextmanager
    async def turn_of(self, root: Scope, workflow: LimitedWorkflow) -> AsyncIterator[tuple[int, list[Ticket]]]:
        """Yield the run's number, and tickets for the earlier runs. Ask for them all before leaving the block."""
        execution = root.execution
        rivals = [] if root.record.operations else _rivals_of(workflow, execution.services.served)
        async with self._one_at_a_time:
            now, names = execution.now(), {rival.name for rival in rivals}
            try:
                number, earlier = await execution.services.journal.read(
                    lambda reader: self._read(reader, execution.id, names, now)
                )
            except JournalError as error:
                root.crash(error)
                raise root.unwind() from None
            # In a new context, or the calls that are built to read their input would count as this run's own.
            tickets = Context().run(list, _tickets_for(earlier, root.history, rivals))
            self._queued.update(dict.fromkeys([*(ticket.run_id for ticket in tickets), execution.id]))
            while len(self._queued) > _MOST_REMEMBERED:
                self._queued.popitem(last=False)
            yield number, tickets

    def _read(
        self, reader: Reader, run_id: str, names: set[str], now: int
    ) -> tuple[int, list[tuple[str, int, History]]]:
        number, unqueued = limiters.unqueued_before(reader, run_id, sorted(names), now)
        found = []
        for row in reader.runs_among([other for other in unqueued if other not in self._queued]):
            with suppress(JalonError, msgspec.DecodeError):
                found.append((row.id, unqueued[row.id], fold(reader.recent(row).entries, compact=True)))
        return number, found

    async def aclose(self) -> None: ...


def _rivals_of(workflow: LimitedWorkflow, served: Iterable[LimitedWorkflow]) -> list[LimitedWorkflow]:
    """The workflow itself, then those served beside it, if they have one of its limiters that keep an order."""
    ours = workflow.limiters.with_concurrency if workflow.limiters else set()
    return [each for each in (workflow, *served) if each.limiters and each.limiters.with_concurrency & ours]


def _tickets_for(
    earlier: Sequence[tuple[str, int, History]], ours: History, rivals: Sequence[LimitedWorkflow]
) -> Iterator[Ticket]:
    for run_id, number, history in earlier:
        created = history.created
        if history.served:
            fitting = [
                it for it in rivals if it.name == history.served and (history.version or it.version) == it.version
            ]
        else:
            fitting = list(rivals[:1]) if created.target == ours.created.target else []
        for workflow in fitting[:1]:
            assert workflow.limiters
            # One whose input doesn't fit will say so itself.
            with suppress(InvalidInput):
                lane = lane_id("run", workflow.limiters.buckets(workflow.arguments_of(history)))
                yield Ticket(run_id, ROOT, lane, created.priority, number)
