"""Runs that a release left paused, with models and sets in them, go on with the digests that it gave them."""

import json
import sys

import pytest
from formats import make_values
from formats.restoring import HERE, on_both_stores, restore
from msgspec.structs import replace

import jalon
from jalon.journal.format.entries import Target
from jalon.statemachine.batches import identity
from jalon.statemachine.core.engine import loading
from jalon.testing import Engine, Script


@pytest.fixture(params=[1, 2])
def version(request):
    return request.param


@pytest.fixture
def flow(version, project, url, monkeypatch):
    restore(f"v{version}_values", project.folder, url)
    monkeypatch.chdir(project.folder)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delitem(sys.modules, "flow", raising=False)
    loading.load_workflow(Target("python", "models", "flow.py", "flow", "."))
    yield sys.modules["flow"]
    del sys.modules["flow"]


@on_both_stores
async def test_what_was_recorded_is_replayed_as_it_was_and_what_is_new_is_kept_whole(flow, project):
    async with Engine(project.db, script=Script(approve=True)) as engine:
        assert (await engine.verify()).ok
        models = await engine.run(make_values.calls_of(flow)["models"], id="models", wait=True)
        machine = await engine.resume("machine", wait=True)
        assert models.result == [{"name": "D"}, ["name", "tags"]]
        assert [change["name"] for change in machine.to_json()["result"]] == ["0", "1"]
        assert [(await engine.replay(id)).divergence for id in ("models", "machine")] == [None, None]
        with pytest.raises(jalon.InvalidInput, match="other input"):
            await engine.run(flow.models(flow.Change(name="other"), flow.Order(2, flow.Change())), id="models")
    assert project.effects == ["send ['name']", "draft E"]


@pytest.mark.parametrize("version", [1])
async def test_a_step_whose_annotation_is_now_refused_still_runs_in_an_earlier_run(flow, project):
    async with Engine(project.db) as engine:
        entries = await engine._host.read(lambda reader: reader.entries("models"))
        [before] = (seq for seq, entry in enumerate(entries) if getattr(entry, "name", "") == "connect")
        await engine.fork("models", at=before, fork_id="before")
        assert [request.kind for request in (await engine.resume("before")).requests] == ["question"]


@on_both_stores
def test_a_loop_over_a_set_keeps_the_order_that_it_had(flow, version, project):
    # Format 1 relies on the hash seed that it was made with. Format 2 must not.
    env = {"PYTHONHASHSEED": str(version)}
    assert project.jalon("approve", "sets", "r1", "--resume", env=env, fresh=True).stdout.endswith("5\n")
    assert project.effects == []


async def test_rows_keep_their_keys(flow, version, monkeypatch):
    # As for a batch that this version began. Keys have a mark in front, for how their batch reads headers.
    monkeypatch.setattr(identity, "with_naming", lambda reader, spec: replace(spec, naming=version))
    stored = json.loads((HERE / f"v{version}_values/row_ids.json").read_text())
    async with Engine("rows.db") as engine:
        assert await make_values.row_ids(engine, flow) == stored
