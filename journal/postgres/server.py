"""Connects to the server and sets a session up. It can also see what a session is doing, and end one.

A session is identified by an advisory lock that it holds, and not by its process id. A pooler gives the process to its
next client, but releases its locks first.
"""

import os
import secrets
import threading
from collections.abc import Mapping
from contextlib import closing, suppress
from typing import Any, Final, Literal

import psycopg
from psycopg.conninfo import conninfo_attempts, conninfo_to_dict

from jalon.journal.errors import InvalidJournal
from jalon.journal.location import Location
from jalon.journal.postgres.connection import Connection, open_connection
from jalon.journal.postgres.errors import message_of, pooled

LEASE_VARIABLE: Final = "JALON_LEASE_SECONDS"
_LEASE_SECONDS: Final = 10
_LEASE_RANGE: Final = (1, 3600)
# The URL may override these. Without them, a client would wait for hours for a server that has vanished.
_DEFAULTS: Final = {
    "connect_timeout": 10,
    "keepalives_idle": 5,
    "keepalives_interval": 2,
    "keepalives_count": 5,
    "tcp_user_timeout": 15_000,
}
# The time-out is short, since a command that only reads waits for this attempt too.
_ONLY_IF_WRITABLE: Final = {"target_session_attrs": "read-write", "connect_timeout": 2}
# Sequential scans are off: every query has an index, and a plan made for a nearly empty table must not persist. The
# application's name is set after login, or PgBouncer would leave it in a shared session for its next client.
_SESSION: Final = """
    SELECT pg_is_in_recovery(), pg_advisory_lock({session_key});
    SET search_path = jalon; SET enable_seqscan = off; SET jit = off; SET tcp_user_timeout = {lease_ms};
    SET default_transaction_isolation = 'read committed';
    SELECT set_config('application_name', 'jalon', false) WHERE current_setting('application_name') = '';
    SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') = 'off'
"""
# A `blocked` session waits for a lock, or for a standby to confirm its commit. An `idle` one waits for us, or is gone.
Activity = Literal["working", "blocked", "idle", "unknown"]

# Other clients' traffic can hide the sharing by chance, so the test is repeated.
_ROUNDS: Final = 8
_FULL_POOL_SECONDS: Final = 0.4
_HOLDER: Final = """
    SELECT pid FROM pg_locks
    WHERE locktype = 'advisory' AND objsubid = 1 AND (classid::bigint << 32 | objid::bigint) = %s
"""
_ACTIVITY: Final = f"SELECT state, wait_event_type, wait_event FROM pg_stat_activity WHERE pid IN ({_HOLDER})"


def lease_seconds() -> float:
    text, (least, most) = os.environ.get(LEASE_VARIABLE) or str(_LEASE_SECONDS), _LEASE_RANGE
    if not (text.replace(".", "", 1).isdecimal() and least <= float(text) <= most):
        raise InvalidJournal(f"{LEASE_VARIABLE} is a number from {least} to {most:,}, not {text!r}.")
    return float(text)


class Server:
    """Opens connections to a journal's server. All of that journal's connections in a process share one."""

    def __init__(self, location: Location) -> None:
        self.location = location
        self.lease_seconds = lease_seconds()
        # Once this process has written, it no longer reads from a standby, which may lag.
        self.was_written_to = False
        self._was_reached = False
        try:
            given = conninfo_to_dict(location.url)
        except psycopg.ProgrammingError as error:
            raise InvalidJournal(f"{location} is not a valid URL: {message_of(location, error)}.") from None
        self._options: dict[str, Any] = _DEFAULTS | given | {"client_encoding": "UTF8"}

    def connect(self, abandoned: threading.Event, lost_session_key: int) -> Connection:
        """Open a session and end the lost one that it replaces. Each stage may block for `connect_timeout`."""
        connection = self._open_writable(abandoned)
        try:
            # This is checked each time, since a pooler may come back from a restart in another mode.
            if shares_sessions(connection, self._options, abandoned, must_know=not self._was_reached):
                raise pooled(self.location)
            if lost_session_key:
                end_session(lost_session_key, connection)
            connection.session_key = new_session_key()
            setup = _SESSION.format(session_key=connection.session_key, lease_ms=round(self.lease_seconds * 1000))
            [(connection.is_standby, _)] = connection.execute(setup.encode()).fetchall()
        except BaseException:
            connection.close()
            raise
        self._was_reached = True
        return connection

    def _open_writable(self, abandoned: threading.Event) -> Connection:
        """Prefer a writable host. libpq takes the first that answers, which after a failover may be the standby."""
        first = open_connection(self._options, abandoned)
        setting = first.info.parameter_status
        is_read_only = "on" in (setting("in_hot_standby"), setting("default_transaction_read_only"))
        # PostgreSQL 13 doesn't report these settings, so it is treated as possibly read-only.
        if (not is_read_only and setting("in_hot_standby")) or "target_session_attrs" in self._options:
            return first
        try:
            if len(conninfo_attempts(self._options)) == 1:
                return first
            writable = open_connection(self._options | _ONLY_IF_WRITABLE, abandoned)
        except psycopg.OperationalError:
            return first
        first.close()
        writable.watch = first.watch
        return writable

    def options_to_reach(self, connection: Connection) -> Mapping[str, Any]:
        """Return options that name only the host that this connection went to, of those in the URL."""
        info = connection.info
        return self._options | {"host": info.host, "hostaddr": info.hostaddr, "port": info.port}


def new_session_key() -> int:
    return secrets.randbits(63)


def activity_of(session_key: int, asker: Connection) -> Activity:
    found = asker.execute(_ACTIVITY, [session_key]).fetchone()
    if not found:
        return "idle"
    state, kind, event = found
    if state in (None, "disabled"):
        return "unknown"
    if kind == "Client":
        return "idle"
    return "blocked" if kind == "Lock" or event == "SyncRep" else "working"


def end_session(session_key: int, asker: Connection) -> None:
    """End a lost session. Behind a silent proxy it would keep its locks for a lease, its snapshot and slot for ever."""
    with suppress(psycopg.errors.InsufficientPrivilege):
        asker.execute(f"SELECT pg_terminate_backend(pid) FROM ({_HOLDER}) AS holder", [session_key])


def shares_sessions(
    connection: Connection, options: Mapping[str, Any], abandoned: threading.Event, *, must_know: bool
) -> bool:
    """Detect a pooler that shares sessions between clients, using statements that leave nothing in a session.

    Unless `must_know`, a pool with no room for a second connection is assumed not to share them.
    """
    ours = _server_process(connection)
    # A pooler invents the process id that it reports at login, so a match means a direct connection.
    if ours == connection.info.backend_pid:
        return False
    # An idle pool gives a lone client the same session every time. Only a second client shows that it is shared.
    try:
        with closing(open_connection(options, abandoned)) as second:
            if not must_know:
                second.limit_waits(_FULL_POOL_SECONDS, abandoned)
            for _ in range(_ROUNDS):
                if _server_process(connection) != ours or _server_process(second) == ours:
                    return True
    except psycopg.OperationalError:
        if must_know:
            raise
    return _server_process(connection) != ours


def _server_process(connection: Connection) -> int:
    # A prepared statement would stay in the session.
    [(pid,)] = connection.execute("SELECT pg_backend_pid()", prepare=False).fetchall()
    return int(pid)
