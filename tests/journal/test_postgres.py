"""What only a server can do to a journal: lose a commit, restart, refuse, and need a password."""

import asyncio
import itertools
import json
import os
import threading
from pathlib import Path

import psycopg
import pytest
from msgspec import Raw
from support.liveness import free_port, wait_for
from support.postgres import PASSWORD, Relay, query
from support.world import SkippingClock, until

import jalon
from jalon.journal import location
from jalon.journal.format.entries import SignalSent
from jalon.journal.lease import uptime
from jalon.journal.postgres import database
from jalon.journal.postgres.coordination import PostgresCoordinator
from jalon.journal.queries import batches, scheduled
from jalon.statemachine.batches import offers
from jalon.statemachine.batches.dispatcher import RowDispatcher
from jalon.statemachine.connections import secrets
from jalon.statemachine.core.engine.host import current_host


@pytest.fixture
def store():
    return "postgres"


@jalon.workflow
async def tick(number: int = 0):
    pass


@pytest.fixture
def flow(world):
    @jalon.step
    async def write(text: str):
        world.mark(text)

    @jalon.workflow
    async def flow() -> list[int]:
        await write("first")
        await jalon.approve("go on")
        await write("second")
        return [await jalon.signal("n"), await jalon.signal("n")]

    return flow


@pytest.mark.parametrize("fates", [["after"], ["before", None], ["before", "after", None]])
async def test_a_connection_cut_at_any_commit_loses_and_repeats_nothing(world, server, flow, monkeypatch, fates):
    # As for a user who may not end sessions: the lost one's COMMIT is still on its way when it is looked up.
    monkeypatch.setattr("jalon.journal.postgres.server.end_session", lambda *_: None)
    coming, dealt = itertools.cycle(fates), []
    with Relay(server, f"{world.db}?sslmode=disable", lambda: dealt.append(next(coming)) or dealt[-1]) as relay:
        async with jalon.Engine(relay.url) as engine:
            await engine.run(flow(), id="run")
            assert await engine.approve("run", "r1") == ["r1"]
            await engine.signal("run", "n", 1)
            running = asyncio.create_task(engine.resume("run", wait=True))
            await until(lambda: "second" in world.effects)
            await engine.signal("run", "n", 2)
            assert (await running).result == [1, 2]
    assert world.effects == ["first", "second"] and dealt.count(fates[0]) > 3
    assert len(query(world.db, "SELECT 1 FROM entries WHERE body LIKE '%signal_sent%'")) == 2
    assert (await world.verify()).ok


@pytest.mark.chaos
async def test_a_step_in_flight_through_an_outage_longer_than_the_lease_stays_with_its_owner(
    world, server, monkeypatch
):
    @jalon.step
    async def write(number: int):
        world.mark(number)
        if number == 1:
            await asyncio.to_thread(server.crash)
            await until(lambda: current_host().journal._store.db.valid_until(name) < uptime())
            restart.start()

    @jalon.workflow
    async def main():
        await write(1)
        await write(2)

    monkeypatch.setenv("JALON_LEASE_SECONDS", "1")
    restart = threading.Thread(target=server.start)
    async with world.engine() as owner, world.engine() as other:
        name = await owner._host.journal.writer.transact(lambda store: store.db.take_owner())
        running = asyncio.create_task(owner.run(main(), id="run"))
        await until(lambda: world.effects)
        while not running.done():
            assert await other.resumable() == []
    restart.join()
    assert (running.result().state, world.effects) == ("done", ["1", "2"])


async def test_after_too_long_an_outage_the_run_is_left_to_another_owner(world, server, monkeypatch):
    @jalon.step(effect="none")
    async def work():
        world.mark("work")
        if len(world.effects) == 1:
            await asyncio.to_thread(server.crash)

    @jalon.workflow
    async def main():
        await work()

    monkeypatch.setenv("JALON_LEASE_SECONDS", "1")
    monkeypatch.setattr(database, "OWNERS_PATIENCE_SECONDS", 0.1)
    monkeypatch.setattr(database, "PATIENCE_SECONDS", 0.1)
    async with world.engine() as engine:
        try:
            with pytest.raises(jalon.JournalError, match="Can't reach the journal"):
                await engine.run(main(), id="run")
        finally:
            server.start()
        await until(engine.resumable)
        assert (await engine.resume("run")).state == "done"


