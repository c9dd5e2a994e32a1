"""Serving a program, and its `on request` triggers."""

import asyncio
import re
from pathlib import Path

import pytest
from support.liveness import wait_for

import jalon
from jalon.cli.web.offers import read_offers
from jalon.statemachine.engine_access import tokens_of

PAGE = Path(__file__).resolve().parents[2] / "docs/http-api.md"
SOURCE = f"""module shop
strategy Main
    takes amount as Int
    gives Int
    do
        give amount * 2
trigger Poke
    on request GET "/poke/{{é}}"
    runs strategy Main
    with amount as 1
{re.search(r"trigger OnOrder[^`]*", PAGE.read_text())[0]}"""
ORDER = {"order": {"amount": 21}}


@pytest.fixture
def program(project):
    (project.folder / "shop.tb").write_text(SOURCE)
    return str(project.folder / "shop.tb")


@pytest.mark.chaos
def test_a_request_starts_a_run_that_finishes(program, ui):
    client = ui("--serve", "shop.tb", "--initiator", "the shop")
    run = client.post("/orders/new", json=ORDER).json()
    wait_for(lambda: client.get(f"/api/runs/{run['id']}").json()["result"] == 42)
    for tab in ("timeline", "entries", "details"):
        assert (page := client.get(f"/runs/{run['id']}", params={"tab": tab})).status_code == 200
    assert "the shop" in page.text


async def test_the_days_limit_holds_across_servers_and_prunes(world, site, program):
    offers = read_offers([program], {}, None)
    async with site(offers=offers) as one, site(offers=offers) as other:
        for body in ({}, {"order": {"amount": "many"}}, [1]):
            assert (await one.post("/orders/new", json=body)).status_code == 400
        replies = await asyncio.gather(*(client.post("/orders/new", json=ORDER) for client in (one, other) * 3))
        assert sorted(reply.status_code for reply in replies) == [200] * 2 + [429] * 4
        async with world.engine() as engine:
            runs = await engine.resume_all()
            assert [run.result for run in runs.values()] == [42, 42]
            assert (await engine.logs(min(runs)))[0].entry.timeout_us == 60_000_000
            assert len((await engine.prune("0s")).removed) == 2
        assert (await one.post("/orders/new", json=ORDER)).status_code == 429
        world.clock.advance("1d")
        assert (await one.post("/orders/new", json=ORDER)).status_code == 200


async def test_a_trigger_fires_only_for_a_bearer_and_its_own_method(site, program):
    async with site(offers=read_offers([program], {}, None)) as client:
        await client.post("/api/session")
        refused = [await client.get("/poke/{é}", headers={"Authorization": ""}), await client.head("/poke/{é}")]
        refused += [await client.get("/poke/other"), await client.post("/api/runs", json={"target": program})]
        assert [reply.status_code for reply in refused] == [401, 405, 404, 403] and "Bearer" in refused[0].json()[
            "error"
        ]
        assert (await client.get("/api/runs")).json() == []
        assert (await client.get("/poke/{é}")).json()["state"] == "pending"


async def test_a_named_strategy_is_a_target_and_a_taken_path_is_refused(world, site, program):
    target = f"{program}:Main"
    async with site(offers=read_offers([target], {}, None)) as client:
        assert (await client.post("/api/runs", json={"target": target})).status_code == 400
        await client.post("/api/runs", json={"target": target, "input": {"amount": 4}, "id": "run"})
    assert (await world.resume()).result == 8
    Path(program).write_text(SOURCE.replace("/orders/new", "/api/runs/x/stop"))
    with pytest.raises(jalon.InvalidInput, match="which is taken"):
        async with site(offers=read_offers([program], {}, None)):
            pass


async def test_a_read_only_token_starts_no_run_even_by_a_get(world, site, program):
    async with world.engine() as engine:
        token = await tokens_of(engine).add("audit", (), is_read_only=True)
        async with site({"Authorization": f"Bearer {token}"}, read_offers([program], {}, None)) as client:
            assert (await client.get("/poke/{é}")).status_code == 403
        assert await engine.runs(all=True) == []
