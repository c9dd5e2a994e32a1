"""A process's background connection: it renews the owner's lease, and listens for news."""

import select
import socket
import threading
from collections.abc import Callable
from contextlib import closing, suppress
from datetime import timedelta
from pathlib import Path
from typing import Final

import psycopg

from jalon.journal.fleet import Topic
from jalon.journal.location import Location
from jalon.journal.locks import Locks, new_owner_name
from jalon.journal.postgres.server import Connection, connect, lease_seconds
from jalon.journal.rows import uptime

WORKER_NAME: Final = "jalon worker"
_RENEWALS_A_LEASE: Final = 5
_RECONNECT_SECONDS: Final = 0.2
_CLOSING_SECONDS: Final = 2
_RENEW: Final = """
    INSERT INTO owners VALUES (%s, now(), %s) ON CONFLICT (name) DO UPDATE SET renewed_at = excluded.renewed_at
"""
_FORGET: Final = """
    DELETE FROM owners WHERE name = ANY(%s)
    OR renewed_at < now() - interval '1 day' AND NOT EXISTS (SELECT 1 FROM runs WHERE owner = owners.name)
"""


class Pulse:
    """Its thread starts when first needed. Steps that block the event loop don't hold it up."""

    def __init__(self, location: Location) -> None:
        self.lease_seconds = lease_seconds()
        # Also held by each owner, so that the processes of its machine see its death at once and for certain.
        self.locks = Locks(Path(f"{location.path}.locks"))
        self.owner: str | None = None
        self.is_closed = False
        self._location = location
        self._sure_until: dict[str, float] = {}
        self._hearers: dict[Topic, Callable[[], None]] = {}
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        self._has_died = False
        self._trouble: Exception | None = None

    def sure_until(self, owner: str | None) -> float:
        return self._sure_until.get(owner or "", 0.0)

    def take_owner(self) -> str:
        """Return once the name's lease is good."""
        with self._changed:
            if self.owner is None:
                self.owner = new_owner_name(socket.gethostname())
                # With no folder to write in, the lease alone says whether we live.
                with suppress(OSError):
                    self.locks.hold(self.owner)
                self._stir()
            owner = self.owner
            if not self._changed.wait_for(lambda: self.sure_until(owner) > uptime(), self.lease_seconds / 2):
                raise self._trouble or psycopg.OperationalError("this process's lease can't be renewed")
        return owner

    def retire(self) -> None:
        """Let the present name lapse, and with it every run that it may have."""
        self.owner = None

    def has_died_here(self, owner: str) -> bool:
        return owner.endswith(f"@{socket.gethostname()}") and self.locks.has_died(owner)

    def listen(self, topic: Topic, hear: Callable[[], None]) -> None:
        with self._changed:
            self._hearers[topic] = hear
            self._stir()

    def close(self, *, as_if_killed: bool = False) -> None:
        with self._changed:
            if self.is_closed:
                return
            self.is_closed, self._has_died = True, as_if_killed
            if self._thread:
                self._stir()
        if self._thread:
            self._thread.join(_CLOSING_SECONDS)
            self._bell.close()
        self.locks.disown() if as_if_killed else self.locks.close()

    def _stir(self) -> None:
        if self._thread is None:
            self._bell, ear = socket.socketpair()
            self._thread = threading.Thread(target=self._live, args=[ear], name="jalon-pulse", daemon=True)
            self._thread.start()
        # The thread may have ended already, if this is to close it.
        with suppress(OSError):
            self._bell.send(b".")

    def _live(self, ear: socket.socket) -> None:
        with ear:
            while not self.is_closed:
                try:
                    with closing(connect(self._location, self.lease_seconds)) as connection:
                        self._attend(connection, ear)
                except psycopg.Error as error:
                    self._trouble = error
                    _sleep(ear, _RECONNECT_SECONDS)

    def _attend(self, connection: Connection, ear: socket.socket) -> None:
        topics: set[Topic] = set()
        while not self.is_closed:
            for topic in self._hearers.copy().keys() - topics:
                self._subscribe(connection, topic)
                topics.add(topic)
            nap = self._renew_if_due(connection)
            for notice in connection.notifies(timeout=0):
                if notice.channel == "jalon_work":
                    self._hearers["work"]()
                elif notice.payload == self.owner:
                    self._hearers["letters"]()
            _sleep(ear, nap, connection)
        if not self._has_died:
            connection.execute("DELETE FROM owners WHERE name = %s", [self.owner])

    def _subscribe(self, connection: Connection, topic: Topic) -> None:
        connection.execute(f"LISTEN jalon_{topic}".encode())
        if topic == "work":
            connection.execute("SELECT set_config('application_name', %s, false)", [WORKER_NAME])
        # Anything may have happened while nobody listened.
        self._hearers[topic]()

    def _renew_if_due(self, connection: Connection) -> float:
        """Gives the seconds until it is due again."""
        owner, interval = self.owner, self.lease_seconds / _RENEWALS_A_LEASE
        # Read before the server reads its own clock, so that the lease ends here first.
        sent_at = uptime()
        if owner is None:
            return interval
        if (left := self.sure_until(owner) - self.lease_seconds + interval - sent_at) > 0:
            return left
        if owner not in self._sure_until:
            self._bury_the_dead(connection)
        connection.execute(_RENEW, [owner, timedelta(seconds=self.lease_seconds)])
        with self._changed:
            self._sure_until[owner], self._trouble = sent_at + self.lease_seconds, None
            self._changed.notify_all()
        return max(sent_at + interval - uptime(), 0)

    def _bury_the_dead(self, connection: Connection) -> None:
        """An owner with no row is known to be dead, on every machine."""
        dead = list(filter(self.has_died_here, self.locks.owners()))
        connection.execute(_FORGET, [dead])
        self.locks.forget(dead)


def _sleep(ear: socket.socket, seconds: float, connection: Connection | None = None) -> None:
    # Not select.select, which refuses descriptors from 1,024 up.
    watched = select.poll()
    watched.register(ear, select.POLLIN)
    if connection:
        watched.register(connection, select.POLLIN)
    if any(descriptor == ear.fileno() for descriptor, _ in watched.poll(seconds * 1000)):
        ear.recv(64)