async def test_an_owner_lets_go_only_after_an_answer_that_is_being_accepted(world, flow):
    is_posted, may_commit = threading.Event(), threading.Event()

    def post_slowly(store):
        store.post(store.run("run"), [SignalSent("n", Raw(b"1"), "ada")])
        is_posted.set()
        may_commit.wait(30)

    async with world.engine() as owner, world.engine() as person:
        await owner.start(flow(), id="run")
        transact = owner._host.journal.writer.transact
        lease = await transact(lambda store: store.claim(store.run("run")))
        posting = person._host.journal.writer.transact(post_slowly)
        await until(is_posted.is_set)
        releasing = transact(lambda store: store.release(lease))
        await until(lambda: releasing.done() or query(world.db, "SELECT 1 FROM pg_locks WHERE NOT granted"))
        may_commit.set()
        await posting
        assert len(await releasing) == 1


async def test_a_process_frozen_in_mid_commit_frees_its_run_after_a_lease_and_commits_once(world, flow, monkeypatch):
    is_posted, may_commit = threading.Event(), threading.Event()

    def post_and_freeze(store):
        store.post(store.run("run"), [SignalSent("n", Raw(b"2"), "ada")])
        is_posted.set()
        may_commit.wait(30)

    monkeypatch.setenv("JALON_LEASE_SECONDS", "1")
    await world.run(flow())
    async with world.engine() as frozen:
        posting = frozen._host.journal.writer.transact(post_and_freeze)
        await until(is_posted.is_set)
        await world.signal("n", 1)
        may_commit.set()
        await posting
    await world.approve("r1")
    assert (await world.resume()).result == [1, 2]
    assert len(query(world.db, "SELECT 1 FROM entries WHERE body LIKE '%signal_sent%'")) == 2


async def test_a_pass_that_was_stopped_while_it_slept_starts_no_row(world, tmp_path, monkeypatch):
    @jalon.workflow
    async def row(number: int):
        world.mark(number)

    async def start_then_sleep(dispatcher, key, alone, start=RowDispatcher.start):
        await start(dispatcher, key, alone=alone)
        if not slept:
            slept.append(lease := jalon.current().scope.execution.lease)
            # What a freeze leaves behind: a lease that has run out, and another's epoch.
            query(world.db, "UPDATE runs SET epoch = epoch + 1, owner = NULL WHERE pass_of IS NOT NULL")
            lease.valid_until = 0

    slept = []
    monkeypatch.setattr(RowDispatcher, "start", start_then_sleep)
    (tmp_path / "rows.csv").write_text("number\n1\n2\n3\n")
    async with world.engine() as engine:
        with pytest.raises(jalon.JournalError, match="taken over"):
            await engine.batch(row, tmp_path / "rows.csv")
    assert len(query(world.db, "SELECT 1 FROM runs WHERE batch IS NOT NULL")) == 1


async def test_two_schedules_that_race_for_the_eighth_place_start_one_run(world, monkeypatch):
    def count_then_dawdle(reader, count=scheduled.busy_slots):
        """Until the other has counted too, or waits to."""
        counts.append(busy := count(reader))
        wait_for(lambda: len(counts) > 1 or query(world.db, "SELECT 1 FROM pg_locks WHERE NOT granted"))
        return busy

    counts = []
    async with world.engine() as one, world.engine() as two:
        for number in range(9):
            await one.schedules.add(f"job{number}", tick(), "@daily")
        world.clock.advance("1d")
        ids = [id for (id,) in query(world.db, "SELECT id FROM runs")]
        await asyncio.gather(*map(one.resume, ids[:7]))
        monkeypatch.setattr(scheduled, "busy_slots", count_then_dawdle)
        await asyncio.gather(one.resume(ids[7]), two.resume(ids[8]))
    assert len(query(world.db, "SELECT 1 FROM runs WHERE id LIKE 'slot%'")) == 8


