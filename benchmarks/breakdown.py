"""Where Jalon's time goes in each timed workload, as shares of the whole.

python breakdown.py [--rounds N]

It wraps private functions that are called once a commit or a resume, so it slows no step as a profiler would.
"""

import argparse
import functools
import gc
import json
import sys
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path
from statistics import median
from typing import Any

import harness
from compare import HERE, WORKLOADS, Bench

WAITING = "Waiting for the disk or a thread"
REST = "Steps, values, hashing, asyncio"
COLLECTING = "Garbage collection"
PARTS = {
    "Statements": ["journal.store.writer:Writer._commit"],
    "`COMMIT`, in SQLite and the kernel": ["journal.sqlite.database:_Writing.__exit__"],
    "Opening the journal": ["journal.journal:_connect"],
    "Reading entries": ["journal.store.reader:Reader._since_summary"],
    "Checking the chain": ["journal.store.reader:Reader._check"],
    "Decoding and folding entries": ["journal.store.reader:Reader.recent", "statemachine.core.engine.host:fold"],
}


class Meter(threading.local):
    """Each thread's processor time goes to the innermost part that it is in."""

    def __init__(self, spent: Counter[str]) -> None:
        self._spent = spent
        self._parts: list[str] = []
        self._since = 0.0

    def _book(self) -> None:
        now = time.thread_time()
        if self._parts:
            self._spent[self._parts[-1]] += now - self._since
        self._since = now

    def enter(self, part: str) -> None:
        self._book()
        self._parts.append(part)

    def leave(self) -> None:
        self._book()
        self._parts.pop()

    def watch(self, part: str, place: str) -> None:
        module, _, path = place.partition(":")
        *owners, name = path.split(".")
        owner = functools.reduce(getattr, owners, __import__(f"jalon.{module}", fromlist=["_"]))
        function = getattr(owner, name)

        def watched(*args: Any, **kwargs: Any) -> Any:
            self.enter(part)
            try:
                return function(*args, **kwargs)
            finally:
                self.leave()

        setattr(owner, name, watched)


def print_shares(name: str, size: str, folder: str) -> None:
    import on_jalon

    spent: Counter[str] = Counter()
    meter, readings = Meter(spent), []
    for part, places in PARTS.items():
        for place in places:
            meter.watch(part, place)
    gc.callbacks.append(lambda phase, _: meter.enter(COLLECTING) if phase == "start" else meter.leave())

    def now() -> float:
        readings.append((spent.copy(), time.process_time()))
        return time.perf_counter()

    harness.now = now
    seconds = getattr(on_jalon, name)(Path(folder, "journal.db"), int(size))["seconds"]
    (before, busy_before), (after, busy_after) = readings
    parts, busy = after - before, busy_after - busy_before
    parts.update({REST: busy - parts.total(), WAITING: max(seconds - busy, 0)})
    print(json.dumps({part: amount / parts.total() for part, amount in parts.items()}))


class BrokenDown(Bench):
    def script(self, engine: str, name: str) -> Path:
        return super().script(engine, name) if name.startswith("park") else Path(__file__)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    rounds = parser.parse_args().rounds
    workloads = [workload for workload in WORKLOADS if workload.by == "seconds"]
    with tempfile.TemporaryDirectory(dir=HERE) as folder:
        bench = BrokenDown("", Path(folder))
        columns = [[bench.measure("jalon", each.name, each.size) for _ in range(rounds)] for each in workloads]
    print(f"| Part | {' | '.join(workload.name for workload in workloads)} |\n{'|---' * (len(workloads) + 1)}|")
    for part in (WAITING, *PARTS, COLLECTING, REST):
        shares = (median(shares.get(part, 0) for shares in column) for column in columns)
        print(f"| {part} | {' | '.join(f'{share:.0%}' if share >= 0.005 else '' for share in shares)} |")


if __name__ == "__main__":
    if sys.argv[1:2] and not sys.argv[1].startswith("-"):
        print_shares(*sys.argv[1:])
    else:
        main()
