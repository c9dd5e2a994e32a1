"""Three serving processes call the API of `examples/enrich`, which enforces its own limits. One of them is killed."""

import os
import runpy
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from support.liveness import wait_for

import jalon

EXAMPLE = Path(__file__).resolve().parents[2] / "examples/enrich"
API = runpy.run_path(str(EXAMPLE / "api.py"))
PAUSE_SECONDS = 2
_SERVICE = """
import flow, jalon

def app():
    return jalon.Engine(serve=[flow.enrich])
"""


class Report(NamedTuple):
    refusals: list[str]
    # The share of the rate that was used while work waited, with the kill and without the pause.
    used: float
    # The large tenant's calls that were served between the start of the small one's five and their end: while its
    # runs were still being started, and once they all waited at the limiters.
    overtakers: list[int]
    calls_in_the_pause: int
    in_use_at_the_end: int


def share_the_api(folder, db, *, backlog, calls):
    """The large tenant has `backlog` runs. The rate is measured over `calls`, and the kill comes half-way."""
    shutil.copy(EXAMPLE / "flow.py", folder)
    (folder / "service.py").write_text(_SERVICE)
    with API["Api"]() as api, jalon.Client(db) as client, ExitStack() as stack:

        def serve(more):
            wanted = len(api.served) + more
            wait_for(lambda: len(api.served) >= wanted, 30 + more)

        def serve_the_small_tenant():
            runs = [client.start("enrich", {"tenant": "small", "text": f"memo {number}"}) for number in range(5)]
            before = len(api.served)
            for run in runs:
                client.result(run.id, timeout=60)
            last = max(place for place, call in enumerate(api.served) if call.tenant == "small")
            return sum(call.tenant == "large" for call in api.served[before:last])

        def waiting():
            return sum(limiter.waiting for limiter in client.limiters() if limiter.name == "api")

        for number in range(backlog):
            client.start("enrich", {"tenant": "large", "text": f"note {number}"})
        command = [sys.executable, "-m", "jalon.cli", "worker", "--app", "service:app"]
        place = {"cwd": folder, "env": os.environ | {"JALON_DB": str(db), "ENRICH_URL": api.url}}
        workers = [stack.enter_context(subprocess.Popen(command, stderr=subprocess.DEVNULL, **place)) for _ in range(3)]
        for worker in workers:
            stack.callback(worker.kill)

        serve(API["RATE"])
        overtakers = [serve_the_small_tenant()]
        serve(calls // 2)
        wait_for(lambda: _kill_a_holder(workers, client))
        serve(calls // 2)
        measured = api.served[: len(api.served) // API["RATE"] * API["RATE"] - API["RATE"] + 1]
        used = (len(measured) - 1) / (measured[-1].at - measured[0].at) / API["RATE"]

        wait_for(lambda: not client.runs(state="pending", limit=1), 120)
        assert waiting() >= backlog - len(api.served) - 300
        overtakers.append(serve_the_small_tenant())

        api.busy_seconds = PAUSE_SECONDS
        wait_for(lambda: any(limiter.paused_until for limiter in client.limiters()))
        serve(API["RATE"])
        # Those that had their permits already may still arrive.
        early = [call for call in api.served if api.busy_at + 0.5 < call.at < api.busy_at + PAUSE_SECONDS]

        for worker in workers:
            worker.terminate()
            worker.wait(30)
        return Report(api.refusals, used, overtakers, len(early), len(_holders(client)))


def _holders(client):
    """From the table itself, since `jalon limiters` leaves out what a dead process holds."""
    query = "SELECT owner FROM tickets WHERE state = 'held'"
    rows = client._call(lambda engine: engine._host.read(lambda reader: reader.db.execute(query).fetchall()))
    return [owner for (owner,) in rows]


def _kill_a_holder(workers, client):
    """It is frozen first, so that it is sure to die with a permit."""
    for owner in _holders(client)[:1]:
        worker = next(worker for worker in workers if owner.startswith(f"owner-{worker.pid}-"))
        worker.send_signal(signal.SIGSTOP)
        is_caught = owner in _holders(client)
        worker.send_signal(signal.SIGKILL if is_caught else signal.SIGCONT)
        return is_caught
    return False
