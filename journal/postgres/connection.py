"""A connection whose waits can be ended. The driver's own last for as long as a silent proxy keeps TCP alive."""

import threading
import time
from collections.abc import Callable, Generator, Mapping
from typing import Any, TypeVar

import psycopg
from psycopg.abc import PQGen
from psycopg.conninfo import timeout_from_conninfo

from jalon.journal.postgres.errors import Dropped

T = TypeVar("T")
# Follows one spell with no traffic. It is advanced ten times a second, and raises Dropped to end the connection.
Watch = Generator[None, None, None]


class Connection(psycopg.Connection[Any]):
    watch: Callable[["Connection"], Watch]
    # Notifications may keep coming though the server hears nothing from us, so they are no sign of an answer.
    is_listening = False
    is_standby = False
    # Names the advisory lock by which another connection can find this one's session.
    session_key = 0

    def wait(self, gen: PQGen[T], *args: Any, **kwargs: Any) -> T:
        try:
            return super().wait(self._watched(gen), *args, **kwargs)
        except Dropped:
            self.drop()
            raise

    def drop(self) -> None:
        """Leave it `broken`, as if the server had hung up."""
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
        """For statements that are never long."""

        def watch(_: Connection) -> Watch:
            give_up_at = time.monotonic() + seconds
            while time.monotonic() < give_up_at and not (abandoned and abandoned.is_set()):
                yield
            raise Dropped(f"no answer came in {seconds:g} s")

        self.watch = watch


def dial(options: Mapping[str, Any], abandoned: threading.Event) -> Connection:
    """A connection that has changed nothing in its session. Each answer may take as long as connecting may."""
    connection = Connection.connect(autocommit=True, **options)
    connection.limit_waits(timeout_from_conninfo(dict(options)), abandoned)
    return connection
