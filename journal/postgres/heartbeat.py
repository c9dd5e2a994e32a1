"""A process's background connection, which renews the owner's lease and listens for notifications."""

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

from jalon.journal.backend import HEARD_AS, Topic
from jalon.journal.errors import JournalError
from jalon.journal.lease import uptime
from jalon.journal.locks import Locks, new_owner_name
from jalon.journal.postgres.connection import Connection
from jalon.journal.postgres.duty import Duty
from jalon.journal.postgres.errors import NoHeartbeat
from jalon.journal.postgres.outage import TICK_SECONDS, Outage
from jalon.journal.postgres.reconnect import QUIET_SECONDS, ReconnectingConnection
from jalon.journal.postgres.server import Server

WORKER_NAME: Final = "jalon worker"
_RENEWALS_A_LEASE: Final = 5
RECONNECT_SECONDS: Final = 0.2
_CLOSING_SECONDS: Final = 2
_CHANNELS: Final = {topic: f"jalon_{name}" for topic, name in HEARD_AS.items()}
_RENEW: Final = """
    INSERT INTO owners VALUES (%s, now(), %s) ON CONFLICT (name) DO UPDATE SET renewed_at = excluded.renewed_at
"""
_FORGET: Final = """
    DELETE FROM owners WHERE name = ANY(%s)
    OR renewed_at < now() - interval '1 day' AND NOT EXISTS (SELECT 1 FROM runs WHERE owner = owners.name)
"""


