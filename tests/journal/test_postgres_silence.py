"""A proxy that keeps connections open and stops passing anything on, and slow work that must not be taken for that."""

import asyncio
import re
import time

import psycopg
import pytest
from support.postgres import PASSWORD, query
from support.proxy import Proxy
from support.world import until

import jalon
from jalon.journal.errors import Unreachable
from jalon.journal.postgres import database, heartbeat, outage, reconnect

COMMIT = b"COMMIT\0"
SESSIONS = "SELECT pid FROM pg_stat_activity WHERE datname = current_database() AND application_name LIKE 'jalon%'"


@pytest.fixture
def store():
    return "postgres"


@pytest.fixture(autouse=True)
def _short_waits(monkeypatch):
    monkeypatch.setattr(reconnect, "QUIET_SECONDS", 0.1)
    monkeypatch.setattr(heartbeat, "QUIET_SECONDS", 0.1)
    monkeypatch.setattr(outage, "STALL_SECONDS", 0.5)


@pytest.fixture
def proxy(server, world):
    with Proxy(server, world.db) as started:
        yield started


@pytest.fixture
def flow(world):
    @jalon.step
    async def write(text: str):
        world.mark(text)

    @jalon.workflow
    async def flow() -> int:
        await write("first")
        await jalon.approve("go on")
        await write("second")
        return await jalon.signal("n")

    return flow


@jalon.workflow
async def nothing():
    pass


class Silences:
    """A fate for the proxy: silence, once for each of `texts`, at the first message that holds it.

    A pair of texts means the first COMMIT after the first of them.
    """

    def __init__(self, when, *texts):
        self._when = when
        self.left = list(texts)

    def __call__(self, passage):
        for text in list(self.left):
            earlier, last = text if isinstance(text, tuple) else (b"", text)
            if last in passage.sent[-1] and passage.has_sent(earlier):
                self.left.remove(text)
                return self._when
        return None


class SilenceAtEachPlace:
    """A place is a message without its values. For a COMMIT, it is also the message before."""

    def __init__(self, when):
        self._when = when
        self.places = set()

    def __call__(self, passage):
        pieces = passage.sent[-2 if passage.sent[-1].endswith(COMMIT) else -1 :]
        place = tuple(tuple(re.findall(rb"[A-Z]{4,}|(?<=FROM )[a-z_]+", piece)) for piece in pieces)
        if place in self.places:
            return None
        self.places.add(place)
        return self._when


async def run_to_the_end(engine, flow):
    await engine.run(flow(), id="run")
    assert await engine.approve("run", "r1") == ["r1"]
    await engine.signal("run", "n", 7)
    assert (await engine.resume("run")).result == 7


async def do_all_upkeep(engine, world, proxy, server, tmp_path):
    """On a journal whose only run, "run", is done."""
    query(world.db, "DROP INDEX runs_owned; UPDATE runs SET workflow = 'wrong'")
    verification = await engine.verify(reindex=True)
    assert (verification.ok, verification.runs, len(verification.repaired)) == (True, 1, 2)
    assert (await engine.backup(tmp_path / "backup.db")).runs == 1
    copy = server.new_database()
    assert (await engine.migrate(proxy.url.replace(world.db.rpartition("/")[2], copy.rpartition("/")[2]))).runs == 1
    assert query(copy, "SELECT body FROM entries ORDER BY seq") == query(
        world.db, "SELECT body FROM entries ORDER BY seq"
    )
    assert [run.id for run in (await engine.prune(0)).removed] == ["run"]
    assert query(world.db, "SELECT (SELECT count(*) FROM entries), count(*) FROM pruned") == [(0, 1)]


@pytest.mark.parametrize("when", ["before", "after"])
async def test_silence_as_it_connects_reads_commits_or_closes_loses_and_repeats_nothing(world, proxy, flow, when):
    commits = [(text, COMMIT) for text in (b"step_started", b"signal_sent")]
    proxy.fate = Silences(when, b"user\0", b"search_path", b"READ ONLY", *commits, b"DELETE FROM commits")
    async with jalon.Engine(proxy.url) as engine:
        await run_to_the_end(engine, flow)
    assert (proxy.fate.left, world.effects) == ([], ["first", "second"])
    assert len(query(world.db, "SELECT 1 FROM entries WHERE body LIKE '%signal_sent%'")) == 1
    assert (await world.verify()).ok


async def test_upkeep_goes_on_through_silence_and_reports_each_thing_once(world, server, proxy, tmp_path):
    await world.run(nothing())
    commits = [(text, COMMIT) for text in (b"UPDATE runs SET id", b"INSERT INTO entries", b"INSERT INTO pruned")]
    proxy.fate = Silences("after", b"FETCH", b"DELETE FROM entries", *commits)
    async with jalon.Engine(proxy.url) as engine:
        await do_all_upkeep(engine, world, proxy, server, tmp_path)
    assert proxy.fate.left == []


