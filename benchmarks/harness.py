"""What every engine's benchmark shares: payloads, and running one workload in a process of its own.

python on_jalon.py WORKLOAD SIZE FOLDER|URL    prints one JSON object
"""

import json
import os
import random
import re
import sqlite3
import sys
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

STEPS_PER_RUN = 10
CONCURRENCY = 16
# Without the filter, strace stops at every system call. The steps then get so slow that timers make extra commits.
TRACE_FSYNCS = ("strace", "-f", "--seccomp-bpf", "-e", "trace=fsync,fdatasync")
_SYNCHRONOUS_FULL = 2

Measures = dict[str, float]
Workload = Callable[[Any, int], Measures]

os.environ.update(LANGSMITH_TRACING="false", OTEL_SDK_DISABLED="true", DO_NOT_TRACK="1")
now = time.perf_counter


def result(number: int) -> dict[str, object]:
    """About 200 bytes of JSON."""
    return {"i": number, "ok": True, "text": "x" * 165}


def message(number: int) -> dict[str, str]:
    """1 KB that doesn't compress."""
    return {"role": "assistant", "content": random.Random(number).randbytes(512).hex()}


def since(started: float) -> Measures:
    return {"seconds": now() - started}


def with_wal(db: Path) -> str:
    """A peer with no option for it keeps the mode that it finds in the file."""
    with closing(sqlite3.connect(db)) as connection:
        connection.execute("PRAGMA journal_mode = WAL")
    return str(db)


def check_durability(connection: sqlite3.Connection) -> None:
    settings = [connection.execute(f"PRAGMA {name}").fetchone()[0] for name in ("journal_mode", "synchronous")]
    assert settings == ["wal", _SYNCHRONOUS_FULL], settings


def disk_bytes(db: Path) -> Measures:
    with closing(sqlite3.connect(db)) as connection:
        connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    return {"bytes": db.stat().st_size}


def count_fsyncs(stderr: str) -> int:
    """For a command that was run under `TRACE_FSYNCS`."""
    return len(re.findall(r"f(?:data)?sync[(]", stderr))


def _peak_bytes() -> int:
    # Not ru_maxrss, which starts from the parent's peak.
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024


def main(workloads: dict[str, Workload]) -> None:
    name, size, place = sys.argv[1:]
    measures = workloads[name](place if "://" in place else Path(place, "journal.db"), int(size))
    print(json.dumps(measures | {"peak_bytes": _peak_bytes()}))
