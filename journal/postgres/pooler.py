"""Recognising a pooler that shares sessions between clients, with statements that leave nothing in a session."""

import threading
from collections.abc import Mapping
from contextlib import closing
from typing import Any, Final

import psycopg

from jalon.journal.postgres.connection import Connection, dial

# Other clients' traffic can hide the sharing in one round, by chance.
_ROUNDS: Final = 8
_FULL_POOL_SECONDS: Final = 0.4


def shares_sessions(
    connection: Connection, options: Mapping[str, Any], abandoned: threading.Event, *, must_know: bool
) -> bool:
    """Unless `must_know`, a pool with no room for a second connection is taken to give each client its own session."""
    ours = _server_process(connection)
    # A pooler makes up the number that it gives at login.
    if ours == connection.info.backend_pid:
        return False
    # An idle pool gives a lone client the same session every time. Only a second client shows that it is shared.
    try:
        with closing(dial(options, abandoned)) as second:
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
