"""`@transaction`. Effects are counted in the user's database, over a connection of the test's own."""

import asyncio
import contextlib
import dataclasses
import inspect
import subprocess
import sys
import threading
from datetime import date

import pytest
import sqlalchemy as sa
from sqlalchemy import orm
from sqlalchemy.ext.asyncio import AsyncEngine, create_async_engine
from support.postgres import Relay, query
from support.project import KILLED
from support.world import Crash, until

import jalon
from jalon import testing
from jalon.integrations.sqlalchemy import metadata, transaction

SELL = sa.text("INSERT INTO sales (item) VALUES ('tea')")
chaos = pytest.mark.chaos


class SoldOut(Exception):
    pass


@dataclasses.dataclass
class Receipt:
    number: int
    day: date


class Database:
    def __init__(self, url):
        self.url = url
        self.is_postgres = url.startswith("postgresql")
        self.own = sa.create_engine(url)
        self.execute("CREATE TABLE sales (item text)")

    def execute(self, *statements):
        with self.own.begin() as connection:
            results = [connection.exec_driver_sql(statement) for statement in statements]
            return results[-1].all() if results[-1].returns_rows else None

    @property
    def sales(self):
        return self.execute("SELECT count(*) FROM sales")[0][0]

    def url_for(self, kind):
        return self.url if kind == "sync" else self.url.replace("sqlite:", "sqlite+aiosqlite:")

    @contextlib.asynccontextmanager
    async def engine(self, kind="sync", url=None, **options):
        engine = (sa.create_engine if kind == "sync" else create_async_engine)(url or self.url_for(kind), **options)
        try:
            yield engine
        finally:
            await engine.dispose() if isinstance(engine, AsyncEngine) else engine.dispose()


@pytest.fixture(scope="module")
def postgres_url(server):
    return server.new_database()


@pytest.fixture(params=["sqlite", "postgres"])
def db(request, tmp_path):
    if request.param == "sqlite":
        made = Database(f"sqlite:///{tmp_path}/shop.db")
    else:
        # This is many times quicker than a new database.
        query(url := request.getfixturevalue("postgres_url"), "DROP SCHEMA public CASCADE; CREATE SCHEMA public")
        made = Database(url.replace("postgresql:", "postgresql+psycopg:"))
    yield made
    made.own.dispose()


only_sqlite = pytest.mark.parametrize("db", ["sqlite"], indirect=True)
only_postgres = pytest.mark.parametrize("db", ["postgres"], indirect=True)
both_engines = pytest.mark.parametrize("kind", ["sync", "async"])


def workflow_of(fn, **options):
    step = transaction(lambda engine: engine, **options)(fn)

    @jalon.workflow
    async def main():
        return await step()

    return main


async def run_once(engine, fn, **options):
    """On a new journal, where the step has the same key each time. Waits between retries take no time."""
    async with testing.Engine(resources=engine) as jalon_engine:
        return await jalon_engine.run(workflow_of(fn, **options)(), id="run", wait=True)


def sell(connection) -> int:
    connection.execute(SELL)
    return jalon.current().attempt


async def sell_async(connection) -> int:
    await connection.execute(SELL)
    return jalon.current().attempt


def sync_side(engine):
    return getattr(engine, "sync_engine", engine)


@pytest.mark.parametrize(("kind", "fn"), [("sync", sell), ("async", sell), ("async", sell_async)])
async def test_the_work_and_the_key_are_committed_together(db, kind, fn):
    async with db.engine(kind) as engine:
        assert (await run_once(engine, fn)).result == 1
    assert db.sales == 1 and db.execute("SELECT run_id FROM jalon_steps") == [("run",)]


@both_engines
async def test_an_attempt_that_finds_its_key_gives_the_stored_result_with_its_type(db, kind):
    days = [date(2030, 1, 2), date(2030, 1, 1)]

    def sell_today(connection) -> Receipt:
        return Receipt(sell(connection), days.pop())

    async with db.engine(kind) as engine:
        results = [(await run_once(engine, sell_today)).result for _ in range(2)]
    assert results == [Receipt(1, date(2030, 1, 1))] * 2 and db.sales == 1


