"""Connecting to the server, and setting a session up."""

import os
import threading
from collections.abc import Mapping
from typing import Any, Final

import psycopg
from psycopg.conninfo import conninfo_attempts, conninfo_to_dict

from jalon.journal.errors import InvalidJournal
from jalon.journal.location import Location
from jalon.journal.postgres.connection import Connection, dial
from jalon.journal.postgres.errors import pooled, words_of
from jalon.journal.postgres.pooler import shares_sessions
from jalon.journal.postgres.sessions import end_session, new_session_key

LEASE_VARIABLE: Final = "JALON_LEASE_SECONDS"
_LEASE_SECONDS: Final = 10
_LEASE_RANGE: Final = (1, 3600)
# Unless the URL says otherwise. Without them, a server that vanishes is waited for during hours.
_DEFAULTS: Final = {
    "connect_timeout": 10,
    "keepalives_idle": 5,
    "keepalives_interval": 2,
    "keepalives_count": 5,
    "tcp_user_timeout": 15_000,
}
# Brief, since a command that only reads waits for this too.
_ONLY_IF_WRITABLE: Final = {"target_session_attrs": "read-write", "connect_timeout": 2}
# Every query follows an index, and a plan made while a table was nearly empty must not outlive that.
# The name is not given at login, since PgBouncer would leave it in a shared session for its next client.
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
    """One for all of a journal's connections in a process."""

    def __init__(self, location: Location) -> None:
        self.location = location
        self.lease_seconds = lease_seconds()
        # From then on a standby, which may lag, is not read from.
        self.was_written_to = False
        self._was_reached = False
        try:
            given = conninfo_to_dict(location.url)
        except psycopg.ProgrammingError as error:
            raise InvalidJournal(f"{location} is not a valid URL: {words_of(location, error)}.") from None
        self._options: dict[str, Any] = _DEFAULTS | given | {"client_encoding": "UTF8"}

    def connect(self, abandoned: threading.Event, lost_session_key: int) -> Connection:
        """Blocks for up to `connect_timeout` at each stage. It ends the session that this one replaces, if any."""
        connection = self._dial_writable(abandoned)
        try:
            # Each time, since a pooler may come back from a restart in another mode.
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

    def _dial_writable(self, abandoned: threading.Event) -> Connection:
        """Of a URL's several hosts libpq takes the first that answers, which after a failover may be the standby."""
        first = dial(self._options, abandoned)
        says = first.info.parameter_status
        is_read_only = "on" in (says("in_hot_standby"), says("default_transaction_read_only"))
        # PostgreSQL 13 doesn't say.
        if (not is_read_only and says("in_hot_standby")) or "target_session_attrs" in self._options:
            return first
        try:
            if len(conninfo_attempts(self._options)) == 1:
                return first
            writable = dial(self._options | _ONLY_IF_WRITABLE, abandoned)
        except psycopg.OperationalError:
            return first
        first.close()
        writable.watch = first.watch
        return writable

    def options_to_reach(self, connection: Connection) -> Mapping[str, Any]:
        """The one host of the URL that this connection went to."""
        info = connection.info
        return self._options | {"host": info.host, "hostaddr": info.hostaddr, "port": info.port}