async def test_a_pass_offers_no_more_rows_once_they_prove_quick(world, tmp_path, monkeypatch):
    async def offer_in_vain(offers, run_id, created, purpose):
        offered.append(run_id)
        await offers._journal.writer.transact(lambda store: store.create(run_id, created, own=False))
        return False

    offered = []
    monkeypatch.setattr(PostgresCoordinator, "count_workers", lambda coordinator: 2)
    monkeypatch.setattr(offers.Offers, "run_elsewhere", offer_in_vain)
    monkeypatch.setattr(offers, "_QUICK_SECONDS", 60)
    (tmp_path / "rows.csv").write_text("number\n1\n2\n3\n4\n")
    async with world.engine() as engine:
        assert (await engine.batch(tick, tmp_path / "rows.csv", concurrency=1)).counts["done"] == 4
    # The second row starts while the first one's end is being committed.
    assert len(offered) == 2


async def test_an_answer_timed_by_a_slow_clock_cannot_cross_a_deadline_that_the_owner_has_passed(world):
    @jalon.workflow
    async def main():
        await jalon.approve("x", timeout="1h")

    await world.run(main())
    world.clock.advance("2h")
    async with world.engine() as owner, jalon.Engine(world.db, clock=SkippingClock()) as person:
        now = world.clock.now()
        await owner._host.journal.writer.transact(lambda store: store.inbox_until(store.claim(store.run("run")), now))
        with pytest.raises(jalon.Refused, match="too late"):
            await person.approve("run", "r1")


async def test_news_wakes_an_owner_and_a_worker_with_no_poll(world, flow, monkeypatch):
    monkeypatch.setattr(PostgresCoordinator, "poll_seconds", 3600)
    async with world.engine() as owner, world.engine() as person:
        work = owner._host.journal.notification("work")
        await until(work.is_set)
        work.clear()
        await person.start(flow(), id="run")
        await until(work.is_set)
        running = asyncio.create_task(owner.resume("run", wait=True))
        await until(person.requests)
        await person.approve("run", "r1")
        await until(lambda: "second" in world.effects)
        await person.stop("run")
        await running


async def test_workers_pick_different_runs_and_wait_for_no_locked_one(world, flow):
    async with world.engine() as one, world.engine() as two:
        for id in "abcde":
            await one.start(flow(), id=id)
        rows = await one._host.journal.read(lambda reader: reader.runs_among(list("abcde")))
        with psycopg.connect(world.db) as frozen:
            frozen.execute("SELECT FROM jalon.runs WHERE id = 'a' FOR UPDATE")
            picks = await asyncio.gather(*(engine._host.journal.pick(rows, 3) for engine in (one, two)))
    assert sorted(row.id for rows in picks for row in rows) == list("bcde")


async def test_a_full_disk_starts_no_effect_and_the_run_goes_on_afterwards(world, flow):
    await world.run(flow())
    await world.approve("r1")
    query(world.db, "CREATE FUNCTION fill() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE disk_full; END'")
    query(world.db, "CREATE TRIGGER fill BEFORE INSERT ON entries EXECUTE FUNCTION fill()")
    with pytest.raises(jalon.JournalError, match="disk has space"):
        await world.resume()
    assert world.effects == ["first"]
    query(world.db, "DROP TRIGGER fill ON entries")
    await world.resume()
    assert world.effects == ["first", "second"]


async def test_an_errors_advice_fits_its_cause(world, monkeypatch):
    monkeypatch.setattr(database, "PATIENCE_SECONDS", 0)
    advice_by_error = {
        "insufficient_privilege": "this user may",
        "out_of_memory": "memory to spare",
        "query_canceled": "statement_timeout",
        "io_error": "server's log",
        "too_many_connections": "allow more connections",
        "lock_not_available": "pg_stat_activity",
        "idle_in_transaction_session_timeout": "JALON_LEASE_SECONDS",
        "read_only_sql_transaction": "name the primary",
    }
    async with world.engine() as engine:
        for error, advice in advice_by_error.items():
            fail = f"DO 'BEGIN RAISE {error}; END'"
            with pytest.raises(jalon.JournalError, match=advice) as caught:
                await engine._host.journal.writer.transact(lambda store, fail=fail: store.db.execute(fail))
            assert "disk" not in str(caught.value)


