"""A journal of each released format must open, and each of its runs must go on from where it stood."""

import re
import sys

import pytest
from formats.restoring import HERE, on_both_stores, restore

from jalon.journal.format.entries import FORMAT_VERSION
from jalon.statemachine.core.engine.loading import import_plug_in
from jalon.testing import Engine, Script


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def version(request):
    return request.param


@pytest.fixture
def journal(version, tmp_path, url, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # Loading a run's code adds to both.
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delitem(sys.modules, "flow", raising=False)
    yield restore(f"v{version}", tmp_path, url)
    sys.modules.pop("flow", None)


async def runs_found_by_path(engine):
    return [run for run in await engine.runs(all=True) if not run.id.startswith("served-")]


@on_both_stores
async def test_it_shows_each_run_as_it_was_left(journal):
    async with Engine(journal) as engine:
        assert (await engine.verify()).ok
        runs = [await engine.inspect(summary.id) for summary in await runs_found_by_path(engine)]
    assert {run.id: (run.reason or run.state, *(request.kind for request in run.requests)) for run in runs} == {
        "done": ("done",),
        "failed": ("failed",),
        "doubt": ("waiting", "doubt"),
        "approval": ("waiting", "approval"),
        "answered": ("waiting",),
        "stopped": ("stopped", "approval"),
        "cancelled": ("cancelled",),
        "question": ("waiting", "question"),
        "signal": ("waiting",),
        "timer": ("waiting",),
        "retry": ("waiting",),
        "groups": ("waiting", "approval"),
        "machine": ("waiting", "approval"),
        "pending": ("pending",),
        "interrupted": ("interrupted",),
        "interrupted-key": ("interrupted",),
        "agent": ("waiting", "approval"),
        "goal": ("waiting", "question"),
    }


@on_both_stores
async def test_it_resumes_each_run_and_repeats_no_step(journal, version, tmp_path):
    script = Script(
        approve=True,
        reply=lambda question: "Use main." if question.run == "goal" else {"item": "asked", "amount": 7},
        resolve=lambda doubt: {"applied": "paid before"} if doubt.run == "doubt" else {"retry": True},
        signals={"awaited": [2], "go": ["went"]},
    )
    effects = []
    async with Engine(journal, script=script, resources={"effects": effects, "trouble": {}}) as engine:
        runs = {run.id: await engine.resume(run.id, wait=True) for run in await runs_found_by_path(engine)}
    assert runs.pop("cancelled").reason == "cancelled"
    recorded = (HERE / f"v{version}/journal.sql").read_text()
    [token] = re.findall(r'"name":"uuid","value":"(.*?)"', recorded)
    assert {id: run.result for id, run in runs.items()} == {
        "done": "paid 40",
        "failed": "paid 60",
        "doubt": "paid before",
        "approval": "paid 80",
        "answered": "paid 80",
        "stopped": "paid 70",
        "question": "paid 7",
        "signal": [1, 2, 3],
        "timer": f"{token} after 7 days",
        "retry": "shipped",
        "groups": ["winner 1", "paid 10", "Rejected", "paid 30", "went"],
        "machine": ["round"] * 12,
        "pending": "paid 70",
        "interrupted": "paid 110",
        "interrupted-key": "shipped",
        "agent": "Shipped.",
        "goal": "Fixed.",
    }
    assert (runs["agent"].to_json()["verification"], runs["goal"].to_json()["rounds"]) == ("passed", "3")
    assert (tmp_path / "shipped").read_text() == "once\n"
    charged = ("failed", "approval", "answered", "stopped", "asked", "ccc", "pending", "interrupted")
    keys = re.findall(r'"name":"ship","effect":"idempotent","key":"(\w+)".*?"item":"(.*?)"', recorded)
    shipped = [f"ship {item} {key}" for key, item in keys]
    assert sorted(effects) == sorted(
        ["price pending", "price round", *(f"charge {item}" for item in charged), *shipped]
    )


@on_both_stores
async def test_it_fires_its_schedule(journal):
    async with Engine(journal, resources={"effects": [], "trouble": {}}) as engine:
        assert (await engine.schedules.show("nightly"))["status"] == "paused"
        await engine.schedules.resume("nightly")
        await engine.advance("2h")
        [run] = await engine.schedules.runs("nightly")
    assert (run["createdAt"], run["preview"]) == ("2030-01-01T01:30:00+00:00", "paid 90")


@on_both_stores
@pytest.mark.parametrize("version", [2])
async def test_its_served_runs_go_on_with_all_that_they_had(journal):
    service, effects = import_plug_in(str(HERE / "v2/service.py")), []
    async with Engine(journal, resources={"effects": effects}, serve=[service]) as engine:
        orders = await engine.runs(tags={"customer": "c1"})
        assert [(run.id, run.status) for run in orders] == [
            (id, {"stage": "declined"}) for id in ("served-resumed", "served-waiting")
        ]
        for id in ("served-waiting", "served-resumed", "served-pending"):
            assert await engine.signal(id, "paid", 1, key="event-1") == (id == "served-pending")
            await engine.signal(id, "paid", 2, key="event-2")
            assert await engine.result(id) == ["EUR", 51, 1, 2]
            assert (await engine.inspect(id)).version == "2"
        assert await engine.result("served-saved") == "2030-01-07"
        assert [chunk["value"] async for chunk in engine.stream("served-saved")] == ["attempt 1", "attempt 2"]
        for id in ("served-spent", "served-at-a-step", "served-at-the-start"):
            assert (await engine.result(id), (await engine.inspect(id)).cost) == (id, 0.25)
        assert await engine.result("served-debounced") == "last"
    assert effects == ["charge"]


@on_both_stores
def test_it_resumes_from_the_command_line(project, version, url):
    restore(f"v{version}", project.folder, url)
    project.jalon("signal", "signal", "awaited", "2")
    assert project.json("resume", "signal", "--no-wait")["result"] == [1, 2, 3]
