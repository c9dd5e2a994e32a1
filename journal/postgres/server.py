"""Connecting to the server, and setting a session up."""

import os
import threading
from collections.abc import Mapping
from typing import Any, Final

import psycopg
from psycopg.conninfo import conninfo_attempts, conninfo_to_dict

from jalon.journal.errors import InvalidJournal
from jalon.journal.location import Location
from jalon.journal.postgres.connection import Connection, open_connection
from jalon.journal.postgres.errors import message_of, pooled
from jalon.journal.postgres.sessions import end_session, new_session_key, shares_sessions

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
