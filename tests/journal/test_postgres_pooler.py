"""A journal behind a real PgBouncer."""

import asyncio
import threading
from contextlib import ExitStack

import psycopg
import pytest
from support import pgbouncer
from support.pgbouncer import PgBouncer
from support.postgres import PASSWORD, query
from support.proxy import Proxy
from support.world import until

import jalon

pytestmark = pytest.mark.skipif(not pgbouncer.PROGRAM, reason=pgbouncer.NOT_INSTALLED)

LEFT_BEHIND = """
    SELECT name FROM pg_settings WHERE source = 'session' AND setting IS DISTINCT FROM reset_val
    UNION ALL SELECT statement FROM pg_prepared_statements
    UNION ALL SELECT pg_listening_channels()
    UNION ALL SELECT locktype FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()
"""


@pytest.fixture
def store():
    return "postgres"


@jalon.workflow
async def asks() -> str:
    await jalon.approve("this")
    return "approved"


def look_into_sessions(url, count):
    """What other clients find in so many of the pool's sessions, which they all hold at once."""
    with ExitStack() as stack:
        clients = [stack.enter_context(psycopg.connect(url)) for _ in range(count)]
        return [found for client in clients for found in client.execute(LEFT_BEHIND)]


async def assert_refused(url):
    with pytest.raises(jalon.JournalError, match=r"pooler in transaction mode.*pool_mode = session") as caught:
        async with jalon.Engine(url):
            pass
    assert PASSWORD not in str(caught.value) and "disk" not in str(caught.value)


@pytest.mark.parametrize(
    ("sessions", "in_turn", "is_warm"), [(1, 0, False), (4, 0, False), (4, 0, True), (2, 1, True), (3, 1, True)]
)
async def test_transaction_mode_is_refused_by_name_and_nothing_is_left_in_the_pool(server, sessions, in_turn, is_warm):
    settings = {"pool_mode": "transaction", "default_pool_size": sessions, "server_round_robin": in_turn}
    with PgBouncer(server, server.url(), **settings) as pooler:
        if is_warm:
            look_into_sessions(pooler.url, sessions)
        await assert_refused(pooler.url)
        assert look_into_sessions(pooler.url, sessions) == []
    assert query(server.url(), "SELECT 1 FROM pg_namespace WHERE nspname = 'jalon'") == []


async def test_a_busy_pool_in_transaction_mode_is_refused_every_time(server):
    def keep_busy():
        with psycopg.connect(pooler.url, autocommit=True, prepare_threshold=None) as client:
            while not is_over.is_set():
                paths.update(client.execute("SELECT current_setting('search_path'), pg_sleep(0.001)").fetchall())

    is_over, paths = threading.Event(), set()
    with PgBouncer(server, server.url(), pool_mode="transaction", default_pool_size=5) as pooler:
        others = [asyncio.create_task(asyncio.to_thread(keep_busy)) for _ in range(2)]
        try:
            await until(lambda: paths)
            for _ in range(10):
                await assert_refused(pooler.url)
        finally:
            is_over.set()
            await asyncio.gather(*others)
    assert [path for path, _ in paths] == ['"$user", public']


def test_statement_mode_is_refused_by_a_worker_and_by_a_command_that_only_reads(project, server):
    with PgBouncer(server, project.db, pool_mode="statement") as pooler:
        for command in ("worker", "workflows"):
            assert "statement mode" in " ".join(project.jalon(command, "--db", pooler.url, code=2).stderr.split())


async def test_session_mode_works_with_no_session_to_spare(world, server):
    with PgBouncer(server, world.db, pool_mode="session", default_pool_size=3) as pooler:
        async with jalon.Engine(pooler.url) as owner, world.engine() as person:
            running = asyncio.create_task(owner.run(asks(), id="run", wait=True))
            # Sooner than a wait for a fourth session would time out.
            await until(person.requests, 8)
            await person.approve("run", "r1")
            assert (await running).result == "approved"
        assert look_into_sessions(pooler.url, 3) == []


async def test_a_pooler_that_comes_back_in_transaction_mode_is_refused(world, server):
    with PgBouncer(server, world.db, pool_mode="session") as pooler:
        async with jalon.Engine(pooler.url) as engine:
            await engine.run(asks(), id="run")
            pooler.restart(pool_mode="transaction", default_pool_size=2)
            with pytest.raises(jalon.JournalError, match="pooler in transaction mode"):
                await engine.approve("run", "r1")
        assert look_into_sessions(pooler.url, 2) == []


async def test_a_lost_session_that_the_pooler_has_given_to_another_client_is_left_alone(world, server):
    with PgBouncer(server, world.db, pool_mode="session") as pooler, Proxy(pooler, pooler.url) as proxy:
        async with jalon.Engine(proxy.url) as engine:
            reader = engine._host.journal._reader.db
            [(lost,)] = reader.execute("SELECT pg_backend_pid()").fetchall()
            proxy.cut()
            await until(lambda: not query(world.db, "SELECT 1 FROM pg_locks WHERE locktype = 'advisory'"))
            with ExitStack() as stack:
                clients = [stack.enter_context(psycopg.connect(pooler.url)) for _ in range(3)]
                assert (lost,) in [client.execute("SELECT pg_backend_pid()").fetchone() for client in clients]
                assert await engine.runs() == []
                for client in clients:
                    client.execute("SELECT 1")
