"""Named tokens: who answered is a fact, and what they may do is the token's to say."""

import re
from pathlib import Path

import pytest
from formats.restoring import on_both_stores
from support.liveness import wait_for
from support.pages import words

import jalon
from jalon.statemachine.engine_access import tokens_of


@jalon.workflow
async def payout() -> list[jalon.Approval]:
    return [
        await jalon.approve("Pay?", role="finance"),
        await jalon.approve("Sure?", distinct_from="previous"),
    ]


async def bearer(world, name, *roles, read_only=False):
    async with world.engine() as engine:
        return {"Authorization": f"Bearer {await tokens_of(engine).add(name, roles, is_read_only=read_only)}"}


def answer(client, request="r1", **body):
    return client.post(f"/api/runs/run/requests/{request}/answer", json={"approve": True} | body)


@on_both_stores
async def test_an_answer_has_its_tokens_name_and_roles_whatever_it_claims(world, site):
    await world.run(payout())
    async with site(await bearer(world, "bob")) as bob, site(await bearer(world, "Ada", "finance", "ops")) as ada:
        refused = await answer(bob, by="ada", roles=["finance"])
        assert refused.status_code == 409 and "The token of bob lacks it" in refused.text
        said = (await answer(ada, by="mallory", roles=["root"])).json()["answer"]
        assert (said["by"], said["verified"], said["roles"]) == ("Ada", True, ["finance", "ops"])
        await world.resume()
        assert "Ada approved r1, so someone else must approve r2." in (await answer(ada, "r2", by="bob")).text
        await answer(bob, "r2")
        assert "Approved by Ada (verified, as finance, ops)" in words(await bob.get("/runs/run"))
    assert [(it.by, it.verified) for it in (await world.resume()).result] == [("Ada", True), ("bob", True)]
    assert "r2 answered by bob (verified): approved" in [event.what for event in await world.logs()]


async def test_a_claim_made_with_the_servers_token_never_reads_as_verified(world, site):
    await world.run(payout())
    async with site() as client:
        assert not (await answer(client, by="ada (verified)", roles=["finance"])).json()["answer"]["verified"]
        assert "ada (verified) (only claimed, as finance)" in words(await client.get("/runs/run"))
        assert "a name that is only claimed" in words(await client.get("/runs/run?tab=entries"))


async def test_a_read_only_token_sees_everything_and_gets_403_on_every_act(world, site):
    head = (await world.run(payout())).head
    async with site(await bearer(world, "audit", read_only=True)) as client:
        acts = [route for route in client._transport.app._app.routes if "POST" in getattr(route, "methods", ())]
        paths = {re.sub(r"\{\w+\}", "run", route.path) for route in acts} - {"/api/session"}
        assert len(paths) >= 9
        assert {(await client.post(path, json={"approve": True})).status_code for path in paths} == {403}
        for path in ("/", "/runs/run"):
            page = await client.get(path)
            assert "Pay?" in words(page) and not re.search(r"data-answer=|data-opens|data-pick", page.text)
    assert (await world.inspect()).head == head


@on_both_stores
async def test_removal_ends_the_token_and_its_cookie_at_once(world, site):
    headers = await bearer(world, "ada")
    async with site(headers) as program, site({"Origin": "http://localhost:8765"}) as browser:
        await browser.post("/api/session", headers=headers)
        assert [(await it.get("/api/runs")).status_code for it in (program, browser)] == [200, 200]
        async with world.engine() as engine:
            await tokens_of(engine).remove("ADA")
        await bearer(world, "ada")
        assert [(await it.get("/api/runs")).status_code for it in (program, browser)] == [401, 401]


async def test_stops_signals_and_sign_out(world, site):
    await world.run(payout())
    headers = await bearer(world, "ada")
    async with site({"Origin": "http://localhost:8765"}) as browser:
        await browser.post("/api/session", headers=headers)
        await browser.post("/api/runs/run/signals/go")
        await browser.post("/api/runs/run/stop", json={"by": "bob"})
        await browser.delete("/api/session")
        assert (await browser.get("/api/runs")).status_code == 401
    assert {"signal go sent by ada", "stop requested by ada"} <= {event.what for event in await world.logs()}


def test_the_commands_print_a_token_once_and_store_only_its_hash(project):
    token = project.jalon("token", "add", "ada", "--role", "finance").stdout.strip()
    project.jalon("token", "add", "audit", "--read-only")
    assert "has a token already" in project.jalon("token", "add", "Ada", code=1).stderr
    assert "printable" in project.jalon("token", "add", " ", code=2).stderr
    listed = project.json("token", "list")
    assert [(it["name"], it["roles"], it["readOnly"]) for it in listed] == [
        ("ada", ["finance"], False),
        ("audit", [], True),
    ]
    stored = b"".join(file.read_bytes() for file in Path(project.folder).glob("journal.db*") if file.is_file())
    assert len(token) > 40 and token.encode() not in stored and token not in project.jalon("token", "list").stdout
    project.jalon("token", "remove", "ada")
    assert "no token for ada" in project.jalon("token", "remove", "ada", code=1).stderr


def test_whoever_starts_a_run_with_a_token_is_its_initiator_and_cancels_under_that_name(project, ui):
    project.write("""
        @jalon.workflow
        async def main() -> None:
            await jalon.approve("Mine?", distinct_from="initiator")
    """)
    client = ui("--serve", "flow.py:main")
    client.headers["Authorization"] = f"Bearer {project.jalon('token', 'add', 'ada').stdout.strip()}"
    client.post("/api/runs", json={"target": "flow.py:main", "id": "run"})
    wait_for(lambda: client.get("/api/requests").json())
    assert "ada started this run" in answer(client).text
    assert "Cancelled by ada" in client.post("/api/runs/run/cancel").json()["error"]


@pytest.mark.chaos
def test_a_stream_ends_when_its_token_is_removed(project, ui):
    project.write("""
        @jalon.step
        async def talk() -> None:
            while True:
                jalon.current().emit("more")
                await asyncio.sleep(0.02)

        @jalon.workflow
        async def main() -> None:
            await talk()
    """)
    headers = {"Authorization": f"Bearer {project.jalon('token', 'add', 'ada').stdout.strip()}"}
    client, running = ui(), project.start()
    wait_for(lambda: client.get("/api/runs/run").status_code == 200)
    with client.stream("GET", "/api/runs/run/stream", headers=headers) as response:
        lines = response.iter_lines()
        assert next(lines) == "id: 1"
        project.jalon("token", "remove", "ada")
        assert "event: end" not in list(lines)
    assert running.poll() is None
