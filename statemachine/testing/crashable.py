"""A real journal whose process can die at any commit, losing what it had queued and its locks."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any, Final, ParamSpec, TypeVar

from jalon.journal.backend import Database, Topic
from jalon.journal.errors import JournalError
from jalon.journal.format.entries import Entry, Placed, RunCreated
from jalon.journal.journal import Journal
from jalon.journal.lease import Append, Lease
from jalon.journal.store.reader import Reader
from jalon.journal.store.store import Store
from jalon.journal.store.writer import CommitGroup, Writer
from jalon.journal.threads import ThreadPool
from jalon.statemachine.testing.points import KillSwitch, name_entry

P = ParamSpec("P")
T = TypeVar("T")

_LINGER_TURNS: Final = 16


class Dead(JournalError):
    """Raised for any write after the simulated process has died."""


class DiskFull(JournalError):
    """A write that was made to fail."""


class _Inline(ThreadPool):
    """Works at once, since a thread's timing would change what each commit holds from one trial to the next."""

    def __init__(self) -> None:
        super().__init__(0, "")

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        done: Future[T] = Future()
        try:
            done.set_result(fn(*args, **kwargs))
        except Exception as error:
            done.set_exception(error)
        return done


class CrashableStore(Store):
    switch: KillSwitch
    # How many of its next transactions are to fail.
    failures_due = 0
    on_failure: Callable[[], object] = bool
    _written: list[tuple[str, Entry]]

    @contextmanager
    def writing(self, *, wait: bool = True) -> Iterator[None]:
        if self.switch.is_dead:
            raise Dead
        self._written, changes = [], self.db.changes
        with super().writing(wait=wait):
            yield
            if self.failures_due:
                self.failures_due -= 1
                self.on_failure()
                raise DiskFull("A write failed, as the schedule says.")
            if self.db.changes == changes:
                return
            self._pass("before")
        self._pass("after")

    def append(self, appends: Sequence[Append]) -> list[Lease]:
        self._written += [(append.lease.run_id, link.entry) for append in appends for link in append.links]
        return super().append(appends)

    def create(self, run_id: str, created: RunCreated, *, own: bool) -> Lease | None:
        if lease := super().create(run_id, created, own=own):
            self._written.append((run_id, created))
        return lease

    def _pass(self, side: str) -> None:
        # A commit goes by its last name, and an operation of the workflow says more than a change of state.
        written = sorted(self._written, key=lambda pair: isinstance(pair[1], Placed))
        names = [name_entry(*pair) for pair in written] or ["a change of owner or inbox"]
        is_placed = bool(written) and isinstance(written[-1][1], Placed)
        if not self.switch.survives([f"{side} committing {name}" for name in names], is_placed=is_placed):
            raise Dead


class _SteadyWriter(Writer):
    """Entries that nobody awaits linger for some turns of the loop, and not for some time."""

    def __init__(self, store: Store) -> None:
        super().__init__(store)
        self.thread = _Inline()

    def _is_alone(self) -> bool:
        return False

    def _linger(self, group: CommitGroup, turns: int = _LINGER_TURNS) -> None:
        if turns:
            self._loop.call_soon(self._linger, group, turns - 1)
        else:
            self._end_linger(group)

    def lose_all(self) -> None:
        while self._on_loss:
            self._on_loss.popitem()[1](Dead())


class CrashableJournal(Journal):
    writer: _SteadyWriter

    def __init__(self, db: Database, switch: KillSwitch) -> None:
        super().__init__(store := CrashableStore(db), Reader(db.another()))
        store.switch, self.store = switch, store
        self.writer = _SteadyWriter(store)
        self._reading = _Inline()

    async def read(self, query: Callable[[Reader], Any]) -> Any:
        # Other tasks get their turn, as they do while the reader's thread works.
        await asyncio.sleep(0)
        return self._reader.at_one_instant(query)

    def listen(self, topic: Topic, callback: Callable[[], None]) -> None:
        """No other process writes to this journal."""

    def die(self) -> None:
        """As the kernel does: the locks are dropped, and their files stay."""
        self._store.db.die()
        self.writer.lose_all()
