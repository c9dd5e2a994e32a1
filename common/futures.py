"""Awaiting a future that others await too."""

import asyncio
import functools
from typing import TypeVar

T = TypeVar("T")


def shield(future: "asyncio.Future[T]") -> "asyncio.Future[T]":
    """Return a future that ends as `future` does, and whose cancellation leaves that one running.

    From Python 3.14, `asyncio.shield` logs an error that comes after a cancellation, even if another waiter handles it.
    """
    if future.done():
        return future
    follower: asyncio.Future[T] = future.get_loop().create_future()
    future.add_done_callback(functools.partial(_pass_on, follower))
    return follower


def _pass_on(follower: "asyncio.Future[T]", future: "asyncio.Future[T]") -> None:
    error = None if future.cancelled() else future.exception()
    if follower.done():
        return
    if future.cancelled():
        follower.cancel()
    elif error is not None:
        follower.set_exception(error)
    else:
        follower.set_result(future.result())
