"""Finding the runs that are ready, and handing each to its project's process."""

import asyncio
import time
from collections import Counter, deque
from collections.abc import Callable
from contextlib import suppress
from typing import Final

from jalon.journal import queue
from jalon.journal.errors import JournalError
from jalon.journal.rows import RunRow
from jalon.statemachine.core.control import deaths_of
from jalon.statemachine.core.errors import InvalidInput
from jalon.statemachine.core.host import Host
from jalon.statemachine.core.tenure import MAX_LONE_DEATHS
from jalon.statemachine.workers.crew import Crew
from jalon.statemachine.workers.hand import Report

POLL_SECONDS: Final = 0.2
_FIRST_REST_SECONDS: Final = 2.0
_LONGEST_REST_SECONDS: Final = 60.0
_READ_AHEAD: Final = 200


class Worker:
    """`tell` gets a run's id and a line about it."""

    def __init__(self, host: Host, concurrency: int, tell: Callable[[str, str], None]) -> None:
        if type(concurrency) is not int or concurrency < 1:
            raise InvalidInput(f"The concurrency must be a whole number from 1, not {concurrency!r}.")
        self._host = host
        self._concurrency = concurrency
        self._tell = tell
        self._ready: deque[RunRow] = deque()
        self._busy: set[str] = set()
        self._crews: set[Crew] = set()
        self._by_project: dict[tuple[str, str], Crew] = {}
        self._changed = asyncio.Event()
        # Processes that died under each run, which the journal can't count if they died before claiming it.
        self._strikes: Counter[str] = Counter()
        # For runs that couldn't be taken up: when to try again, and how long that rest was.
        self._resting: dict[str, tuple[float, float]] = {}

    async def work(self) -> None:
        try:
            while not self._host.is_draining:
                self._changed.clear()
                await self._fill()
                with suppress(TimeoutError):
                    async with asyncio.timeout(POLL_SECONDS):
                        await self._changed.wait()
        finally:
            for crew in self._crews:
                crew.drain()
            await asyncio.gather(*(crew.task for crew in self._crews))

    async def _fill(self) -> None:
        if len(self._busy) < self._concurrency and not self._ready:
            now, limit = self._host.clock.now(), _READ_AHEAD + len(self._busy) + len(self._resting)
            # Taken before the read: one that ends meanwhile must not be seen as it was.
            skipped = self._busy | {run_id for run_id, (until, _) in self._resting.items() if until > time.monotonic()}
            rows = await self._host.journal.read(
                lambda reader: queue.ready(reader, now, limit=limit, takes_reserved=False)
            )
            self._ready.extend(row for row in rows if row.id not in skipped)
        while self._ready and len(self._busy) < self._concurrency and not self._host.is_draining:
            await self._hand_over(self._ready.popleft())

    async def _hand_over(self, row: RunRow) -> None:
        self._busy.add(row.id)
        try:
            created = await self._host.journal.read(lambda reader: reader.creation(row.id))
        except JournalError as error:
            self._take_back(row.id, Report(row.id, error=str(error)))
            return
        project = (created.cwd, created.target.root)
        alone = bool(
            self._strikes[row.id] or (row.state in ("running", "error") and await deaths_of(self._host, row.id))
        )
        crew = None if alone else self._by_project.get(project)
        if crew is None or not crew.is_hiring:
            crew = self._hire(created.cwd)
        crew.give(row.id, alone=alone)
        if alone:
            crew.dismiss()
        else:
            self._by_project[project] = crew

    def _hire(self, folder: str) -> Crew:
        self._crews = {crew for crew in self._crews if not crew.task.done()}
        self._by_project = {project: crew for project, crew in self._by_project.items() if crew.is_hiring}
        self._crews.add(crew := Crew(self._host.journal.path, folder, self._take_back))
        return crew

    def _take_back(self, run_id: str, report: Report | None) -> None:
        self._busy.discard(run_id)
        self._changed.set()
        if report is None:
            self._strikes[run_id] += 1
            if not self._host.is_draining:
                self._tell(run_id, "its process died")
            if self._strikes[run_id] > MAX_LONE_DEATHS + 1:
                self._rest(run_id, "its process keeps dying")
        elif report.label is None and report.error:
            self._rest(run_id, report.error)
        else:
            del self._strikes[run_id]
            self._resting.pop(run_id, None)
            if report.label:
                self._tell(run_id, ": ".join(filter(None, (report.label, report.error))))

    def _rest(self, run_id: str, why: str) -> None:
        _, last = self._resting.get(run_id, (0, _FIRST_REST_SECONDS / 2))
        seconds = min(last * 2, _LONGEST_REST_SECONDS)
        self._resting[run_id] = (time.monotonic() + seconds, seconds)
        self._tell(run_id, f"left as it is, to be tried again in {seconds:g} s: {why}")
