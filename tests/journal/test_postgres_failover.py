"""A server that takes no writes for a while, and a connection that reaches a standby."""

import asyncio
from contextlib import contextmanager

import psycopg
import pytest
from support.liveness import wait_for
from support.postgres import PASSWORD, Server, at_port, query
from support.proxy import Proxy
from support.world import until

import jalon
from jalon.journal.errors import Unreachable
from jalon.journal.postgres import database, heartbeat, outage


@pytest.fixture
def store():
    return "postgres"


@pytest.fixture(autouse=True)
def _short_waits(monkeypatch):
    monkeypatch.setattr(outage, "STALL_SECONDS", 0.2)


@pytest.fixture(scope="module")
def pair(server):
    """A primary of its own, since a standby copies every database."""
    with Server() as primary, Server(standby_of=primary) as standby:
        yield primary, standby


@pytest.fixture
def two_steps(world):
    """Its first step lasts until the effect "go" is marked."""

    @jalon.step
    async def write(text: str):
        world.mark(text)
        await until(lambda: "go" in world.effects)

    @jalon.workflow
    async def two_steps():
        await write("first")
        await write("second")

    return two_steps


@jalon.workflow
async def nothing():
    pass


@contextmanager
def read_only(server, url, scope="SYSTEM"):
    """Set on a database, it holds in the sessions that begin meanwhile, and for as long as they last."""

    def switch(value, verb):
        admin.execute(f"ALTER {scope} {name if scope == 'DATABASE' else ''} {verb}")
        admin.execute("SELECT pg_reload_conf()")
        wait_for(lambda: query(url, "SHOW default_transaction_read_only") == [(value,)])

    name = url.rpartition("/")[2]
    with psycopg.connect(server.url(), autocommit=True, options="-c default_transaction_read_only=off") as admin:
        switch("on", "SET default_transaction_read_only = on")
        try:
            if scope == "DATABASE":
                admin.execute("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = %s", [name])
            yield
        finally:
            switch("off", "RESET default_transaction_read_only")


async def catch_up(primary, standby):
    [position] = query(primary.url(), "SELECT pg_current_wal_lsn()")
    await until(lambda: query(standby.url(), "SELECT 1 WHERE pg_last_wal_replay_lsn() >= %s", position))


@contextmanager
def lagging(standby):
    query(standby.url(), "SELECT pg_wal_replay_pause()")
    try:
        yield
    finally:
        query(standby.url(), "SELECT pg_wal_replay_resume()")


async def new_journal(primary, standby):
    async with jalon.Engine(url := primary.new_database()):
        await catch_up(primary, standby)
    return url


async def has_run(engine, run_id):
    return run_id in [run.id for run in await engine.runs(all=True)]


@pytest.mark.parametrize("scope", ["SYSTEM", "DATABASE"])
async def test_a_run_waits_out_a_read_only_spell_and_starts_no_step_in_it(world, server, two_steps, caplog, scope):
    async with world.engine() as engine:
        db = engine._host.journal._store.db
        running = asyncio.create_task(engine.run(two_steps(), id="run"))
        await until(lambda: world.effects)
        # On a busy machine, even the first lease may take longer than this file's short limit.
        caplog.clear()
        with read_only(server, world.db, scope):
            world.mark("go")
            await until(lambda: db.is_stalled)
            assert world.effects == ["first", "go"] and (await engine.inspect("run")).state == "running"
        assert (await running).state == "done" and not db.is_stalled
    assert world.effects == ["first", "go", "second"]
    assert len(caplog.records) == 1 and "read-only" in caplog.text and PASSWORD not in caplog.text


@pytest.mark.chaos
async def test_a_spell_longer_than_the_lease_takes_no_run_from_its_owner(world, server, two_steps, monkeypatch):
    monkeypatch.setenv("JALON_LEASE_SECONDS", "1")
    # The rival would be the first to write, every time.
    monkeypatch.setattr(database, "_LONGEST_PAUSE_SECONDS", 0.01)
    monkeypatch.setattr(heartbeat, "RECONNECT_SECONDS", 0.3)
    monkeypatch.setattr(database, "RECONNECT_SECONDS", 0.3)
    async with world.engine() as owner, world.engine() as rival:
        running = asyncio.create_task(owner.run(two_steps(), id="run"))
        await until(lambda: world.effects)
        with read_only(server, world.db, "DATABASE"):
            await until(rival.resumable)
            taking = asyncio.create_task(rival.resume("run"))
            await until(lambda: rival._host.journal._store.db.is_stalled)
        with pytest.raises(jalon.JalonError, match="already has an owner"):
            await taking
        world.mark("go")
        assert (await running).state == "done"


