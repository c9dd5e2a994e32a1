"""A page says what has become of a request, and what will follow from an answer."""

import pytest
from formats.restoring import on_both_stores
from support.liveness import wait_for
from support.pages import link, on_engine, places, words

import jalon

SINGLE = """
    @jalon.workflow
    async def main() -> None:
        try:
            await jalon.approve("Ship?")
        finally:
            probe.mark("left")
"""


@jalon.workflow
async def single() -> None:
    await jalon.approve("Ship?")


@jalon.workflow
async def pair(catches: bool = False) -> None:
    try:
        await jalon.gather(jalon.approve("A?"), jalon.approve("B?"))
    except jalon.Rejected:
        if not catches:
            raise


@jalon.step
async def fails() -> None:
    raise ValueError("declined")


@jalon.workflow
async def fails_beside() -> None:
    await jalon.gather(jalon.approve("Ship?"), fails())


@jalon.workflow
async def row(number: int) -> None:
    await jalon.approve(number)


def news_of(client, page, at=-1):
    """What a page that shows this card is told when it next asks."""
    return client.get("/", params={"q": "nothing-has-this"}, headers={"Jalon-Shown": places(page)[at]})


@on_both_stores
async def test_a_card_that_is_shown_says_who_answered_and_what_the_run_then_did(world, site):
    await world.run(single())
    async with site() as client:
        page = await client.get("/")
        assert "Nothing" not in words(page)
        await world.approve("r1", by="bob", comment="fine")
        news = words(await news_of(client, page))
        assert "Approved by bob" in news and "fine The run is now waiting to be resumed" in news
        await world.resume()
        assert "The run is now done" in words(await news_of(client, page))


async def test_a_failed_run_says_so_before_and_after_an_answer(world, site):
    await world.run(fails_beside())
    async with site() as client:
        said = "Nothing follows until someone resumes the run, which has halted (failed). fails failed: ValueError"
        page = await client.get("/")
        assert said in words(page)
        await world.approve("r1")
        assert said in words(await news_of(client, page))


@pytest.mark.parametrize("catches", [False, True])
async def test_a_siblings_denial_is_told_before_the_run_acts_on_it_and_after(world, site, catches):
    await world.run(pair(catches))
    await world.approve("r1", deny=True, by="bob")
    async with site() as client:
        page = await client.get("/")
        assert "bob denied r1, in the same group" in words(page)
        await world.approve("r2", by="ada")
        assert (await world.resume()).state == ("done" if catches else "error")
        news = words(await news_of(client, page))
    assert "Approved by ada" in news and "its group has ended: bob denied r1" in news


@pytest.mark.parametrize("is_denied_first", [True, False])
async def test_answers_given_while_a_run_was_parked_apply_in_order_and_the_card_says_what_ran(
    world, site, is_denied_first
):
    @jalon.step
    async def pay() -> None:
        world.mark("paid")

    @jalon.workflow
    async def refund(number: int) -> None:
        await jalon.approve(number)
        await pay()

    @jalon.workflow
    async def main() -> None:
        await jalon.parallel(refund, range(3))

    await world.run(main())
    async with site() as client:
        page = await client.get("/")
        for request in ("r2", "r1") if is_denied_first else ("r1", "r2"):
            await world.approve(request, deny=request == "r2")
        assert (await world.resume()).reason == "rejected"
        news = words(await news_of(client, page, 0))
    assert world.effects == ([] if is_denied_first else ["paid"])
    assert ("Nothing more follows" if is_denied_first else "went on as far as the step pay") in news


@jalon.workflow
async def asks_for_bytes() -> bytes:
    return await jalon.ask("Key?", type=bytes)


async def test_a_time_out_that_has_passed_and_an_answer_that_could_not_be_used_are_told(world, site):
    await world.run(asks_for_bytes(), timeout="1h")
    async with site() as client:
        page = await client.get("/")
        await world.reply("r1", "not base 64!")
        await world.resume()
        assert "could not use this answer, and has asked again, as r2" in words(await news_of(client, page))
        world.clock.advance("2h")
        assert "its time-out has passed" in words(await client.get("/"))
        assert "More time" in words(await client.get("/runs/run"))


@on_both_stores
async def test_a_row_of_a_stopped_batch_says_so(world, site, tmp_path):
    (tmp_path / "rows.csv").write_text("number\n1\n")
    async with world.engine() as engine, site() as client:
        run = await engine.batch(row, tmp_path / "rows.csv")
        assert "Nothing follows" not in words(await client.get("/"))
        await engine.stop(run.id)
        assert "resumes its batch, which has halted (stopped)" in words(await client.get("/"))
        [request] = await engine.requests()
        await engine.approve(request.run, "r1")
        assert await engine.resumable() == []


def test_code_that_cant_be_loaded_is_told_with_none_of_it_run(project, ui):
    project.write(SINGLE + "\n    probe.mark('imported')")
    project.run(code=3)
    project.jalon("stop", "run")
    client, file = ui(), project.folder / "flow.py"
    assert 'id="resume"' in client.get("/runs/run").text
    project.resume(code=3)
    effects = project.effects
    for source, why in (("def (", "has an error"), ("other = 1", "no longer has main"), (None, "flow.py is gone")):
        file.write_text(source) if source else file.unlink()
        assert "until the run's code can be loaded" in (page := words(client.get("/"))) and why in page
    project.jalon("stop", "run")
    page = client.get("/runs/run")
    assert 'id="resume"' not in page.text and "It can't be resumed here" in words(page)
    assert "Nothing follows until someone resumes" in project.jalon("approve", "run", "r1").stderr
    assert project.effects == effects


