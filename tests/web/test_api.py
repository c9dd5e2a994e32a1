"""The routes that need no other process."""

from contextlib import suppress
from urllib.parse import quote

import pytest
from support.tampering import refund
from support.world import Crash

import jalon
from jalon.cli.web.offers import Offers, read_offers
from jalon.journal.store.reader import Reader

ANSWER = "/api/runs/run/requests/r1/answer"


@jalon.step
async def doubtful() -> int:
    raise jalon.OutcomeUnknown("no reply")


@jalon.step
async def die() -> None:
    raise Crash


@jalon.workflow
async def unsure() -> int:
    return await doubtful()


@jalon.workflow
async def curious() -> list[int]:
    return [await jalon.ask("How many?", type=int), await jalon.signal("a/b", type=int)]


@jalon.workflow
async def ends(how: str) -> None:
    if how == "fail":
        raise ValueError("100% wrong")
    if how == "die":
        await die()


async def test_an_answer_is_given_once_and_bound_to_its_digest(world, site):
    [request] = (await world.run(refund(120))).requests
    async with site() as client:
        stale = await client.post(ANSWER, json={"approve": True, "digest": "0" * 64})
        assert stale.status_code == 409 and "not what was shown" in stale.json()["error"]
        given = {"approve": True, "digest": request.digest, "by": "ada", "comment": "checked"}
        first, again = await client.post(ANSWER, json=given), await client.post(ANSWER, json=given)
        assert (first.json()["answered"], again.json()["answered"], again.status_code) == (["r1"], [], 200)
        contrary = await client.post(ANSWER, json={"approve": False})
        assert contrary.status_code == 409 and "already answered by ada" in contrary.json()["error"]
        events = (await client.get("/api/runs/run/events")).json()
        assert events[-1]["text"] == "r1 answered by ada: approved (checked)"
        assert (await client.get("/api/runs/run/events", params={"after": len(events) - 1})).json() == events[-1:]
    assert (await world.resume()).result == "paid 120"


async def test_a_bad_answer_says_why_and_changes_nothing(world, site):
    head = (await world.run(refund(120))).head
    bodies = [
        b"",
        b"{",
        b"[]",
        b'{"approve": "false"}',
        b'{"approve": null}',
        b'{"aprove": true}',
        b"\xff",
        b"@flow.py",
    ]
    bodies += [b'{"approve": false, "approve": true}', b'{"approve": true, "fail": true}', b"[" * 100_000]
    bodies += [rb'{"approve": true, "by": "\ud800"}']
    elsewhere = {ANSWER.replace("r1", "r9"): 409, ANSWER.replace("r1", "r1-r2"): 400, ANSWER.replace("r1", "all"): 409}
    elsewhere |= {ANSWER.replace("/run/", "/other/"): 404, ANSWER.replace("/run/", "/%00/"): 400}
    async with site() as client:
        for body in bodies:
            reply = await client.post(ANSWER, content=body)
            assert reply.status_code == 400 and "body" in reply.json()["error"], body
        for path, status in elsewhere.items():
            assert (await client.post(path, json={"approve": True})).status_code == status, path
        assert (await client.post(ANSWER, json={"text": "yes"})).status_code == 409
        assert (await client.post("/api/runs/run/signals/huge", content=b"1e999")).status_code == 400
        assert (await client.get(ANSWER)).status_code == 405
        assert (await client.post("/api/runs", json={"target": "flow.py:main"})).status_code == 403
        assert (await client.get("/api/runs/run")).json()["head"] == head


@pytest.mark.parametrize(
    "body", [b'{"text": "12345678901234567890"}', b'\xef\xbb\xbf{"value": 12345678901234567890}\r\n']
)
async def test_replies_and_signals_keep_their_values(world, site, body):
    await world.run(curious())
    async with site() as client:
        assert (await client.post(ANSWER, json={"text": "many"})).status_code == 409
        assert (await client.post(ANSWER, content=body)).status_code == 200
        await world.resume()
        assert (await client.post("/api/runs/run/signals/a%2Fb", json="seven")).status_code == 409
        assert (await client.post("/api/runs/run/signals/a%2Fb", json=7)).status_code == 200
    assert (await world.resume()).result == [12345678901234567890, 7]


