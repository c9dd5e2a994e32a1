"""The workloads on DBOS, on PostgreSQL or with its SQLite system database switched to WAL."""

import asyncio
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import harness
from dbos import DBOS, SetWorkflowID

moments: dict[str, float] = {}


@DBOS.step()
def work(number: int) -> Any:
    return harness.result(number)


@DBOS.step()
async def work_on_loop(number: int) -> Any:
    return harness.result(number)


@DBOS.step()
def turn(history: list[Any]) -> Any:
    return harness.message(len(history))


@DBOS.workflow()
def chain(size: int) -> int:
    return len([work(number) for number in range(size)])


@DBOS.workflow()
async def chain_on_loop(size: int) -> int:
    return len([await work_on_loop(number) for number in range(size)])


@DBOS.workflow()
async def fan(size: int) -> int:
    # In waves, since DBOS numbers steps in the order in which they start.
    waves = (range(first, min(first + harness.CONCURRENCY, size)) for first in range(0, size, harness.CONCURRENCY))
    return sum([len(await asyncio.gather(*map(work_on_loop, wave))) for wave in waves])


@DBOS.workflow()
def interrupted(size: int) -> None:
    moments["entered"] = harness.now()
    for number in range(size):
        work(number)
    if "dies" in moments:
        os._exit(0)
    work(size)
    moments["done"] = harness.now()


@DBOS.workflow()
def talk(turns: int) -> int:
    history: list[Any] = []
    for _ in range(turns):
        history.append(turn(history))
    return len(history)


@contextmanager
def launched(db: Path | str) -> Iterator[None]:
    url = db if isinstance(db, str) else f"sqlite:///{harness.with_wal(db)}"
    config = {"name": "bench", "system_database_url": url, "application_version": "1", "log_level": "ERROR"}
    engine = DBOS(config=config | {"enable_otlp": False})
    DBOS.launch()
    try:
        if isinstance(db, Path):
            with engine._sys_db.engine.connect() as connection:
                harness.check_durability(connection.connection.driver_connection)
        yield
    finally:
        DBOS.destroy()


def sequence(db: Path, size: int) -> harness.Measures:
    with launched(db):
        started = harness.now()
        assert chain(size) == size
        return harness.since(started)


def many_runs(db: Path, size: int) -> harness.Measures:
    async def main() -> harness.Measures:
        started = harness.now()
        done = await asyncio.gather(*(chain_on_loop(harness.STEPS_PER_RUN) for _ in range(size)))
        assert sum(done) == size * harness.STEPS_PER_RUN
        return harness.since(started)

    with launched(db):
        return asyncio.run(main())


def many_runs_in_threads(db: Path, size: int) -> harness.Measures:
    with launched(db), ThreadPoolExecutor(harness.CONCURRENCY) as pool:
        started = harness.now()
        assert sum(pool.map(chain, [harness.STEPS_PER_RUN] * size)) == size * harness.STEPS_PER_RUN
        return harness.since(started)


def fan_out(db: Path, size: int) -> harness.Measures:
    async def main() -> harness.Measures:
        started = harness.now()
        assert await fan(size) == size
        return harness.since(started)

    with launched(db):
        return asyncio.run(main())


def park(db: Path, size: int) -> harness.Measures:
    moments["dies"] = 0
    with launched(db), SetWorkflowID("parked"):
        interrupted(size)
    raise AssertionError("it was to die")


def replay(db: Path, size: int) -> harness.Measures:
    """Only the workflow's own time counts, and not the launch that finds it."""
    with launched(db):
        DBOS.retrieve_workflow("parked").get_result()
    return {"seconds": moments["done"] - moments["entered"]}


def conversation(db: Path, size: int) -> harness.Measures:
    with launched(db):
        assert talk(size) == size
    return harness.disk_bytes(db)


if __name__ == "__main__":
    harness.main(globals())
