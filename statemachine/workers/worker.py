"""Finds the runs that are ready in the journal, and dispatches them to a pool of processes."""

from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Final

import msgspec

from jalon.journal.errors import JournalError, Unreachable
from jalon.journal.format.entries import RunCreated
from jalon.journal.queries import ready as queue
from jalon.journal.rows import RunRow
from jalon.journal.store.reader import Reader
from jalon.statemachine.core.engine.dispatch import Dispatcher
from jalon.statemachine.core.engine.host import Host
from jalon.statemachine.core.state.decisions import MAX_LONE_DEATHS
from jalon.statemachine.workers.child import Order, Report
from jalon.statemachine.workers.pool import Pool, check_root
from jalon.statemachine.workers.ready_runs import ReadyRuns, check_concurrency

POLL_SECONDS: Final = 0.2
# How the news of a run begins if the run couldn't be started.
LEFT_AS_IT_IS: Final = "left as it is"


class Worker(Dispatcher):
    """Submits ready runs to a process pool until its host drains. `tell` gets a run's id and news of that run."""

    def __init__(
        self, host: Host, concurrency: int, tell: Callable[[str, str], None], root: Path | None = None
    ) -> None:
        check_concurrency(concurrency)
        super().__init__(host, concurrency)
        self._tell = tell
        self._picked: dict[str, RunCreated] = {}
        self._offered: set[str] = set()
        self._pool = Pool(host.journal.location, root and check_root(root), self._on_report)
        host.journal.join_workers("any code")
        self.changed = host.journal.notification("work")
        # How many processes have died with each run. The journal can't count one that died before claiming it.
        self._deaths: Counter[str] = Counter()
        self._queue = ReadyRuns(host, self._query, lambda: self._pool.busy_ids, POLL_SECONDS)

    async def work(self) -> None:
        try:
            with self.host.permits.watched(self._queue.read_again):
                while not self.host.is_draining:
                    try:
                        await self.dispatch()
                    except Unreachable as error:
                        self._tell("journal", f"still trying. {error}")
                        await self.wait()
        finally:
            await self._pool.drain()

    async def wait(self) -> None:
        await self.host.journal.await_notification("work", POLL_SECONDS)

    @property
    def slots_used(self) -> int:
        return self._pool.slots_used

    def can_run_alone(self, *, others_are_ready: bool) -> bool:
        """The pool gives a suspect a process of its own."""
        return self.slots_used < self.concurrency

    async def count_deaths(self, key: str) -> int:
        # If a blocked process holds this run, importing the run's code may be what blocks it.
        return self._deaths[key] or self._pool.holds(key) or await super().count_deaths(key)

    async def start(self, key: str, *, alone: bool) -> None:
        self._pool.submit(Order(key, alone, key in self._offered), self._picked.pop(key))

    async def find_ready(self) -> bool:
        if (picked := await self._queue.take(int(self.concurrency) - self.slots_used)) is None:
            return False
        creations = await self.host.read(lambda reader: [_creation(reader, row.id) for row in picked])
        for row, created in zip(picked, creations, strict=True):
            if isinstance(created, str):
                self._back_off(row.id, created)
            else:
                self._picked[row.id] = created
                has_died = row.state in ("running", "error") or row.id in self._deaths or self._pool.holds(row.id)
                self.add(row.id, may_have_crashed=has_died)
        return True

    def _query(self, reader: Reader, now: int, limit: int, recovers: bool) -> list[RunRow]:
        offered = queue.offered(reader)
        self._offered = {row.id for row in offered}
        return [*offered, *queue.ready(reader, now, limit=limit, takes_reserved=False, with_interrupted=recovers)]

    def _on_report(self, run_id: str, report: Report | None) -> None:
        self.changed.set()
        if report is None:
            self._deaths[run_id] += 1
            self._queue.note_death()
            if not self.host.is_draining:
                self._tell(run_id, "its process died")
            if self._deaths[run_id] > MAX_LONE_DEATHS + 1:
                self._back_off(run_id, "its process keeps dying")
        elif report.label is None and report.error:
            self._back_off(run_id, report.error)
        else:
            del self._deaths[run_id]
            self._queue.end_backoff(run_id)
            if report.label:
                self._tell(run_id, ": ".join(filter(None, (report.label, report.error))))

    def _back_off(self, run_id: str, why: str) -> None:
        seconds = self._queue.back_off(run_id)
        self._tell(run_id, f"{LEFT_AS_IT_IS}, to be tried again in {seconds:g} s: {why}")


def _creation(reader: Reader, run_id: str) -> RunCreated | str:
    """The run's first entry, or why it can't be read. One damaged run must not hold up the others."""
    try:
        return reader.creation(run_id)
    except (JournalError, msgspec.DecodeError, UnicodeDecodeError) as error:
        return f"Its first entry can't be read: {error}"
