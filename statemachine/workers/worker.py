"""Finds the runs that are ready in the journal, and dispatches them to a pool of processes."""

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
from jalon.statemachine.core.engine.dispatch import Dispatcher
from jalon.statemachine.core.engine.host import Host
from jalon.statemachine.core.errors import InvalidInput
from jalon.statemachine.core.state.decisions import MAX_LONE_DEATHS
from jalon.statemachine.workers.child import Order, Report
from jalon.statemachine.workers.pool import Pool

POLL_SECONDS: Final = 0.2
_FIRST_BACKOFF_SECONDS: Final = 2.0
_LONGEST_BACKOFF_SECONDS: Final = 60.0
_READ_AHEAD: Final = 200
_STALE_SECONDS: Final = 1.0


class Worker(Dispatcher):
    """Submits ready runs to a process pool until its host drains. `tell` gets a run's id and news of that run."""

    def __init__(
        self, host: Host, concurrency: int, tell: Callable[[str, str], None], root: Path | None = None
    ) -> None:
        if type(concurrency) is not int or concurrency < 1:
            raise InvalidInput(f"The concurrency must be a whole number from 1, not {concurrency!r}.")
        if root and not root.is_dir():
            raise InvalidInput(f"{root} is not a folder. The root is where the project's code is on this machine.")
        super().__init__(host, concurrency)
        self._tell = tell
        self._polled: list[RunRow] = []
        self._picked: dict[str, RunCreated] = {}
        self._offered: set[str] = set()
        self._polled_at = 0.0
        self._pool = Pool(host.journal.location, root, self._on_report)
        self.changed = host.journal.notification("work")
        # How many processes have died with each run. The journal can't count one that died before claiming it.
        self._deaths: Counter[str] = Counter()
        # For each run that couldn't be started: when to try it again, and how long that delay is.
        self._backoffs: dict[str, tuple[float, float]] = {}

    async def work(self) -> None:
        try:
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
        # An old list is read again, so that a long backlog doesn't hide a run that has been interrupted since.
        if is_fresh := not self._polled or time.monotonic() > self._polled_at + _STALE_SECONDS:
            await self._poll()
        free = int(self.concurrency) - self.slots_used
        if not (self._polled and free > 0 and (picked := await self.host.journal.pick(self._polled, free))):
            self._polled = []
            return not is_fresh
        # The rows that were passed over, up to the last one picked, have gone to other workers.
        self._polled = self._polled[self._polled.index(picked[-1]) + 1 :]
        creations = await self.host.read(lambda reader: [_creation(reader, row.id) for row in picked])
        for row, created in zip(picked, creations, strict=True):
            if isinstance(created, str):
                self._back_off(row.id, created)
            else:
                self._picked[row.id] = created
                has_died = row.state in ("running", "error") or row.id in self._deaths or self._pool.holds(row.id)
                self.add(row.id, may_have_crashed=has_died)
        return True

    async def _poll(self) -> None:
        # This is taken before the read, or a run that ends during the read could be submitted again from its old row.
        busy = self._pool.busy_ids
        now, limit = self.host.now(), _READ_AHEAD + len(busy) + len(self._backoffs)
        skipped = busy | {run_id for run_id, (until, _) in self._backoffs.items() if until > time.monotonic()}
        offered, ready = await self.host.read(
            lambda reader: (queue.offered(reader), queue.ready(reader, now, limit=limit, takes_reserved=False))
        )
        self._offered, self._polled_at = {row.id for row in offered}, time.monotonic()
        self._polled = list({row.id: row for row in (*offered, *ready) if row.id not in skipped}.values())

    def _on_report(self, run_id: str, report: Report | None) -> None:
        self.changed.set()
        if report is None:
            self._deaths[run_id] += 1
            if not self.host.is_draining:
                self._tell(run_id, "its process died")
            if self._deaths[run_id] > MAX_LONE_DEATHS + 1:
                self._back_off(run_id, "its process keeps dying")
        elif report.label is None and report.error:
            self._back_off(run_id, report.error)
        else:
            del self._deaths[run_id]
            self._backoffs.pop(run_id, None)
            if report.label:
                self._tell(run_id, ": ".join(filter(None, (report.label, report.error))))

    def _back_off(self, run_id: str, why: str) -> None:
        _, last = self._backoffs.get(run_id, (0, _FIRST_BACKOFF_SECONDS / 2))
        seconds = min(last * 2, _LONGEST_BACKOFF_SECONDS)
        self._backoffs[run_id] = (time.monotonic() + seconds, seconds)
        self._tell(run_id, f"left as it is, to be tried again in {seconds:g} s: {why}")


def _creation(reader: Reader, run_id: str) -> RunCreated | str:
    """The run's first entry, or why it can't be read. One damaged run must not hold up the others."""
    try:
        return reader.creation(run_id)
    except (JournalError, msgspec.DecodeError, UnicodeDecodeError) as error:
        return f"Its first entry can't be read: {error}"