@only_sqlite
@both_engines
async def test_callers_leave_the_connection_out_and_may_use_any_name(db, kind):
    async with db.engine(kind) as engine, testing.Engine() as jalon_engine:

        @transaction(engine)
        def echo(connection, fn: str, *, work: int = 1) -> str:
            return connection.scalar(sa.select(sa.literal(fn * work)))

        @jalon.workflow
        async def main() -> list[str]:
            return [await echo("a"), await echo(fn="b", work=2)]

        assert (await jalon_engine.run(main())).result == ["a", "bb"]
    assert list(inspect.signature(echo.fn).parameters) == ["fn", "work"]


KILLED_FLOW = """
    import sqlalchemy as sa
    from sqlalchemy.ext.asyncio import create_async_engine
    from jalon.integrations.sqlalchemy import transaction

    engine = {create}({url!r}, poolclass=sa.NullPool)
    blocking = getattr(engine, "sync_engine", engine)

    def reach(moment):
        if moment == {moment!r}:
            probe.die_once()

    def commit(connection, really=blocking.dialect.do_commit):
        reach("before the commit")
        really(connection)
        reach("after the commit")

    blocking.dialect.do_commit = commit
    sa.event.listen(blocking, "engine_connect", lambda _: reach("before the transaction"))

    @transaction(engine)
    {define} sell(connection) -> int:
        {wait} connection.execute(sa.text("INSERT INTO sales VALUES ('tea')"))
        return jalon.current().attempt

    @jalon.workflow
    async def main() -> int:
        return await sell()
"""


@chaos
@both_engines
@pytest.mark.parametrize("moment", ["before the transaction", "before the commit", "after the commit"])
def test_a_kill_anywhere_gives_one_commit_and_no_doubt(project, db, kind, moment):
    metadata.create_all(db.own)
    words = {"create": "sa.create_engine", "define": "def", "wait": "_ ="}
    if kind == "async":
        words = {"create": "create_async_engine", "define": "async def", "wait": "await"}
    project.write(KILLED_FLOW.format(url=db.url_for(kind), moment=moment, **words))
    project.run(code=KILLED)
    was_committed = moment == "after the commit"
    assert db.sales == was_committed
    assert project.resume()["result"] == (1 if was_committed else 2)
    assert db.sales == 1


@both_engines
async def test_an_exception_rolls_back_and_reaches_the_workflow_as_declared(db, kind):
    @transaction(lambda engine: engine, raises=[SoldOut])
    def oversell(connection) -> None:
        sell(connection)
        raise SoldOut("tea", jalon.current().attempt)

    @jalon.workflow
    async def main() -> str:
        try:
            return await oversell()
        except SoldOut as error:
            return "no {} at attempt {}".format(*error.args)

    async with db.engine(kind) as engine, testing.Engine(resources=engine) as jalon_engine:
        assert (await jalon_engine.run(main(), wait=True)).result == "no tea at attempt 1"
    assert db.sales == 0 and db.execute("SELECT * FROM jalon_steps") == []


@both_engines
async def test_retries_commit_only_the_attempt_that_returns(db, kind):
    def flaky(connection) -> int:
        if (attempt := sell(connection)) < 3:
            raise SoldOut
        return attempt

    async with db.engine(kind) as engine:
        assert (await run_once(engine, flaky, retries=2)).result == 3
        assert (await run_once(engine, flaky, retries=2)).result == 3
    assert db.sales == 1


def commits(connection) -> None:
    sell(connection)
    connection.commit()


def hides_its_commit(connection) -> None:
    with contextlib.suppress(Exception):
        commits(connection)


def rolls_back(connection) -> None:
    connection.rollback()
    sell(connection)


def rolls_back_in_sql(connection) -> None:
    connection.exec_driver_sql("ROLLBACK")
    sell(connection)


def gives_an_unstorable_result(connection):
    sell(connection)
    return threading.Lock()


