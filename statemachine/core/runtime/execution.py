"""One execution of a run's code, from its first line until it ends or parks: what all its scopes share."""

import asyncio
import functools
import uuid
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, Literal, Protocol, TypeVar, cast

from jalon.journal.errors import JournalError
from jalon.journal.format.entries import Entry
from jalon.journal.journal import Journal
from jalon.journal.lease import Lease
from jalon.journal.rows import InboxMessage
from jalon.journal.store.writer import Writer
from jalon.statemachine.core.clock import Clock
from jalon.statemachine.core.runtime.chunks import ChunkWriter
from jalon.statemachine.core.runtime.failure_log import FailureLog
from jalon.statemachine.core.runtime.permits import Permits
from jalon.statemachine.core.runtime.scheduler import Scheduler, Semaphore
from jalon.statemachine.core.runtime.threads import StepThreads
from jalon.statemachine.core.state.budgets import HOST_LIMITS, Budget
from jalon.statemachine.core.state.history import History
from jalon.statemachine.core.state.records import RequestRecord

# `live` records and runs what is new. `verify` only compares the code with the history, and skips what a resume
# would skip. `audit` also enters finished children and abandoned branches.
Mode = Literal["live", "verify", "audit"]


class Recorder:
    """Appends a run's entries to its history and to the journal's writer, and tells its `watchers` of each."""

    def __init__(self, writer: Writer, lease: Lease, history: History, clock: Clock) -> None:
        self.writer = writer
        self.lease = lease
        self.history = history
        self.clock = clock
        self.watchers: tuple[Callable[[Entry], None], ...] = ()
        self._last_message = 0

    def append(self, entry: Entry) -> None:
        entry.at = self.clock.now()
        self.history.apply(entry)
        self.writer.append(self.lease, entry)
        for watch in self.watchers:
            watch(entry)

    def extend(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            self.append(entry)

    def receive(self, received: InboxMessage) -> bool:
        """Record a message from the inbox, with the time at which it was accepted. False if it was seen before."""
        if received.number <= self._last_message or received.epoch != self.lease.epoch:
            return False
        self._last_message = received.number
        self.history.apply(received.message)
        self.writer.append(self.lease, received.message, received.number)
        return True


class Closeable(Protocol):
    async def aclose(self) -> None: ...


C = TypeVar("C", bound=Closeable)


class ResourceCache:
    """Clients and connections that a front end keeps for as long as an engine, or one execution of a run."""

    def __init__(self) -> None:
        self.made: dict[Hashable, Any] = {}

    def get(self, key: Hashable, make: Callable[[], C]) -> C:
        if key not in self.made:
            self.made[key] = make()
        return cast(C, self.made[key])

    async def aclose(self) -> None:
        made, self.made = self.made, {}
        if made:
            # One that fails to close must neither keep the others open nor change how the run ended.
            await asyncio.gather(*(thing.aclose() for thing in made.values()), return_exceptions=True)


class Services(Protocol):
    """What an execution needs from the host that it runs in."""

    clock: Clock
    resources: Any
    journal: Journal
    threads: StepThreads
    cache: ResourceCache
    chunks: ChunkWriter
    permits: Permits

    @property
    def served(self) -> Iterable[Any]:
        """The workflows that the engine serves."""

    def failure_log(self, run_id: str, workflow: str) -> FailureLog: ...

    def announce(self, execution: "Execution", request: RequestRecord, *, may_repeat: bool) -> None:
        """A request is open, and nobody is known to have been told. This must neither block nor raise."""

    def new_uuid(self, place: str) -> uuid.UUID: ...

    def code_to_run(self, step: Any, fn: Callable[..., Any]) -> Callable[..., Any]:
        """`fn` is a step's body or its reconcile. A test's host wraps it, to watch it and to crash in it."""

    def blocker_since(self, at: int, other_than: object) -> str | None:
        """Describe the code that has blocked the event loop since the time `at`, if any has."""


class Execution:
    """One pass through a run's code. A run has a new one each time that it is resumed."""

    # Whether it has asked a limiter for a permit.
    is_limited = False
    # Whether it has a dispatcher's slot, and so should park rather than wait behind its key's backlog.
    gives_way = False
    # It is made at its first use.
    used_cache: ResourceCache | None = None

    def __init__(self, services: Services, recorder: Recorder, mode: Mode = "live") -> None:
        self.services = services
        self.recorder = recorder
        self.is_verifying, self.is_auditing = mode != "live", mode == "audit"
        self.lease = recorder.lease
        self.id = recorder.lease.run_id
        self.history = recorder.history
        self.clock = recorder.clock
        self.append = recorder.append
        self.threads = services.threads
        self.scheduler = Scheduler(self.append)
        # For each budget with a time limit: the function that halts its scope if the time has run out.
        self.timed: dict[Budget, Callable[[Budget], int | None]] = {}
        # Why nothing more can be recorded.
        self.crash: BaseException | None = None
        self._host_limits = {name: int(limit) for name, limit in self.history.limits.items() if name in HOST_LIMITS}
        self.external_calls = Semaphore(self.host_limit("max_external_calls"))

    def extend(self, entries: Iterable[Entry]) -> None:
        self.recorder.extend(entries)

    def now(self) -> int:
        return self.clock.now()

    @property
    def cache(self) -> ResourceCache:
        self.used_cache = self.used_cache or ResourceCache()
        return self.used_cache

    @property
    def is_alone(self) -> bool:
        """Whether the engine has no other task at work, in this run or another."""
        return self.scheduler.root.busy == 1 and self.recorder.writer.has_one_run

    @functools.cached_property
    def locks(self) -> defaultdict[str, Semaphore]:
        """Those that steps name with `lock=`."""
        return defaultdict(lambda: Semaphore(1))

    @functools.cached_property
    def parked_at(self) -> set[str]:
        """The places at which it has left a ticket in a limiter's queue."""
        return set()

    @functools.cached_property
    def failure_log(self) -> FailureLog:
        return self.services.failure_log(self.id, self.history.created.workflow)

    @functools.cached_property
    def _group_widths(self) -> Counter[int]:
        return Counter()

    def new_uuid(self, path: str, position: int) -> uuid.UUID:
        return self.services.new_uuid(f"{self.id}:{path}:{position}")

    def deadline_after(self, timeout_us: int | None) -> int | None:
        return None if timeout_us is None else self.now() + timeout_us

    async def confirm_ownership(self) -> None:
        """Check that the run is still ours. If it is not, its owner is told, as it is after a failed write."""
        try:
            await self.recorder.writer.transact(lambda store: store.confirm(self.lease))
        except JournalError as error:
            self.report_loss(error)

    def report_loss(self, error: JournalError) -> None:
        self.recorder.writer.report_loss(self.lease, error)

    def flush(self) -> "asyncio.Future[None]":
        """Done once every entry appended so far is on disk, or the run has been lost."""
        return self.recorder.writer.flush()

    def flush_at_once(self) -> bool:
        """Commit with no turn of the event loop, if no other task could share the commit. False if it didn't."""
        return self.scheduler.root.busy == 1 and self.recorder.writer.flush_at_once()

    def announce(self, request: RequestRecord, *, may_repeat: bool) -> None:
        if not self.is_verifying:
            self.services.announce(self, request, may_repeat=may_repeat)

    def host_limit(self, name: str) -> int:
        return self._host_limits.get(name, HOST_LIMITS[name])

    def assume_host_limits(self, limits: Mapping[str, int]) -> None:
        """Use these for the rest of this execution, except where the run was given its own."""
        self._host_limits = {**limits, **self._host_limits}
        if "max_external_calls" in limits:
            self.external_calls.resize(self.host_limit("max_external_calls"))

    def count_group(self, width: int, change: int) -> None:
        """While a group is wider than the default limit on external calls, it raises that limit."""
        default = HOST_LIMITS["max_external_calls"]
        if width > default and "max_external_calls" not in self._host_limits:
            self._group_widths[width] += change
            self.external_calls.resize(max(+self._group_widths, default=default))
