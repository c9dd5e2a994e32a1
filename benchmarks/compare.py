"""Run each workload on Jalon and its peers in turn, round after round, and print medians of same-round ratios.

python compare.py PEERS_PYTHON [--rounds N] [--only WORKLOAD...]
"""

import argparse
import json
import platform
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import median
from typing import NamedTuple

from harness import TRACE_FSYNCS, count_fsyncs

HERE = Path(__file__).resolve().parent
NAMES = {"jalon": "Jalon", "burr": "Burr", "dbos": "DBOS", "langgraph": "LangGraph"}
EVERY_PEER = ("burr", "dbos", "langgraph")
PARKED_BY = {"replay": "park", "resume_machine": "park_machine"}
FLOOR_COMMITS = 1000

Measures = dict[str, float]


class Workload(NamedTuple):
    """Less is better, of whatever it is judged `by`."""

    title: str
    name: str
    size: int
    peers: tuple[str, ...]
    by: str = "seconds"
    name_on_peers: str = ""


WORKLOADS = (
    Workload("1,000 steps in sequence", "sequence", 1000, EVERY_PEER),
    Workload("The same with sync steps", "sync_sequence", 1000, ("burr",), name_on_peers="sequence"),
    Workload("500 runs of 10 steps", "many_runs", 500, EVERY_PEER),
    Workload("1,000 branches, 16 at a time", "fan_out", 1000, EVERY_PEER),
    Workload("Resume by replaying 10,000 steps", "replay", 10_000, ("dbos",)),
    Workload("Resume a machine after 10,000 transitions", "resume_machine", 10_000, ("burr", "langgraph")),
    Workload("Disk, 200 turns of 1 KB", "conversation", 200, ("dbos",), "bytes"),
    Workload("The same in a machine's data", "growing_machine", 200, ("burr", "langgraph"), "bytes"),
    Workload("Import and one run, whole process", "sequence", 1, EVERY_PEER, "process_seconds"),
)


class Bench:
    def __init__(self, peers_python: str, folder: Path) -> None:
        self._peers_python = peers_python
        self._folder = folder

    def script(self, engine: str, name: str) -> Path:
        return HERE / f"on_{engine}.py"

    def _run(self, engine: str, name: str, size: int, folder: Path, under: tuple[str, ...] = ()) -> Measures:
        python = self._peers_python if engine in EVERY_PEER else sys.executable
        started = time.perf_counter()
        done = subprocess.run(
            [*under, python, str(self.script(engine, name)), name, str(size), str(folder)],
            capture_output=True,
            text=True,
        )
        if done.returncode:
            sys.exit(f"{name} failed on {engine}:\n{done.stderr}")
        fsyncs = count_fsyncs(done.stderr)
        return json.loads(done.stdout or "{}") | {"process_seconds": time.perf_counter() - started, "fsyncs": fsyncs}

    def measure(self, engine: str, name: str, size: int, under: tuple[str, ...] = ()) -> Measures:
        with tempfile.TemporaryDirectory(dir=self._folder) as folder:
            if name in PARKED_BY:
                parked = self._folder / f"{engine}-{name}-{size}"
                if not parked.exists():
                    parked.mkdir()
                    self._run(engine, PARKED_BY[name], size, parked)
                shutil.copytree(parked, folder, dirs_exist_ok=True)
                # Or the resume's first commit would pay for writing out the copy.
                subprocess.run(["sync", *map(str, Path(folder).iterdir())], check=True)
            return self._run(engine, name, size, Path(folder), under)


def shown(amount: float, by: str) -> str:
    return f"{amount / 1000:,.0f} KB" if by == "bytes" else f"{amount * 1000:,.{int(amount < 0.1)}f} ms"


def print_comparison(bench: Bench, workloads: list[Workload], rounds: int) -> None:
    floors, taken = [], defaultdict(list)
    for _ in range(rounds):
        for workload in workloads:
            floors.append(FLOOR_COMMITS / bench.measure("sqlite", "sequence", FLOOR_COMMITS)["seconds"])
            taken[workload, "jalon"].append(bench.measure("jalon", workload.name, workload.size))
            for peer in workload.peers:
                taken[workload, peer].append(
                    bench.measure(peer, workload.name_on_peers or workload.name, workload.size)
                )
    print(f"Bare SQLite: {median(floors):,.0f} commits/s\n")
    print("| Workload | Jalon | Its peak memory | Peers, the best first (how many times Jalon's) |\n|---|---|---|---|")
    for workload in workloads:
        ours = [each[workload.by] for each in taken[workload, "jalon"]]
        cells = []
        for peer in workload.peers:
            theirs = [each[workload.by] for each in taken[workload, peer]]
            ratio = median(one / other for one, other in zip(theirs, ours, strict=True))
            cells.append((ratio, f"{NAMES[peer]} {shown(median(theirs), workload.by)} ({ratio:.2f}x)"))
        memory = median(each["peak_bytes"] for each in taken[workload, "jalon"]) / 1e6
        peers = ", ".join(cell for _, cell in sorted(cells))
        print(f"| {workload.title} | {shown(median(ours), workload.by)} | {memory:.0f} MB | {peers} |")


def print_growth(bench: Bench, workloads: list[Workload], rounds: int) -> None:
    idle = bench.measure("jalon", "sequence", 1)["peak_bytes"]
    print("\n| Jalon at ten times the size | Takes | Times the first | Peak memory | Its growth, times the first |")
    print("|---|---|---|---|---|")
    for workload in (each for each in workloads if each.size > 1):
        pairs = [[bench.measure("jalon", workload.name, workload.size * n) for n in (1, 10)] for _ in range(rounds)]
        amount = shown(median(large[workload.by] for _, large in pairs), workload.by)
        ratio = median(large[workload.by] / small[workload.by] for small, large in pairs)
        small_peak, large_peak = (median(pair[n]["peak_bytes"] for pair in pairs) for n in (0, 1))
        growth = f"{(large_peak - idle) / (small_peak - idle):.1f}" if small_peak - idle > 1e6 else "-"
        print(f"| {workload.title} | {amount} | {ratio:.1f} | {large_peak / 1e6:.0f} MB | {growth} |")


def print_fsyncs(bench: Bench) -> None:
    if not shutil.which("strace"):
        print("\nfsyncs are not counted, since strace is missing.")
        return
    counts = (f"{NAMES[e]} {bench.measure(e, 'sequence', 1000, TRACE_FSYNCS)['fsyncs'] / 1000:.3f}" for e in NAMES)
    print(f"\nfsyncs a step, in sequence: {', '.join(counts)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers_python")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--only", nargs="+", choices=[workload.name for workload in WORKLOADS])
    given = parser.parse_args()
    workloads = [workload for workload in WORKLOADS if workload.name in (given.only or [workload.name])]
    print(f"Python {platform.python_version()}, SQLite {sqlite3.sqlite_version}, medians of {given.rounds} rounds")
    print(", ".join((HERE / "peers.txt").read_text().split()))
    # Beside the checkout: the system's temporary folder may be in memory, where an fsync costs nothing.
    with tempfile.TemporaryDirectory(dir=HERE) as folder:
        bench = Bench(given.peers_python, Path(folder))
        print_comparison(bench, workloads, given.rounds)
        if not given.only:
            print_fsyncs(bench)
            print_growth(bench, workloads, min(given.rounds, 3))


if __name__ == "__main__":
    main()
