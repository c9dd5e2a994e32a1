"""Batches and workers at scale, through the command line. It takes a few minutes, and needs Linux."""

import json
import os
import sqlite3
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).resolve().parent
JALON = [sys.executable, "-P", "-m", "jalon.cli"]
ROWS = 100_000
IDLE_SECONDS = 20
FLOW = """
import asyncio, sys
import jalon

@jalon.step
async def work(number: int, name: str) -> str:
    return name.upper()

@jalon.workflow
async def row(number: int, name: str) -> str:
    return await work(number, name)

@jalon.workflow
async def parked(number: int):
    await jalon.approve(number, timeout="30d")

async def park(count):
    async with jalon.Engine() as engine:
        for start in range(0, count, 500):
            await asyncio.gather(*(engine.run(parked(number)) for number in range(start, start + 500)))

if __name__ == "__main__":
    asyncio.run(park(int(sys.argv[1])))
"""


def measure(*arguments: str) -> tuple[float, float, bytes]:
    """Seconds, peak megabytes and output of a whole command."""
    started = time.perf_counter()
    with subprocess.Popen([*JALON, *arguments], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, arguments
    return time.perf_counter() - started, usage.ru_maxrss / 1000, output


def batch(rows: int, source: str = "rows.csv", *options: str) -> tuple[float, float]:
    with open("rows.csv", "w") as file:
        file.writelines(["number,name\n", *(f"{number},customer {number}\n" for number in range(rows))])
    seconds, megabytes, output = measure("batch", "flow.py:row", source, "--json", "--name", "rows", *options)
    assert json.loads(output)["counts"]["done"] == rows
    return seconds, megabytes


def compare_formats() -> None:
    """Each pass finds every row done, so that what it takes is the reading and the writing."""
    with sqlite3.connect("rows.sqlite") as db:
        db.execute("CREATE TABLE rows (number INTEGER, name TEXT)")
        db.executemany("INSERT INTO rows VALUES (?, ?)", ((it, f"customer {it}") for it in range(ROWS)))
    for source, out in (("rows.csv", "out.csv"), ("rows.sqlite", "out.db"), ("rows.csv", "out.xlsx")):
        seconds, megabytes = batch(ROWS, source, "--out", out)
        print(f"| Those again, from {source} to {out} | {seconds:.1f} s, {megabytes:.0f} MB |", flush=True)


def processor_seconds(pid: int) -> float:
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def idle_share() -> float:
    with subprocess.Popen([*JALON, "worker"], stderr=subprocess.PIPE) as worker:
        worker.stderr.readline()
        time.sleep(1)
        before = processor_seconds(worker.pid)
        time.sleep(IDLE_SECONDS)
        share = (processor_seconds(worker.pid) - before) / IDLE_SECONDS
        worker.terminate()
    return share


def main() -> None:
    Path("flow.py").write_text(FLOW)
    print("| Workload | Measured |\n|---|---|")
    rates = []
    for rows in (ROWS // 10, ROWS):
        os.environ["JALON_DB"] = f"{rows}.db"
        seconds, megabytes = batch(rows)
        rates.append(rows / seconds)
        print(f"| {rows:,} one-step rows | {seconds:.1f} s, {rates[-1]:,.0f} rows/s, {megabytes:.0f} MB |", flush=True)
    print(f"| Time a row, at {ROWS:,} against {ROWS // 10:,} | {rates[0] / rates[1]:.2f} |")
    compare_formats()
    seconds, megabytes = batch(ROWS + ROWS // 100)
    print(f"| Continuing with 1% more rows | {seconds:.1f} s, {megabytes:.0f} MB |", flush=True)
    os.environ["JALON_DB"] = "parked.db"
    subprocess.run([sys.executable, "flow.py", str(ROWS)], check=True)
    print(f"| An idle worker beside {ROWS:,} parked runs | {idle_share():.2%} of a core |")
    for flags in ((), ("--json",)):
        seconds = min(measure("workflows", *flags)[0] for _ in range(3))
        print(f"| `{' '.join(('jalon workflows', *flags))}` on them, best of 3 | {seconds:.2f} s |")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=HERE) as folder:
        os.chdir(folder)
        main()
        os.chdir(HERE)
