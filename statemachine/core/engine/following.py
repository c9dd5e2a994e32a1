"""Waiting for a run's result and reading its stream, whichever process owns the run."""

import asyncio
import functools
import math
import time
from collections.abc import AsyncGenerator, Callable, Iterable
from contextlib import suppress
from contextvars import Context
from typing import Any, Final, TypedDict

import msgspec

from jalon.common.times import SECOND
from jalon.journal.errors import InvalidJournal, JournalError
from jalon.journal.queries import chunks
from jalon.journal.rows import RunRow, Snapshot
from jalon.journal.store.reader import Reader
from jalon.journal.values.codec import JSON
from jalon.statemachine.core.engine.host import POLL_SECONDS, Host
from jalon.statemachine.core.engine.lookup import read_id, require_run
from jalon.statemachine.core.errors import InvalidInput
from jalon.statemachine.core.views.run import RunSummary

_FIRST_PAUSE_SECONDS: Final = 0.002
_PAUSE_GROWTH: Final = 1.25
# However many runs are followed, the journal's reader has most of its time for the engine's own runs.
_PAUSE_OVER_READ: Final = 3
_CHUNKS_A_READ: Final = 200
_RESULTS_A_READ: Final = 100
_STREAM_PAUSE_SECONDS: Final = 0.01

Condition = Callable[[RunRow], bool]
# The entries of a run that has ended, or the row of one that hasn't. None if it is missing or can't be read.
Found = Snapshot | RunRow | None


class Chunk(TypedDict):
    """What a step emitted. `offset` counts a run's chunks from 1. A new `attempt` means that the step began again."""

    offset: int
    path: str
    step: str
    attempt: int
    value: Any


