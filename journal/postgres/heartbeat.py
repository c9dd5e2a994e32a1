"""A process's background connection: it renews the owner's lease, and listens for news."""

import select
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Final

import psycopg

from jalon.journal.coordination import Topic
from jalon.journal.errors import JournalError
from jalon.journal.lease import uptime
from jalon.journal.locks import Locks, new_owner_name
from jalon.journal.postgres.connection import Connection
from jalon.journal.postgres.errors import NoHeartbeat
from jalon.journal.postgres.link import QUIET_SECONDS, Link
from jalon.journal.postgres.outage import TICK_SECONDS, Outage
from jalon.journal.postgres.server import Server

WORKER_NAME: Final = "jalon worker"
_RENEWALS_A_LEASE: Final = 5
RECONNECT_SECONDS: Final = 0.2
_CLOSING_SECONDS: Final = 2
_RENEW: Final = """
    INSERT INTO owners VALUES (%s, now(), %s) ON CONFLICT (name) DO UPDATE SET renewed_at = excluded.renewed_at
"""
_FORGET: Final = """
    DELETE FROM owners WHERE name = ANY(%s)
    OR renewed_at < now() - interval '1 day' AND NOT EXISTS (SELECT 1 FROM runs WHERE owner = owners.name)
"""


class Heartbeat:
    """Its thread starts when first needed. Steps that block the event loop don't hold it up."""

    def __init__(self, server: Server) -> None:
        self.lease_seconds = server.lease_seconds
        # Also held by each owner, so that the processes of its machine see its death at once and for certain.
        self.locks = Locks(Path(f"{server.location.path}.locks"))
        self.owner: str | None = None
        self.is_closed = False
        self._outage = Outage(lambda: self.is_closed)
        # Silence must be noticed while there is time to renew the lease on another connection.
        self._link = Link(server, self._outage, min(QUIET_SECONDS, self.lease_seconds / 4))
        self._sure_until: dict[str, float] = {}
        self._hearers: dict[Topic, Callable[[], None]] = {}
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        self._has_died = False
        self._checked_at = 0.0
        self._trouble: psycopg.Error | None = None

    def valid_until(self, owner: str | None) -> float:
        return self._sure_until.get(owner or "", 0.0)

    def take_owner(self, tick: Callable[[], None]) -> str:
        """Return once the name's lease is good. `tick` is called during the wait, and may raise to end it."""
        with self._changed:
            if self.owner is None:
                self._start()
                name = new_owner_name(socket.gethostname())
                # With no folder to write in, the lease alone says whether we live.
                with suppress(OSError):
                    self.locks.hold(name)
                self.owner = name
                self._stir()
            owner, give_up_at = self.owner, time.monotonic() + self.lease_seconds / 2
            while not self._changed.wait_for(lambda: self.valid_until(owner) > uptime(), TICK_SECONDS):
                if time.monotonic() > give_up_at:
                    raise self._trouble or psycopg.OperationalError("this process's lease can't be renewed")
                tick()
        return owner

    def retire(self) -> None:
        """Let the present name lapse, and with it every run that it may have."""
        self.owner = None

    def has_died_here(self, owner: str) -> bool:
        return owner.endswith(f"@{socket.gethostname()}") and self.locks.has_died(owner)

    def listen(self, topic: Topic, hear: Callable[[], None]) -> None:
        with self._changed:
            self._start()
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

    def _start(self) -> None:
        if self._thread:
            return
        bell, ear = socket.socketpair()
        thread = threading.Thread(target=self._live, args=[ear], name="jalon-pulse", daemon=True)
        try:
            thread.start()
        except RuntimeError as error:
            bell.close()
            ear.close()
            raise NoHeartbeat(str(error)) from None
        self._bell, self._thread = bell, thread

    def _stir(self) -> None:
        # The thread may have ended already, if this is to close it.
        with suppress(OSError):
            self._bell.send(b".")

    def _live(self, ear: socket.socket) -> None:
        with ear:
            while not self.is_closed:
                try:
                    self._attend(self._link.open(), ear)
                except (psycopg.Error, JournalError) as error:
                    self._trouble = error if isinstance(error, psycopg.Error) else psycopg.OperationalError(str(error))
                    # Whatever the error: a session that is read-only may stay so after the server is not.
                    self._link.drop()
                    _sleep(ear, RECONNECT_SECONDS)
        self._link.close("" if self._has_died else "DELETE FROM owners WHERE name = %s", (self.owner,))

    def _attend(self, connection: Connection, ear: socket.socket) -> None:
        connection.is_listening = True
        topics: set[Topic] = set()
        while not self.is_closed:
            for topic in self._hearers.copy().keys() - topics:
                self._subscribe(connection, topic)
                topics.add(topic)
            nap = self._renew_if_due(connection)
            self._outage.end(is_over=True)
            self._link.leeway = 1
            for notice in connection.notifies(timeout=0):
                if notice.channel == "jalon_work":
                    self._hearers["work"]()
                elif notice.payload == self.owner:
                    self._hearers["letters"]()
            _sleep(ear, nap, connection)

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
            if sent_at >= self._checked_at + interval:
                # Or a listener would never learn that its connection had gone silent.
                connection.execute("SELECT 1")
                self._checked_at = sent_at
            return interval
        if (left := self.valid_until(owner) - self.lease_seconds + interval - sent_at) > 0:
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
