"""Decides which ready runs start, and when. Workers, batches and `resume --all` each subclass the dispatcher.

A run that has crashed before with no progress since is a suspect. It runs alone in its process, so that a further
crash takes no other run with it and can be counted against it. Its owner sets it aside after a few of those.
"""

import asyncio
import functools
import math
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from jalon.journal.errors import JalonError, JournalError
from jalon.journal.store.writer import defer_interrupt
from jalon.statemachine.core.engine import loading
from jalon.statemachine.core.engine.host import Host
from jalon.statemachine.core.engine.owner import ClaimOptions
from jalon.statemachine.core.engine.served import is_servable
from jalon.statemachine.core.errors import InvalidInput, RunOwned
from jalon.statemachine.core.views.run import Run, history_of


class Dispatcher(ABC):
    """Starts what is added, in order: at most `concurrency` at a time.

    Runs are known by a key, which is their id unless a subclass overrides `count_deaths` to look it up.
    """

    def __init__(self, host: Host, concurrency: float = math.inf) -> None:
        self.host = host
        self.concurrency = concurrency
        # Set it whenever a slot may have come free or a run may have become ready.
        self.changed = asyncio.Event()
        self.suspects_found = 0
        # Not plain dicts: finding the first key of one takes longer with each key that was removed before it.
        self._unchecked: OrderedDict[str, None] = OrderedDict()
        self._ready: OrderedDict[str, None] = OrderedDict()
        self._suspects: dict[str, int] = {}

    @property
    def has_queued(self) -> bool:
        return bool(self._unchecked or self._suspects or self._ready)

    def add(self, key: str, *, may_have_crashed: bool = False) -> None:
        if key not in self._unchecked and key not in self._suspects and key not in self._ready:
            (self._unchecked if may_have_crashed else self._ready)[key] = None

    def add_first(self, key: str) -> None:
        """For a run that has already started, and whose permit would be idle if it waited for its turn."""
        self.discard(key)
        self._ready[key] = None
        self._ready.move_to_end(key, last=False)

    def discard(self, key: str) -> None:
        for queue in (self._unchecked, self._suspects, self._ready):
            queue.pop(key, None)

    async def dispatch(self) -> None:
        """Start runs until it is time to stop, or none is left."""
        while not await self.is_stopping():
            self.changed.clear()
            if self._unchecked:
                await self._check(next(iter(self._unchecked)))
            elif self._suspects and self.can_run_alone(others_are_ready=bool(self._ready)):
                await self._start(min(self._suspects, key=self._suspects.__getitem__), alone=True)
            elif not self.has_slot():
                await self.wait()
            elif self._ready:
                key = next(iter(self._ready))
                await (self._start(key, alone=False) if self.admit(key) else self.wait())
            elif not await self.find_ready():
                if self.is_finished:
                    return
                await self.wait()

    async def _check(self, key: str) -> None:
        deaths = await self.count_deaths(key)
        self.discard(key)
        if deaths:
            self._suspects[key] = deaths
            self.suspects_found += 1
        else:
            self.add(key)

    async def _start(self, key: str, *, alone: bool) -> None:
        self.discard(key)
        await self.start(key, alone=alone)

    def has_slot(self) -> bool:
        return self.slots_used < self.concurrency

    def admit(self, key: str) -> bool:
        """Asked when the first ready run has a slot. If it may not start yet, set `changed` once it may."""
        return True

    async def count_deaths(self, key: str) -> int:
        """For a run that is interrupted: how often it had crashed before that, since its last outcome."""
        try:
            run = await self.host.inspect(key)
        except JalonError:
            return 0
        return history_of(run).deaths if run.reason == "interrupted" else 0

    async def is_stopping(self) -> bool:
        return self.host.is_draining

    async def find_ready(self) -> bool:
        """Called when a slot is free and nothing can start. Add more runs, and return True if there were any."""
        return False

    async def wait(self) -> None:
        await self.changed.wait()

    @property
    def is_finished(self) -> bool:
        """Asked when `find_ready` has found nothing."""
        return False

    @property
    @abstractmethod
    def slots_used(self) -> int: ...

    @abstractmethod
    def can_run_alone(self, *, others_are_ready: bool) -> bool: ...

    @abstractmethod
    async def start(self, key: str, *, alone: bool) -> None: ...


