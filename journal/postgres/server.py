"""Connecting to the server, and putting its errors in the user's terms."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Final

import msgspec
import psycopg
from psycopg.conninfo import conninfo_to_dict

from jalon.journal.database import damaged
from jalon.journal.errors import InvalidJournal, JournalError, Unreachable
from jalon.journal.location import Location

Connection = psycopg.Connection[Any]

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
    "fallback_application_name": "jalon",
}
# Every query follows an index, and a plan made while a table was nearly empty must not outlive that.
_SESSION: Final = """
    SET search_path = jalon; SET enable_seqscan = off; SET jit = off; SET tcp_user_timeout = {lease_ms};
    SET default_transaction_isolation = 'read committed';
    SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') = 'off'
"""
# A lost connection, a shutdown, a deadlock or a lock's time-out, and a transaction that was idle for too long.
_PASSING: Final = ("08", "57P", "40", "55P03", "25P03", "53300")
_DAMAGE: Final = ("42P01", "42703", "XX001", "XX002")


def lease_seconds() -> float:
    text, (least, most) = os.environ.get(LEASE_VARIABLE) or str(_LEASE_SECONDS), _LEASE_RANGE
    if not (text.replace(".", "", 1).isdecimal() and least <= float(text) <= most):
        raise InvalidJournal(f"{LEASE_VARIABLE} is a number from {least} to {most:,}, not {text!r}.")
    return float(text)


def connect(location: Location, lease_seconds: float) -> Connection:
    try:
        given = conninfo_to_dict(location.url)
    except psycopg.ProgrammingError as error:
        raise InvalidJournal(f"{location} is not a valid URL: {_words(location, error)}.") from None
    options: dict[str, Any] = _DEFAULTS | given | {"client_encoding": "UTF8"}
    connection = psycopg.connect(autocommit=True, **options)
    try:
        connection.execute(_SESSION.format(lease_ms=round(lease_seconds * 1000)).encode())
    except BaseException:
        connection.close()
        raise
    return connection


@contextmanager
def explaining_errors(location: Location) -> Iterator[None]:
    try:
        yield
    except psycopg.Error as error:
        state, words = error.sqlstate or "", _words(location, error)
        if state.startswith(_PASSING) or (not state and isinstance(error, psycopg.OperationalError)):
            raise Unreachable(
                f"Can't reach the journal {location}: {words}. Check the URL, and that the server is running."
            ) from None
        if state in _DAMAGE:
            raise damaged(location, words) from None
        raise JournalError(
            f"Can't use the journal {location}: {words}. Nothing recorded is lost. "
            "Check that the server's disk has space and that this user may write the schema `jalon`, then try again."
        ) from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise damaged(location, f"an entry can't be read ({error})") from None


def refused(location: Location, error: psycopg.Error) -> JournalError:
    return JournalError(
        f"Can't connect to the journal {location}: {_words(location, error)}. "
        "Check the URL's user, password and database."
    )


def _words(location: Location, error: psycopg.Error) -> str:
    # Only the client library's own messages can quote the URL.
    return " ".join((error.diag.message_primary or location.redact(str(error))).split()).rstrip(".")