@both_engines
async def test_a_function_that_breaks_the_rules_fails_and_leaves_nothing(db, kind):
    errors = {
        commits: "commits must not commit",
        hides_its_commit: "PendingRollbackError",
        rolls_back: "closed transaction",
        rolls_back_in_sql: "went on after its transaction was rolled back",
        gives_an_unstorable_result: "can't be stored",
    }
    # This pool would hand a transaction that was left open to the next user of the connection.
    async with db.engine(kind, pool_reset_on_return=None) as engine:
        for fn, error in errors.items():
            run = await run_once(engine, fn)
            assert run.reason == "failed" and error in run.error
        assert (await run_once(engine, sell)).result == 1
    assert db.sales == 1


async def test_a_function_that_commits_in_sql_and_dies_is_not_run_again(db):
    def commits_in_sql(connection) -> None:
        sell(connection)
        connection.exec_driver_sql("COMMIT")
        raise Crash

    main = workflow_of(commits_in_sql)
    async with db.engine() as engine, testing.Engine(resources=engine) as jalon_engine:
        with pytest.raises(Crash):
            await jalon_engine.run(main(), id="run")
        await jalon_engine.advance()
        [doubt] = await jalon_engine.requests()
    assert "committed a part of its work" in doubt.subject["why"] and db.sales == 1


async def test_an_orm_session_and_a_savepoint_stay_inside_the_transaction(db):
    def with_session(connection) -> None:
        with orm.Session(connection) as session:
            session.execute(SELL)
            session.commit()
        with contextlib.suppress(SoldOut), connection.begin_nested():
            sell(connection)
            raise SoldOut
        assert db.sales == 0

    async with db.engine() as engine:
        assert (await run_once(engine, with_session)).state == "done"
    assert db.sales == 1


@both_engines
async def test_a_commit_that_the_database_refuses_fails_the_step_with_no_doubt(db, kind):
    db.execute(
        "CREATE TABLE items (name text PRIMARY KEY)",
        "CREATE TABLE lines (item text REFERENCES items DEFERRABLE INITIALLY DEFERRED)",
    )

    def sell_unknown(connection) -> None:
        sell(connection)
        connection.exec_driver_sql("INSERT INTO lines VALUES ('tea')")

    async with db.engine(kind) as engine:
        if not db.is_postgres:
            sa.event.listen(sync_side(engine), "connect", lambda it, _: it.cursor().execute("PRAGMA foreign_keys = ON"))
        run = await run_once(engine, sell_unknown)
    assert run.reason == "failed" and "IntegrityError" in run.error and db.sales == 0


class Gate:
    """Holds the step's first attempt, in a thread or on the event loop."""

    def __init__(self):
        self.is_reached, self._is_open = False, threading.Event()

    def hold(self, connection):
        self.is_reached = True
        if connection.dialect.is_async:
            sa.util.await_(until(self._is_open.is_set))
        assert self._is_open.wait(30)

    def open(self):
        self._is_open.set()


@both_engines
@pytest.mark.parametrize("first_fails", [False, True])
async def test_two_overlapping_attempts_give_one_commit(db, kind, first_fails):
    """Two journals stand for an old owner and a new one: under `jalon.testing` their steps have the same key."""
    metadata.create_all(db.own)
    gate, statements = Gate(), []

    def first(connection) -> str:
        sell(connection)
        gate.hold(connection)
        if first_fails:
            raise SoldOut
        return "first"

    def second(connection) -> str:
        sell(connection)
        return "second"

    def is_second_waiting():
        return db.execute("SELECT 1 FROM pg_locks WHERE NOT granted") if db.is_postgres else statements

    async with db.engine(kind) as one, db.engine(kind) as other:
        sa.event.listen(sync_side(other), "before_cursor_execute", lambda *arguments: statements.append(arguments))
        earlier = asyncio.create_task(run_once(one, first))
        await until(lambda: gate.is_reached)
        later = asyncio.create_task(run_once(other, second))
        await until(is_second_waiting)
        gate.open()
        assert (await earlier).state == ("error" if first_fails else "done")
        assert (await later).result == ("second" if first_fails else "first")
    assert db.sales == 1


