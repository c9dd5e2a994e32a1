"""Finding the runs that are ready, and handing each to its project's process."""

import asyncio
import os
import time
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
from jalon.statemachine.core.engine import relocation
from jalon.statemachine.core.engine.control import deaths_of
from jalon.statemachine.core.engine.host import Host
from jalon.statemachine.core.errors import InvalidInput
from jalon.statemachine.core.state.decisions import MAX_LONE_DEATHS
from jalon.statemachine.workers.child import Order, Report
from jalon.statemachine.workers.pool import Crew

POLL_SECONDS: Final = 0.2
_FIRST_REST_SECONDS: Final = 2.0
_LONGEST_REST_SECONDS: Final = 60.0
_READ_AHEAD: Final = 200
_STALE_SECONDS: Final = 1.0


class Worker:
    """`tell` gets a run's id and a line about it."""

    def __init__(
        self, host: Host, concurrency: int, tell: Callable[[str, str], None], root: Path | None = None
    ) -> None:
        if type(concurrency) is not int or concurrency < 1:
            raise InvalidInput(f"The concurrency must be a whole number from 1, not {concurrency!r}.")
        if root and not root.is_dir():
            raise InvalidInput(f"{root} is not a folder. The root is where the project's code is on this machine.")
        self._host = host
        self._root = root
        self._concurrency = concurrency
        self._tell = tell
        self._ready: list[RunRow] = []
        self._offered: set[str] = set()
        self._looked_at = 0.0
        self._crews: set[Crew] = set()
        self._by_project: dict[tuple[str, str, relocation.Relocation], Crew] = {}
        self._changed = host.journal.notification("work")
        # Processes that died under each run, which the journal can't count if they died before claiming it.
        self._strikes: Counter[str] = Counter()
        # For runs that couldn't be taken up: when to try again, and how long that rest was.
        self._resting: dict[str, tuple[float, float]] = {}

    async def work(self) -> None:
        try:
            while not self._host.is_draining:
                try:
                    await self._fill()
                except Unreachable as error:
                    self._tell("journal", f"still trying. {error}")
                await self._host.journal.await_notification("work", POLL_SECONDS)
        finally:
            for crew in self._crews:
                crew.drain()
            await asyncio.gather(*(crew.task for crew in self._crews))

    @property
    def _busy(self) -> set[str]:
        """A blocked process may never claim the runs that it was given, so those are free to go to another."""
        return {id for crew in self._crews if crew.is_for_one_run or not crew.is_blocked for id in crew.run_ids}

    @property
    def _room(self) -> int:
        used = sum(bool(crew.run_ids) if crew.is_blocked else len(crew.run_ids) for crew in self._crews)
        return 0 if self._host.is_draining else max(self._concurrency - used, 0)

    async def _fill(self) -> None:
        # A long backlog must not hide a run that was interrupted since.
        if is_fresh := self._room > 0 and (not self._ready or time.monotonic() > self._looked_at + _STALE_SECONDS):
            await self._look()
        while self._ready and self._room:
            if not (picked := await self._host.journal.pick(self._ready, self._room)):
                self._ready = []
                if not is_fresh:
                    self._changed.set()
                return
            # Those before the last were picked by other workers.
            self._ready = self._ready[self._ready.index(picked[-1]) + 1 :]
            await self._hand_over(picked)
            if not self._ready and self._host.journal.is_distributed:
                # More may be ready than one look reads, and nobody will announce them again.
                self._changed.set()

    async def _look(self) -> None:
        now, limit = self._host.clock.now(), _READ_AHEAD + len(self._busy) + len(self._resting)
        # Taken before the read: one that ends meanwhile must not be seen as it was.
        skipped = self._busy | {run_id for run_id, (until, _) in self._resting.items() if until > time.monotonic()}
        offered, ready = await self._host.journal.read(
            lambda reader: (queue.offered(reader), queue.ready(reader, now, limit=limit, takes_reserved=False))
        )
        self._offered, self._looked_at = {row.id for row in offered}, time.monotonic()
        self._ready = list({row.id: row for row in (*offered, *ready) if row.id not in skipped}.values())

    async def _hand_over(self, rows: list[RunRow]) -> None:
        creations = await self._host.journal.read(lambda reader: [_creation(reader, row.id) for row in rows])
        for row, created in zip(rows, creations, strict=True):
            if isinstance(created, str):
                self._rest(row.id, created)
                continue
            has_died = row.state in ("running", "error") and await deaths_of(self._host, row.id)
            # One that a blocked process was given may be what blocks it, as its code is imported.
            is_suspect = self._strikes[row.id] or has_died or any(row.id in crew.run_ids for crew in self._crews)
            if self._room:
                self._give(Order(row.id, bool(is_suspect), row.id in self._offered), created)

    def _give(self, order: Order, created: RunCreated) -> None:
        assert order.run_id
        moved = relocation.find(created, str(self._root)) if self._root else relocation.Relocation()
        project = (created.cwd, created.target.root, moved)
        crew = None if order.alone else self._by_project.get(project)
        if crew is None or not crew.is_hiring:
            crew = self._hire(created, moved)
        crew.give(order)
        if order.alone:
            crew.dismiss()
        else:
            self._by_project[project] = crew

    def _hire(self, created: RunCreated, moved: relocation.Relocation) -> Crew:
        self._crews = {crew for crew in self._crews if not crew.task.done()}
        self._by_project = {project: crew for project, crew in self._by_project.items() if crew.is_hiring}
        folder = moved.path(created.cwd)
        if moved.here and folder == created.cwd and not os.path.isdir(folder):
            # The run was started from outside its project, on another machine.
            folder = moved.here
        self._crews.add(crew := Crew(self._host.journal.location, folder, moved, self._take_back))
        return crew

    def _take_back(self, run_id: str, report: Report | None) -> None:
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


def _creation(reader: Reader, run_id: str) -> RunCreated | str:
    """Or why it can't be read, which must not hold up the other runs."""
    try:
        return reader.creation(run_id)
    except (JournalError, msgspec.DecodeError, UnicodeDecodeError) as error:
        return f"Its first entry can't be read: {error}"
