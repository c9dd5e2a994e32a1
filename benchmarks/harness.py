"""What every engine's benchmark shares: payloads, and running one workload in a process of its own.

python on_jalon.py WORKLOAD SIZE FOLDER|URL    prints one JSON object
"""

import json
import random
import sqlite3
import sys
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

STEPS_PER_RUN = 10
CONCURRENCY = 16

Measures = dict[str, float]
Workload = Callable[[Any, int], Measures]


def result(number: int) -> dict[str, object]:
    """About 200 bytes of JSON."""
    return {"i": number, "ok": True, "text": "x" * 165}


def message(number: int) -> dict[str, str]:
    """1 KB that doesn't compress."""
    return {"role": "assistant", "content": random.Random(number).randbytes(512).hex()}


def rate(steps: int, started: float) -> Measures:
    return {"steps_per_second": steps / (time.perf_counter() - started)}


def disk_bytes(db: Path) -> Measures:
    with closing(sqlite3.connect(db)) as connection:
        connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    return {"bytes": db.stat().st_size}


def main(*workloads: Workload) -> None:
    name, size, place = sys.argv[1:]
    workload = next(workload for workload in workloads if workload.__name__ == name)
    print(json.dumps(workload(place if "://" in place else Path(place, "journal.db"), int(size))))
