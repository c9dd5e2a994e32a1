"""Finding a connection's session from another connection, to see what it does or to end it.

A session is known by an advisory lock that it holds, and not by its process: a pooler gives that to the next client,
but frees its locks first.
"""

import secrets
from contextlib import suppress
from typing import Final, Literal

import psycopg

from jalon.journal.postgres.connection import Connection

# `blocked`: it waits for a lock, or for a standby to confirm its commit. `idle`: it waits for us, or is gone.
Activity = Literal["working", "blocked", "idle", "unknown"]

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
    """Behind a silent proxy it would keep its locks for a lease, and its snapshot and its slot for good."""
    with suppress(psycopg.errors.InsufficientPrivilege):
        asker.execute(f"SELECT pg_terminate_backend(pid) FROM ({_HOLDER}) AS holder", [session_key])
