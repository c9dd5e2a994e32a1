"""The `many_runs` workload on DBOS, in each of its two styles. DBOS is installed in an environment of its own."""

import asyncio
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import harness
from dbos import DBOS


@DBOS.step()
async def work(number: int) -> dict[str, object]:
    return harness.result(number)


@DBOS.step()
def work_in_thread(number: int) -> dict[str, object]:
    return harness.result(number)


@DBOS.workflow()
async def chain(size: int) -> int:
    return len([await work(number) for number in range(size)])


@DBOS.workflow()
def chain_in_thread(size: int) -> int:
    return len([work_in_thread(number) for number in range(size)])


@contextmanager
def launched(url: str) -> Iterator[None]:
    DBOS(config={"name": "bench", "system_database_url": url, "enable_otlp": False, "log_level": "ERROR"})
    DBOS.launch()
    try:
        yield
    finally:
        DBOS.destroy()


def many_runs(url: str, size: int) -> harness.Measures:
    async def main() -> harness.Measures:
        started = time.perf_counter()
        return harness.rate(sum(await asyncio.gather(*(chain(harness.STEPS_PER_RUN) for _ in range(size)))), started)

    with launched(url):
        return asyncio.run(main())


def many_runs_in_threads(url: str, size: int) -> harness.Measures:
    with launched(url), ThreadPoolExecutor(harness.CONCURRENCY) as pool:
        started = time.perf_counter()
        return harness.rate(sum(pool.map(chain_in_thread, [harness.STEPS_PER_RUN] * size)), started)


if __name__ == "__main__":
    harness.main(many_runs, many_runs_in_threads)
