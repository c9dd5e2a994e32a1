"""Finding runs, requests and steps."""

import pytest
from formats.restoring import on_both_stores
from support.pages import link, places, words

import jalon
from jalon.cli.web.chart import Chart
from jalon.statemachine.queries import Browser


@jalon.workflow
async def order(customer: str, note: str = "") -> None:
    jalon.status(city="ΣΊΣΥΦΟΣ" if customer == "Zoë" else "Paris")
    if note == "fail":
        raise ValueError("Счёт закрыт")
    if note != "skip":
        await jalon.approve({"customer": customer, "note": note})


async def ids(client, path, text):
    found = await client.get(path, params={"q": text})
    return sorted(each["id" if path == "/api/runs" else "run"] for each in found.json())


@on_both_stores
async def test_runs_and_requests_are_found_in_any_alphabet_and_case(world, site):
    async with world.engine() as engine, site() as client:
        await engine.run(order("Zoë"), id="z", tags={"région": "Île-de-France"})
        await engine.run(order("İSMAİL Straße", "x" * 50_000 + "\nneedle"), id="i")
        await engine.run(order("Don", "fail"), id="f")
        await engine.run(order("100%_c1", "skip"), id="d")
        await engine.run(order("c17"), id="s")
        await engine.stop("s")
        expected = {
            "ZOË": "z",
            "zoe\u0308": "z",
            "ismail strasse": "i",
            "needle": "i",
            "σίσυφος": "z",
            "RÉGION=île-de-france": "z",
            "счёт ЗАКРЫТ": "f",
            "don": "f",
            "customer: c17": "s",
            "c1": "ds",
            "customer=c1": "",
            "\u201cC17\u201d": "s",
            '"c17"': "s",
            '"c1"': "",
            "0%_": "d",
            "1%0": "",
            "{": "",
            "Failed": "f",
            "stopped c17": "s",
            "waiting for an answer": "iz",
            "done": "d",
        }
        assert {text: "".join(await ids(client, "/api/runs", text)) for text in expected} == expected
        expected = {"zoË": "z", "STRASSE": "i", "paris": "", "customer=c17": "s", "order": "isz"}
        assert {text: "".join(await ids(client, "/api/requests", text)) for text in expected} == expected
        assert "All 2 Running 0 Waiting 2" in words(await client.get("/runs", params={"q": "answer"}))
        await engine.approve("z", "r1")
        assert await ids(client, "/api/requests", "zoë") == []
        assert await ids(client, "/api/runs", '"to be resumed"') == ["z"]
        assert (await engine.verify()).ok


@on_both_stores
async def test_a_search_follows_what_changes_and_forgets_what_is_pruned(world, site):
    @jalon.step(effect="none")
    async def flaky() -> None:
        world.mark("try")
        if len(world.effects) == 1:
            raise ValueError("transient")

    @jalon.workflow
    async def main(name: str) -> None:
        await flaky()

    async with world.engine() as engine, site() as client:
        first = await engine.start(main("earlier"), debounce=("page", "1h"), tags={"kept": "yes"})
        await engine.start(main("later"), debounce=("page", "1h"))
        assert [await ids(client, "/api/runs", it) for it in ("earlier", "name=later kept")] == [[], [first.id]]
        await engine.run(main("secret"), id="run")
        assert await ids(client, "/api/runs", "transient") == ["run"]
        await engine.resume("run")
        assert await ids(client, "/api/runs", "transient") == []
        await engine.prune(ids=["run"])
        texts = await engine._host.read(lambda reader: reader.db.execute("SELECT input FROM run_texts").fetchall())
        assert len(texts) == 1 and "secret" not in texts[0][0] and (await engine.verify()).ok


@jalon.workflow
async def refund(amount: int) -> None:
    await jalon.approve({"amount": amount})


@pytest.fixture
def refunds(tmp_path):
    (tmp_path / "rows.csv").write_text("ref,amount\n" + "".join(f"Ö-{n},{n}\n" for n in range(1, 46)))
    return {"file": tmp_path / "rows.csv", "key": "ref", "name": "refunds", "concurrency": 1}


