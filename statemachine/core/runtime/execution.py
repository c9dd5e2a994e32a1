"""One pass through a run's code: what its machines share."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Coroutine, Mapping
from typing import TYPE_CHECKING, Any

from jalon.journal.store.writer import defer_interrupt
from jalon.statemachine.core.runtime.cache import ResourceCache
from jalon.statemachine.core.runtime.recorder import Recorder
from jalon.statemachine.core.runtime.scheduler import Limiter, StopLevel, WaitQueue
from jalon.statemachine.core.runtime.scope import Scope
from jalon.statemachine.core.state.budgets import HOST_LIMITS, Budget

if TYPE_CHECKING:
    from jalon.statemachine.core.engine.host import Host
    from jalon.statemachine.core.engine.replayer import Replay


class _Outside:
    """Counts the strands that await the disk or a step. Every other busy strand is running workflow code."""

    def __init__(self, run: "Execution") -> None:
        self.count = 0
        self._run = run

    def __enter__(self) -> None:
        self.count += 1
        if self._run.wants_quiet:
            self._run.note_progress()

    def __exit__(self, *_: object) -> None:
        self.count -= 1


class Execution:
    def __init__(self, host: "Host", recorder: Recorder) -> None:
        self.host = host
        self.id = recorder.lease.run_id
        self.lease = recorder.lease
        # Set when the code is only being compared with the history.
        self.replay: Replay | None = None
        self.history = recorder.history
        self.append = recorder.append
        self.extend = recorder.extend
        self.flush = recorder.flush
        self.flush_at_once = recorder.flush_at_once
        self.watchers = recorder.watchers
        self.clock = host.clock
        self.loop = asyncio.get_running_loop()
        self.waits = WaitQueue()
        self.cache = ResourceCache()
        self.awaiting_io = _Outside(self)
        self.changed = asyncio.Event()
        self.wants_quiet = False
        self.tasks: set[asyncio.Task[None]] = set()
        self.timed: dict[Budget, Scope] = {}
        self.live_branches = 0
        self.threads = 0
        self.crash: BaseException | None = None
        self._host_limits = {name: limit for name, limit in self.history.limits.items() if name in HOST_LIMITS}
        self.calls = Limiter(self.host_limit("max_external_calls"))
        self.locks: defaultdict[str, Limiter] = defaultdict(lambda: Limiter(1))
        self._group_widths: Counter[int] = Counter()
        self.root = Scope(self, None, self.history.root)

    def host_limit(self, name: str) -> int:
        return self._host_limits.get(name, HOST_LIMITS[name])

    def assume_host_limits(self, limits: Mapping[str, int]) -> None:
        """For the rest of this pass, where the run has not been given its own."""
        self._host_limits = {**limits, **self._host_limits}
        if "max_external_calls" in limits:
            self.calls.resize(self.host_limit("max_external_calls"))

    def count_group(self, width: int, change: int) -> None:
        """A group wider than the default limit on outside calls widens it, unless the host has set one."""
        default = HOST_LIMITS["max_external_calls"]
        if width > default and "max_external_calls" not in self._host_limits:
            self._group_widths[width] += change
            self.calls.resize(max(+self._group_widths, default=default))

    @property
    def enters_all(self) -> bool:
        """Whether even the machines that have ended are entered, as in an audit."""
        return self.replay is not None and self.replay.is_thorough

    @property
    def is_quiet(self) -> bool:
        """No workflow code can run until something outside it happens."""
        return self.root.busy == self.awaiting_io.count

    def note_progress(self) -> None:
        if not self.root.busy or self.root.forced or (self.wants_quiet and self.is_quiet):
            self.changed.set()

    def spawn(self, strand: Coroutine[Any, Any, None]) -> None:
        task = self.loop.create_task(strand)
        self.tasks.add(task)
        task.add_done_callback(self.tasks.discard)

    def give_up(self, error: BaseException) -> None:
        """End as a crash would, since nothing more can be recorded."""
        error = defer_interrupt(error)
        self.crash = self.crash or error
        self.root.freeze(StopLevel.HALT)
