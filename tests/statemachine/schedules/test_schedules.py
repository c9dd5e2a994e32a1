import asyncio
from contextlib import suppress
from datetime import UTC, datetime
from unittest.mock import patch

import pytest
from support.world import Crash

import jalon
from jalon.journal.store.reader import Reader
from jalon.statemachine.core.engine import control
from jalon.statemachine.core.errors import RunOwned
from jalon.statemachine.schedules import workflow
from jalon.statemachine.schedules.service import Schedules
from jalon.statemachine.testing.clock import ManualClock
from jalon.testing import Engine


@jalon.workflow
async def tick(word: str = "tick", lasts: str = "0s", asks: bool = False) -> str:
    if asks:
        await jalon.approve(word)
    await jalon.sleep(lasts)
    if word == "fail":
        raise ValueError("no good")
    return word


@jalon.step(effect="none", retries=0)
async def look() -> None:
    raise ValueError("no good")


@jalon.workflow
async def check() -> None:
    await look()


async def starts(engine, name="job"):
    """As day and time of January 2030, oldest first."""
    return [run["createdAt"][8:16] for run in reversed(await engine.schedules.runs(name, limit=1000))]


class Site:
    """Engines that open, do a worker's round and close, on a clock that stands still."""

    def __init__(self, folder):
        self.db, self.clock = folder / "journal.db", ManualClock()

    def engine(self):
        return jalon.Engine(self.db, clock=self.clock)

    def move_to(self, time):
        self.clock.move_to(int(datetime.fromisoformat(time).timestamp()) * 10**6)

    async def work(self, only=""):
        async with self.engine() as engine:
            while ready := [id for id in await control.recoverable(engine._host, None) if id.startswith(only)]:
                with suppress(RunOwned):
                    await engine.resume(ready[0], lift=False)

    def __getattr__(self, method):
        async def on_a_new_engine(*args, **options):
            async with self.engine() as engine:
                return await getattr(engine.schedules, method)(*args, **options)

        return on_a_new_engine


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path)


async def test_every_is_counted_from_the_end_and_cron_skips_the_times_that_a_run_covers():
    async with Engine() as engine:
        await engine.schedules.add("job", tick(lasts="25m"), "every 10m")
        await engine.schedules.add("cron", tick(lasts="25m"), "*/10 * * * *")
        await engine.advance("81m")
        assert await starts(engine) == ["01T00:10", "01T00:45", "01T01:20"]
        assert await starts(engine, "cron") == ["01T00:10", "01T00:40", "01T01:10"]


async def test_a_run_that_waits_for_a_person_is_not_overlapped_and_one_that_failed_holds_nothing_up():
    async with Engine() as engine:
        await engine.schedules.add("job", tick("fail", asks=True), "@hourly")
        await engine.advance("210m")
        [request] = await engine.requests()
        await engine.approve(request.run, request.id)
        await engine.advance("31m")
        assert await starts(engine) == ["01T01:00", "01T04:00"]
        assert "no good" in (await engine.schedules.runs("job"))[1]["error"]


async def test_an_earlier_run_that_a_person_has_resumed_is_not_overlapped(site):
    started, released = asyncio.Event(), asyncio.Event()

    async def lasts():
        started.set()
        await released.wait()

    await site.add("job", check(), "@hourly")
    for hour in (1, 2):
        site.move_to(f"2030-01-01T0{hour}:00Z")
        await site.work()
    async with site.engine() as engine:
        with patch.object(look, "fn", lasts):
            resumed = asyncio.create_task(engine.resume((await site.runs("job"))[-1]["id"]))
            await started.wait()
            site.move_to("2030-01-01T03:00Z")
            await site.work(only="schedule")
            released.set()
            await resumed
    assert len(await site.runs("job")) == 2


async def test_missed_times_make_one_run(site):
    await site.add("job", tick(), "@hourly")
    site.move_to("2030-01-09T10:20Z")
    await site.work()
    shown = await site.show("job")
    assert (shown["runs"], shown["lastRun"]["result"], shown["nextAt"]) == (1, "tick", "2030-01-09T11:00:00+00:00")