@pytest.mark.chaos
@pytest.mark.timeout(300)
@pytest.mark.parametrize("when", ["before", "after"])
async def test_silence_at_every_place_loses_and_repeats_nothing(
    world, server, proxy, flow, tmp_path, monkeypatch, when
):
    # One transaction meets many silences in a row here.
    monkeypatch.setattr(reconnect, "_TIMEOUT_GROWTH", 1)
    proxy.fate = SilenceAtEachPlace(when)
    async with jalon.Engine(proxy.url) as engine:
        await run_to_the_end(engine, flow)
        await do_all_upkeep(engine, world, proxy, server, tmp_path)
    assert world.effects == ["first", "second"] and len(proxy.fate.places) > 60


@pytest.mark.chaos
async def test_an_owner_keeps_its_lease_through_silence_and_ends_the_sessions_that_it_lost(world, proxy, monkeypatch):
    @jalon.step
    async def hold():
        proxy.silence()
        lost.update(query(world.db, SESSIONS))
        await until(lambda: query(world.db, "SELECT 1 FROM owners WHERE renewed_at > %s + lease", began))

    @jalon.workflow
    async def main():
        await hold()

    monkeypatch.setenv("JALON_LEASE_SECONDS", "2")
    lost, (began,) = set(), query(world.db, "SELECT now()")
    async with jalon.Engine(proxy.url) as owner:
        running = asyncio.create_task(owner.run(main()))
        while not running.done():
            assert not query(world.db, "SELECT 1 FROM owners WHERE renewed_at + lease < now()")
            await asyncio.wait([running], timeout=0.1)
        assert running.result().state == "done" and await owner.runs(all=True)
        await until(lambda: not lost & set(query(world.db, SESSIONS)))


async def test_a_listener_that_the_server_no_longer_hears_reconnects_though_news_keeps_coming(
    world, proxy, monkeypatch
):
    def listeners():
        return [passage for passage in proxy.passages if passage.has_sent(b"LISTEN")]

    monkeypatch.setenv("JALON_LEASE_SECONDS", "1")
    async with jalon.Engine(proxy.url) as engine:
        await until(engine._host.journal.notification("work").is_set)
        listeners()[0].carries_up = False
        with psycopg.connect(world.db, autocommit=True) as other:
            await until(lambda: other.execute("NOTIFY jalon_work") and len(listeners()) > 1, 10)


async def test_a_long_statement_is_neither_cut_short_nor_reported(world, proxy, caplog):
    async with jalon.Engine(proxy.url) as engine:
        await engine._host.journal.writer.transact(lambda store: store.db.execute("SELECT pg_sleep(1.5)"))
    assert sum(passage.has_sent(b"pg_sleep") for passage in proxy.passages) == 1 and not caplog.records


@pytest.mark.chaos
async def test_a_long_statement_ends_even_if_the_server_cannot_be_asked_about_it(world, proxy, monkeypatch):
    monkeypatch.setattr(reconnect, "_UNKNOWN_FACTOR", 2)
    monkeypatch.setattr(database, "PATIENCE_SECONDS", 0.3)
    proxy.fate = lambda passage: "before" if b"wait_event" in passage.sent[-1] else None
    async with jalon.Engine(proxy.url) as engine:
        await engine._host.journal.read(lambda reader: reader.db.execute("SELECT pg_sleep(0.7)"))
    assert sum(passage.has_sent(b"pg_sleep") for passage in proxy.passages) > 1


@pytest.mark.chaos
async def test_a_statement_that_is_slow_to_arrive_gets_there_in_the_end(world, proxy, monkeypatch):
    # Longer than the lease, after which the server ends a transaction that it hears nothing of.
    monkeypatch.setenv("JALON_LEASE_SECONDS", "1")
    monkeypatch.setattr(reconnect, "QUIET_SECONDS", 0.4)
    proxy.fate = lambda passage: 1.1 if b"run_created" in passage.sent[-1] else None
    async with jalon.Engine(proxy.url) as engine:
        await engine.start(nothing())
    assert len(query(world.db, "SELECT 1 FROM runs")) == 1


@pytest.mark.chaos
async def test_a_transaction_that_always_pauses_for_longer_than_the_lease_is_committed_in_the_end(world, monkeypatch):
    def dawdle(store):
        pauses.append(time.sleep(1.3))
        assert len(pauses) < 5

    pauses = []
    monkeypatch.setenv("JALON_LEASE_SECONDS", "1")
    async with world.engine() as engine:
        await engine._host.journal.writer.transact(dawdle)
    assert len(pauses) > 1


