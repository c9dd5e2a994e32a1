"""The server's errors, put in the user's terms with advice that fits the cause."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Final

import msgspec
import psycopg

from jalon.journal.backend import damaged
from jalon.journal.errors import InvalidJournal, JournalError, Unreachable
from jalon.journal.location import Location


class Dropped(psycopg.OperationalError):
    """This process has stopped waiting for a connection.

    It derives from the driver's errors, since a job that raises a JalonError doesn't roll back its transaction.
    """


class NoHeartbeat(psycopg.Error):
    """The heartbeat's thread can't be started. Like Dropped, it is a driver's error so that it causes a rollback."""


class PassingError(Unreachable):
    """A transient error, which is worth retrying. `cause` is the message without its advice."""

    def __init__(self, message: str, cause: str = "", sqlstate: str = "") -> None:
        super().__init__(message)
        self.cause = cause
        self.sqlstate = sqlstate


READ_ONLY: Final = "25006"
IDLE_TOO_LONG: Final = "25P03"
_DAMAGE: Final = ("42P01", "42703", "XX001", "XX002")
_CHECK_THE_SERVER: Final = "Check the URL, and that the server is running."
_CHECK_THE_PROXY: Final = "Check the network, and any proxy or pooler on the way to the server."
_FREE_CONNECTIONS: Final = "Close other clients, or allow more connections on the server and on any pooler."
_FIND_THE_LOCK: Final = "Look in pg_stat_activity for the transaction that holds its locks."
# The advice for transient errors, by the prefix of their SQLSTATE.
_TRANSIENT: Final = {
    "08": _CHECK_THE_SERVER,
    "57P": _CHECK_THE_SERVER,
    "53300": _FREE_CONNECTIONS,
    "40": _FIND_THE_LOCK,
    "55P03": _FIND_THE_LOCK,
    IDLE_TOO_LONG: "This process paused in a transaction for longer than its lease. Raise JALON_LEASE_SECONDS.",
}
_PERMANENT: Final = {
    "53100": "Check that the server's disk has space",
    "53200": "Check that the server has memory to spare",
    "42501": "Check that this user may create, read and write the schema `jalon`",
    "57014": "Unless someone cancelled the statement, raise this user's statement_timeout",
}
# A failure to connect has no SQLSTATE, so it is recognised by its message.
_IS_FULL: Final = re.compile(r"too many (clients|connections)|connection slots|no more connections")
_IS_NOT_WRITABLE: Final = re.compile(r"session is read-only|server is in hot standby mode")
_REFUSAL: Final = re.compile(
    r"authentication failed|no password supplied|does not exist|no such (database|user)|pg_hba|permission denied"
)


@contextmanager
def explaining_errors(location: Location) -> Iterator[None]:
    try:
        yield
    except psycopg.Error as error:
        raise _explain(location, error) from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise damaged(location, f"an entry can't be read ({error})") from None


def _explain(location: Location, error: psycopg.Error) -> JournalError:
    state, words = error.sqlstate or "", message_of(location, error)
    if isinstance(error, NoHeartbeat):
        return JournalError(
            f"Can't use the journal {location}: this process can't start the thread that keeps in touch with the "
            f"server ({words}). Nothing was changed. Use fewer threads, or raise the limit on them or on memory."
        )
    if state == READ_ONLY or (not state and _IS_NOT_WRITABLE.search(words)):
        return read_only(location, words)
    if state in _DAMAGE:
        return damaged(location, words)
    if not state and isinstance(error, psycopg.OperationalError):
        advice = _FREE_CONNECTIONS if _IS_FULL.search(words) else _CHECK_THE_SERVER
        advice = _CHECK_THE_PROXY if isinstance(error, Dropped) else advice
    else:
        advice = next((advice for start, advice in _TRANSIENT.items() if state.startswith(start)), "")
    if advice:
        return PassingError(f"Can't reach the journal {location}: {words}. {advice}", words, state)
    advice = _PERMANENT.get(state, "Look for the cause in the server's log")
    return JournalError(
        f"Can't use the journal {location}: {words}. Nothing recorded is lost. {advice}, then try again."
    )


def read_only(location: Location, words: str) -> PassingError:
    return PassingError(
        f"The server of the journal {location} is read-only: {words}. "
        "Unless a failover is under way, name the primary in the URL, or switch default_transaction_read_only off.",
        f"its server is read-only ({words})",
        READ_ONLY,
    )


def refusal(location: Location, error: psycopg.Error) -> JournalError | None:
    """Explain a failure to connect that retrying won't cure, or return None for any other."""
    if not _REFUSAL.search(str(error)):
        return None
    return JournalError(
        f"Can't connect to the journal {location}: {message_of(location, error)}. "
        "Check the URL's user, password and database."
    )


def pooled(location: Location) -> InvalidJournal:
    return InvalidJournal(
        f"The journal {location} is reached through a pooler in transaction mode (or statement mode), which shares a "
        "session between clients. Jalon needs its own, for its settings and for LISTEN. Connect to the server "
        "directly, or use session mode (in PgBouncer, pool_mode = session)."
    )


def message_of(location: Location, error: psycopg.Error) -> str:
    # Only the client library's own messages can quote the URL.
    return " ".join((error.diag.message_primary or location.redact(str(error))).split()).rstrip(".")
