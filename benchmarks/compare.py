"""Run each workload beside bare SQLite, round after round, and print medians of same-round ratios."""

import json
import platform
import re
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import median

HERE = Path(__file__).resolve().parent
ROUNDS = 5
WORKLOADS = {
    "1,000 async steps in sequence": ("sequence", 1000),
    "1,000 sync steps in sequence": ("sync_sequence", 1000),
    "500 runs of 10 steps, at once": ("many_runs", 500),
    "1,000 branches, 16 at a time": ("fan_out", 1000),
    "Resume by replaying 10,000 steps": ("replay", 10_000),
    "A machine's 1,000 transitions, with a step each": ("park_machine", 1000),
}
PARKED_BY = {"replay": "park", "resume_machine": "park_machine"}


def measure(engine: str, workload: str, size: int, *, under: tuple[str, ...] = ()) -> tuple[dict[str, float], str]:
    # Beside the checkout: the system's temporary folder may be in memory, where an fsync costs nothing.
    with tempfile.TemporaryDirectory(dir=HERE) as folder:
        for name in (PARKED_BY[workload], workload) if workload in PARKED_BY else (workload,):
            command = [*under, sys.executable, str(HERE / f"on_{engine}.py"), name, str(size), folder]
            done = subprocess.run(command, check=True, capture_output=True, text=True)
    return json.loads(done.stdout), done.stderr


def fsyncs_per_step() -> str:
    if not shutil.which("strace"):
        return "not measured (needs strace)"
    _, trace = measure("jalon", "sequence", 1000, under=("strace", "-f", "-e", "trace=fsync,fdatasync"))
    return f"{len(re.findall(r'f(?:data)?sync[(]', trace)) / 1000:.2f}"


def print_machine_figures() -> None:
    seconds = defaultdict(list)
    for _ in range(ROUNDS):
        for size in (10, 10_000):
            seconds[size].append(measure("jalon", "resume_machine", size)[0]["seconds"])
    for size, times in seconds.items():
        print(f"Resume of a machine after {size:,} transitions: {median(times) * 1000:.1f} ms")
    size = measure("jalon", "growing_machine", 200)[0]["bytes"]
    print(f"Journal of a machine whose data grows 1 KB a turn for 200 turns: {size / 1000:,.0f} KB")


def main() -> None:
    floors, rates, ratios = [], defaultdict(list), defaultdict(list)
    for _ in range(ROUNDS):
        for title, (workload, size) in WORKLOADS.items():
            floors.append(measure("sqlite", "sequence", 1000)[0]["steps_per_second"])
            rates[title].append(measure("jalon", workload, size)[0]["steps_per_second"])
            ratios[title].append(rates[title][-1] / floors[-1])
    print(f"Python {platform.python_version()}, SQLite {sqlite3.sqlite_version}, medians of {ROUNDS} rounds")
    print(f"Bare SQLite: {median(floors):,.0f} commits/s\n")
    print("| Workload | Steps/s | Ratio to bare commits |\n|---|---|---|")
    for title in WORKLOADS:
        print(f"| {title} | {median(rates[title]):,.0f} | {median(ratios[title]):.2f} |")
    print(f"\nfsyncs a step, in sequence: {fsyncs_per_step()}")
    print(f"Journal after 200 turns of 1 KB: {measure('jalon', 'conversation', 200)[0]['bytes'] / 1000:,.0f} KB")
    print_machine_figures()


if __name__ == "__main__":
    main()
