"""Reading a run's events as they are committed, from any process."""

import asyncio
from collections.abc import AsyncIterator, Generator
from typing import Any

from jalon.journal.errors import InvalidJournal
from jalon.statemachine.core.engine.host import POLL_SECONDS, Host
from jalon.statemachine.core.engine.lookup import require_run
from jalon.statemachine.core.state.history import fold
from jalon.statemachine.core.views.events import Event, EventFormatter
from jalon.statemachine.core.views.run import RunSummary


class Feed:
    """Each `await` gives the events since the one before."""

    def __init__(self, host: Host, run_id: str, agent: str | None) -> None:
        self.formatter = EventFormatter()
        self._host = host
        self._run_id = run_id
        self._agent = agent
        self._has_ended = False

    def __await__(self) -> Generator[Any, Any, list[Event]]:
        return self._read_new().__await__()

    async def skip_the_past(self) -> None:
        """Give only what happens from now on, at a cost that doesn't grow with a machine's transitions."""
        self.formatter = EventFormatter(compact=True)
        past = await self._host.read(lambda reader: reader.recent(require_run(reader, self._run_id)))
        self.formatter.history, self.formatter.seq = fold(past.entries, compact=True), past.row.seq

    async def _read_new(self) -> list[Event]:
        row, entries = await self._host.read(
            lambda reader: (require_run(reader, self._run_id), reader.entries(self._run_id, after=self.formatter.seq))
        )
        self._has_ended = not row.is_owned and RunSummary.of(row, self._host.clock.now()).state in ("done", "error")
        try:
            events = [self.formatter.tell(entry) for entry in entries]
        except (LookupError, AssertionError, AttributeError, ValueError):
            raise InvalidJournal(
                f"The journal {self._host.journal.location} is damaged: entry {self.formatter.seq} of run "
                f"{self._run_id} doesn't follow from those before it. Restore the journal from a backup."
            ) from None
        return [event for event in events if self._agent is None or event.concerns(self._agent)]

    async def __aiter__(self) -> AsyncIterator[Event]:
        while True:
            for event in await self:
                yield event
            if self._has_ended:
                return
            await asyncio.sleep(POLL_SECONDS * 2)
