"""Keeping one connection to the server open, by replacing it whenever it is lost or goes silent."""

import functools
import threading
import time
from collections.abc import Callable, Mapping
from concurrent import futures
from concurrent.futures import Future
from contextlib import closing, suppress
from typing import Any, Final, TypeVar

import psycopg

from jalon.journal.postgres.connection import Connection, Watch, open_connection
from jalon.journal.postgres.errors import Dropped
from jalon.journal.postgres.outage import TICK_SECONDS, Outage
from jalon.journal.postgres.server import Activity, Server, activity_of
from jalon.journal.threads import fulfil, start_thread

T = TypeVar("T")

# After this long with no answer, a new connection asks the server what our session is doing.
QUIET_SECONDS = 1.0
# While the server can't be asked, a silent connection is kept for this many times as long.
_UNKNOWN_FACTOR: Final = 10
_LONGEST_GAP_FACTOR: Final = 4
_TIMEOUT_GROWTH: Final = 2
_CLEANUP_SECONDS: Final = 0.5
_NO_ANSWER: Final = "its server doesn't answer"
_BLOCKED: Final = "another transaction holds a lock, or a standby has yet to confirm a commit"


class ReconnectingConnection:
    def __init__(self, server: Server, outage: Outage, quiet_seconds: float | None = None) -> None:
        self._server = server
        self._outage = outage
        self._quiet_seconds = quiet_seconds or QUIET_SECONDS
        self._connection: Connection | None = None
        self.opened_at = 0.0
        # Time limits are multiplied by this, until the current piece of work has ended.
        self.timeout_factor = 1

    @property
    def connection(self) -> Connection:
        """The current connection, even if it is broken."""
        assert self._connection
        return self._connection

    def open(self) -> Connection:
        """Return the connection, after replacing it if it is broken."""
        if self._connection is None or self._connection.broken:
            self._connection = self._connect(self._connection.session_key if self._connection else 0)
            self._connection.watch = self._watch
            self.opened_at = time.monotonic()
        return self._connection

    def drop(self) -> None:
        if self._connection:
            self._connection.drop()

    def allow_more_time(self) -> None:
        """Raise the time limits after a time-out, so that work which is merely slow succeeds in the end."""
        self.timeout_factor *= _TIMEOUT_GROWTH

    def close(self, cleanup: str = "", values: tuple[Any, ...] = ()) -> None:
        """Close the connection, after running the statement `cleanup` if the server answers promptly."""
        if connection := self._connection:
            connection.limit_waits(_CLEANUP_SECONDS)
            with closing(connection), suppress(psycopg.Error):
                if cleanup:
                    connection.execute(cleanup, values)

    def _connect(self, lost_session_key: int) -> Connection:
        """Race new attempts against a slow one, which is left running since it may be trying a URL's other hosts."""
        abandoned, began = threading.Event(), time.monotonic()
        connect = functools.partial(self._server.connect, abandoned, lost_session_key)
        attempts, next_after, winner = [_in_background(connect)], self._quiet_seconds, None
        try:
            with self._outage.waiting(_NO_ANSWER) as tick:
                while True:
                    pending = [attempt for attempt in attempts if not attempt.done()]
                    if winner := _decisive(attempts):
                        return winner.result()
                    tick()
                    if time.monotonic() - began > next_after:
                        attempts.append(_in_background(connect))
                        next_after *= 2
                    else:
                        futures.wait(pending, TICK_SECONDS, futures.FIRST_COMPLETED)
        finally:
            abandoned.set()
            for attempt in attempts:
                if attempt is not winner:
                    attempt.add_done_callback(_close_unwanted)

    def _watch(self, connection: Connection) -> Watch:
        """Let a statement take any time, for as long as the server confirms that it is working on it."""
        allowed = self._quiet_seconds * self.timeout_factor
        began = confirmed_at = time.monotonic() - TICK_SECONDS
        ask_at, abandoned = began + allowed, threading.Event()
        questions: list[Future[Activity]] = []
        activity: Activity = "unknown"
        try:
            while True:
                now = time.monotonic()
                for question in [question for question in questions if question.done()]:
                    questions.remove(question)
                    if (answer := question.result()) != "unknown":
                        activity, confirmed_at = answer, now
                # If the server can't be asked, the time doesn't count toward the outage: the statement may be slow.
                if activity == "idle" or now - confirmed_at > allowed * _UNKNOWN_FACTOR:
                    self._outage.lost_seconds += now - began if activity == "idle" else 0
                    self.allow_more_time()
                    raise Dropped(f"the connection went silent for {now - began:.0f} s")
                if activity == "working" and now - confirmed_at < allowed * (_LONGEST_GAP_FACTOR + 1):
                    self._outage.note_progress()
                else:
                    self._outage.check(_BLOCKED if activity == "blocked" else _NO_ANSWER, now - began)
                if now >= ask_at:
                    options = self._server.options_to_reach(connection)
                    questions.append(
                        _in_background(functools.partial(_ask, options, connection.session_key, abandoned))
                    )
                    ask_at = now + min(now - began, allowed * _LONGEST_GAP_FACTOR)
                yield
        except GeneratorExit:
            self._outage.note_progress()
            raise
        finally:
            abandoned.set()


def _in_background(call: Callable[[], T]) -> Future[T]:
    """Connect on another thread, since nothing can interrupt the driver while it connects."""
    future: Future[T] = Future()
    if not start_thread("jalon-connect", lambda: fulfil(future, call)):
        # With no thread to spare, block: that costs less than the step results that an owner would otherwise lose.
        fulfil(future, call)
    return future


def _ask(options: Mapping[str, Any], session_key: int, abandoned: threading.Event) -> Activity:
    try:
        with closing(open_connection(options, abandoned)) as asker:
            return activity_of(session_key, asker)
    except psycopg.Error:
        return "unknown"


def _decisive(attempts: list[Future[Connection]]) -> Future[Connection] | None:
    """Return an attempt that succeeded, or the first if it failed. Later ones may only have hit a connection limit."""
    ended = [attempt for attempt in attempts if attempt.done()]
    connected = (attempt for attempt in ended if not attempt.exception())
    return next(connected, attempts[0] if attempts[0] in ended else None)


def _close_unwanted(attempt: Future[Connection]) -> None:
    if not attempt.exception():
        attempt.result().close()
