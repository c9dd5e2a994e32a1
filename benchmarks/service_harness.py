"""What both engines' service benchmarks share: a client in this process, and a server in another.

python service_on_jalon.py FILE|URL            prints one JSON object
python service_on_jalon.py FILE|URL SERVERS    the same, for queued runs alone, with that many serving processes
"""

import asyncio
import json
import os
import random
import subprocess
import sys
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, ExitStack
from pathlib import Path
from statistics import median
from typing import Any, Protocol

TRIALS = 40
RUNS = 1000
THREADS = 16
IDLE_SECONDS = 5
# Every process of a machine reads the same clock here, so a step can say when it began.
now = time.monotonic
Call = Callable[..., Awaitable[Any]]


class Client(Protocol):
    def start(self, workflow: str, id: str) -> object: ...
    def signal(self, id: str, name: str) -> object: ...
    def result(self, id: str) -> float: ...
    def for_tasks(self) -> AbstractAsyncContextManager[tuple[Call, Call]]:
        """The async forms of `start` and `result`."""


def wait_for_the_end() -> None:
    """Called by a server once it is ready. It returns when its client has finished."""
    print("ready", flush=True)
    sys.stdin.read()


def _pause() -> None:
    # At random, so that no trial keeps step with a server's polling.
    time.sleep(random.uniform(0.06, 0.1))


def _wait_after_start(client: Client, id: str) -> float:
    _pause()
    began = now()
    client.start("one_step", id)
    # Asking at once would take the processor from the server.
    _pause()
    return client.result(id) - began


def _wait_after_signal(client: Client, id: str) -> float:
    client.start("signalled", id)
    _pause()
    began = now()
    client.signal(id, "go")
    _pause()
    return client.result(id) - began


def _queued(client: Client, threads: int) -> float:
    ids, began = [f"queued-{threads}-{number}" for number in range(RUNS)], now()
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(lambda id: client.start("one_step", id), ids))
        assert min(pool.map(client.result, ids)) > began
    return now() - began


async def _queued_by_tasks(client: Client) -> float:
    async with client.for_tasks() as (start, result):
        ids, began = [f"task-{number}" for number in range(RUNS)], now()
        await asyncio.gather(*(start("one_step", id=id) for id in ids))
        assert min(await asyncio.gather(*map(result, ids))) > began
        return now() - began


def processor_seconds(pid: int) -> float:
    return sum(int(file.read_text().split()[0]) for file in Path(f"/proc/{pid}/task").glob("*/schedstat")) / 1e9


def _idle_share(pid: int) -> float:
    before = processor_seconds(pid)
    time.sleep(IDLE_SECONDS)
    return (processor_seconds(pid) - before) / IDLE_SECONDS


def _start_server(db: str) -> subprocess.Popen[bytes]:
    server = subprocess.Popen([sys.executable, sys.argv[0], db, "serve"], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert server.stdout and b"ready\n" in iter(server.stdout.readline, b"")
    return server


def main(serve: Callable[[str], None], connect: Callable[[str], Client]) -> None:
    db, *role = sys.argv[1:]
    if role == ["serve"]:
        return serve(db)
    with ExitStack() as stack:
        servers = [stack.enter_context(_start_server(db)) for _ in range(int(role[0]) if role else 1)]
        client, measures = connect(db), {}
        if not role:
            measures = {
                "start": median(_wait_after_start(client, f"start-{trial}") for trial in range(TRIALS)),
                "signal": median(_wait_after_signal(client, f"signal-{trial}") for trial in range(TRIALS)),
                "idle": _idle_share(servers[0].pid),
                "queued": _queued(client, 1),
                "queued_by_threads": _queued(client, THREADS),
            }
        measures["queued_by_tasks"] = asyncio.run(_queued_by_tasks(client))
    print(json.dumps(measures), flush=True)
    os._exit(0)
