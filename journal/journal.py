"""An open journal, as an event loop uses it: one writer, and reads that never wait for it."""

import asyncio
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Self, TypeVar

from jalon.journal.errors import InvalidJournal
from jalon.journal.locks import Locks
from jalon.journal.pruned import PrunedRun
from jalon.journal.writer import Writer

if TYPE_CHECKING:
    from jalon.journal.keeper import Keeper
    from jalon.journal.reader import Reader
    from jalon.journal.store import Store

T = TypeVar("T")


def locate(db: str | os.PathLike[str] | None = None) -> Path:
    """The journal meant by `db`, else by $JALON_DB, else the one in $JALON_HOME."""
    home = Path(os.environ.get("JALON_HOME") or "~/.jalon")
    location = os.fspath(db or os.environ.get("JALON_DB") or home / "journal.db")
    if "://" in location or location == ":memory:":
        # The text is not repeated: a URL may hold a password.
        raise InvalidJournal("This version of Jalon keeps its journal in a SQLite file. Give a file's path.")
    # Resolved, so that every name of one file leads to the same locks.
    return Path(os.path.expanduser(location)).resolve()


class Journal:
    def __init__(self, store: "Store", reader: "Reader") -> None:
        self.path = store.path
        self.writer = Writer(store)
        self._store = store
        self._reader = reader
        self._reading = ThreadPoolExecutor(1, thread_name_prefix="jalon-reader")

    @classmethod
    async def open(cls, path: Path) -> Self:
        return cls(*await asyncio.to_thread(_open_sqlite, path))

    @property
    def owner(self) -> str | None:
        """The name under which this journal's runs are owned, once it has claimed one."""
        return self._store.owner

    async def read(self, query: Callable[["Reader"], T]) -> T:
        return await asyncio.wrap_future(self._reading.submit(self._reader.at_one_instant, query))

    async def keep(self, work: Callable[["Keeper"], T]) -> T:
        """Do long work on a thread and a connection of its own, so that no live run waits behind it.

        If this is cancelled, the work ends before its next transaction.
        """
        from jalon.journal.keeper import run_keeper

        given_up = threading.Event()
        try:
            return await asyncio.to_thread(run_keeper, self.path, self._store.locks, given_up, work)
        finally:
            given_up.set()

    async def pruned_run(self, run_id: str) -> PrunedRun | None:
        return await self.keep(lambda keeper: keeper.pruned_run(run_id))

    async def close(self) -> None:
        await self.writer.close()
        self._reading.shutdown()
        self._reader.db.close()
        self._store.db.close()
        self._store.locks.close()


def _open_sqlite(path: Path) -> tuple["Store", "Reader"]:
    # Imported here, since sqlite-utils would double the time that `import jalon` takes.
    from jalon.journal.database import connect, explaining_errors, open_journal
    from jalon.journal.reader import Reader
    from jalon.journal.store import Store

    locks = Locks(Path(f"{path}.locks"))
    with explaining_errors(path):
        return Store(path, open_journal(path, locks), locks), Reader(path, connect(path), locks)
