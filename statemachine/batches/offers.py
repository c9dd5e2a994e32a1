"""Handing a pass's rows to the workers of other machines. The pass still says when each may start."""

import asyncio
import statistics
import time
from collections import deque
from typing import Final

from jalon.common.futures import shield
from jalon.journal.backend import OFFER_SECONDS, Offer
from jalon.journal.format.entries import BY_BATCH, RunCreated
from jalon.journal.queries import batches
from jalon.journal.rows import RunRow
from jalon.journal.store.store import Store
from jalon.statemachine.batches.spec import PassSpec
from jalon.statemachine.core.frontend import is_lost, is_run_ending
from jalon.statemachine.core.runs import Purpose, current_host, require_run, stop

_QUICKEST_LOOK_SECONDS: Final = 0.02
_SLOWEST_LOOK_SECONDS: Final = 0.25
_LONGEST_PAUSE_SECONDS: Final = 60.0
# Handing a row over takes some eight transactions, which cost more than a row this quick.
_QUICK_SECONDS: Final = 0.1
_ROWS_TIMED: Final = 16


class Offers:
    def __init__(self, spec: PassSpec) -> None:
        self._host = host = current_host()
        self._journal = journal = host.journal
        self._spec = spec
        # A worker can load only what is in a file by name, and has none of this process's resources.
        target = spec.job.target
        self.is_portable = (
            journal.is_distributed and bool(target.file) and "<locals>" not in target.name and not host.resources
        )
        self._has_workers = False
        self._paused_until, self._pause_seconds = 0.0, OFFER_SECONDS
        self._awaited: set[str] = set()
        self._look: asyncio.Task[dict[str, RunRow]] | None = None
        self._look_seconds = _QUICKEST_LOOK_SECONDS
        self.row_seconds: deque[float] = deque(maxlen=_ROWS_TIMED)

    @property
    def are_taken(self) -> bool:
        return self._has_workers and time.monotonic() >= self._paused_until

    @property
    def are_worth_making(self) -> bool:
        """Rows that crowd this process grow slow, and so go to the workers again."""
        return self.are_taken and not (self.row_seconds and statistics.median(self.row_seconds) < _QUICK_SECONDS)

    async def begin(self) -> None:
        """What an earlier owner of the pass had offered would start beyond this one's count."""
        if self._journal.is_distributed:
            await self._host.transact(lambda store: store.coordinator.withdraw_offers(self._spec.batch))

    async def look_for_workers(self) -> None:
        if self.is_portable:
            self._has_workers = bool(await self._host.read(lambda reader: reader.coordinator.count_workers()))

    async def book_start(self) -> batches.Booking:
        """For a row that runs here: reserve its turn among those that the workers start."""
        return await self._host.transact(lambda store: batches.book_start(store, self._spec.batch, self._spec.gap_us))

    async def run_elsewhere(self, run_id: str, created: RunCreated | None, purpose: Purpose) -> bool:
        """Offer a row, recorded first if it is new. False if no worker took it; else wait until it is let go."""

        def offer(store: Store) -> int | None:
            if created:
                store.create(run_id, created, own=False)
            row = require_run(store, run_id)
            if row.final or row.is_owned:
                return None
            store.coordinator.offer(run_id, Offer(self._spec.batch, purpose, self._spec.gap_us))
            return row.epoch

        if (epoch := await self._host.transact(offer)) is None:
            return False
        self._awaited.add(run_id)
        self._look_seconds = _QUICKEST_LOOK_SECONDS
        try:
            if not await self._is_taken(run_id, epoch):
                return False
            await self._follow(run_id)
            return True
        finally:
            self._awaited.discard(run_id)

    @property
    def _is_leaving(self) -> bool:
        """The rows are then the business of the pass's next owner."""
        return self._host.is_draining or is_lost()

    async def _is_taken(self, run_id: str, epoch: int) -> bool:
        give_up_at = time.monotonic() + OFFER_SECONDS
        while time.monotonic() < give_up_at and not (self._is_leaving or is_run_ending()):
            if (row := await self._next_look(run_id)) is None or row.epoch > epoch:
                self._pause_seconds = OFFER_SECONDS
                return True
        if is_lost():
            return True
        if not await self._host.transact(lambda store: store.coordinator.take_offer(run_id)):
            return True
        if self.are_taken:
            # The workers are busy, or lack this code.
            self._paused_until = time.monotonic() + self._pause_seconds
            self._pause_seconds = min(self._pause_seconds * 2, _LONGEST_PAUSE_SECONDS)
        return False

    async def _follow(self, run_id: str) -> None:
        while not is_lost():
            if is_run_ending():
                await stop(self._host, run_id, by=BY_BATCH)
                return
            if self._is_leaving or (row := await self._next_look(run_id)) is None or not row.is_owned:
                return

    async def _next_look(self, run_id: str) -> RunRow | None:
        """From a read that begins after this call, and serves every row that is out."""
        self._look = self._look or asyncio.create_task(self._read_awaited())
        return (await shield(self._look)).get(run_id)

    async def _read_awaited(self) -> dict[str, RunRow]:
        await asyncio.sleep(self._look_seconds)
        self._look, run_ids = None, list(self._awaited)
        self._look_seconds = min(self._look_seconds * 1.1, _SLOWEST_LOOK_SECONDS)
        return {row.id: row for row in await self._host.read(lambda reader: reader.runs_among(run_ids))}