async def test_a_batch_keeps_its_rate_when_the_databases_clock_is_set_back(world):
    async def book(engine):
        booking = await engine._host.transact(lambda store: batches.book_start(store, "batch", 100_000_000))
        return round(booking.delay_us / 100_000_000)

    async with world.engine() as one, world.engine() as two:
        turns = await asyncio.gather(*map(book, (one, two, one)))
        assert sorted(turns) == [0, 1, 2]
        query(world.db, "UPDATE limiter_clock SET now = now + 18000000000")
        query(world.db, "UPDATE expiries SET until = until + 18000000000")
        assert [await book(engine) for engine in (one, two)] == [3, 4]


async def test_a_run_picked_before_the_databases_clock_was_set_back_can_be_picked_again(world):
    async with world.engine() as engine:
        journal = engine._host.journal
        await engine.start(tick(), id="run")
        rows = await journal.read(lambda reader: reader.runs_among(["run"]))
        assert await journal.pick(rows, 1) and not await journal.pick(rows, 1)
        query(world.db, "UPDATE runs SET picked_until = picked_until + interval '1 hour'")
        assert await journal.pick(rows, 1)


async def test_with_no_thread_for_the_heartbeat_nothing_is_recorded_and_a_later_try_works(world, flow, monkeypatch):
    def start_or_refuse(thread, start=threading.Thread.start):
        if thread.name in ("jalon-heartbeat", "jalon-connect"):
            raise RuntimeError("can't start new thread")
        start(thread)

    monkeypatch.setattr(PostgresCoordinator, "poll_seconds", 3600)
    with monkeypatch.context() as shortage:
        shortage.setattr(threading.Thread, "start", start_or_refuse)
        async with world.engine() as engine:
            journal = engine._host.journal
            with pytest.raises(jalon.JournalError, match="can't start the thread"):
                await engine.run(flow(), id="run")
            with pytest.raises(jalon.JournalError, match="can't start the thread"):
                journal.notification("work")
            assert (journal.owner, await engine.runs(all=True), world.effects) == (None, [], [])
            shortage.undo()
            await until(journal.notification("work").is_set)
            assert (await engine.run(flow(), id="run")).requests and world.effects == ["first"]


@pytest.mark.parametrize(
    ("spoil", "says"),
    [
        ("UPDATE format SET version = version + 1", "Upgrade Jalon"),
        ("DROP TABLE format", "not a Jalon journal"),
        ("ALTER TABLE runs DROP COLUMN head", "is damaged"),
    ],
)
async def test_a_database_that_cannot_be_used_is_named_and_left_as_it_is(world, flow, spoil, says):
    await world.run(flow())
    await world.approve("r1")
    query(world.db, spoil)
    name = world.db.rpartition("/")[2]
    before = query(world.db, "SELECT * FROM entries")
    with pytest.raises(jalon.JournalError, match=says) as caught:
        await world.resume()
    assert name in str(caught.value) and PASSWORD not in str(caught.value)
    assert (query(world.db, "SELECT * FROM entries"), world.effects) == (before, ["first"])


async def test_verify_finds_and_mends_what_was_done_to_the_triggers_and_indexes(world, flow):
    await world.run(flow())
    with pytest.raises(psycopg.IntegrityError, match="append-only"):
        query(world.db, "TRUNCATE entries")
    async with world.engine() as engine:
        for sql in (
            "ALTER TABLE entries DISABLE TRIGGER entries_refuse_update",
            "DROP TRIGGER pruned_refuse_delete ON pruned",
            "CREATE OR REPLACE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NEW; END'",
            'CREATE TRIGGER "a ? %s" BEFORE INSERT ON runs EXECUTE FUNCTION refuse()',
            "DROP INDEX runs_owned",
        ):
            query(world.db, sql)
        assert [finding.kind for finding in (await engine.verify()).findings] == ["schema"] * 5
        assert len((await engine.verify(reindex=True)).repaired) == 5 and (await engine.verify()).ok
        query(world.db, "SET session_replication_role = replica; UPDATE entries SET body = replace(body, 'go', 'no')")
        assert (await engine.verify()).findings[0].kind == "edited"


