"""The runs of `v2_features` go on: on SQLite, copied to PostgreSQL, and from a dump of PostgreSQL's own journal.

Each effect is a line in the file `effects`, which starts empty.
"""

import csv
import importlib
import json
import os
import sys
from decimal import Decimal
from pathlib import Path

import pytest
from formats.make import copy_project
from formats.restoring import AUDIT_KEY, HERE, TOKEN, restore
from support.liveness import wait_for
from support.postgres import query

import jalon
from jalon.statemachine.engine_access import tokens_of
from jalon.statemachine.testing.clock import START, ManualClock
from jalon.statemachine.tokens import session_of
from jalon.testing import Engine, Script

pytestmark = pytest.mark.parametrize(
    ("store", "is_dump"),
    [
        pytest.param("sqlite", False, id="sqlite"),
        pytest.param("postgres", False, id="copied", marks=pytest.mark.chaos),
        pytest.param("postgres", True, id="dump", marks=pytest.mark.chaos),
    ],
)


@pytest.fixture
def db(project, url, is_dump, monkeypatch):
    monkeypatch.chdir(project.folder)
    copy_project("v1_front_ends", project.folder)
    Path("effects").write_text("")
    address = restore("v2_features", project.folder, None if is_dump else url)
    if is_dump:
        query(url, (HERE / "v2_features/postgres.sql").read_text())
        address.unlink()
    monkeypatch.setenv("JALON_AUDIT_KEY", AUDIT_KEY)
    return project.db


@pytest.fixture
def flow(db, monkeypatch):
    # Loading a run's code adds to both.
    monkeypatch.setattr(sys, "path", [*sys.path, os.getcwd()])
    yield importlib.import_module("features")
    del sys.modules["features"]


async def test_it_is_intact_and_shows_each_run_as_it_was_left(db):
    async with Engine(db) as engine:
        assert (await engine.verify(allow_plain=True)).verdict == "intact"
        ids = [run.id for run in await engine.runs(all=True)]
        runs = [await engine.inspect(id) for id in ids if not id.startswith(("wf_", "row_"))]
    waiting = "announced embedded summed noted other-model refused fork keyed signed second third voided lapsed"
    assert {run.id: run.reason or run.state for run in runs} == (
        dict.fromkeys(waiting.split(), "waiting")
        | dict.fromkeys(("unannounced", "original", "first"), "done")
        | dict.fromkeys(("cut-short", "inbox"), "interrupted")
    )


def shopped(name, last):
    return [f"{name} greeted", f"{name} fast", f"{name} slow", last]


# By id: the result, and the effects that are left.
RUNS = {
    "embedded": (shopped("embedded", "embedded paid"), ["embedded paid"]),
    "cut-short": (shopped("cut-short", "found"), []),
    "summed": (repr([shopped("summed", "summed paid"), [Decimal(1), Decimal(2)]]), ["summed paid"]),
    "other-model": ("Written by the other model.", ["topics published"]),
    "refused": ("REFUSED HELD, REFUSED SENT", ["refused sent"]),
    "fork": ("fork paid", ["fork paid"]),
    "keyed": ("keyed paid", ["keyed paid"]),
    "voided": ("voided tried", []),
    "inbox": (["unread", 7], ["inbox spoke"]),
    "third": ("third paid", ["second held", "second paid", "third held", "third paid"]),
}


@pytest.mark.parametrize("id", RUNS)
async def test_a_run_goes_on_and_repeats_no_effect(db, flow, project, id):
    script = Script(approve=True, resolve=[{"applied": "found"}], signals={"add": ["no number", 1, 2]})
    async with Engine(db, script=script, serve=[flow]) as engine:
        assert ((await engine.resume(id, wait=True)).result, project.effects) == RUNS[id]
        assert (await engine.replay(id)).divergence is None
        assert (await engine.verify(id, allow_plain=id != "keyed")).ok