@both_engines
async def test_a_slow_earlier_attempt_cannot_commit_a_step_that_has_failed(db, kind):
    gate = Gate()

    def sold_out(connection) -> None:
        raise SoldOut

    async with db.engine(kind) as one, db.engine(kind) as other:
        sa.event.listen(sync_side(one), "engine_connect", gate.hold)
        earlier = asyncio.create_task(run_once(one, sell))
        await until(lambda: gate.is_reached)
        later = await run_once(other, sold_out, retries=1)
        gate.open()
        assert later.reason == "failed" and "SoldOut" in later.error
        assert "attempt 2 failed" in (await earlier).error
    assert db.sales == 0


async def test_an_attempt_that_fails_just_as_an_earlier_one_commits_gives_that_result(db):
    begun = []

    def sold_out(connection) -> int:
        begun.append(jalon.current().attempt)
        raise SoldOut

    def let_the_earlier_one_commit(_):
        if begun == [1, 2]:
            assert asyncio.run(run_once(db.own, sell)).result == 1

    async with db.engine() as engine:
        sa.event.listen(engine, "begin", let_the_earlier_one_commit)
        assert (await run_once(engine, sold_out, retries=1)).result == 1
    assert db.sales == 1


@only_postgres
@both_engines
@pytest.mark.parametrize("cut", ["before", "after"])
@pytest.mark.parametrize("retries", [None, 0, jalon.Retry(2, on=SoldOut)], ids=["default", "none", "own"])
async def test_a_commit_whose_answer_is_lost_gives_one_commit_and_no_doubt(server, db, kind, cut, retries):
    db.execute("CREATE TABLE commits (attempt int)")
    fates = [cut]

    def write(connection) -> int:
        # The relay watches for this table's name.
        connection.exec_driver_sql(f"INSERT INTO commits VALUES ({jalon.current().attempt})")
        return jalon.current().attempt

    with Relay(server, db.url, lambda: fates and fates.pop()) as relay:
        async with db.engine(kind, relay.url) as engine:
            run = await run_once(engine, write, retries=retries)
    attempt = 1 if cut == "after" else 2
    assert not fates and run.result == attempt and db.execute("SELECT * FROM commits") == [(attempt,)]


@only_sqlite
async def test_a_database_that_is_out_of_reach_after_a_crash_gives_a_doubt_and_never_a_failure(db, tmp_path):
    found = [db.own]
    step = transaction(lambda _: found[0])(sell)

    @jalon.workflow
    async def main() -> int:
        return await step()

    def commit_and_die(connection):
        connection.commit()
        raise Crash

    metadata.create_all(db.own)
    async with db.engine() as dying, testing.Engine() as engine:
        found[0], dying.dialect.do_commit = dying, commit_and_die
        with pytest.raises(Crash):
            await engine.run(main(), id="run")
        found[0] = sa.create_engine(f"sqlite:///{tmp_path}/missing/shop.db")
        await engine.advance("1m")
        assert (await engine.inspect("run")).state == "waiting" and not await engine.requests()
        await engine.advance()
        [doubt] = await engine.requests()
        assert "may have been committed" in doubt.subject["why"]
        found[0] = db.own
        await engine.resolve("run", doubt.id, retry=True)
        assert await engine.result("run") == 1
    assert db.sales == 1


async def test_a_database_that_is_out_of_reach_at_the_first_attempt_fails_the_step(tmp_path):
    run = await run_once(sa.create_engine(f"sqlite:///{tmp_path}/missing/shop.db"), sell)
    assert run.reason == "failed" and "OperationalError" in run.error


@only_postgres
async def test_a_dead_connection_in_the_pool_is_replaced(db):
    async with db.engine() as engine:
        with engine.connect() as connection:
            backend = connection.scalar(sa.text("SELECT pg_backend_pid()"))
        metadata.create_all(db.own)
        db.execute(f"SELECT pg_terminate_backend({backend})")
        await until(lambda: not db.execute(f"SELECT 1 FROM pg_stat_activity WHERE pid = {backend}"))
        assert (await run_once(engine, sell)).result == 1


