"""A serving process and its client, beside DBOS, on both stores. Then lists by tag, and chunks.

python service.py PYTHON_WITH_DBOS
"""

import asyncio
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from itertools import count
from pathlib import Path
from statistics import median

from service_harness import RUNS, THREADS
from support.postgres import Server

import jalon

HERE = Path(__file__).resolve().parent
ROUNDS = 3
TITLES = {
    "start": "From a start to the step",
    "signal": "From a signal to the step",
    "queued": f"{RUNS:,} queued runs, one thread",
    "queued_by_threads": f"The same, {THREADS} threads",
    "queued_by_tasks": "The same, an asyncio task for each",
}
RUNS_A_CUSTOMER = 20
CHUNKS = 10_000

NewJournal = Callable[[], str]


def compare(store: str, new_journal: NewJournal, peer_python: str) -> None:
    def measure(python: str, engine: str) -> dict[str, float]:
        return json.loads(subprocess.check_output([python, HERE / f"service_on_{engine}.py", new_journal()]))

    rounds = [(measure(sys.executable, "jalon"), measure(peer_python, "dbos")) for _ in range(ROUNDS)]
    for key, title in TITLES.items():
        ours, theirs = (median(each[side][key] for each in rounds) * 1000 for side in (0, 1))
        ratio = median(dbos[key] / jalon[key] for jalon, dbos in rounds)
        print(f"| {title}, {store} | {ours:,.1f} ms | {theirs:,.1f} ms | {ratio:.1f} |")
    ours, theirs = (median(each[side]["idle"] for each in rounds) for side in (0, 1))
    print(f"| An idle server's share of a core, {store} | {ours:.2%} | {theirs:.2%} | |", flush=True)


async def fill(engine: jalon.Engine, size: int) -> None:
    """Each customer's runs are spread through the whole journal."""
    for first in range(0, size, 500):
        tags = ({"customer": n % (size // RUNS_A_CUSTOMER), "shop": "one"} for n in range(first, first + 500))
        await asyncio.gather(*(engine.start("checkout", tags=each) for each in tags))


async def list_by_tag(store: str, new_journal: NewJournal) -> None:
    queries = {
        f"a customer's {RUNS_A_CUSTOMER} runs": {"tags": {"customer": 7}},
        "the same, with a tag that all have": {"tags": {"shop": "one", "customer": 7}},
        "a page of 20 by the tag that all have": {"tags": {"shop": "one"}, "limit": RUNS_A_CUSTOMER},
    }
    async with jalon.Engine(new_journal()) as small, jalon.Engine(new_journal()) as large:
        await fill(small, 1000)
        await fill(large, 100_000)

        async def timed(engine: jalon.Engine, query: dict[str, object]) -> float:
            began = time.perf_counter()
            assert len(await engine.runs(**query)) == RUNS_A_CUSTOMER
            return (time.perf_counter() - began) * 1000

        for title, query in queries.items():
            pairs = [(await timed(small, query), await timed(large, query)) for _ in range(101)]
            few, many = map(median, zip(*pairs, strict=True))
            print(f"| {store}: {title} | {few:.2f} ms | {many:.2f} ms | {many / few:.2f} |", flush=True)


@jalon.step
async def speak(chunks: int) -> None:
    for number in range(chunks):
        jalon.current().emit(f"token {number}")


@jalon.workflow
async def speaker(chunks: int) -> None:
    await speak(chunks)


async def emit(store: str, journal: str) -> None:
    async with jalon.Engine(journal) as engine:
        await engine.run(speaker(0), id="silent")
        began = time.perf_counter()
        await engine.run(speaker(CHUNKS), id="talkative")
        taken = (time.perf_counter() - began) * 1000
        assert len([chunk async for chunk in engine.stream("talkative")]) == CHUNKS
        without, having = [len(await engine.checkpoints(id, all=True)) for id in ("silent", "talkative")]
    print(
        f"{store}: a run with {CHUNKS:,} chunks takes {taken:.0f} ms. It has {having} entries, and {without} without."
    )


def main(peer_python: str) -> None:
    # Not the usual temporary folder, which may be in memory, where an fsync costs nothing.
    with Server(fsync=True, parent="/var/tmp") as server, tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        files = (f"{folder}/{number}.db" for number in count())
        stores = {"SQLite": files.__next__, "PostgreSQL": server.new_database}
        print(f"Medians of {ROUNDS} rounds\n\n| Workload | Jalon | DBOS | DBOS's over Jalon's |\n|---|---|---|---|")
        for store, new_journal in stores.items():
            compare(store, new_journal, peer_python)
        print("\n| `runs(tags=)` | Among 1,000 | Among 100,000 | Ratio |\n|---|---|---|---|")
        for store, new_journal in stores.items():
            asyncio.run(list_by_tag(store, new_journal))
        print()
        for store, new_journal in stores.items():
            asyncio.run(emit(store, new_journal()))


if __name__ == "__main__":
    main(sys.argv[1])
