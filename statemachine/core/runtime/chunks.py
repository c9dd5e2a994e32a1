"""Writes what steps emit, a few hundredths of a second's worth at a time. No step waits for it."""

import asyncio
import functools
import math
import time
from contextlib import suppress
from contextvars import Context
from typing import Any, Final

from jalon.journal.errors import JournalError
from jalon.journal.lease import Lease
from jalon.journal.queries import chunks
from jalon.journal.rows import ChunkRow
from jalon.journal.store.writer import Writer
from jalon.statemachine.core.clock import Clock

_LINGER_SECONDS: Final = 0.01
_EXPIRY_SECONDS: Final = 600.0


class ChunkWriter:
    """One for a host. Call it on the event loop."""

    def __init__(self, writer: Writer, clock: Clock) -> None:
        self._writer = writer
        self._clock = clock
        self._queued: dict[Lease, list[ChunkRow]] = {}
        self._expired_at = -math.inf
        self._expiring: asyncio.Task[None] | None = None

    def add(self, lease: Lease, chunk: ChunkRow) -> None:
        if not self._queued:
            asyncio.get_running_loop().call_later(_LINGER_SECONDS, self.flush, context=Context())
        self._queued.setdefault(lease, []).append(chunk)

    def flush(self) -> None:
        """Queue them for the next commit, so that none comes later than what is recorded after this."""
        queued, self._queued = self._queued, {}
        if queued and not self._writer.is_closed:
            writing = self._writer.transact(lambda store: chunks.add(store, queued))
            writing.add_done_callback(functools.partial(self._check, list(queued)))
            self.expire()

    def _check(self, leases: list[Lease], writing: "asyncio.Future[Any]") -> None:
        # A gap would go unseen. Like any failed write, it ends the run as a crash would.
        if error := writing.exception():
            for lease in leases:
                self._writer.report_loss(lease, error)

    def expire(self) -> None:
        """Start to drop the chunks of runs that ended long ago, unless that was done lately."""
        if time.monotonic() > self._expired_at + _EXPIRY_SECONDS:
            self._expired_at = time.monotonic()
            self._expiring = asyncio.create_task(self._drop_expired(), context=Context())

    async def _drop_expired(self) -> None:
        with suppress(JournalError):
            while await self._writer.transact(lambda store: chunks.drop_expired(store, self._clock.now())):
                pass

    def close(self) -> None:
        if self._expiring:
            self._expiring.cancel()