async def test_values_come_back_with_what_their_notes_hold(db, flow, project):
    async with Engine(db, script=Script(approve=True), serve=[flow]) as engine:
        run = await engine.resume("noted", wait=True)
    assert run.result == repr([Decimal("0.10"), flow.values(), flow.Parcel({1: b"a"}), flow.Parcel({2})])
    assert project.effects == []


async def test_a_step_of_a_lapsed_owner_is_left_alone_until_its_time_is_up(db, flow, project):
    async with Engine(db, script=Script(approve=True), serve=[flow]) as engine:
        assert ((await engine.resume("lapsed")).state, project.effects) == ("waiting", [])
        assert await engine.result("lapsed") == "lapsed tried"
    assert project.effects == ["lapsed reconciled", "lapsed tried"]


async def test_chunks_and_the_key_of_an_unread_signal_are_kept(db, flow):
    async with Engine(db, serve=[flow]) as engine:
        assert not await engine.signal("inbox", "number", 8, key="event-1")
        assert [chunk["value"] async for chunk in engine.stream("inbox")] == [{"attempt": 1}, {"attempt": 2}]


async def test_a_parked_pass_goes_on_from_its_plan_and_a_later_pass_runs_no_row_again(db, flow, project):
    rows = Path("rows.csv").rename("away.csv")
    async with Engine(db, serve=[flow]) as engine:
        parked = await engine.inspect(await engine.find("rows"))
        assert [parked.counts[state] for state in ("done", "error", "waiting")] == [1, 1, 1]
        [request] = await engine.requests(parked.id)
        await engine.approve(request.run, request.id)
        await engine.resume(parked.id, lift=False)
        with open("out.csv", encoding="utf-8-sig") as file:
            results = [(row["name"], row["result"]) for row in csv.DictReader(file)]
        later = await engine.batch(flow.row, rows, name="rows", key="name")
    assert results == [("done", "done paid"), ("failed", ""), ("waiting", "waiting paid")]
    assert (later.counts["done"], later.counts["error"], project.effects) == (2, 1, ["waiting paid"])


async def test_a_pruned_run_stays_pruned(db, flow, project):
    async with Engine(db, serve=[flow]) as engine:
        assert [(run.id, run.outcome) for run in await engine.pruned()] == [
            ("pruned", "done"),
            ("pruned-keyed", "done"),
        ]
        with pytest.raises(jalon.RunPruned):
            await engine.run(flow.row("pruned", 1), id="pruned")
    assert project.effects == []


async def test_a_token_still_holds_and_its_approval_still_counts(db, flow):
    async with Engine(db, serve=[flow]) as engine:
        token = await tokens_of(engine).find(session_of(TOKEN))
        assert (token.name, token.roles) == ("Ada", ("finance",))
        for by, roles, why in (("Ada", ["finance"], "someone else"), ("Bob", [], "needs the role")):
            with pytest.raises(jalon.Refused, match=why):
                await engine.approve("signed", "r2", by=by, roles=roles)
        await engine.approve("signed", "r2", by="Bob", roles=["finance"])
        assert await engine.result("signed") == [["Ada", True], ["Bob", False]]


async def test_an_end_that_was_left_unannounced_is_told_and_an_announced_request_is_not(db, flow):
    (home := Path(os.environ["JALON_HOME"])).mkdir(exist_ok=True)
    (home / "settings.json").write_text(json.dumps({"onRequest": "cat >> told", "onEnd": "cat >> told"}))
    (told := home / "told").touch()
    (clock := ManualClock()).move_to(START + 10**9)
    async with jalon.Engine(db, clock=clock) as engine:
        assert (await engine.resume("announced")).state == "waiting"
        await engine.approve("announced", "r1")
        assert (await engine.resume("announced")).result == "announced paid"
    wait_for(lambda: told.read_text().count("\n") >= 2)
    notices = map(json.loads, told.read_text().splitlines())
    assert sorted((it["id"], it["mayRepeat"]) for it in notices) == [("announced", False), ("unannounced", True)]
