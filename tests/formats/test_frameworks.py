"""An agent of each framework that a release left waiting goes on, and pays for no model call again."""

import pytest
from formats.restoring import on_postgres_in_chaos, restore
from formats.v2_frameworks import helpers
from support.frameworks import FRAMEWORKS
from support.model_server import ModelServer

from jalon.testing import Engine, Script


@pytest.fixture
def db(tmp_path, url, monkeypatch):
    for name in ("LANGSMITH_TRACING", "LANGCHAIN_TRACING_V2"):
        monkeypatch.delenv(name, raising=False)
    return restore("v2_frameworks", tmp_path, url)


@on_postgres_in_chaos
@pytest.mark.parametrize("id", FRAMEWORKS)
async def test_it_goes_on_from_its_request_with_its_conversation(db, id):
    script, effects = Script(approve=True, reply=["yes"]), []
    with ModelServer(helpers.answer) as model:
        async with Engine(db, script=script, serve=[helpers.workflow_of(model.url, effects)]) as engine:
            [request] = await engine.requests(id)
            assert request.subject == {"tool": "refund", "arguments": {"amount": 120}}
            run = await engine.resume(id, wait=True)
            assert (run.result, run.tokens, effects) == ("All done.", 45, ["refund 120"])
            assert (await engine.replay(id)).divergence is None
            assert (await engine.verify()).ok
    [asked] = model.requests
    assert [it["content"] for it in asked.messages if it["role"] == "tool"] == ["found 17", "found 18", "refunded"]
