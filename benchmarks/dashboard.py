"""The dashboard's pages and searches over HTTP, on a journal of 100,000 runs and on long runs.

It measures SQLite, and then a PostgreSQL server of its own.
"""

import os
import re
import subprocess
import tempfile
import time
import urllib.request
from pathlib import Path
from statistics import median
from urllib.parse import urlencode

from batches import HERE, JALON
from support.postgres import Server, query

ROWS = 100_000
ROUNDS = 9
TOKEN = os.urandom(16).hex()
FLOW = """
import jalon

@jalon.workflow
async def refund(order: str, customer: str, amount: int):
    if amount % 10 == 0:
        raise ValueError(f"the account of order {order} is closed")
    await jalon.approve({"order": order, "customer": customer, "amount": amount})

@jalon.step
async def work(number: int) -> dict:
    return {"i": number, "ok": True, "text": "x" * 165}

@jalon.workflow
async def long():
    for number in range(10_000):
        await work(number)

@jalon.workflow
async def wide():
    await jalon.parallel(work, range(1000))
"""
PAGES = {
    "Inbox": ("/", {}),
    "A search of it that finds one": ("/", {"q": "MÜLLER 77777"}),
    "A search of it that finds all": ("/", {"q": "müller"}),
    "Reviewing 500 requests": ("/review", {}),
    "Runs, with the rows": ("/runs", {"rows": 1}),
    "A search of them that finds one": ("/runs", {"q": "MÜLLER 77777"}),
    "A search of them that finds all": ("/runs", {"q": "müller"}),
    "A search of them by label": ("/runs", {"q": "answer"}),
    "Batches": ("/batches", {}),
    "The batch's own page": ("/runs/refunds", {}),
    "`GET /api/runs?limit=50`": ("/api/runs", {"limit": 50}),
    "`GET /api/requests?q=`, finding one": ("/api/requests", {"q": "order=A-77777"}),
    "A run of 10,000 steps": ("/runs/long", {}),
    "A search in it": ("/runs/long", {"q": "number=7777"}),
    "One of its steps": ("/runs/long", {"step": 10_002}),
    "Its entries": ("/runs/long", {"tab": "entries"}),
    "A run of 1,000 branches": ("/runs/wide", {}),
}


def fill() -> None:
    Path("flow.py").write_text(FLOW)
    rows = (f"A-{number},Zoë Müller {number},{number}\n" for number in range(ROWS))
    Path("refunds.csv").write_text("".join(["order,customer,amount\n", *rows]))
    batch = ["batch", "flow.py:refund", "refunds.csv", "--key=order", "--name=refunds", "--no-wait"]
    for command in (batch, *(["run", f"flow.py:{name}", "--id", name] for name in ("long", "wide"))):
        assert subprocess.run([*JALON, *command, "-q"], capture_output=True).returncode in (0, 1), command


def page_seconds(address: str) -> float:
    request = urllib.request.Request(address, headers={"Authorization": f"Bearer {TOKEN}"})
    started = time.perf_counter()
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
        response.read()
    return time.perf_counter() - started


def measure() -> list[list[float]]:
    """Each page's times, in milliseconds."""
    command, env = [*JALON, "ui", "--port", "0"], os.environ | {"JALON_UI_TOKEN": TOKEN}
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as server:
        try:
            root = next(found[0] for line in server.stdout if (found := re.search(r"http://[\d.:]+", line)))
            addresses = (f"{root}{path}?{urlencode(values)}" for path, values in PAGES.values())
            return [[page_seconds(address) * 1000 for _ in range(ROUNDS)] for address in addresses]
        finally:
            server.terminate()


def main(folder: str) -> None:
    os.environ["JALON_HOME"], os.environ["JALON_DB"] = folder, f"{folder}/journal.db"
    fill()
    on_sqlite = measure()
    with Server(parent="/var/tmp") as server:
        subprocess.run([*JALON, "migrate", "--to", url := server.new_database()], check=True, capture_output=True)
        query(url, "VACUUM ANALYZE")
        os.environ["JALON_DB"] = url
        on_postgres = measure()
    print("| Page | SQLite | The first time | PostgreSQL | The first time |\n|---|---|---|---|---|")
    for name, *both in zip(PAGES, on_sqlite, on_postgres, strict=True):
        print(f"| {name} |", *(f"{median(times):,.0f} ms | {times[0]:,.0f} ms |" for times in both))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=HERE) as folder:
        os.chdir(folder)
        main(folder)
        os.chdir(HERE)
