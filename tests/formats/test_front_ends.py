"""Programs, batches, schedules and agents that a release left paused go on, wherever their code is by now.

Their runs name that release's modules, so only public names are used here. Each effect is a line in the file
`effects`, which starts with the lines that the release wrote.
"""

import csv
import sys
from pathlib import Path

import pytest
from formats.restoring import HERE, restore

import jalon
from jalon.testing import Engine, Script

# Each format's file has the same lines.
BEFORE = (HERE / "v1_front_ends/effects").read_text().splitlines()
SCHEDULES = {
    "shell-schedule": ("shell-schedule ran", "shell-schedule ran"),
    "agent-schedule": ("agent-schedule looked", "All is well."),
    "program-schedule": ("program-schedule counted", "PROGRAM-SCHEDULE COUNTED"),
    "workflow-schedule": ("workflow-schedule reported", "workflow-schedule reported"),
}

pytestmark = pytest.mark.parametrize(
    ("store", "version"),
    [("sqlite", 1), ("postgres", 1), ("sqlite", 2), pytest.param("postgres", 2, marks=pytest.mark.chaos)],
)


@pytest.fixture
def db(version, project, url, monkeypatch):
    monkeypatch.chdir(project.folder)
    # Loading a run's code adds to both.
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delitem(sys.modules, "flow", raising=False)
    yield restore(f"v{version}_front_ends", project.folder, url)
    sys.modules.pop("flow", None)


def new_effects():
    return Path("effects").read_text().splitlines()[len(BEFORE) :]


def results_of(batch):
    with open(f"{batch}.out.csv", encoding="utf-8-sig") as file:
        return [row["result"] for row in csv.DictReader(file)]


async def test_its_chains_are_intact_and_each_run_shows_as_it_was_left(db):
    async with Engine(db) as engine:
        verified = await engine.verify()
        runs = [await engine.inspect(id) for id in ("program", "goal", "delegating", "summed")]
        passes = [await engine.inspect(await engine.find(name)) for name in ("refunds", "orders", "topics")]
    assert (verified.verdict, verified.runs) == ("intact", 24)
    assert {run.id: (run.state, *sorted(request.kind for request in run.requests)) for run in runs} == {
        "program": ("waiting", "approval"),
        "goal": ("waiting", "approval"),
        "delegating": ("waiting", "approval"),
        "summed": ("waiting", "approval", "approval", "approval", "doubt"),
    }
    counts = [tuple(run.counts[state] for state in ("done", "waiting", "pending")) for run in passes]
    assert counts == [(2, 1, 2), (1, 2, 0), (1, 2, 0)]


@pytest.mark.parametrize(
    ("id", "result", "effects"),
    [
        ("program", "PROGRAM PEN HELD, PROGRAM PEN SENT", ["program pen sent"]),
        ("goal", "Fixed.", ["goal third", "goal fourth"]),
        ("delegating", "Shipped.", ["delegating sealed", "delegating after"]),
    ],
    ids=["program", "goal", "sub-agent"],
)
async def test_a_run_goes_on_from_its_request(db, id, result, effects):
    async with Engine(db, script=Script(approve=True)) as engine:
        assert (await engine.resume(id, wait=True)).result == result
        assert (await engine.replay(id)).divergence is None
        assert (await engine.verify(id)).ok
    assert new_effects() == effects


async def test_a_run_goes_on_from_a_summary_with_every_kind_of_record(db):
    script = Script(approve=True, resolve=[{"applied": "found"}], signals={"last": [9]})
    async with Engine(db, script=script) as engine:
        run = await engine.resume("summed", wait=True)
        assert (await engine.replay("summed")).divergence is None
    pages = [f"summed page {number}" for number in range(12)]
    assert run.result == [[True, True, 1, 1, "blue", 30, 3], "found", 9, "Asked.", pages]
    assert sorted(new_effects()) == ["summed allowed", "summed page 11"]


@pytest.mark.parametrize(
    ("name", "results", "effects"),
    [
        ("refunds", ["10", "200", "30", "400", "50"], ["hold d", "hold e", "pay b", "pay d", "pay e"]),
        ("orders", [f"ORDERS {it} HELD, ORDERS {it} SENT" for it in ("TEA", "JAM", "OIL")], ["jam sent", "oil sent"]),
        ("topics", ["Written."] * 3, ["published"] * 2),
    ],
    ids=["workflow", "program", "agent"],
)
async def test_a_batch_finishes_its_rows(db, name, results, effects):
    async with Engine(db) as engine:
        run = await engine.resume(await engine.find(name))
        for request in await engine.requests(run.id):
            await engine.approve(request.run, request.id)
        run = await engine.resume(run.id)
    assert (run.state, run.counts["done"]) == ("done", len(results))
    assert results_of(name) == results
    assert sorted(new_effects()) == [f"{name} {effect}" for effect in effects]


async def test_a_new_pass_knows_the_rows_of_the_old_one(db):
    program = jalon.program("shop.tb", "Order", manifest="manifest.json")
    writer = jalon.agent(".jalon/agents/writer.md")
    async with Engine(db) as engine:
        orders = await engine.batch(program, "orders.csv", name="orders")
        topics = await engine.batch(writer, "topics.csv", name="topics", task="Write of {topic}.")
    assert [(run.counts["done"], run.counts["waiting"]) for run in (orders, topics)] == [(1, 2), (1, 2)]
    assert new_effects() == []


async def test_each_schedule_fires_at_its_next_time_and_not_before(db):
    async with Engine(db) as engine:
        # Or it would go on too, once the clock moves.
        await engine.stop(await engine.find("refunds"))
        await engine.advance("22h")
        assert new_effects() == []
        await engine.advance("2h")
        for name, (_, preview) in SCHEDULES.items():
            runs = sorted((run["createdAt"], run["preview"]) for run in await engine.schedules.runs(name))
            assert runs == [(f"2030-01-0{day}T01:00:00+00:00", preview) for day in (1, 2)]
            assert (await engine.schedules.show(name))["nextAt"] == "2030-01-03T01:00:00+00:00"
    assert sorted(new_effects()) == sorted(effect for effect, _ in SCHEDULES.values())


def test_a_new_process_finds_the_code_of_a_batch_and_of_its_program(version, project, url):
    """In the tests' own process, every module may have been imported already."""
    file = restore(f"v{version}_front_ends", project.folder)
    if url:
        project.jalon("migrate", "--to", url, env={"JALON_DB": str(file)})
    (project.folder / "seen.json").write_text(project.jalon("requests", "orders", "--json").stdout)
    project.jalon("approve", "--from", "seen.json")
    assert project.json("resume", "orders", "--no-wait", fresh=True)["counts"]["done"] == 3
    assert sorted(project.effects[len(BEFORE) :]) == ["orders jam sent", "orders oil sent"]
