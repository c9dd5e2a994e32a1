"""Batches, workers and the dashboard at scale, through the command line. It takes a few minutes, and needs Linux."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from statistics import median

HERE = Path(__file__).resolve().parent
JALON = [sys.executable, "-P", "-m", "jalon.cli"]
ROWS = 100_000
IDLE_SECONDS = 20
TOKEN = os.urandom(16).hex()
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


def batch(rows: int, *options: str) -> tuple[float, float]:
    with open("rows.csv", "w") as file:
        file.writelines(["number,name\n", *(f"{number},customer {number}\n" for number in range(rows))])
    seconds, megabytes, output = measure("batch", "flow.py:row", "rows.csv", "--json", *options)
    assert json.loads(output)["counts"]["done"] == rows
    return seconds, megabytes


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


def page_seconds(address: str) -> float:
    request = urllib.request.Request(address, headers={"Authorization": f"Bearer {TOKEN}"})
    started = time.perf_counter()
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
        response.read()
    return time.perf_counter() - started


def dashboard() -> Iterator[tuple[str, float]]:
    command, env = [*JALON, "ui", "--port", "0"], os.environ | {"JALON_UI_TOKEN": TOKEN}
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as server:
        try:
            root = next(found[0] for line in server.stdout if (found := re.search(r"http://[\d.:]+", line)))
            for path in ("/", "/runs", "/runs?q=park", "/api/runs?limit=50"):
                yield path, median(page_seconds(root + path) for _ in range(9))
        finally:
            server.terminate()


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
    seconds, megabytes = batch(ROWS + ROWS // 100)
    print(f"| Continuing with 1% more rows | {seconds:.1f} s, {megabytes:.0f} MB |", flush=True)
    os.environ["JALON_DB"] = "parked.db"
    subprocess.run([sys.executable, "flow.py", str(ROWS)], check=True)
    print(f"| An idle worker beside {ROWS:,} parked runs | {idle_share():.2%} of a core |")
    for flags in ((), ("--json",)):
        seconds = min(measure("workflows", *flags)[0] for _ in range(3))
        print(f"| `{' '.join(('jalon workflows', *flags))}` on them, best of 3 | {seconds:.2f} s |")
    for path, seconds in dashboard():
        print(f"| The dashboard's `{path}` on them, median of 9 | {seconds * 1000:,.0f} ms |")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=HERE) as folder:
        os.chdir(folder)
        main()
        os.chdir(HERE)
