"""`jalon.Client`: the engine's methods that run no workflow code, for programs that are not async."""

import asyncio
import functools
import os
import threading
import weakref
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from concurrent import futures
from contextlib import aclosing, suppress
from contextvars import Context
from typing import Any, Concatenate, Final, ParamSpec, Self, TypeVar

from jalon.journal.errors import JournalError, NoThread
from jalon.journal.location import Address, Location, locate

# Hooks run before a fork in reverse order, so this one is registered first: it would block ours from disconnecting.
from jalon.journal.sqlite import forks  # noqa: F401
from jalon.journal.threads import start_thread
from jalon.statemachine.core.engine import control
from jalon.statemachine.core.engine.engine import refuse_while_importing
from jalon.statemachine.core.engine.following import Chunk
from jalon.statemachine.core.errors import InvalidInput
from jalon.statemachine.core.views.run import Run
from jalon.statemachine.engine import Engine

P = ParamSpec("P")
T = TypeVar("T")

_CLOSING_SECONDS: Final = 10
_clients: "weakref.WeakSet[Client]" = weakref.WeakSet()
# A forked child must never close its parent's connections, so it keeps them for ever.
_inherited: list["_Session"] = []


class _Session:
    """An open engine, on an event loop and a thread of its own, for the process that opened it."""

    def __init__(self, location: Location) -> None:
        self._pid = os.getpid()
        self._opened: futures.Future[Engine] = futures.Future()
        self._closed = threading.Event()
        self._calls: set[futures.Future[Any]] = set()
        if not start_thread("jalon-client", lambda: self._run(location)):
            raise NoThread
        self._engine = self._opened.result()

    def _run(self, location: Location) -> None:
        async def hold() -> None:
            self._loop, self._closing = asyncio.get_running_loop(), asyncio.Event()
            async with Engine(location) as engine:
                engine._host.journal.read_on_loop()
                self._opened.set_result(engine)
                await self._closing.wait()

        try:
            asyncio.run(hold())
        except BaseException as error:
            if not self._opened.done():
                self._opened.set_exception(error)
        finally:
            self._closed.set()
            for call in self._calls.copy():
                call.cancel()

    def call(self, work: Callable[[Engine], Awaitable[T]]) -> T:
        async def on_loop() -> T:
            return await work(self._engine)

        coroutine = on_loop()
        try:
            # In a new context, or a call made inside a step would be taken for a part of that step.
            future = Context().run(asyncio.run_coroutine_threadsafe, coroutine, self._loop)
        except RuntimeError:
            coroutine.close()
            raise _closed_meanwhile() from None
        self._calls.add(future)
        try:
            if self._closed.is_set():
                future.cancel()
            return future.result()
        except futures.CancelledError:
            raise _closed_meanwhile() from None
        finally:
            # After an interrupt, the loop must not go on waiting for nobody.
            future.cancel()
            self._calls.discard(future)

    def close(self, *, wait: bool = True) -> None:
        if os.getpid() == self._pid:
            with suppress(RuntimeError):
                self._loop.call_soon_threadsafe(self._closing.set)
            self._closed.wait(_CLOSING_SECONDS if wait else 0)


def _closed_meanwhile() -> JournalError:
    return JournalError("The client was closed during this call, which may or may not have been recorded.")


def _blocking(
    method: Callable[Concatenate[Engine, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate["Client", P], T]:
    @functools.wraps(method)
    def call(self: "Client", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self._call(lambda engine: method(engine, *args, **kwargs))

    return call


class Client:
    """Starts, follows and answers runs from synchronous code. Each call blocks until it is done.

    `db` is the same as for `Engine`. A client runs no workflow code. It connects at its first call and again after a
    fork, and threads may share it. Use it in a `with` block, or keep it for the life of the process.
    """

    def __init__(self, db: Address | None = None) -> None:
        self.location = locate(db)
        self._session: _Session | None = None
        self._lock = threading.Lock()
        self._is_closed = False
        self._callers = 0
        _clients.add(self)

    def __enter__(self) -> Self:
        self._is_closed = False
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the connection to the journal, as leaving the `with` block does. Later calls raise `InvalidInput`."""
        with self._lock:
            session, self._session, self._is_closed = self._session, None, True
        if session:
            session.close()

    def _call(self, work: Callable[[Engine], Awaitable[T]]) -> T:
        refuse_while_importing()
        with self._lock:
            if self._is_closed:
                raise InvalidInput("This client has been closed. Use it inside its `with` block, or make another.")
            if self._session is None:
                self._session = _Session(self.location)
                # A client that is dropped without `close` must not leave its threads behind.
                weakref.finalize(self, self._session.close, wait=False).atexit = False
            session = self._session
            self._callers += 1
        try:
            return session.call(work)
        finally:
            with self._lock:
                self._callers -= 1

    def _disconnect_if_idle(self) -> None:
        if self._lock.acquire(blocking=False):
            try:
                if self._session and not self._callers:
                    session, self._session = self._session, None
                    session.close()
            finally:
                self._lock.release()

    start = _blocking(Engine.start)
    result = _blocking(Engine.result)
    signal = _blocking(Engine.signal)
    approve = _blocking(Engine.approve)
    reply = _blocking(Engine.reply)
    resolve = _blocking(Engine.resolve)
    stop = _blocking(Engine.stop)
    inspect = _blocking(Engine.inspect)
    runs = _blocking(Engine.runs)
    requests = _blocking(Engine.requests)
    limiters = _blocking(Engine.limiters)

    def cancel(self, id: str, *, clean_up: bool = True, by: str | None = None) -> Run[Any]:
        """End a run permanently, and return it, as `Engine.cancel` does.

        Its clean-up steps are left to the process that is running it, a serving engine or a worker.
        """
        return self._call(lambda engine: control.cancel(engine._host, id, clean_up=clean_up, runs_code=False, by=by))

    def stream(self, id: str, after: int = 0) -> Iterator[Chunk]:
        """Yield the chunks that a run's steps emit, until the run ends or parks, as `Engine.stream` does."""

        async def next_page(engine: Engine) -> list[Chunk] | None:
            async with aclosing(engine._follower.pages(id, after)) as pages:
                return await anext(pages, None)

        while page := self._call(next_page):
            after = page[-1]["offset"]
            yield from page


def _disconnect_before_fork() -> None:
    """A child that inherits an open SQLite connection can use the journal only while the parent keeps it open."""
    for client in list(_clients):
        client._disconnect_if_idle()


def _forget_in_child() -> None:
    for client in _clients:
        _inherited.extend(filter(None, [client._session]))
        client._session, client._lock, client._callers = None, threading.Lock(), 0


os.register_at_fork(before=_disconnect_before_fork, after_in_child=_forget_in_child)