async def test_an_attempt_that_times_out_is_rolled_back_and_retried(db, world):
    async def slow_at_first(connection) -> int:
        if (attempt := await sell_async(connection)) == 1:
            world.clock.advance("1h")
            await asyncio.Event().wait()
        return attempt

    async with db.engine("async") as engine, world.engine(resources=engine) as jalon_engine:
        run = await jalon_engine.run(workflow_of(slow_at_first, timeout="1m")())
    assert run.result == 2 and db.sales == 1


@both_engines
async def test_an_autocommit_engine_is_refused_before_any_write(db, kind):
    async with db.engine(kind, isolation_level="AUTOCOMMIT") as whole, db.engine(kind) as plain:
        for engine in (whole, plain.execution_options(isolation_level="AUTOCOMMIT")):
            run = await run_once(engine, sell)
            assert run.reason == "failed" and "its engine is in AUTOCOMMIT" in run.error
        assert db.sales == 0
        assert (await run_once(plain, sell)).result == 1


@only_sqlite
@both_engines
async def test_an_engine_that_sends_its_own_begin_is_not_taken_for_autocommit(db, kind):
    async with db.engine(kind, connect_args={"isolation_level": None}) as engine:
        sa.event.listen(sync_side(engine), "begin", lambda connection: connection.exec_driver_sql("BEGIN"))
        assert (await run_once(engine, sell)).result == 1
    assert db.sales == 1


async def test_the_table_is_made_again_after_it_has_been_dropped(db):
    async with db.engine() as engine:
        for _ in range(2):
            assert (await run_once(engine, sell)).result == 1
            metadata.drop_all(db.own)
    assert db.sales == 2


async def test_a_table_that_another_process_makes_at_the_same_moment_is_used(db):
    def make_it_first(connection, cursor, statement, *_):
        if "CREATE TABLE" in statement:
            metadata.create_all(db.own)

    async with db.engine() as engine:
        sa.event.listen(engine, "before_cursor_execute", make_it_first)
        assert (await run_once(engine, sell)).result == 1


@only_sqlite
async def test_misuse_is_refused_by_name(db):
    with pytest.raises(jalon.InvalidInput, match="takes a SQLAlchemy engine"):
        transaction(db.url)
    with pytest.raises(jalon.InvalidInput, match="first argument is the connection"):
        transaction(db.own)(lambda: None)
    # A bare `@transaction` takes the function for the engine, which shows only at the first call.
    with pytest.raises(jalon.InvalidInput, match=r"transaction\(engine\)"):
        transaction(sell)("tea")
    assert "needs an AsyncEngine" in (await run_once(db.own, sell_async)).error
    assert "needs a SQLAlchemy Engine or AsyncEngine" in (await run_once(orm.sessionmaker(db.own), sell)).error


def test_without_the_extra_the_import_names_it():
    code = "import sys; sys.modules['sqlalchemy'] = None; import jalon.integrations.sqlalchemy"
    done = subprocess.run([sys.executable, "-P", "-c", code], capture_output=True, text=True)
    assert "pip install 'jalon[sqlalchemy]'" in done.stderr.splitlines()[-1]


@chaos
@pytest.mark.parametrize(("kind", "fn"), [("sync", sell), ("async", sell_async)])
async def test_the_crash_sweep_finds_one_commit_for_each_step(db, kind, fn):
    def setup():
        # Each trial's step has the same key as the last one's.
        db.execute("DELETE FROM sales", "DELETE FROM jalon_steps")
        return engine

    metadata.create_all(db.own)
    async with db.engine(kind) as engine:
        # The result is the number of the attempt that committed, which a crash changes.
        report = await testing.crash_sweep(
            workflow_of(fn)(), setup=setup, check=lambda run, _: db.sales == 1, compare=bool
        )
    assert any(point.startswith("at the end of sell") for point in report.points) and not report.uncompared