@pytest.mark.parametrize(
    ("body", "state"), [({"applied": 3}, "done"), ({"retry": True}, "waiting"), ({"fail": True}, "error")]
)
async def test_a_doubt_is_resolved_in_three_ways(world, site, body, state):
    await world.run(unsure())
    async with site() as client:
        assert (await client.post(ANSWER, json=body)).json()["answered"] == ["r1"]
    assert (await world.resume()).state == state


async def test_any_id_can_be_addressed(world, site):
    ids = ["a/b", "a%2Fb", "é ?#&", "a/events"]
    async with world.engine() as engine, site() as client:
        for id in ids:
            await engine.run(refund(1), id=id)
        for id in ids:
            stopped = (await client.post(f"/api/runs/{quote(id, safe='')}/stop")).json()
            assert (stopped["id"], stopped["reason"]) == (id, "stopped")
            assert [each["run"] for each in (await client.get("/api/requests", params={"run": id})).json()] == [id]


async def test_runs_are_searched_filtered_by_their_shown_state_and_paged(world, site):
    async with world.engine() as engine:
        for number, how in enumerate(["die", "fail", "ok", "die", "die", "die", "ok"]):
            with suppress(Crash):
                await engine.run(ends(how), id=f"n{number}", name="Night_Shift" if number == 2 else None)

    async with site() as client:

        async def pages(**query):
            found = [await client.get("/api/runs", params=query)]
            while link := found[-1].links.get("next"):
                found.append(await client.get(link["url"]))
            return [" ".join(run["id"] for run in page.json()) for page in found]

        assert await pages() == ["n6 n5 n4 n3 n2 n1 n0"]
        assert await pages(limit=3) == ["n6 n5 n4", "n3 n2 n1", "n0"]
        assert await pages(state="error", limit=4) == ["n5 n4 n3 n1", "n0"]
        assert await pages(state="done", limit=1) == ["n6", "n2"]
        assert await pages(state="running") == [""]
        assert (await pages(q="nIGHT_"), await pages(q="N_ght")) == (["n2"], [""])
        assert await pages(q="%") == ["n1"]
        for query in ({"limit": "0"}, {"limit": "9" * 30}, {"limit": "²"}, {"state": "lost"}, {"q": "\0"}):
            assert (await client.get("/api/runs", params=query)).status_code == 400
        page = (await client.get("/runs", params={"after": "n3", "state": "error"})).text
        assert "Error <b>5</b>" in page and page.index('"run/n5"') < page.index('"run/n4"') and "run/n3" not in page


async def test_a_piece_of_an_id_reaches_no_run_but_a_name_does(world, site):
    async with world.engine() as engine, site() as client:
        await engine.run(refund(1), id="refund-17", name="ada's")
        replies = [await client.post("/api/runs/refund-1/requests/r1/answer", json={"approve": True})]
        replies += [await client.get(path) for path in ("/api/runs/refund-1", "/api/requests?run=refund-1")]
        assert [reply.status_code for reply in replies] == [404] * 3 and len(await engine.requests()) == 1
        for path in ("/api/runs/ada's", "/api/runs/last", "/runs/refund-1"):
            assert "refund-17" in (await client.get(path)).raise_for_status().text


async def test_a_task_cant_start_a_loop(site, team):
    offers = Offers()
    offers.commands[str(team.main)] = []
    async with site(offers=offers) as client:
        for task in ("/loop 1m Look.", " /goal /loop Look."):
            refused = await client.post("/api/runs", json={"target": str(team.main), "task": task})
            assert refused.status_code == 403 and "/loop" in refused.json()["error"]


