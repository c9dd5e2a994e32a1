"""On PostgreSQL only a few workers of each kind are woken by a start, or look for the runs of dead owners."""

import functools
from collections import Counter
from contextlib import AsyncExitStack, asynccontextmanager

import psycopg
import pytest
from support.postgres import query
from support.world import until

import jalon
from jalon.journal.postgres import duty
from jalon.journal.postgres.duty import PLACES, Duty
from jalon.journal.queries import ready
from jalon.statemachine.workers.serving import Server


@pytest.fixture
def store():
    return "postgres"


@jalon.workflow
async def common() -> str:
    return "common"


@jalon.workflow
async def rare() -> str:
    return "rare"


def heartbeat_of(engine):
    return engine._host.journal._store.db.heartbeat


@asynccontextmanager
async def off_duty(db, count):
    """Engines that serve `common`, while others hold every place for as long as the test lasts."""
    async with AsyncExitStack() as stack:
        engines = [await stack.enter_async_context(jalon.Engine(db, serve=[common])) for _ in range(count)]
        await until(lambda: query(db, "SELECT 1 FROM duties"))
        [(kind,)] = query(db, "SELECT DISTINCT kind FROM duties")

        def are_all_off():
            hold = "INSERT INTO duties SELECT %s, generate_series(1, %s), 'another', now()"
            query(db, f"{hold} ON CONFLICT (kind, place) DO UPDATE SET holder = 'another'", (kind, PLACES))
            return not any(heartbeat_of(engine).duty.is_on for engine in engines)

        await until(are_all_off)
        yield engines


@pytest.fixture
def places_stay_taken(monkeypatch):
    monkeypatch.setattr(duty, "_TAKE_PLACE", duty._TAKE_PLACE.replace("0.75 s", "1 hour"))


async def test_a_few_workers_of_each_kind_are_on_duty_and_the_others_get_their_turn(
    world, monkeypatch, places_stay_taken
):
    monkeypatch.setattr(duty, "_TURN_SECONDS", (0, 0))
    await world.run(common())
    with psycopg.connect(world.db, autocommit=True, options="-c search_path=jalon") as connection:

        def ask(workers):
            for worker in workers:
                worker.ask_if_due(connection)
            return [worker.is_on for worker in workers]

        *many, other = [Duty() for _ in range(2 * PLACES + 1)]
        for worker in many:
            worker.join("common")
        other.join("rare")
        assert ask([*many, other]) == [True] * PLACES + [False] * PLACES + [True]
        # The first have died, or the server's clock has been set back.
        for moved, workers in (("-2 hours", many[::-1]), ("+2 hours", many)):
            connection.execute("UPDATE duties SET taken_at = now() + %s::interval", [moved])
            assert ask(workers) == [True] * PLACES + [False] * PLACES
        # One that had no room during its turn still looks once.
        assert [many[-1].has_been_on(), many[-1].has_been_on()] == [True, False]


async def test_workers_that_ask_together_drift_apart_so_that_none_keeps_its_place_for_ever(world):
    await world.run(common())
    with psycopg.connect(world.db, autocommit=True, options="-c search_path=jalon") as connection:
        workers = [Duty() for _ in range(40)]
        turns = [worker.join("common") or worker.ask_if_due(connection) for worker in workers]
    assert max(turns) - min(turns) > 0.25


@pytest.mark.parametrize(("trouble", "warnings"), [("LOCK TABLE duties", 0), ("DROP TABLE duties; COMMIT", 1)])
async def test_a_worker_that_cannot_ask_is_on_duty_and_keeps_its_connection(
    world, monkeypatch, caplog, trouble, warnings
):
    monkeypatch.setattr(duty, "_TURN_SECONDS", (0, 0))
    await world.run(common())
    (worker := Duty()).join("common")
    connect = functools.partial(psycopg.connect, world.db, options="-c search_path=jalon")
    with connect(autocommit=True) as connection, connect() as other:
        other.execute(trouble)
        for _ in range(2):
            worker.is_on = False
            worker.ask_if_due(connection)
            assert worker.is_on
        assert connection.execute("SHOW lock_timeout").fetchall() == [("0",)]
    assert caplog.text.count("can't take turns") == warnings


async def test_workers_that_are_off_duty_hear_of_no_start_and_read_no_running_run_yet_find_work(
    world, monkeypatch, places_stay_taken
):
    looks, scans, heard = Counter(), [], []
    look, scan = Server._query, ready.left_unfinished
    monkeypatch.setattr(Server, "_query", lambda self, *rest: looks.update([self]) or look(self, *rest))
    monkeypatch.setattr(ready, "left_unfinished", lambda *given: scans.append(1) or scan(*given))

    async def await_looks():
        looks.clear()
        await until(lambda: len(looks) == 2 and min(looks.values()) >= 2)

    async with off_duty(world.db, 2) as engines, jalon.Engine(world.db) as client:
        await await_looks()
        scans.clear()
        for engine in engines:
            heartbeat_of(engine)._listeners["served"] = lambda: heard.append(1)
        run = await client.start("common")
        assert await client.result(run.id) == "common"
        await await_looks()
        assert (scans, heard) == ([], [])

        query(world.db, "DELETE FROM duties")
        await until(lambda: scans and len(heard) >= 2)


async def test_a_worker_of_a_rare_kind_is_woken_however_many_others_there_are(world, places_stay_taken):
    async with off_duty(world.db, 1), jalon.Engine(world.db, serve=[rare]) as engine:
        await until(lambda: len(query(world.db, "SELECT DISTINCT kind FROM duties")) == 2)
        heard = []
        heartbeat_of(engine)._listeners["served"] = lambda: heard.append(1)
        await engine.start("rare")
        await until(lambda: heard)