@pytest.mark.parametrize(
    "bad",
    [
        "postgresql://jalon:hunter2x@127.0.0.1:{port}/nothing",
        "postgres://127.0.0.1:{port}/nothing?user=jalon&password=hunter2x",
        "postgresql://jalon:hunter2x@127.0.0.1:{free}/postgres",
        "postgresql://jalon:hunter2x%zz@127.0.0.1:{port}/postgres",
        "postgresql://jalon:hunter2x@127.0.0.1:{port}/postgres?colour=red",
        "postgresql://jalon:hunter2x@hunter2x@127.0.0.1:{port}/postgres",
        "postgresql://jalon:hunter2x/hunter2x@127.0.0.1:{port}/postgres",
        "postgresql+psycopg://jalon:hunter2x@127.0.0.1:{port}/postgres",
        "host=127.0.0.1 port={port} password=hunter2x",
    ],
)
async def test_a_bad_url_gets_an_error_without_its_password(server, bad):
    with pytest.raises(jalon.JournalError) as caught:
        async with jalon.Engine(bad.format(port=server.port, free=free_port())):
            pass
    assert "hunter2x" not in str(caught.value) and "URL" in str(caught.value)


def test_an_agents_commands_get_no_variable_with_the_journals_password(monkeypatch):
    monkeypatch.setattr(location, "_servers", set())
    monkeypatch.setenv("JALON_DB", "postgresql://jalon:short@127.0.0.1/jalon")
    monkeypatch.setenv("DATABASE_URL", "postgresql://jalon:Long%2FEnough1@127.0.0.1/other")
    monkeypatch.setenv("PGPASSWORD", "x")
    engine = jalon.Engine(os.environ["DATABASE_URL"])
    assert not {"JALON_DB", "DATABASE_URL", "PGPASSWORD"} & secrets().environment().keys()
    assert "Enough1" not in secrets().redact("Long/Enough1") + repr(engine.location)


@pytest.mark.chaos
def test_a_run_paused_on_sqlite_finishes_detached_after_a_migration_that_shows_and_keeps_no_password(project, tmp_path):
    project.write("""
        @jalon.step
        def write(text: str): probe.mark(text)

        @jalon.workflow
        async def main():
            await write("before")
            await jalon.approve("x")
            await write("after")
            await jalon.signal("end")
    """)
    url, project.db = project.db, project.folder / "journal.db"
    project.run(code=3)
    head = project.json("workflow", "run")["head"]
    shown = [project.jalon("verify", "--db", url, code=2), project.jalon("migrate", "--to", url)]
    shown.append(project.jalon("migrate", "--to", url, code=1))
    assert "no journal" in shown[0].stderr and "has runs already" in shown[2].stderr
    shown.append(project.jalon("approve", "run", "r1", "--db", url))
    pid = json.loads(project.jalon("resume", "run", "-d", "--json", "--db", url).stdout)["pid"]
    try:
        project.wait_for_effect("after")
        command_line = Path(f"/proc/{pid}/cmdline")
        assert not command_line.exists() or PASSWORD not in command_line.read_text()
    finally:
        project.jalon("signal", "run", "end", "--db", url)
    shown += [project.jalon("logs", "run", "-f", "--db", url), project.jalon("verify", "--head", head, "--db", url)]
    assert project.effects == ["before", "after"] and query(url, "SELECT state FROM runs") == [("done",)]
    kept = [path.read_bytes().decode("latin-1") + str(path) for path in tmp_path.rglob("*") if path.is_file()]
    assert PASSWORD not in repr([shown_by.stdout + shown_by.stderr for shown_by in shown] + kept)
    assert PASSWORD not in repr(query(url, "SELECT body FROM entries"))


async def test_a_journal_in_use_is_not_migrated_and_pruned_ids_stay_taken_in_the_copy(world, flow, tmp_path):
    async with jalon.Engine(tmp_path / "old.db") as engine:
        await engine.start(flow(), id="pruned")
        await engine.cancel("pruned")
        await engine.prune(0)
        running = asyncio.create_task(engine.run(flow(), id="run", wait=True))
        await until(engine.requests)
        with pytest.raises(jalon.Refused, match="A process is running run"):
            await engine.migrate(world.db)
        await engine.stop("run")
        await running
        assert (await engine.migrate(world.db)).runs == 1
    async with world.engine() as engine:
        with pytest.raises(jalon.JalonError, match="never runs twice"):
            await engine.start(flow(), id="pruned")
        await engine.start(flow(), id="new")
        assert [run.id for run in await engine.runs(all=True)] == ["new", "run"] and (await engine.verify()).ok
