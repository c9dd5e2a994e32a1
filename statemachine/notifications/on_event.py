"""`Engine(on_event=...)`: telling the program of each request that this engine opened, and each run that it ended."""

import asyncio
import dataclasses
import inspect
import logging
from collections import deque
from collections.abc import Callable
from typing import Any, Final, Literal

from jalon.journal.format.entries import Entry, RequestOpened
from jalon.journal.queries.scheduled import is_schedule
from jalon.journal.threads import ThreadPool
from jalon.statemachine.core.engine.host import Host
from jalon.statemachine.core.views.run import Request, Run

MAX_QUEUED: Final = 10_000
HOOK_SECONDS: Final = 60
_log: Final = logging.getLogger("jalon")


@dataclasses.dataclass(frozen=True)
class RunEvent:
    """What an engine's `on_event` function receives when the engine opens a request or ends a run.

    Attributes:
        kind: `"request"` or `"end"`.
        run: The run, just after the event was committed.
        request: The request that was opened, or None for an `"end"`.
    """

    kind: Literal["request", "end"]
    run: Run[Any]
    request: Request | None = None

    @property
    def run_id(self) -> str:
        """The run's id."""
        return self.run.id


OnEvent = Callable[[RunEvent], object]


class EventHook:
    """Calls the hook with one event at a time, in order: an async one on the event loop, any other in a thread."""

    def __init__(self, host: Host, hook: OnEvent) -> None:
        self._host = host
        self._hook = hook
        self._queued: deque[tuple[str, Entry, asyncio.Task[Run[Any] | Exception]]] = deque()
        self._thread = ThreadPool(1, "jalon-on-event")
        self._dropped = 0

    def add(self, run_id: str, entry: Entry) -> None:
        if is_schedule(run_id):
            return
        if len(self._queued) >= MAX_QUEUED:
            if not self._dropped % MAX_QUEUED:
                _log.error("on_event is %d events behind, so new ones are dropped. Make it quicker.", MAX_QUEUED)
            self._dropped += 1
            return
        if not self._queued:
            self._host.in_background(self._deliver())
        # The run is read at once, since it may have gone on by the time that a slow hook gets to it.
        self._queued.append((run_id, entry, asyncio.create_task(self._inspect(run_id))))

    async def _inspect(self, run_id: str) -> Run[Any] | Exception:
        try:
            return await self._host.inspect(run_id)
        except Exception as error:
            return error

    async def _deliver(self) -> None:
        while self._queued:
            run_id, entry, reading = self._queued[0]
            try:
                if isinstance(run := await reading, Exception):
                    raise run
                request = Request.of(run_id, entry) if isinstance(entry, RequestOpened) else None
                async with asyncio.timeout(HOOK_SECONDS):
                    await self._call(RunEvent("request" if request else "end", run, request))
            except BaseException as error:
                if isinstance(error, GeneratorExit) or ((task := asyncio.current_task()) and task.cancelling()):
                    raise
                _log.exception("on_event failed for run %s. The run is not affected.", run_id, extra={"run_id": run_id})
            self._queued.popleft()

    async def _call(self, event: RunEvent) -> None:
        if inspect.iscoroutinefunction(self._hook):
            await self._hook(event)
        elif inspect.isawaitable(given := await asyncio.wrap_future(self._thread.submit(self._hook, event))):
            await given

    async def aclose(self) -> None:
        self._thread.shutdown(wait=False)
        if left := len(self._queued):
            _log.warning("The engine closed before on_event had dealt with %d events.", left)