@on_both_stores
async def test_a_row_shows_its_batch_key_and_line_and_is_found_by_its_key(world, site, refunds):
    async with world.engine() as engine, site() as client:
        await engine.batch(refund, **refunds)
        [row] = await ids(client, "/api/runs", '"ö-4"')
        for path, query in (("/", {"q": '"ö-4"'}), ("/runs", {"q": '"ö-4"'}), (f"/runs/{row}", {})):
            assert "refunds · Ö-4 · line 5" in words(await client.get(path, params=query))
        assert len(await ids(client, "/api/requests", "REFUNDS")) == 45
        # Most ids have a 7 in them.
        assert len(await ids(client, "/api/runs", "7")) == 4 + 1
        assert await ids(client, "/api/runs", row[20:34]) == [row]


@on_both_stores
@pytest.mark.parametrize("many", [10_000, 2])
async def test_answers_on_one_page_move_no_request_past_the_reader_of_the_next(world, site, refunds, monkeypatch, many):
    monkeypatch.setattr("jalon.journal.queries.requests._MANY", many)
    async with world.engine() as engine, site() as client:
        await engine.batch(refund, **refunds)
        first = await client.get("/")
        second = await client.get(link(first, "Next →"))
        await engine.answer_all((await engine.requests())[:5], "approved")
        assert places(await client.get(link(first, "Next →"))) == places(second)
        third = await client.get(link(second, "Next →"))
        assert len({*places(first), *places(second), *places(third)}) == 45
        assert places(await client.get(link(third, "← Previous"))) == places(second)
        assert len(places(await client.get("/?page=2"))) == 20


@on_both_stores
async def test_many_are_answered_together_each_bound_to_its_digest(world, site, refunds):
    async with world.engine() as engine, site() as client:
        await engine.batch(refund, **refunds)
        review = await client.get("/review", params={"q": "amount:4"}, follow_redirects=True)
        assert "7 approvals" in words(review) and "amount 45" in words(review)
        listed = (await client.get("/api/requests", params={"q": "amount:4"})).json()
        await engine.approve(listed[0]["run"], "r1", by="bob", deny=True)
        await engine.approve(listed[1]["run"], "r1", by="bob")
        listed[2]["digest"], listed[3]["run"] = listed[4]["digest"], "nobody"
        replies = (await client.post("/api/answers", json={"requests": listed, "approve": True, "by": "ada"})).json()
        assert [it["outcome"] for it in replies] == ["refused", "unchanged", "refused", "refused", *["answered"] * 3]
        assert "already answered by bob" in replies[0]["error"] and "not what was shown" in replies[2]["error"]
        assert len(await engine.requests()) == 45 - 5
        del listed[2]["digest"]
        assert (await client.post("/api/answers", json={"requests": listed, "approve": True})).status_code == 400


@jalon.step(effect="none")
async def lookup(name: str) -> str:
    if name == "Ünal 77":
        raise ValueError("unknown")
    return name[::-1]


@jalon.workflow
async def lookups() -> None:
    for number in range(120):
        await lookup(f"Éva {number}")
    await jalon.parallel(lookup, [f"Ünal {number}" for number in range(100)], errors="collect")


async def test_a_step_is_found_by_its_input_or_outcome_and_its_link_opens_it(world, site):
    await world.run(lookups())
    async with site() as client:
        for text, shown in (
            ('"éva 60"', "Éva 60"),
            ('"06 AVÉ"', "Éva 60"),
            ("failed", "Ünal 77"),
            ("ünal=99", "Ünal 99"),
        ):
            found = await client.get("/runs/run", params={"q": text})
            assert f'1 match lookup {{"name":"{shown}"}}' in words(found)
        for text, shown in (('"éva 60"', "Éva 60"), ("ünal=99", "Ünal 99")):
            found = await client.get("/runs/run", params={"q": text})
            page = (await client.get(link(found, "<b>lookup"))).text
            assert shown in page.partition("open data-wanted")[2].partition("</summary>")[0]
        assert "220 matches" in words(await client.get("/runs/run", params={"q": "lookup"}))
    async with Browser(world.db) as engine:
        lanes = Chart(await engine.story("run"), "", draws_many=False).lanes
    assert [lane.input for lane in lanes[:2]] == ["", '{"name":"Ünal 0"}']
