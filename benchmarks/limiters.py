"""What limiters cost, how they scale, and how much of a real server's rate they use. It takes about 20 minutes.

To run a part, name it: `cost`, `scale` or `server`, and optionally `SQLite` or `PostgreSQL`.
"""

import asyncio
import json
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from harness import TRACE_FSYNCS, count_fsyncs
from support.postgres import Server
from support.throttled import share_the_api

import jalon

STEPS = 1000
ROUNDS = 5
AT_ONCE = 500
BACKLOG = 5000


async def sequence(db: str, is_limited: str) -> dict[str, float]:
    limiter = jalon.Limiter("api", rate="100000/s", concurrency=8) if is_limited else None

    @jalon.step(limiter=limiter)
    async def call(number: int) -> int:
        return number

    @jalon.workflow
    async def work() -> None:
        for number in range(STEPS):
            await call(number)

    async with jalon.Engine(db) as engine:
        began = time.perf_counter()
        assert (await engine.run(work())).state == "done"
        return {"seconds": time.perf_counter() - began}


def declare_backlog(rate: str):
    limiters = [jalon.Limiter("api", rate=rate, concurrency=64), jalon.Limiter("tenant", concurrency=64, by="tenant")]

    @jalon.step(limiter=limiters)
    async def call(tenant: int) -> None: ...

    @jalon.workflow
    async def work(tenant: int) -> None:
        await call(tenant)

    return work


async def queue_up(db: str, count: str, keys: str) -> dict[str, float]:
    work = declare_backlog("1/d")
    async with jalon.Engine(db, serve=[work]) as engine:
        began = time.perf_counter()
        for first in range(0, int(count), AT_ONCE):
            await asyncio.gather(*(engine.run(work(number % int(keys))) for number in range(first, first + AT_ONCE)))
        seconds = time.perf_counter() - began
        assert (await engine.limiters())[0].waiting == int(count) - 1
    return {"seconds": seconds}


async def drain(db: str, count: str) -> dict[str, float]:
    """This process starts later, so its rate replaces the first one."""
    ended, all_ended = iter(range(int(count) - 2, -1, -1)), asyncio.Event()

    async def note(event: jalon.RunEvent) -> None:
        if not next(ended):
            all_ended.set()

    began = time.perf_counter()
    async with jalon.Engine(db, serve=[declare_backlog("100000/s")], on_event=note):
        await all_ended.wait()
    return {"seconds": time.perf_counter() - began}


def measure(*arguments: object, under: tuple[str, ...] = ()) -> dict[str, float]:
    done = subprocess.run([*under, sys.executable, __file__, *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout) | {"fsyncs": count_fsyncs(done.stderr)}


def print_cost(store: str, new_db) -> None:
    rounds = [[measure("sequence", new_db(), it)["seconds"] for it in ("", "limited")] for _ in range(ROUNDS)]
    plain, limited = (median(each) / STEPS * 1000 for each in zip(*rounds, strict=True))
    print(f"{store}: a step takes {plain:.2f} ms, and {limited:.2f} with a free limiter: {limited / plain:.2f} times")
    if store == "SQLite" and shutil.which("strace"):
        counts = [measure("sequence", new_db(), it, under=TRACE_FSYNCS)["fsyncs"] / STEPS for it in ("", "limited")]
        print("{}: {:.2f} fsyncs a step, and {:.2f} with it".format(store, *counts))


def print_scale(store: str, new_db, sizes: tuple[int, int]) -> None:
    for has_own_key in (False, True):
        figures = []
        for count in sizes:
            queued = measure("queue_up", db := new_db(), count, count if has_own_key else 1)
            drained = measure("drain", db, count)
            figures.append((queued["seconds"], drained["seconds"], max(queued["megabytes"], drained["megabytes"])))
            keys = "a key each" if has_own_key else "one key"
            print(
                "{}: {:,} waiters with {}: queued in {:.1f} s, served in {:.1f} s, {:.0f} MB".format(
                    store, count, keys, *figures[-1]
                ),
                flush=True,
            )
        print(
            "  ratios: {:.1f}, {:.1f}, {:.1f}".format(*(large / small for small, large in zip(*figures, strict=True)))
        )


def main(parts: list[str]) -> None:
    # Not the usual temporary folder, which may be in memory, where an fsync costs nothing.
    with Server(fsync=True, parent="/var/tmp") as server, tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        stores = {
            "SQLite": (lambda: f"{tempfile.mkdtemp(dir=folder)}/journal.db", (10_000, 100_000)),
            "PostgreSQL": (server.new_database, (1000, 10_000)),
        }
        for store in [store for store in stores if store in parts] or stores:
            new_db, sizes = stores[store]
            if "cost" in parts:
                print_cost(store, new_db)
            if "scale" in parts:
                print_scale(store, new_db, sizes)
            if "server" in parts:
                report = share_the_api(Path(tempfile.mkdtemp(dir=folder)), new_db(), backlog=BACKLOG, calls=2400)
                print(f"{store}: {report}", flush=True)


if __name__ == "__main__":
    if workload := {it.__name__: it for it in (sequence, queue_up, drain)}.get(" ".join(sys.argv[1:2])):
        measured = asyncio.run(workload(*sys.argv[2:]))
        print(json.dumps(measured | {"megabytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000}))
    else:
        main(sys.argv[1:] or ["cost", "scale", "server"])
