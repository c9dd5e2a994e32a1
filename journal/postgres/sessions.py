"""Server sessions: seeing what one is doing, ending it, and detecting a pooler that shares them.

A session is identified by an advisory lock that it holds, and not by its process id. A pooler gives the process to its
next client, but releases its locks first.
"""

import secrets
import threading
from collections.abc import Mapping
from contextlib import closing, suppress
from typing import Any, Final, Literal

import psycopg

from jalon.journal.postgres.connection import Connection, open_connection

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
