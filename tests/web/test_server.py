"""The real `jalon ui`, and the processes that it starts."""

import json
import re
import socket
from pathlib import Path

import pytest
from support.liveness import wait_for

import jalon
from jalon.cli.web.offers import read_offers

FLOW = """
    probe.mark(f"imported by {os.getpid()}")

    @jalon.step
    def note(text: str) -> str:
        probe.mark(text)
        return os.environ.get("JALON_UI_TOKEN", "no token")

    @jalon.workflow
    async def main(amount: int = 1) -> str:
        try:
            await jalon.approve({"amount": amount})
        except jalon.Cancelled:
            await note("cleaned up")
            raise
        return await note(f"paid {amount}")
"""
# In one process, since starting takes most of a command's time.
FOUR_COMMANDS = """
from jalon.cli.app import build
for line in ("workflow run", "workflows --all", "requests", "logs run"):
    build()([*line.split(), "--json"], standalone_mode=False)
    print(end="\\0", flush=True)
"""


def settled(client, label, run="run"):
    wait_for(lambda: client.get(f"/api/runs/{run}").json()["label"] == label)
    return client.get(f"/api/runs/{run}").json()


@pytest.mark.chaos
def test_a_served_target_is_started_answered_stopped_and_resumed_outside_the_server(project, ui):
    project.write(FLOW)
    client = ui("--serve", "flow.py:main")
    assert client.token not in client.link
    assert client.post("/api/runs", json={"target": "./flow.py:main"}).status_code == 403
    unfit = client.post("/api/runs", json={"target": "flow.py:main", "input": {"amount": "much"}})
    assert unfit.status_code == 400 and "amount" in unfit.json()["error"]
    started = client.post("/api/runs", json={"target": "flow.py:main", "input": {"amount": 7}, "id": "run"})
    assert (started.status_code, started.json()["id"]) == (200, "run")
    settled(client, "waiting for an answer")
    assert client.post("/api/runs", json={"target": "flow.py:main", "id": "run"}).status_code == 409
    assert client.post("/api/runs/run/stop").json()["reason"] == "stopped"

    printed = project.python("-c", FOUR_COMMANDS).stdout
    *reports, events = (
        client.get(f"/api/{path}").json() for path in ("runs/run", "runs", "requests", "runs/run/events")
    )
    *documents, lines, _ = printed.split("\0")
    assert reports == [json.loads(each) for each in documents]
    assert events == [json.loads(line) for line in lines.splitlines()]

    answered = client.post("/api/runs/run/requests/r1/answer", json={"approve": True, "resume": True})
    assert answered.json()["reason"] == "stopped"
    assert client.post("/api/runs/run/resume").status_code == 200
    assert settled(client, "done")["result"] == "no token"
    assert project.effects.count("paid 7") == 1 and f"imported by {client.process.pid}" not in project.effects


@pytest.mark.chaos
def test_a_cancellation_cleans_up_and_code_that_is_gone_is_told(project, ui, tmp_path):
    project.write(FLOW)
    project.run(code=3)
    project.jalon("run", "flow.py:main", "--id", "other", "--no-wait", code=3)
    client = ui(cwd=tmp_path, token="")
    assert client.post("/api/runs/run/cancel").json()["reason"] == "cancelled" and "cleaned up" in project.effects
    assert client.post("/api/runs/run/resume").status_code == 409
    (project.folder / "flow.py").unlink()
    answered = client.post("/api/runs/other/requests/r1/answer", json={"approve": True, "resume": True})
    assert answered.status_code == 200 and "which is gone" in answered.json()["resumeError"]
    assert client.get(client.link).status_code == 303
    client.process.terminate()
    ending = project.finish(client.process)
    assert len(client.token) >= 40 and client.token not in ending.stdout + ending.stderr


def test_the_api_page_runs_as_it_says_with_a_worker(project, ui):
    docs = Path(__file__).resolve().parents[2]
    (project.folder / "flow.py").write_text(
        re.search(r"```python\n(.*?)```", (docs / "README.md").read_text(), re.S)[1]
    )
    page = (docs / "docs/http-api.md").read_text()
    client = ui(*re.search(r"^jalon ui (.*) &$", page, re.M)[1].split())
    calls = re.findall(r"^api (/\S+)(?: -d '(.*)')?", page, re.M)
    for (path, body), label in zip(calls, ("waiting for an answer",) * 2 + ("done",) * 2, strict=True):
        reply = client.request("POST" if body else "GET", path, content=body)
        assert reply.status_code == 200, reply.text
        settled(client, label, "last")
    assert reply.json()["result"] == "paid 120"
    client.process.terminate()
    assert "refund-17: done" in project.finish(client.process).stderr


def test_what_cant_be_served_is_told_at_once(project):
    with pytest.raises(jalon.InvalidInput, match="no file"):
        read_offers(["missing.py:main"], {}, None)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Choose another --port" in project.jalon("ui", "--port", taken.getsockname()[1], code=2).stderr
