"""A run that is alone commits on the event loop. The crash simulator never does, so these use the real writer."""

import asyncio
import fcntl
import json
import shutil
import signal
import sqlite3
import sys
from contextlib import closing

import pytest
from support.project import KILLED
from support.world import until

import jalon
from jalon.journal.store import writer

# However slow the disk is, the commits stay on the loop.
ON_THE_LOOP = """
    import jalon.journal.store.writer
    jalon.journal.store.writer._INLINE_SECONDS = 3600
"""
ENDLESS = (
    ON_THE_LOOP
    + """
    @jalon.step
    async def write(number: int):
        probe.mark(number)

    @jalon.workflow
    async def main():
        for number in range(10**9):
            await write(number)
"""
)
CUT_IN_A_COMMIT = (
    ON_THE_LOOP
    + """
    import signal, sys
    from jalon.journal.store.store import Store

    append = Store.append

    def append_and_signal(store, appends):
        lapsed = append(store, appends)
        if len(sys.argv) == 3 and any(sys.argv[2].encode() in link.body for each in appends for link in each.links):
            del sys.argv[2]
            signal.raise_signal(signal.Signals[sys.argv[1]])
        return lapsed

    @jalon.step(effect="idempotent")
    async def write(text: str):
        probe.mark(text)

    @jalon.workflow
    async def main():
        await write("first")
        await write("second")

    if __name__ == "__main__":
        Store.append = append_and_signal
        jalon.journal.store.writer._TURN_SECONDS = 3600
        # As a second Ctrl-C does, and as many services do.
        signal.signal(signal.SIGINT, lambda *given: signal.default_int_handler(*given))
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))
        try:
            jalon.run(main(), id="run")
        except KeyboardInterrupt:
            sys.exit(130)
"""
)


@pytest.fixture
def on_the_loop(monkeypatch):
    monkeypatch.setattr(writer, "_INLINE_SECONDS", 3600)


@jalon.workflow
async def asks():
    await jalon.approve("this")


@pytest.mark.parametrize(
    ("name", "entry", "code"),
    [
        ("SIGINT", '"first"', 130),
        ("SIGINT", '"second"', 130),
        ("SIGTERM", '"second"', 7),
        ("SIGKILL", '"second"', KILLED),
    ],
)
def test_a_signal_in_mid_commit_ends_the_program_and_starts_no_effect(project, name, entry, code):
    project.write(CUT_IN_A_COMMIT)
    script = project.spawn("flow.py", name, entry, program=(sys.executable,))
    script.wait(20)
    project.finish(script, code)
    assert json.loads(entry) not in project.effects
    assert project.resume()["state"] == "done"
    assert project.effects.count("second") == 1


@pytest.mark.parametrize(
    ("end", "reason"),
    [
        (lambda project, owner: owner.send_signal(signal.SIGINT), "stopped"),
        (lambda project, owner: owner.send_signal(signal.SIGTERM), None),
        (lambda project, owner: project.jalon("stop", "run"), "stopped"),
        (lambda project, owner: project.jalon("cancel", "run"), "cancelled"),
    ],
    ids=["ctrl-c", "sigterm", "stop", "cancel"],
)
def test_steps_that_never_yield_can_be_ended_with_none_in_doubt(project, end, reason):
    project.write(ENDLESS)
    owner = project.start()
    project.wait_for_effect("100")
    end(project, owner)
    assert json.loads(project.finish(owner, 130 if reason else 3).stdout)["reason"] == reason
    assert len(project.effects) == project.count("entries WHERE body LIKE '%step_finished%'")


async def test_steps_that_never_yield_leave_turns_for_timers_tasks_and_other_runs(world, on_the_loop):
    @jalon.step(effect="none")
    async def idle():
        pass

    @jalon.workflow
    async def spin():
        while True:
            await idle()

    @jalon.workflow
    async def races():
        return (await jalon.race(spin(), jalon.sleep(0.02)))[0]

    async with world.engine() as engine:
        assert (await engine.run(races())).result == 1
        spinning = asyncio.create_task(engine.run(spin(), timeout="1h"))
        assert (await engine.run(asks())).requests
        world.clock.advance("2h")
        assert (await spinning).reason == "timeout"


async def test_an_outcome_is_committed_though_nothing_follows_it(world, on_the_loop):
    @jalon.step
    async def write():
        pass

    @jalon.workflow
    async def main():
        with closing(sqlite3.connect(world.db)) as client:
            for _ in range(3):
                await write()
            query = "SELECT count(*) FROM entries WHERE body LIKE '%step_finished%'"
            await until(lambda: client.execute(query).fetchone() == (3,))

    assert (await world.run(main())).state == "done"


async def test_a_step_waits_for_its_intent_when_the_commit_cannot_be_made_on_the_loop(world, on_the_loop, monkeypatch):
    @jalon.step
    async def write(number: int):
        world.mark(client.execute("SELECT count(*) FROM entries WHERE body LIKE '%step_started%'").fetchone()[0])
        if number == 1:
            client.execute("BEGIN IMMEDIATE")

    @jalon.workflow
    async def main():
        await write(1)
        await write(2)

    monkeypatch.setattr(writer, "_TURN_SECONDS", 3600)
    async with world.engine() as engine:
        with closing(sqlite3.connect(world.db, isolation_level=None)) as client:
            running = asyncio.create_task(engine.run(main()))
            # The writer's thread has the commit by then, and waits for the client.
            await until(lambda: client.in_transaction and is_write_locked(world.db))
            client.rollback()
            assert (await running).state == "done"
    assert world.effects == ["1", "2"]


async def test_the_loop_goes_on_while_another_client_holds_a_write_transaction(world, on_the_loop):
    async with world.engine() as engine:
        await engine.run(asks(), id="run")
        for write in (lambda: engine.start(asks()), lambda: engine.approve("run", "r1"), lambda: engine.resume("run")):
            with closing(sqlite3.connect(world.db, isolation_level=None)) as client:
                client.execute("BEGIN IMMEDIATE")
                writing = asyncio.ensure_future(write())
                await until(lambda writing=writing: writing.done() or is_write_locked(world.db))
            await writing
        assert writing.result().state == "done"


def is_write_locked(db):
    with open(f"{db}.locks/write", "a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


async def test_writers_still_take_turns_after_the_locks_folder_is_deleted(world):
    async with world.engine() as engine:
        await engine.start(asks())
        shutil.rmtree(f"{world.db}.locks")
        async with world.engine() as other:
            await other.start(asks())
        assert await engine._host.journal.writer.transact(lambda _: is_write_locked(world.db))


def test_large_results_that_share_a_commit_are_not_all_in_sqlites_memory_at_once(project):
    project.write("""
        import sqlite3
        sqlite3.connect(":memory:").execute("PRAGMA hard_heap_limit = 12000000")

        @jalon.step
        async def read(number: int) -> str:
            return "x" * 1_000_000

        @jalon.workflow
        async def main() -> int:
            return len(await jalon.parallel(read, range(16)))
    """)
    assert project.run()["result"] == 16