TWO_PEOPLE = """module shop
strategy Main
    gives Approval
    do
        human.approve
            with context as "Release the funds?"
            with distinct_from as "initiator"
            into approval
        give approval
"""


async def test_an_approval_that_needs_another_person_needs_a_name(world, site, tmp_path):
    (tmp_path / "two.tb").write_text(TWO_PEOPLE)
    await world.run(jalon.program(tmp_path / "two.tb", "Main", initiator="ada"))
    async with site() as client:
        replies = [await client.post(ANSWER, json={"approve": True, "by": by}) for by in (None, " ", "ada", "bob")]
    assert [reply.status_code for reply in replies] == [409, 409, 409, 200] and "your name" in replies[0].text


async def test_a_stop_and_a_pause_are_recorded_under_the_callers_name(world, site):
    await world.run(refund(120))
    async with jalon.Engine(world.db, clock=world.clock) as engine:
        made = await engine.schedules.add("job", engine.schedules.shell("true"), "@yearly")
    async with site() as client:
        assert (await client.post("/api/runs/run/stop")).json()["error"] == "Stopped by API"
        await client.post("/api/schedules/job/pause", json={"by": "finance"})
        assert "signal edit sent by finance" in (await client.get(f"/api/runs/{made['id']}/events")).text


async def test_following_a_runs_events_reads_each_entry_once(world, site, monkeypatch):
    await world.run(refund(120))
    read, entries = [], Reader.entries
    async with site() as client:

        async def after(seq):
            return (await client.get("/api/runs/run/events", params={"after": seq})).json()

        seen = await after(1)
        await client.post(ANSWER, json={"approve": True})
        await world.resume()
        whole = await after(0)
        monkeypatch.setattr(
            Reader, "entries", lambda *given, **more: read.extend(got := entries(*given, **more)) or got
        )
        news = await after(seen[-1]["seq"])
        assert (seen + news, await after(news[-1]["seq"]), len(read)) == (whole[1:], [], len(news))
        assert await after(seen[-1]["seq"]) == news


GUARDED = """module shop
strategy Main
    takes cents as Int
    gives Int
    do
        human.approve
            with context as cents
            with role as "finance"
            with distinct_from as "initiator"
        give cents
"""


async def test_a_clash_of_ids_is_409_and_no_error_sends_a_caller_to_the_command_line(world, site, tmp_path):
    (file := tmp_path / "shop.tb").write_text(GUARDED)
    offers = read_offers([str(file)], {"initiator": "ada"}, None)
    offers.commands |= {"flow.py:main": [], "Main.md": []}
    start = {"target": str(file), "id": "run", "input": {"cents": 1}}
    async with site(offers=offers) as client:
        assert (await client.post("/api/runs", json=start)).status_code == 200
        await world.resume()
        for path, body, status, says in [
            ("/api/runs", start | {"input": {"cents": 2}}, 409, "already exists, with other input"),
            ("/api/runs", start | {"id": "new", "input": {}}, 400, "`cents`"),
            ("/api/runs", start | {"limits": {"max_step": 1}}, 400, "`limits` has no 'max_step'"),
            ("/api/runs", {"target": "flow.py:main", "task": "Go."}, 400, "takes `input`"),
            ("/api/runs", {"target": "flow.py:main", "input": [1]}, 400, "`input` is an object"),
            ("/api/runs", {"target": "Main.md", "input": {}}, 400, "takes `task`"),
            ("/api/runs/other/stop", {}, 404, "GET /api/runs"),
            ("/api/schedules/other/pause", {}, 404, "GET /api/schedules"),
            (ANSWER, {"text": "Yes."}, 409, "with `approve`"),
            (ANSWER, {"approve": True, "by": "bo"}, 409, "in `roles`"),
            (ANSWER, {"approve": True, "by": "ada", "roles": ["finance"]}, 409, "as `by`"),
        ]:
            reply = await client.post(path, json=body)
            assert (reply.status_code, says in reply.json()["error"]) == (status, True), reply.text
            assert " --" not in reply.text
