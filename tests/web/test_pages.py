"""What the pages show, and the timeline behind them."""

import re
from contextlib import suppress

from formats.restoring import on_both_stores
from support.model_server import call, reply
from support.pages import link, words
from support.tampering import approved_refund, refund, sql, unguarded
from support.team import launch, use

import jalon
from jalon.cli.web import subjects
from jalon.cli.web.chart import Chart
from jalon.statemachine.queries import Browser

TABS = ("timeline", "conversations", "entries", "details")
MARKUP = "<img src=x>'\"\u202e"


async def story_of(world):
    async with Browser(world.db, clock=world.clock) as engine:
        return await engine.story("run")


def eventful(world):
    """A crash, a reconcile, a retry, a race, a signal, an approval, and the states of a machine."""

    @jalon.step
    async def charge() -> str:
        world.crash_once("charge")

    @charge.reconcile
    async def charged() -> str:
        return "receipt"

    @jalon.step(effect="none", retries=jalon.Retry(1, wait=0))
    async def flaky() -> None:
        world.mark("flaky")
        if world.effects.count("flaky") == 1:
            raise ValueError("busy")

    order = jalon.Machine("order", data=dict[str, int], initial="draft", transitions=[("send", "draft", "sent")])

    @order.state
    async def draft(data: dict[str, int]) -> tuple[str, dict[str, int]]:
        await jalon.race(jalon.approve("Ship it?"), jalon.signal("withdrawn"), jalon.sleep("9d"))
        return "send", {"drafts": 71}

    @jalon.workflow
    async def main() -> None:
        await charge()
        await flaky()
        await order({})

    return main


async def live_through(world):
    main = eventful(world)
    await world.crash(main())
    await world.resume()
    await world.stop()
    world.clock.advance("2d")
    await world.approve("r1", by="ada")
    assert (await world.resume()).state == "done"


async def test_the_timeline_has_attempts_waits_crashes_and_resumes(world):
    await live_through(world)
    story = await story_of(world)
    assert [(span.name, span.outcome) for span in story.spans if span.kind != "machine"] == [
        ("charge", "took effect"),
        ("flaky", "failed"),
        ("wait to retry flaky", "done"),
        ("flaky", "done"),
        ("approval r1", "approved"),
        ("signal withdrawn", "cut short"),
        ("sleep", "cut short"),
    ]
    assert [mark.kind for mark in story.marks] == ["crash", "resume", "state", "park", "stop", "resume", "state"]
    chart = Chart(story, "", draws_many=False)
    assert chart.scale.pauses[-1].text == "2 d" and chart.scale.pauses[-1].width < 10
    assert all(0 <= bar.x < bar.x + bar.width <= 100.01 for lane in chart.lanes for bar in lane.bars)


async def test_a_death_shows_before_any_owner_has_recorded_it(world):
    await world.crash(eventful(world)())
    story = await story_of(world)
    assert ([mark.kind for mark in story.marks], story.spans[-1].outcome) == (["crash"], "cut short")


@on_both_stores
async def test_a_run_can_be_seen_as_it_stood_at_every_entry(world, site):
    await live_through(world)
    events = await world.logs()
    async with site() as client:
        seen = [words(await client.get("/runs/run", params={"at": each.seq, "machine": each.path})) for each in events]
        assert (await client.get("/runs/run", params={"at": len(events) + 1})).status_code == 400
        assert "ada: approved" in words(await client.get("/runs/run?tab=entries"))
    opened, answered = (next(each.seq for each in events if text in each.text) for text in ("r1 opened", "r1 answered"))
    assert [seq for seq, page in enumerate(seen, 1) if "Approval r1" in page] == list(range(opened, answered))
    assert not any("Approve " in page for page in seen)
    assert "drafts 71" not in seen[opened] and "drafts 71" in seen[-2]