@pytest.mark.chaos
async def test_a_wait_for_a_lock_is_reported_and_lasts_until_the_lock_is_free(world, flow, caplog, monkeypatch):
    monkeypatch.setattr(database, "PATIENCE_SECONDS", 0.1)
    await world.run(flow())
    async with world.engine() as engine:
        db = engine._host.journal._store.db
        with psycopg.connect(world.db) as other:
            other.execute("SELECT FROM jalon.runs FOR UPDATE")
            signalling = asyncio.create_task(engine.signal("run", "n", 1))
            await until(lambda: db.is_stalled)
            long_wait = (
                "SELECT 1 FROM pg_stat_activity WHERE wait_event_type = 'Lock' AND now() - query_start > '1.3 s'"
            )
            await until(lambda: query(world.db, long_wait), 10)
        await signalling
        assert not db.is_stalled and len(caplog.records) == 1 and "holds a lock" in caplog.text


@pytest.mark.chaos
async def test_a_stall_is_said_once_for_each_outage_and_cleared_afterwards(world, proxy, caplog):
    async with jalon.Engine(proxy.url) as engine:
        connections = engine._host.journal._store.db, engine._host.journal._reader.db
        for count in (1, 2):
            proxy.black_out()
            waiting = asyncio.gather(engine.start(nothing()), engine.runs())
            await until(lambda: all(db.is_stalled for db in connections))
            proxy.fate = lambda passage: None
            await waiting
            assert not any(db.is_stalled for db in connections)
            assert [(record.name, record.levelname) for record in caplog.records] == [("jalon", "WARNING")] * count
    assert "Waiting for the journal" in caplog.text and PASSWORD not in caplog.text


@pytest.mark.chaos
@pytest.mark.parametrize("wait", ["for an answer", "to connect", "for a lease", "for a lock", "in upkeep"])
async def test_a_stalled_wait_ends_soon_after_it_is_hurried(world, proxy, flow, caplog, monkeypatch, wait):
    monkeypatch.setattr(reconnect, "_UNKNOWN_FACTOR", 1000)
    await world.run(flow())
    await world.approve("r1")
    async with jalon.Engine(proxy.url) as engine:
        with psycopg.connect(world.db) as other:
            if wait == "for a lock":
                other.execute("SELECT FROM jalon.runs FOR UPDATE")
            elif wait == "for a lease":
                proxy.fate = lambda passage: "before" if b"INTO owners" in passage.sent[-1] else None
            else:
                proxy.black_out()
            if wait == "to connect":
                proxy.cut()
            work = {"in upkeep": engine.verify, "for a lock": lambda: engine.signal("run", "n")}
            waiting = asyncio.create_task(work.get(wait, lambda: engine.run(flow()))())
            await until(lambda: caplog.records)
            journal, hurried_at = engine._host.journal, time.monotonic()
            journal._store.db.fails_fast = journal._reader.db.fails_fast = True
            with pytest.raises(Unreachable) as caught:
                await waiting
            assert time.monotonic() - hurried_at < 1.5 and not journal._store.db.is_stalled
    assert "disk" not in str(caught.value) and world.effects == ["first"]


async def test_a_commit_that_is_given_up_unanswered_says_that_it_may_be_recorded(world, proxy, monkeypatch):
    def black_out_after_commit(passage):
        if passage.has_sent(b"run_created") and passage.sent[-1].endswith(COMMIT):
            proxy.black_out()
            return "after"
        return None

    proxy.fate = black_out_after_commit
    async with jalon.Engine(proxy.url) as engine:
        engine._host.journal._store.db.fails_fast = True
        with pytest.raises(Unreachable, match="may or may not be recorded"):
            await engine.start(nothing())
    assert len(query(world.db, "SELECT 1 FROM runs")) == 1


async def test_upkeep_that_gives_up_leaves_the_process_the_owner_of_its_runs(world, proxy, flow, monkeypatch):
    monkeypatch.setattr(database, "OWNERS_PATIENCE_SECONDS", 0)
    async with jalon.Engine(proxy.url) as engine:
        await engine.run(nothing())
        owner = engine._host.journal.owner
        proxy.fate = Silences("before", b"INSERT INTO pruned")
        with pytest.raises(Unreachable, match=r"went silent.*proxy"):
            await engine.prune(0)
        assert engine._host.journal.owner == owner


@pytest.mark.chaos
def test_a_worker_goes_on_through_silence_and_ends_at_sigterm_during_another(project, server):
    project.write("""
        @jalon.step
        async def work(name: str):
            probe.mark(name)
            await probe.until(name)

        @jalon.workflow
        async def main(name: str):
            await work(name)
    """)
    with Proxy(server, project.db) as proxy:
        worker = project.spawn("worker", env={"JALON_DB": proxy.url})
        for name in "ab":
            project.jalon("run", "flow.py:main", "--id", name, "--input", f'{{"name": "{name}"}}', "--queue")
            project.wait_for_effect(name)
            proxy.silence()
            project.touch(name)
        worker.terminate()
        project.finish(worker)
    assert project.effects == ["a", "b"] and project.count("entries WHERE body LIKE '%step_finished%'") == 2