@pytest.mark.parametrize(
    ("cron", "day", "fires"),
    [
        ("30 2 * * *", "2026-03-08", ["2026-03-08T07:00"]),
        ("30 1 * * *", "2026-11-01", ["2026-11-01T05:30"]),
        ("0 30 1 * * *", "2026-11-01", ["2026-11-01T05:30"]),
    ],
)
async def test_two_workers_that_restart_fire_once_on_the_nights_when_the_clocks_change(site, cron, day, fires):
    site.clock._now = 0
    site.move_to(f"{day}T04:00Z")
    await site.add("job", tick(), cron, tz="America/New_York")
    for minutes in range(5 * 60, 9 * 60, 30):
        site.move_to(f"{day}T{minutes // 60:02}:{minutes % 60:02}Z")
        await asyncio.gather(site.work(), site.work())
    assert [(run["createdAt"][:16], run["state"]) for run in await site.runs("job")] == [(fires[0], "done")]


@pytest.mark.parametrize("moment", ["before", "after"])
async def test_a_kill_while_it_fires_makes_one_run(site, monkeypatch, moment):
    await site.add("job", tick(), "@hourly")
    site.move_to("2030-01-01T01:00Z")
    fire = workflow._fire.fn

    async def die(job):
        if moment == "after":
            await fire(job)
        raise Crash

    with monkeypatch.context() as patched, pytest.raises(Crash):
        patched.setattr(workflow._fire, "fn", die)
        await site.work()
    assert (await site.show("job"))["runs"] == (moment == "after")
    await site.work()
    shown = await site.show("job")
    assert (len(await site.runs("job")), shown["runs"], shown["nextAt"]) == (1, 1, "2030-01-01T02:00:00+00:00")


async def test_edits_show_at_once_and_keep_the_pause_and_the_next_time(site):
    first = await site.add("job", tick(), "every 1h")
    site.move_to("2030-01-01T00:20Z")
    assert (await site.update("job", tick("tock"), "every 60 minutes"))["nextAt"] == first["nextAt"]
    assert (await site.resume("job"))["nextAt"] == first["nextAt"]
    await site.work()
    # It is overdue when it is paused, and no worker has seen either.
    site.move_to("2030-01-01T03:00Z")
    await site.pause("job")
    shown = await site.update("job", when="every 2h")
    assert (shown["status"], shown["nextAt"], shown["input"]) == ("paused", None, {"word": "tock"})
    site.move_to("2030-01-01T09:00Z")
    await site.work()
    assert (await site.show("job"), await site.runs("job")) == (shown, [])
    assert (await site.resume("job"))["nextAt"] == "2030-01-01T11:00:00+00:00"
    site.move_to("2030-01-01T11:00Z")
    await site.work()
    assert [run["preview"] for run in await site.runs("job")] == ["tock"]


@pytest.mark.parametrize("verb", ["pause", "remove"])
async def test_no_run_starts_once_a_pause_or_a_removal_has_been_accepted(site, monkeypatch, verb):
    await site.add("job", tick(), "@hourly")
    site.move_to("2030-01-01T01:00Z")
    fire = workflow._fire.fn

    async def overtaken(job):
        await getattr(site, verb)("job")
        return await fire(job)

    monkeypatch.setattr(control, "_PATIENCE_SECONDS", 0)
    monkeypatch.setattr(workflow._fire, "fn", overtaken)
    await site.work()
    assert await site.runs("job") == []


async def test_a_single_time_is_completed_and_needs_a_new_one_to_run_again():
    async with Engine() as engine:
        book = engine.schedules
        with pytest.raises(jalon.InvalidInput, match=r"in the past.*such as 2030-01-02T09:00"):
            await book.add("job", tick(), "at 2029-12-31T09:00")
        await book.add("job", tick(), when := "at 2030-01-01T09:00:59.5", tz="Europe/Paris")
        await engine.advance("2d")
        assert (await book.update("job", tick("again"), when))["status"] == "completed"
        with pytest.raises(jalon.Refused, match="completed"):
            await book.resume("job")
        assert (await book.update("job", when="at 2030-01-04"))["status"] == "active"
        await engine.advance("2d")
        assert await starts(engine) == ["01T08:01", "03T23:00"]


