"""The service's workloads on Jalon, with its default settings."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import service_harness as harness

import jalon


@jalon.step
async def stamp() -> float:
    return harness.now()


@jalon.workflow
async def one_step() -> float:
    return await stamp()


@jalon.workflow
async def signalled() -> float:
    await jalon.signal("go")
    return await stamp()


def serve(db: str) -> None:
    async def main() -> None:
        async with jalon.Engine(db, serve=[one_step, signalled]):
            await asyncio.to_thread(harness.wait_for_the_end)

    asyncio.run(main())


class Client:
    def __init__(self, db: str) -> None:
        self._db, self._client = db, jalon.Client(db)
        self.signal, self.result = self._client.signal, self._client.result

    def start(self, workflow: str, id: str) -> None:
        self._client.start(workflow, id=id)

    @asynccontextmanager
    async def for_tasks(self) -> AsyncIterator[tuple[harness.Call, harness.Call]]:
        async with jalon.Engine(self._db) as engine:
            yield engine.start, engine.result


if __name__ == "__main__":
    harness.main(serve, Client)
