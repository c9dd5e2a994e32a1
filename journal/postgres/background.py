"""Connecting on another thread, since nothing can interrupt the driver while it connects."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


def in_background(call: Callable[[], T]) -> Future[T]:
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)

    try:
        # A daemon, so that the process can end while a proxy keeps it waiting.
        threading.Thread(target=run, name="jalon-connect", daemon=True).start()
    except RuntimeError:
        # A wait that can't be cut short costs less than the outcomes that an owner would lose.
        run()
    return future