class Heartbeat:
    """It has its own thread, started on first use, so steps that block the event loop don't delay it."""

    def __init__(self, server: Server) -> None:
        self.lease_seconds = server.lease_seconds
        # Each owner also holds a file lock, so that processes on its machine see its death at once and for certain.
        self.locks = Locks(Path(f"{server.location.path}.locks"))
        self.owner: str | None = None
        self.duty = Duty()
        self.is_closed = False
        self._outage = Outage(lambda: self.is_closed)
        # A silent connection must be noticed while there is still time to renew the lease on a new one.
        self._reconnecting = ReconnectingConnection(server, self._outage, min(QUIET_SECONDS, self.lease_seconds / 4))
        self._valid_until: dict[str, float] = {}
        self._listeners: dict[Topic, Callable[[], None]] = {}
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        self._has_died = False
        self._checked_at = 0.0
        self._last_error: psycopg.Error | None = None

    def valid_until(self, owner: str | None) -> float:
        return self._valid_until.get(owner or "", 0.0)

    def take_owner(self, tick: Callable[[], None]) -> str:
        """Return the owner's name once its lease is valid. `tick` is called while waiting, and may raise to stop."""
        with self._changed:
            if self.owner is None:
                self._start()
                name = new_owner_name(socket.gethostname())
                # If the folder can't be written, only the lease shows that this process is alive.
                with suppress(OSError):
                    self.locks.hold(name)
                self.owner = name
                self._wake()
            owner, give_up_at = self.owner, time.monotonic() + self.lease_seconds / 2
            while not self._changed.wait_for(lambda: self.valid_until(owner) > uptime(), TICK_SECONDS):
                if time.monotonic() > give_up_at:
                    raise self._last_error or psycopg.OperationalError("this process's lease can't be renewed")
                tick()
        return owner

    def retire(self) -> None:
        """Stop renewing the current owner's lease, so that other processes can take over its runs."""
        self.owner = None

    def has_died_here(self, owner: str) -> bool:
        return owner.endswith(f"@{socket.gethostname()}") and self.locks.has_died(owner)

    def listen(self, topic: Topic, callback: Callable[[], None]) -> None:
        with self._changed:
            self._start()
            self._listeners[topic] = callback
            self._wake()

    def close(self, *, as_if_killed: bool = False) -> None:
        with self._changed:
            if self.is_closed:
                return
            self.is_closed, self._has_died = True, as_if_killed
            if self._thread:
                self._wake()
        if self._thread:
            self._thread.join(_CLOSING_SECONDS)
            self._wake_sender.close()
        self.locks.disown() if as_if_killed else self.locks.close()

    def _start(self) -> None:
        if self._thread:
            return
        sender, wakeups = socket.socketpair()
        thread = threading.Thread(target=self._run, args=[wakeups], name="jalon-heartbeat", daemon=True)
        try:
            thread.start()
        except RuntimeError as error:
            sender.close()
            wakeups.close()
            raise NoHeartbeat(str(error)) from None
        self._wake_sender, self._thread = sender, thread

    def _wake(self) -> None:
        # When closing, the thread may have ended already.
        with suppress(OSError):
            self._wake_sender.send(b".")

    def _run(self, wakeups: socket.socket) -> None:
        with wakeups:
            while not self.is_closed:
                try:
                    self._serve(self._reconnecting.open(), wakeups)
                except (psycopg.Error, JournalError) as error:
                    self._last_error = (
                        error if isinstance(error, psycopg.Error) else psycopg.OperationalError(str(error))
                    )
                    # Reconnect after any error, since a session may stay read-only after its server no longer is.
                    self._reconnecting.drop()
                    _sleep(wakeups, RECONNECT_SECONDS)
        self._reconnecting.close("" if self._has_died else "DELETE FROM owners WHERE name = %s", (self.owner,))

    def _serve(self, connection: Connection, wakeups: socket.socket) -> None:
        connection.is_listening = True
        topics: set[Topic] = set()
        # A new session subscribes to everything at first, which also gives a worker's session its name.
        self.duty.is_on = True
        while not self.is_closed:
            wanted = {topic for topic in self._listeners.copy() if self.duty.is_on or HEARD_AS[topic] != "work"}
            for topic in wanted - topics:
                self._subscribe(connection, topic)
            for topic in topics - wanted:
                connection.execute(f"UNLISTEN {_CHANNELS[topic]}".encode())
            topics, was_on_duty = wanted, self.duty.is_on
            delay = min(self._renew_if_due(connection), self.duty.ask_if_due(connection))
            self._outage.end(is_over=True)
            self._reconnecting.timeout_factor = 1
            for notice in connection.notifies(timeout=0):
                for topic in topics:
                    if notice.channel == _CHANNELS[topic] and (topic != "letters" or notice.payload == self.owner):
                        self._listeners[topic]()
            _sleep(wakeups, delay if self.duty.is_on == was_on_duty else 0, connection)

    def _subscribe(self, connection: Connection, topic: Topic) -> None:
        connection.execute(f"LISTEN {_CHANNELS[topic]}".encode())
        if topic == "work":
            connection.execute("SELECT set_config('application_name', %s, false)", [WORKER_NAME])
        # Notifications may have been missed while nobody was listening.
        self._listeners[topic]()

    def _renew_if_due(self, connection: Connection) -> float:
        """Renew the lease if it is time to, and return the seconds until the next renewal."""
        owner, interval = self.owner, self.lease_seconds / _RENEWALS_A_LEASE
        # This is read before the server reads its own clock, so that the lease expires here first.
        sent_at = uptime()
        if owner is None:
            if sent_at >= self._checked_at + interval:
                # Without this probe, a process that only listens would never learn that its connection had gone silent.
                connection.execute("SELECT 1")
                self._checked_at = sent_at
            return interval
        if (left := self.valid_until(owner) - self.lease_seconds + interval - sent_at) > 0:
            return left
        if owner not in self._valid_until:
            self._delete_dead_owners(connection)
        connection.execute(_RENEW, [owner, timedelta(seconds=self.lease_seconds)])
        with self._changed:
            self._valid_until[owner], self._last_error = sent_at + self.lease_seconds, None
            self._changed.notify_all()
        return max(sent_at + interval - uptime(), 0)

    def _delete_dead_owners(self, connection: Connection) -> None:
        """Delete the rows of owners that died on this machine, which tells every other machine that they are dead."""
        dead = list(filter(self.has_died_here, self.locks.owners()))
        connection.execute(_FORGET, [dead])
        self.locks.forget(dead)


def _sleep(wakeups: socket.socket, seconds: float, connection: Connection | None = None) -> None:
    # select.select would not do, since it refuses descriptors from 1,024 up.
    watched = select.poll()
    watched.register(wakeups, select.POLLIN)
    if connection:
        watched.register(connection, select.POLLIN)
    if any(descriptor == wakeups.fileno() for descriptor, _ in watched.poll(seconds * 1000)):
        wakeups.recv(64)