class Follower:
    """One for a host. A single query serves all who wait, and it is made less often while nothing happens."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._waiters: dict[asyncio.Future[None], tuple[str, Condition]] = {}
        self._pause_seconds = _FIRST_PAUSE_SECONDS
        self._polling: asyncio.Task[None] | None = None
        self._asked: list[tuple[str, asyncio.Future[Found]]] = []
        self._answering: asyncio.Task[None] | None = None

    async def result(self, run_id: str, timeout_us: int | None) -> Any:
        run_id, seconds = read_id(run_id), math.inf if timeout_us is None else timeout_us / SECOND
        give_up_at = time.monotonic() + seconds
        while not isinstance(found := await self._look_at(run_id, give_up_at), Snapshot):
            if found is None:
                # This raises the error that says why it is missing or can't be read.
                run_id = (await self._host.inspect(run_id)).id
            elif (left := give_up_at - time.monotonic()) > 0:
                await self._until(run_id, lambda row: row.has_ended, None if timeout_us is None else left)
            else:
                label = RunSummary.of(found, self._host.now()).label
                raise TimeoutError(f"Run {run_id} has not ended in {seconds:g} s: it is {label}.")
        return self._host.as_run(found).result

    async def _look_at(self, run_id: str, give_up_at: float) -> Found:
        """Those who ask at once share a read. One that is only slow may outlast the time-out: the run may be over."""
        loop = asyncio.get_running_loop()
        self._asked.append((run_id, answer := loop.create_future()))
        if self._answering is None or self._answering.done():
            self._answering = loop.create_task(self._answer(), context=Context())
        try:
            while give_up_at < math.inf and not (await asyncio.wait([answer], timeout=POLL_SECONDS))[0]:
                if self._host.journal.is_stalled and time.monotonic() >= give_up_at:
                    raise TimeoutError(f"The time for run {run_id} is up, and its journal can't be reached.")
            found: Found = await answer
            return found
        finally:
            answer.cancel()

    async def _answer(self) -> None:
        while asked := self._asked[:_RESULTS_A_READ]:
            run_ids = [run_id for run_id, answer in asked if not answer.done()]
            try:
                found = await self._host.read(functools.partial(_read_ended, run_ids))
            except Exception as error:
                _fail([answer for _, answer in asked], error)
            for run_id, answer in asked:
                if not answer.done():
                    answer.set_result(found.get(run_id))
            del self._asked[: len(asked)]

    async def pages(self, run_id: str, after: int) -> AsyncGenerator[list[Chunk], None]:
        """Yield the chunks past `after`, some at a time, until the run has ended or parked."""
        if type(after) is not int or not 0 <= after < 2**62:
            raise InvalidInput(f"after is the offset of the last chunk that you have, or 0, not {after!r}.")
        while True:
            row, found = await self._host.read(
                lambda reader, after=after: (  # type: ignore[misc]
                    require_run(reader, run_id),
                    chunks.after(reader, run_id, after, _CHUNKS_A_READ),
                )
            )
            if found:
                after = found[-1][0]
                yield [
                    Chunk(offset=at, path=it.path, step=it.step, attempt=it.attempt, value=JSON.load(it.value.encode()))
                    for at, it in found
                ]
            if len(found) < _CHUNKS_A_READ:
                if self._is_at_rest(row):
                    return
                await asyncio.sleep(_STREAM_PAUSE_SECONDS)
                await self._until(run_id, self._has_news_since(row))

    def _has_news_since(self, seen: RunRow) -> Condition:
        return lambda row: row.last_chunk > seen.last_chunk or self._is_at_rest(row)

    def _is_at_rest(self, row: RunRow) -> bool:
        """A run that is ready, or was interrupted, is about to go on."""
        is_parked = row.state == "waiting" and not row.is_owned and not RunSummary.of(row, self._host.now()).is_ready
        return is_parked or row.has_ended

    async def _until(self, run_id: str, condition: Condition, seconds: float | None = None) -> None:
        loop = asyncio.get_running_loop()
        self._waiters[waiter := loop.create_future()] = run_id, condition
        self._pause_seconds = _FIRST_PAUSE_SECONDS
        if self._polling is None or self._polling.done():
            self._polling = loop.create_task(self._poll(), context=Context())
        try:
            if (await asyncio.wait([waiter], timeout=seconds))[0]:
                waiter.result()
        finally:
            del self._waiters[waiter]

    async def _poll(self) -> None:
        read_seconds = 0.0
        while self._waiters:
            await asyncio.sleep(max(self._pause_seconds, min(read_seconds * _PAUSE_OVER_READ, 1)))
            self._pause_seconds = min(self._pause_seconds * _PAUSE_GROWTH, POLL_SECONDS)
            began = time.monotonic()
            try:
                await self._wake(dict(self._waiters))
            except Exception as error:
                _fail(self._waiters, error)
            read_seconds = time.monotonic() - began

    async def _wake(self, waiters: dict["asyncio.Future[None]", tuple[str, Condition]]) -> None:
        run_ids = list({run_id for run_id, _ in waiters.values()})
        rows = {row.id: row for row in await self._host.read(lambda reader: reader.runs_among(run_ids))}
        for waiter, (run_id, condition) in waiters.items():
            if not waiter.done() and (run_id not in rows or condition(rows[run_id])):
                waiter.set_result(None)

    async def aclose(self) -> None:
        for task in filter(None, (self._polling, self._answering)):
            task.cancel()
        closed = JournalError("The engine was closed while this was waiting for a run. The run itself goes on.")
        _fail([*self._waiters, *(answer for _, answer in self._asked)], closed)


def _read_ended(run_ids: list[str], reader: Reader) -> dict[str, Found]:
    found: dict[str, Found] = {}
    for row in reader.runs_among(run_ids):
        # One damaged run must not fail the others.
        with suppress(InvalidJournal, msgspec.DecodeError):
            found[row.id] = reader.recent(row) if row.has_ended else row
    return found


def _fail(waiters: Iterable["asyncio.Future[Any]"], error: Exception) -> None:
    for waiter in waiters:
        if not waiter.done():
            waiter.set_exception(error)
