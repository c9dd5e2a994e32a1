"""Connecting on another thread, since nothing can interrupt the driver while it connects."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from jalon.journal.threads import fulfil, start_thread

T = TypeVar("T")


def in_background(call: Callable[[], T]) -> Future[T]:
    future: Future[T] = Future()
    if not start_thread("jalon-connect", lambda: fulfil(future, call)):
        # A wait that can't be cut short costs less than the outcomes that an owner would lose.
        fulfil(future, call)
    return future