@pytest.mark.parametrize("parameters", ["", "?target_session_attrs=read-write"])
async def test_a_spell_at_the_start_is_waited_out_even_before_there_is_a_journal(world, server, caplog, parameters):
    async def run():
        async with jalon.Engine(world.db + parameters) as engine:
            return await engine.run(nothing())

    with read_only(server, world.db, "DATABASE"):
        running = asyncio.create_task(run())
        await until(lambda: caplog.records or running.done())
    assert (await running).state == "done"


async def test_a_server_that_stays_read_only_can_be_read_and_a_write_says_why_it_fails(world, server, monkeypatch):
    monkeypatch.setattr(database, "PATIENCE_SECONDS", 0.1)
    await world.run(nothing())
    with read_only(server, world.db, "DATABASE"):
        async with world.engine() as engine:
            with pytest.raises(Unreachable, match=r"is read-only.*name the primary") as caught:
                await engine.start(nothing())
            assert len(await engine.runs(all=True)) == 1 and (await engine.verify()).ok
    assert "disk" not in str(caught.value) and PASSWORD not in str(caught.value)


@pytest.mark.chaos
async def test_a_standby_can_be_read_and_is_left_once_the_url_leads_to_the_primary(pair, tmp_path, monkeypatch):
    monkeypatch.setattr(database, "STANDBY_SECONDS", 0.2)
    primary, standby = pair
    url = primary.new_database()
    async with jalon.Engine(url) as direct:
        await direct.start(nothing(), id="old")
        await catch_up(primary, standby)
        with Proxy(standby, url) as proxy, lagging(standby):
            await direct.start(nothing(), id="new")
            async with jalon.Engine(proxy.url) as engine:
                assert [run.id for run in await engine.runs()] == ["old"] and (await engine.verify()).ok
                assert (await engine.backup(tmp_path / "backup.db")).runs == 1
                proxy.port = primary.port
                await until(lambda: has_run(engine, "new"), 10)


@pytest.mark.chaos
async def test_a_process_that_began_on_a_standby_writes_to_the_primary_and_reads_what_it_wrote(pair, caplog):
    primary, standby = pair
    url = await new_journal(primary, standby)
    with Proxy(standby, url) as proxy, lagging(standby):
        async with jalon.Engine(proxy.url) as engine:
            starting = asyncio.create_task(engine.start(nothing(), id="new"))
            await until(lambda: caplog.records)
            proxy.port = primary.port
            await starting
            assert await has_run(engine, "new")
            proxy.port = standby.port
            proxy.cut()
            reading = asyncio.create_task(has_run(engine, "new"))
            await until(lambda: reading.done() or engine._host.journal._reader.db.is_stalled)
            proxy.port = primary.port
            assert await reading


@pytest.mark.chaos
async def test_of_a_urls_hosts_the_primary_is_used_though_the_standby_comes_first(pair, monkeypatch):
    monkeypatch.setattr(database, "PATIENCE_SECONDS", 1)
    primary, standby = pair
    url = await new_journal(primary, standby)
    async with jalon.Engine(at_port(url, f"{standby.port},127.0.0.1:{primary.port}")) as engine:
        assert (await engine.run(nothing())).state == "done"


@pytest.mark.chaos
async def test_a_run_goes_on_after_a_failover_to_a_standby_that_is_promoted_late(pair, world, two_steps, caplog):
    primary, _ = pair
    url = primary.new_database()
    with Server(standby_of=primary) as standby, Proxy(primary, url) as proxy:
        async with jalon.Engine(proxy.url) as engine:
            running = asyncio.create_task(engine.run(two_steps()))
            await until(lambda: world.effects)
            await catch_up(primary, standby)
            proxy.port = standby.port
            proxy.cut()
            world.mark("go")
            await until(lambda: "read-only" in caplog.text)
            await asyncio.to_thread(standby.promote)
            assert (await running).state == "done" and (await engine.verify()).ok
    assert world.effects == ["first", "go", "second"]