@on_both_stores
async def test_text_from_a_run_stays_text_on_every_page(world, site, tmp_path):
    @jalon.step(name=MARKUP[:-1])
    async def fails(text: str) -> None:
        jalon.log(text)
        raise ValueError(text)

    @jalon.workflow(name=MARKUP[:-1])
    async def main(text: str) -> None:
        with suppress(jalon.StepFailed):
            await fails(text)
        subject = {text: [{text: text}, {text: 1}], "command": text, "diff": f"@@ -1 +1 @@\n+{text}", "all": [[text]]}
        await jalon.gather(jalon.approve(subject), jalon.ask(text), jalon.signal(text[:-1]))

    async with world.engine() as engine, site() as client:
        await engine.run(main(MARKUP), id=MARKUP[:-1], name=MARKUP[:-1])
        paths = [
            "/",
            "/runs",
            "/review?requests=1.1,1.2",
            "/?q=" + MARKUP[:-1],
            "/runs/last?q=img",
            "/runs?q=" + MARKUP[:-1],
            "/runs/last?machine=/",
            *(f"/runs/last?tab={tab}" for tab in TABS),
        ]
        pages = [await client.get(path) for path in [*paths, "/runs/<img src=y>"]]
    assert [page.status_code for page in pages] == [200] * len(paths) + [404]
    for page in pages:
        assert "&lt;img src=" in page.text and not re.search("<img src=[xy]|\u202e", page.text)
    assert r"\u202e" in pages[0].text


async def test_characters_that_take_no_room_are_shown(world, site):
    @jalon.workflow
    async def main() -> None:
        await jalon.approve("a\u2060b\u00adc\U000e0041")

    await world.run(main())
    async with site() as client:
        assert r"a\u2060b\u00adc\U000e0041" in words(await client.get("/"))


def test_a_subject_is_shown_whole_or_says_that_it_is_not():
    edit = subjects.view({"file_path": "a.py", "old_string": "a\nb", "new_string": "a\nc", "replace_all": True})
    assert dict(edit.content)["change"].content == [("", " a"), ("removed", "-b"), ("added", "+c")]
    assert list(dict(edit.content)) == ["file_path", "replace_all", "change"]
    assert subjects.view([{"a": 1}, {"a": 1, "b": 2}]).kind == "list"
    assert subjects.view(["x" * 200_000]).kind == "cut"
    assert subjects.call_in("approval", {"agent": "", "tool": "", "input": {}, "why": "", "amount": 9}) is None


async def test_agents_show_their_calls_their_conversations_and_their_tokens(world, site, team):
    team.agent("helper")
    team.script = {
        "Main": [reply(launch("helper", "Look around."), call("Glob", {"pattern": "*.py"})), "Finished."],
        "helper": [use("Bash", command="rm -r build")],
    }
    team.permissions(allow=["Agent", "Glob"])
    run = await world.run(team.call("Tidy up."))
    async with site() as client:
        assert "helper asks to use Bash command rm -r build" in words(await client.get("/"))
        main = words(await client.get("/runs/run?tab=conversations"))
        helper = words(await client.get("/runs/run", params={"tab": "conversations", "machine": run.agents[0].path}))
    assert "To Main Tidy up." in main and f"Tokens {run.tokens:,}" in main and "To helper Look around." in helper
    lanes = Chart(await story_of(world), "", draws_many=False).lanes
    assert [lane.machine.name for lane in lanes] == ["Main", "helper"] and "Glob" in [bar.name for bar in lanes[0].bars]


async def test_turns_that_steps_record_show_as_a_conversation_and_a_long_text_is_stored_once(world, site):
    found, said = {"rows": ["é" * 300]}, 'A "long" answer. ' * 30

    @jalon.step
    def search() -> dict:
        return found

    @jalon.step(effect="none", counts_toward="max_provider_calls")
    def model() -> str:
        result = {"role": "tool", "text": '{"rows":["' + "é" * 300 + '"]}'}
        jalon.current().record_turn("finder", [result, {"role": "assistant", "text": said}], input_tokens=7)
        return said

    async def code():
        await jalon.keyed("search", search())
        await jalon.keyed("model", model())

    @jalon.workflow
    async def flow() -> None:
        await jalon.embed(code())

    assert (await world.run(flow())).tokens == 7
    [turn] = [event for event in await world.logs() if "finder used" in event.what]
    assert len(turn.entry.messages) < 100
    async with site() as client:
        page = words(await client.get("/runs/run?tab=conversations"))
        assert (await client.get(f"/runs/run?tab=conversations&at={turn.seq}")).status_code == 200
    assert "finder Tokens: 7 in" in page and "é" * 300 in page and said[:50] in page


async def test_a_plan_at_its_gate_is_shown_as_a_plan(world, site, team):
    team.script = {"Main": ["1. Look.\n2. Leap."]}
    await world.run(team.call("Cross the gap.", plan=True))
    async with site() as client:
        assert "Main asks to carry out a plan task Cross the gap. Look. Leap." in words(await client.get("/"))


@jalon.workflow
async def invoice(number: int) -> None:
    if number % 2:
        raise ValueError(f"account {number} is closed")
    if number == 4:
        await jalon.approve("Bill the fourth?")


