"""Clients and connections that a front end keeps for as long as an engine, or one execution of a run."""

import asyncio
from collections.abc import Callable, Hashable
from typing import Any, Protocol, TypeVar, cast


class Closeable(Protocol):
    async def aclose(self) -> None: ...


C = TypeVar("C", bound=Closeable)


class ResourceCache:
    def __init__(self) -> None:
        self._made: dict[Hashable, Any] = {}

    def get(self, key: Hashable, make: Callable[[], C]) -> C:
        if key not in self._made:
            self._made[key] = make()
        return cast(C, self._made[key])

    async def aclose(self) -> None:
        made, self._made = self._made, {}
        if made:
            # One that fails to close must neither keep the others open nor change how the run ended.
            await asyncio.gather(*(thing.aclose() for thing in made.values()), return_exceptions=True)
