"""Many workers on one PostgreSQL server: queued runs beside DBOS, and the load that idle workers put on the server.

python workers.py [PYTHON_WITH_DBOS]
"""

import asyncio
import json
import subprocess
import sys
import time
from contextlib import AsyncExitStack
from pathlib import Path
from statistics import median

from service_harness import RUNS, processor_seconds
from support.postgres import Server

import jalon
from jalon.journal.store.reader import Reader

HERE = Path(__file__).resolve().parent
ROUNDS = 3
PROCESSES = (1, 2, 4, 8)
STAND_INS = (10, 25, 50, 100)
RUNS_EACH = 8
STARTS_A_SECOND = 10
SECONDS = 6


def compare_queues(server: Server, peer_python: str) -> None:
    def rate(python: str, engine: str, processes: int) -> float:
        command = [python, HERE / f"service_on_{engine}.py", server.new_database(), str(processes)]
        return RUNS / json.loads(subprocess.check_output(command))["queued_by_tasks"]

    print(f"{RUNS:,} queued runs of one step, as runs a second. Medians of {ROUNDS} rounds\n")
    print("| Serving processes | Jalon | DBOS | Ratio |\n|---|---|---|---|")
    for count in PROCESSES:
        rounds = [(rate(sys.executable, "jalon", count), rate(peer_python, "dbos", count)) for _ in range(ROUNDS)]
        ours, theirs = map(median, zip(*rounds, strict=True))
        print(f"| {count} | {ours:,.0f} | {theirs:,.0f} | {median(a / b for a, b in rounds):.1f} |", flush=True)
    print()


@jalon.step
async def wait_for_the_end() -> None:
    await jalon.current().resources.wait()


@jalon.workflow
async def long_run() -> None:
    await wait_for_the_end()


@jalon.workflow
async def short_run() -> None:
    await jalon.now()


def count_reads() -> list[int]:
    """Count this process's read transactions, which is what a look for work is."""
    count, read = [0], Reader.at_one_instant

    def counted(reader: Reader, query: object) -> object:
        count[0] += 1
        return read(reader, query)

    Reader.at_one_instant = counted
    return count


def server_seconds(server: Server) -> float:
    children = Path(f"/proc/{server.pid}/task/{server.pid}/children").read_text().split()
    return sum(processor_seconds(int(pid)) for pid in children)


async def measure_load(server: Server, workers: int, reads: list[int]) -> list[tuple[float, float]]:
    """The server's share of a core and the reads a second, with no starts and with some."""
    url, the_end, loads = server.new_database(), asyncio.Event(), []
    async with AsyncExitStack() as stack:
        client, under_way = await stack.enter_async_context(jalon.Engine(url)), []
        # Each stand-in is a real serving engine with connections and a lease of its own. They only share a process.
        for _ in range(workers):
            engine = await stack.enter_async_context(jalon.Engine(url, serve=[long_run, short_run], resources=the_end))
            under_way += [asyncio.create_task(engine.run(long_run())) for _ in range(RUNS_EACH)]
        stack.callback(the_end.set)
        await asyncio.sleep(3)
        for rate in (0, STARTS_A_SECOND):
            began, used, read = time.monotonic(), server_seconds(server), reads[0]
            for number in range(1, SECONDS * STARTS_A_SECOND + 1):
                if rate:
                    await client.start("short_run")
                await asyncio.sleep(began + number / STARTS_A_SECOND - time.monotonic())
            seconds = time.monotonic() - began
            loads.append(((server_seconds(server) - used) / seconds, (reads[0] - read) / seconds))
        the_end.set()
        await asyncio.gather(*under_way)
    return loads


def show_loads(server: Server) -> None:
    print(f"Workers that each have {RUNS_EACH} runs in a long step, and room for more\n")
    starting = f"With {STARTS_A_SECOND} starts a second"
    print(f"| Workers | Server's share of a core | For each | {starting} | Reads for each start |\n{'|---' * 5}|")
    reads = count_reads()
    for workers in STAND_INS:
        (idle, idle_reads), (busy, busy_reads) = asyncio.run(measure_load(server, workers, reads))
        each = (busy_reads - idle_reads) / STARTS_A_SECOND
        print(f"| {workers} | {idle:.1%} | {idle / workers:.2%} | {busy:.1%} | {each:.1f} |", flush=True)


def main() -> None:
    # Not the usual temporary folder, which may be in memory, where an fsync costs nothing.
    with Server(fsync=True, parent="/var/tmp", connections=4 * max(STAND_INS)) as server:
        for peer_python in sys.argv[1:]:
            compare_queues(server, peer_python)
        show_loads(server)


if __name__ == "__main__":
    main()
