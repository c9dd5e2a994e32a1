"""One connection to the server, replaced whenever it is lost or goes silent."""

import functools
import threading
import time
from collections.abc import Mapping
from concurrent import futures
from concurrent.futures import Future
from contextlib import closing, suppress
from typing import Any, Final

import psycopg

from jalon.journal.postgres.background import in_background
from jalon.journal.postgres.connection import Connection, Watch, dial
from jalon.journal.postgres.errors import Dropped
from jalon.journal.postgres.outage import TICK_SECONDS, Outage
from jalon.journal.postgres.server import Server
from jalon.journal.postgres.sessions import Activity, activity_of

# After this long with no answer, the server is asked on a new connection what our session is doing.
QUIET_SECONDS = 1.0
# How many times as long a connection is kept while that can't be found out.
_UNKNOWN_FACTOR: Final = 10
_LONGEST_GAP_FACTOR: Final = 4
_LEEWAY_GROWTH: Final = 2
_FAREWELL_SECONDS: Final = 0.5
_NO_ANSWER: Final = "its server doesn't answer"
_BLOCKED: Final = "another transaction holds a lock, or a standby has yet to confirm a commit"


class Link:
    def __init__(self, server: Server, outage: Outage, quiet_seconds: float | None = None) -> None:
        self._server = server
        self._outage = outage
        self._quiet_seconds = quiet_seconds or QUIET_SECONDS
        self._connection: Connection | None = None
        self.opened_at = 0.0
        # What the time limits are multiplied by, until the present work has ended.
        self.leeway = 1

    @property
    def connection(self) -> Connection:
        """As it is, which may be broken."""
        assert self._connection
        return self._connection

    def open(self) -> Connection:
        """The connection, or a new one if it is broken."""
        if self._connection is None or self._connection.broken:
            self._connection = self._connect(self._connection.session_key if self._connection else 0)
            self._connection.watch = self._watch
            self.opened_at = time.monotonic()
        return self._connection

    def drop(self) -> None:
        if self._connection:
            self._connection.drop()

    def allow_more_time(self) -> None:
        """Each time that work is taken for silence, so that work that is only slow succeeds in the end."""
        self.leeway *= _LEEWAY_GROWTH

    def close(self, farewell: str = "", values: tuple[Any, ...] = ()) -> None:
        """`farewell` is a statement that tidies up, and is not worth a wait."""
        if connection := self._connection:
            connection.limit_waits(_FAREWELL_SECONDS)
            with closing(connection), suppress(psycopg.Error):
                if farewell:
                    connection.execute(farewell, values)

    def _connect(self, lost_session_key: int) -> Connection:
        """A slow attempt gets others beside it, and is not ended: it may be working through a URL's hosts."""
        abandoned, began = threading.Event(), time.monotonic()
        connect = functools.partial(self._server.connect, abandoned, lost_session_key)
        attempts, next_after, winner = [in_background(connect)], self._quiet_seconds, None
        try:
            with self._outage.waiting(_NO_ANSWER) as tick:
                while True:
                    pending = [attempt for attempt in attempts if not attempt.done()]
                    if winner := _decisive(attempts):
                        return winner.result()
                    tick()
                    if time.monotonic() - began > next_after:
                        attempts.append(in_background(connect))
                        next_after *= 2
                    else:
                        futures.wait(pending, TICK_SECONDS, futures.FIRST_COMPLETED)
        finally:
            abandoned.set()
            for attempt in attempts:
                if attempt is not winner:
                    attempt.add_done_callback(_close_unwanted)

    def _watch(self, connection: Connection) -> Watch:
        """A statement may take any time for as long as the server says that it is at work on it."""
        allowed = self._quiet_seconds * self.leeway
        began = vouched_at = time.monotonic() - TICK_SECONDS
        ask_at, abandoned = began + allowed, threading.Event()
        questions: list[Future[Activity]] = []
        activity: Activity = "unknown"
        try:
            while True:
                now = time.monotonic()
                for question in [question for question in questions if question.done()]:
                    questions.remove(question)
                    if (answer := question.result()) != "unknown":
                        activity, vouched_at = answer, now
                # When the server can't be asked, the time doesn't count as lost: the statement may be a long one.
                if activity == "idle" or now - vouched_at > allowed * _UNKNOWN_FACTOR:
                    self._outage.lost_seconds += now - began if activity == "idle" else 0
                    self.allow_more_time()
                    raise Dropped(f"the connection went silent for {now - began:.0f} s")
                if activity == "working" and now - vouched_at < allowed * (_LONGEST_GAP_FACTOR + 1):
                    self._outage.note_progress()
                else:
                    self._outage.check(_BLOCKED if activity == "blocked" else _NO_ANSWER, now - began)
                if now >= ask_at:
                    options = self._server.options_to_reach(connection)
                    questions.append(in_background(functools.partial(_ask, options, connection.session_key, abandoned)))
                    ask_at = now + min(now - began, allowed * _LONGEST_GAP_FACTOR)
                yield
        except GeneratorExit:
            self._outage.note_progress()
            raise
        finally:
            abandoned.set()


def _ask(options: Mapping[str, Any], session_key: int, abandoned: threading.Event) -> Activity:
    try:
        with closing(dial(options, abandoned)) as asker:
            return activity_of(session_key, asker)
    except psycopg.Error:
        return "unknown"


def _decisive(attempts: list[Future[Connection]]) -> Future[Connection] | None:
    """Any that has succeeded, or the first if it has failed. A later one may fail only for being one too many."""
    ended = [attempt for attempt in attempts if attempt.done()]
    connected = (attempt for attempt in ended if not attempt.exception())
    return next(connected, attempts[0] if attempts[0] in ended else None)


def _close_unwanted(attempt: Future[Connection]) -> None:
    if not attempt.exception():
        attempt.result().close()
