"""Concurrent runs on one PostgreSQL server, beside DBOS, round after round.

python postgres.py PYTHON_WITH_DBOS
"""

import json
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from statistics import median

from harness import STEPS_PER_RUN
from support.postgres import Server, query

HERE = Path(__file__).resolve().parent
ROUNDS = 3
OURS = "Jalon, 500 runs of 10 steps at once"


def main(peer_python: str) -> None:
    workloads = {
        OURS: (sys.executable, "jalon", "many_runs", 500),
        "DBOS, the same": (peer_python, "dbos", "many_runs", 500),
        "DBOS, the same as sync workflows on 16 threads": (peer_python, "dbos", "many_runs_in_threads", 500),
        "Jalon, 1,000 steps in sequence": (sys.executable, "jalon", "sequence", 1000),
    }
    rates = defaultdict(list)
    # Not the usual temporary folder, which may be in memory, where an fsync costs nothing.
    with Server(fsync=True, parent="/var/tmp") as server:
        [(version,)] = query(server.url(), "SHOW server_version")
        for _ in range(ROUNDS):
            for title, (python, engine, workload, size) in workloads.items():
                command = [python, HERE / f"on_{engine}.py", workload, str(size), server.new_database()]
                steps = size if workload == "sequence" else size * STEPS_PER_RUN
                rates[title].append(steps / json.loads(subprocess.check_output(command))["seconds"])
    dbos = subprocess.check_output([peer_python, "-c", "import importlib.metadata as m; print(m.version('dbos'))"])
    print(f"PostgreSQL {version} on loopback with fsync, DBOS {dbos.decode().strip()}, medians of {ROUNDS} rounds\n")
    print("| Workload | Steps/s | Jalon's concurrent rate over it |\n|---|---|---|")
    for title, measured in rates.items():
        ratio = median(ours / theirs for ours, theirs in zip(rates[OURS], measured, strict=True))
        print(f"| {title} | {median(measured):,.0f} | {f'{ratio:.1f}' if 'DBOS' in title else ''} |")


if __name__ == "__main__":
    main(sys.argv[1])
