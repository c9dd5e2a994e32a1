"""A connection whose waits can be cut short. The driver alone waits for as long as a silent proxy keeps TCP alive."""

import threading
import time
from collections.abc import Callable, Generator, Mapping
from typing import Any, TypeVar

import psycopg
from psycopg.abc import PQGen
from psycopg.conninfo import timeout_from_conninfo

from jalon.journal.postgres.errors import Dropped

T = TypeVar("T")
# Monitors one period with no traffic. It is advanced ten times a second, and raises Dropped to end the connection.
Watch = Generator[None, None, None]


class Connection(psycopg.Connection[Any]):
    watch: Callable[["Connection"], Watch]
    # Notifications may keep arriving while the server receives nothing from us, so they don't count as an answer.
    is_listening = False
    is_standby = False
    # The key of the advisory lock by which another connection can find this one's session.
    session_key = 0

    def wait(self, gen: PQGen[T], *args: Any, **kwargs: Any) -> T:
        try:
            return super().wait(self._watched(gen), *args, **kwargs)
        except Dropped:
            self.drop()
            raise

    def drop(self) -> None:
        """Mark the connection as `broken`, as if the server had hung up."""
        self.pgconn.finish()

    def _watched(self, exchange: PQGen[T]) -> PQGen[T]:
        watch = None
        try:
            awaited = next(exchange)
            while True:
                ready = yield awaited
                if not ready or self.is_listening:
                    watch = watch or self.watch(self)
                    next(watch)
                elif watch:
                    watch.close()
                    watch = None
                awaited = exchange.send(ready)
        except StopIteration as end:
            result: T = end.value
            return result
        finally:
            if watch:
                watch.close()

    def limit_waits(self, seconds: float, abandoned: threading.Event | None = None) -> None:
        """Drop the connection if an answer takes longer than `seconds`. Use it only for statements that are quick."""

        def watch(_: Connection) -> Watch:
            give_up_at = time.monotonic() + seconds
            while time.monotonic() < give_up_at and not (abandoned and abandoned.is_set()):
                yield
            raise Dropped(f"no answer came in {seconds:g} s")

        self.watch = watch


def open_connection(options: Mapping[str, Any], abandoned: threading.Event) -> Connection:
    """Connect without changing anything in the session. Each answer may take as long as `connect_timeout`."""
    connection = Connection.connect(autocommit=True, **options)
    connection.limit_waits(timeout_from_conninfo(dict(options)), abandoned)
    return connection