class LocalDispatcher(Dispatcher):
    """Runs them in this process, where a suspect is alone only if nothing else is running."""

    def __init__(self, host: Host, concurrency: float = math.inf) -> None:
        super().__init__(host, concurrency)
        self.running: dict[str, asyncio.Task[None]] = {}
        self.error: BaseException | None = None

    @abstractmethod
    async def execute(self, key: str, alone: bool) -> None:
        """Take one run until it ends or parks. If this raises, no more start, and `dispatch` raises the same."""

    def interrupt(self) -> None:
        """`dispatch` was cancelled, and will wait for the running ones to end."""
        for task in self.running.values():
            task.cancel()

    async def dispatch(self) -> None:
        try:
            await super().dispatch()
            if self.running:
                await asyncio.wait(self.running.values())
        finally:
            while self.running:
                self.interrupt()
                with suppress(asyncio.CancelledError):
                    await asyncio.wait(self.running.values())
        if self.error:
            raise self.error

    @property
    def is_finished(self) -> bool:
        return not self.running

    @property
    def slots_used(self) -> int:
        return len(self.running)

    def can_run_alone(self, *, others_are_ready: bool) -> bool:
        return not self.running

    async def start(self, key: str, *, alone: bool) -> None:
        task = self.running[key] = asyncio.create_task(self._execute(key, alone))
        task.add_done_callback(functools.partial(self._end, key))
        if alone and len(self.running) == 1:
            await self.await_suspect(key, task)

    async def await_suspect(self, key: str, task: "asyncio.Task[None]") -> None:
        """No other run starts until this returns."""
        await asyncio.wait([task])

    async def _execute(self, key: str, alone: bool) -> None:
        try:
            await self.execute(key, alone)
        except BaseException as error:
            deferred = defer_interrupt(error)
            self.error = self.error or deferred

    def _end(self, key: str, task: "asyncio.Task[None]") -> None:
        self.running.pop(key, None)
        self.changed.set()


class _Recovery(LocalDispatcher):
    """Continues a fixed list of runs. Suspects go last, so that they can't keep the others from finishing."""

    def __init__(self, host: Host, run_ids: Sequence[str], outcomes: dict[str, Run[Any] | JalonError], stays: bool):
        super().__init__(host)
        self._count, self._outcomes, self._stays = len(run_ids), outcomes, stays
        for run_id in run_ids:
            self.add(run_id, may_have_crashed=True)

    async def is_stopping(self) -> bool:
        # A draining host still claims each run, to leave it ready for its next owner.
        return self.error is not None

    def can_run_alone(self, *, others_are_ready: bool) -> bool:
        return not (self.running or others_are_ready)

    async def execute(self, key: str, alone: bool) -> None:
        # A run that stayed through its waits would keep the suspects from ever being alone.
        stays, is_only_one = self._stays and not self.suspects_found, self._count - self.suspects_found == 1
        try:
            created = await self.host.read(lambda reader: reader.creation(key))
            if not (is_servable(created) and self.host.served.find(created.workflow, None)):
                loading.refuse_other_project(created)
            self._outcomes[key] = await self.host.resume(key, ClaimOptions("recover", stays, alone or is_only_one))
        except RunOwned:
            pass
        except (InvalidInput, JournalError) as error:
            self._outcomes[key] = error
        except BaseException:
            # It is raised once the others have ended, so they must not stay through their waits.
            for submission in filter(None, map(self.host.submission_of, self.running)):
                submission.park_when_idle()
            raise


async def recover(host: Host, run_ids: Sequence[str], *, stays: bool) -> dict[str, Run[Any] | JalonError]:
    """Continue these runs, and return each one or the error that kept it from running."""
    outcomes: dict[str, Run[Any] | JalonError] = {}
    await (first := _Recovery(host, run_ids, outcomes, stays)).dispatch()
    if stays and first.suspects_found:
        waiting = [run.id for run in outcomes.values() if isinstance(run, Run) and run.state == "waiting"]
        await _Recovery(host, waiting, outcomes, stays).dispatch()
    return {run_id: outcomes[run_id] for run_id in run_ids if run_id in outcomes}
