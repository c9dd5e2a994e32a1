"""An agent's calls to its model take the limiter that the settings give."""

import json

import pytest
from support.model_server import error

from jalon.specs.settings import read_settings
from jalon.specs.text import InvalidFile
from jalon.testing import Engine


async def test_agents_share_the_rate_in_the_settings_and_an_edit_applies_at_the_next_call(team):
    team.script = {"Main": ["Done."]}
    team.global_settings(modelLimiter={"rate": "1/h"})
    async with Engine() as engine:
        runs = [await engine.run(team.call()) for _ in range(3)]
        assert [run.state for run in runs] == ["done", "waiting", "waiting"]
        assert runs[1].waiting_for == [{"kind": "limiter", "name": "model", "until": None}]
        await engine.advance("1h")
        assert len(team.requests("Main")) == 2
        team.global_settings(modelLimiter={"rate": "5/h"})
        assert (await engine.resume(runs[2].id)).result == "Done."
        assert not (await engine.replay(runs[2].id)).divergence


async def test_a_429_pauses_every_agent(team):
    team.script = {"Main": [[error(429, "Slow down.", {"Retry-After": "120"}), "Done.", "Done."]]}
    team.write(".jalon/settings.json", json.dumps({"modelLimiter": {"name": "openai", "rate": "50/s"}}))
    async with Engine() as engine:
        runs = [await engine.run(team.call()) for _ in range(2)]
        await engine.advance("119s")
        assert len(team.requests("Main")) == 1
        assert [await engine.result(run.id) for run in runs] == ["Done.", "Done."]


def test_a_project_adds_a_limiter_and_cannot_replace_the_global_one(team):
    team.global_settings(modelLimiter={"concurrency": 2})
    team.write(".jalon/settings.json", json.dumps({"modelLimiter": {"concurrency": 99}}))
    team.write(".jalon/settings.local.json", json.dumps({"modelLimiter": {"name": "mine", "concurrency": 1}}))
    settings = read_settings([team.folder / ".jalon"])
    assert [(it.name, it.concurrency) for it in settings.model_limiters] == [("model", 2), ("mine", 1)]
    assert "`modelLimiter` is ignored" in settings.warnings[0]


@pytest.mark.parametrize("given", ["20/s", {}, {"rate": "fast"}, {"concurrency": 0}, {"rate": "1/s", "by": "model"}])
def test_a_limiter_that_cannot_be_read_names_its_file(team, given):
    team.global_settings(modelLimiter=given)
    with pytest.raises(InvalidFile, match=r"settings.json: `modelLimiter` can't be read: .* Write it like"):
        read_settings()