@on_both_stores
async def test_a_batch_shows_its_progress_its_causes_and_its_rows(world, site, tmp_path):
    (tmp_path / "rows.csv").write_text("number\n1\n2\n3\n4\n5\n")
    await world.run(refund(1))
    async with world.engine() as engine, site() as client:
        run = await engine.batch(invoice, tmp_path / "rows.csv", name="bills")
        for path in ("/batches", "/runs/bills"):
            page = words(await client.get(path))
            assert (
                "1 done 3 failed 1 waiting 5 rows Failures by cause 3 such as ValueError: account 1 is closed" in page
            )
        assert "All 2" in words(await client.get("/runs")) and "All 7" in words(await client.get("/runs?rows=1"))
        assert len((await client.get("/api/runs", params={"batch": run.id, "state": "error"})).json()) == 3
        inbox = words(await client.get("/", params={"run": run.id}))
        assert "1 open request" in inbox and "Bill the fourth?" in inbox and "refund" not in inbox


@on_both_stores
async def test_a_schedule_is_listed_apart_from_the_runs_and_can_be_paused(world, site):
    async with world.engine() as engine, site() as client:
        added = await engine.schedules.add("hourly", invoice(1), "every 1h")
        world.clock.advance("2h")
        assert "late: is a worker running?" in words(await client.get("/schedules"))
        await engine.resume(added["id"])
        [fired] = (await client.get("/api/runs")).json()
        await engine.resume(fired["id"])
        assert (await client.post("/api/schedules/hourly/pause")).json()["status"] == "paused"
        assert (await client.get("/api/schedules")).json() == await engine.schedules.list()
        page = words(await client.get("/schedules"))
        assert "hourly paused" in page and "Last run failed" in page and "1 run" in page
        assert (await client.post("/api/schedules/hourly/resume")).json()["status"] == "active"
        assert (await client.post("/api/schedules/daily/pause")).status_code == 404


async def test_a_request_past_its_deadline_has_no_buttons(world, site):
    @jalon.workflow
    async def main() -> None:
        await jalon.approve("Soon?", timeout="1h")

    await world.run(main())
    async with site() as client:
        assert "Approve" in words(await client.get("/"))
        world.clock.advance("2h")
        assert "expired" in (page := words(await client.get("/"))) and "Approve" not in page


async def test_an_edited_entry_shows_as_a_broken_chain(world, site):
    await approved_refund(world)
    async with site() as client:
        assert "Hash chain Intact" in words(await client.get("/runs/run"))
        with unguarded(world.db):
            sql(world.db, "UPDATE entries SET body = replace(body, 'ada', 'eve')")
        assert "Hash chain Broken" in (page := words(await client.get("/runs/run"))) and "not as it was written" in page
        with unguarded(world.db):
            sql(world.db, "UPDATE entries SET body = 'x' WHERE seq = 2")
        assert [(await client.get(path)).status_code for path in ("/runs/run", "/api/runs/run")] == [503, 503]


async def test_a_doubt_asks_for_no_result_where_the_step_gives_none(world, site):
    @jalon.step
    async def mail() -> None:
        raise jalon.OutcomeUnknown("no reply")

    @jalon.workflow
    async def main() -> None:
        await mail()

    await world.run(main())
    async with site() as client:
        page = (await client.get("/")).text
        [body] = re.findall(r"data-answer='([^']*)'[^>]*>Yes, it took effect", page)
        await client.post("/api/runs/run/requests/r1/answer", content=body)
    assert "Its result" not in page and (await world.resume()).state == "done"


@jalon.workflow
async def misspelt(word: str, number: int) -> None:
    raise ValueError(f"{word} is wrong in row {number}")


@on_both_stores
async def test_every_cause_is_reached_and_leads_to_all_its_rows(world, site, tmp_path):
    causes = [first + second for first in "abcdefgh" for second in "abcdefg"]
    lines = [f"{word},{number}\n" for number, word in enumerate([*causes, "hg", "hg"])]
    (tmp_path / "rows.csv").write_text("".join(["word,number\n", *lines]))
    async with world.engine() as engine, site() as client:
        await engine.batch(misspelt, tmp_path / "rows.csv", name="words", concurrency=1)
        listed = await client.get("/batches")
        assert "All 3" in (rows := words(await client.get(link(listed, "all 3")))) and "hg is wrong in row 57" in rows
        first = await client.get(link(listed, "46 more failed, of other causes →"))
        both = words(first) + words(await client.get(link(first, "Rarer causes →")))
    assert all(f"ValueError: {word} is wrong" in both for word in causes)