@pytest.mark.parametrize("flags", [(), ("--worker",)])
def test_an_import_that_fails_is_told_on_the_card_once_it_has_been_tried(project, ui, flags):
    project.write(SINGLE)
    project.run(code=3)
    project.edit("import probe", "import probe, no_such_package")
    client = ui(*flags)
    page = client.get("/")
    assert ("Then resume the run" in page.text) != bool(flags)
    body = {"requests": client.get("/api/requests").json(), "approve": True, "resume": True}
    assert client.post("/api/answers", json=body).json()[0]["outcome"] == "answered"
    wait_for(lambda: "couldn't be started" in (news := words(news_of(client, page))) and "no_such_package" in news)


def test_a_cancelled_run_whose_code_is_gone_says_what_it_is_and_offers_an_end(project, ui):
    project.write(SINGLE)
    project.run(code=3)
    (project.folder / "flow.py").unlink()
    client = ui()
    client.post("/api/session")
    del client.headers["Authorization"]
    error = client.post("/api/runs/run/cancel", headers={"Origin": client.link.rstrip("/")}).json()["error"]
    assert error.endswith("with the button on its page.")
    for path in ("/runs", "/runs/run", "/runs?q=cancelled"):
        assert "cancelled, with its clean-up still to run" in words(client.get(path))
    assert "End it with no clean-up" in (page := words(client.get("/runs/run"))) and "Run its clean-up Run" not in page
    assert "the run has been cancelled" in words(client.get("/"))
    assert "--no-clean-up" in (shown := project.jalon("workflow", "run").stdout) and "jalon approve" not in shown


@jalon.step
async def undo() -> None: ...


@jalon.workflow
async def compensates() -> None:
    try:
        await fails()
    except jalon.StepFailed:
        await undo()
        raise


@jalon.workflow
async def sleeps() -> None:
    await jalon.sleep("1d")


@jalon.workflow
async def twice() -> None:
    await undo()
    await undo()


async def test_resume_is_offered_only_where_it_can_work(world, site):
    async with world.engine() as engine, site() as client:
        for call in (compensates(), sleeps(), fails_beside()):
            await engine.run(call, id=call.name)
        await engine.run(twice(), id="twice", limits=jalon.Limits(max_steps=1))
        pages = {id: await client.get(f"/runs/{id}") for id in ("compensates", "sleeps", "fails_beside", "twice")}
    assert [id for id, page in pages.items() if 'id="resume"' in page.text] == ["fails_beside"]
    assert "It can't be resumed. The step undo ran after the failure" in words(pages["compensates"])
    assert "Raise max_steps from 1 to" in words(pages["twice"])


@on_both_stores
def test_a_run_killed_in_a_once_step_shows_in_the_inbox_until_it_asks(project, ui):
    project.write("""
        @jalon.step
        def charge() -> None:
            os.kill(os.getpid(), 9)

        @jalon.workflow
        async def main() -> None:
            await charge()
    """)
    project.finish(project.spawn("run", "flow.py:main", "--id", "run"), -9)
    client = ui()
    page = words(client.get("/"))
    assert "cut short in charge , which may or may not have taken effect" in page and "Nothing is waiting" not in page
    client.post("/api/runs/run/resume")
    wait_for(lambda: "Did charge take effect?" in (page := words(client.get("/"))) and "lost its process" not in page)


async def test_a_schedule_gives_the_day_and_zone_or_what_holds_it(world, site):
    async with world.engine() as engine, site() as client:
        await engine.schedules.add("new-year", sleeps(), "0 9 1 1 *", tz="Asia/Tokyo")
        await engine.schedules.add("quick", single(), "every 2s")
        await engine.resume(fired := await engine.schedules.run("quick"))
        page = words(await client.get("/schedules"))
        held = (await engine.schedules.show("quick"))["held"]
    assert "1 Jan" in page and "09:00:00 Asia/Tokyo" in page
    assert "Next 2.0 s after the end of its last run, which is waiting for an answer Last run" in page
    assert (held["run"], held["isTimeKnown"]) == (fired, False)


def test_a_killed_batchs_cause_leads_to_the_rows_that_were_cut_short(project, ui):
    project.write("""
        @jalon.step
        async def work(number: int) -> None:
            probe.mark("began")
            await asyncio.Event().wait()

        @jalon.workflow
        async def main(number: int) -> None:
            await work(number)
    """)
    (project.folder / "rows.csv").write_text("number\n1\n2\n3\n")
    running = project.spawn("batch", "flow.py:main", "rows.csv", "--concurrency=2", "-q")
    wait_for(lambda: len(project.effects) == 2)
    running.kill()
    project.finish(running, -9)
    client = ui()
    page = client.get("/batches")
    assert "2 failed 1 to do" in words(page)
    assert words(client.get(link(page, "all 2"))).count("interrupted Its process ended") == 2


def test_a_row_that_is_answered_as_its_pass_parks_still_goes_on(project, ui):
    project.write(SINGLE.replace("main()", "main(number: int)"))
    (project.folder / "rows.csv").write_text("number\n1\n")
    project.jalon("batch", "flow.py:main", "rows.csv", "--name=rows", "--no-wait", "-q", code=3)
    client = ui()

    async def answer_while_the_pass_is_held(engine):
        id, transact = await engine.find("rows"), engine._host.transact
        lease = await transact(lambda store: store.claim(store.run(id)))
        [request] = await engine.requests()
        client.post(f"/api/runs/{request.run}/requests/r1/answer", json={"approve": True, "resume": True})
        await transact(lambda store: store.release(lease))

    on_engine(project, answer_while_the_pass_is_held)
    wait_for(lambda: client.get("/api/runs/rows").json()["state"] == "done")