async def test_removing_keeps_the_history_and_the_run_under_way_and_frees_the_name():
    async with Engine() as engine:
        book = engine.schedules
        await book.add("job", tick(lasts="3h"), "@hourly")
        with pytest.raises(jalon.InvalidInput, match="already a schedule"):
            await book.add("job", tick(), "@daily")
        await engine.advance("90m")
        await book.remove("job")
        assert (await book.list(), await starts(engine)) == ([], ["01T01:00"])
        await book.add("job", tick("new"), "@hourly")
        await engine.advance("4h")
        assert [run["preview"] for run in await book.runs("job")] == ["new", "tick"]
        await book.remove("job")
        await engine.prune(0)
        await book.add("job", tick("third"), "@hourly")
        await engine.advance("1h")
        assert [run["preview"] for run in await book.runs("job")] == ["third"]


async def test_eight_run_at_once_and_the_others_follow(site):
    async with site.engine() as engine:
        for number in range(10):
            await engine.schedules.add(f"job{number}", tick(), "@daily")
    site.move_to("2030-01-02T00:00Z")
    await site.work(only="schedule")
    assert sum(shown["runs"] for shown in await site.list()) == 8
    await site.work()
    site.move_to("2030-01-02T00:00:05Z")
    await site.work()
    assert [shown["lastRun"]["state"] for shown in await site.list()] == ["done"] * 10


async def test_a_day_has_its_most_runs_and_each_run_its_time_out():
    async with Engine() as engine:
        options = {"tz": "Asia/Tokyo", "max_runs_per_day": 2, "timeout": "1m"}
        await engine.schedules.add("job", tick(lasts="1h"), "0 * * * *", **options)
        await engine.advance("20h")
        assert await starts(engine) == ["01T01:00", "01T02:00", "01T15:00", "01T16:00"]
        assert {run["reason"] for run in await engine.schedules.runs("job")} == {"timeout"}


async def test_schedules_are_not_listed_resumed_or_pruned_as_runs(site):
    async with site.engine() as engine:
        await engine.start(tick(), id="mine")
        for name in "abcde":
            await engine.schedules.add(name, tick(), "@hourly")
        assert [run.id for run in await engine.runs(limit=1)] == await engine.resumable() == ["mine"]
        assert (await engine.find("last"), list(await engine.replay_all())) == ("mine", ["mine"])
        await engine.prune(0, failed=True)
        await engine.stop((await engine.schedules.show("a"))["id"])
        await engine.signal((await engine.schedules.show("b"))["id"], "edit", "nonsense")
        assert [shown["status"] for shown in await engine.schedules.list()] == ["error", *["active"] * 4]
        assert (await engine.schedules.resume("a"))["status"] == "active"


@pytest.mark.chaos
async def test_an_old_schedule_reads_little_and_its_past_can_be_pruned(monkeypatch):
    monkeypatch.setattr(workflow, "TURNS_PER_GENERATION", 40)
    read, recent = [], Reader.recent
    monkeypatch.setattr(Reader, "recent", lambda *given: read.append(len((got := recent(*given)).entries)) or got)
    async with Engine() as engine:
        await engine.schedules.add("job", tick(), "@hourly")
        await engine.advance("100h")
        assert (len(await starts(engine)), max(read) < 120) == (100, True)
        assert (await engine.replay((await engine.schedules.show("job"))["id"])).verdict != "diverged"
        removed = (await engine.prune(0)).removed
        assert sum(run.workflow == "jalon.schedule" for run in removed) == 2
        await engine.advance("1h")
        [shown] = await engine.schedules.list()
        assert (shown["runs"], engine.now) == (101, datetime(2030, 1, 5, 5, tzinfo=UTC))


async def test_a_command_runs_where_it_was_scheduled_without_the_models_key(site, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-test-0123456789")
    monkeypatch.chdir(tmp_path)
    await site.add("job", Schedules.shell('echo "$PWD ${OPENAI_API_KEY:-no key}"; exit 3'), "every 1h")
    monkeypatch.chdir("/")
    site.move_to("2030-01-01T01:00Z")
    await site.work()
    assert f"exit code 3\n{tmp_path} no key" in (await site.show("job"))["lastRun"]["error"]
