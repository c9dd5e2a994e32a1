"""What other code, other processes and people do to a journal's files while a run is using them."""

import asyncio
import os
import shutil
import signal
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import pytest
from support.liveness import wait_for
from support.project import KILLED
from support.world import until

import jalon
from jalon.journal.sqlite import forks, guard, waiting

PAYS = """
    @jalon.step
    def meddle():
        if probe.exists("reads"):
            for file in probe.HERE.glob("journal.db*"):
                file.is_file() and file.read_bytes()
        probe.mark("waiting")
        probe.block_until("go")

    @meddle.reconcile
    def meddled():
        if not probe.exists("go"):
            raise jalon.NotApplied

    @jalon.step
    def pay(number: int):
        probe.mark(f"paid {number}")

    @jalon.step(effect="none")
    def end():
        if probe.exists("reads"):
            probe.die_once()

    @jalon.workflow
    async def main():
        await pay(0)
        await meddle()
        await pay(1)
        await pay(2)
        await end()
"""
ALL_ONCE = ["paid 0", "waiting", "paid 1", "paid 2"]


@pytest.fixture
def store():
    return "sqlite"


def start(project, source=PAYS):
    project.write(source)
    owner = project.start("--no-wait")
    project.wait_for_effect("waiting")
    return owner


def test_a_step_that_reads_the_journals_files_loses_no_later_commit(project):
    project.touch("reads")
    owner = start(project)
    project.jalon("workflows")
    project.touch("go")
    project.finish(owner, KILLED)
    assert project.resume()["state"] == "done"
    assert project.effects == ALL_ONCE


def replace_with_a_backup(project):
    project.jalon("backup", "copy.db")
    os.replace(project.folder / "copy.db", project.db)


def replace_the_log_with_its_copy(project):
    os.replace(shutil.copy(f"{project.db}-wal", project.folder / "copy"), f"{project.db}-wal")


def copy_a_backup_over(project):
    project.jalon("backup", "copy.db")
    shutil.copyfile(project.folder / "copy.db", project.db)


@pytest.mark.parametrize(
    ("spoil", "says"),
    [
        (lambda project: project.db.unlink(), "journal.db was deleted or moved"),
        (lambda project: os.unlink(f"{project.db}-wal"), "journal.db-wal was deleted or moved"),
        (lambda project: os.unlink(f"{project.db}-shm"), "journal.db-shm was deleted or moved"),
        (replace_the_log_with_its_copy, "journal.db-wal was replaced"),
        (replace_with_a_backup, "journal.db was replaced"),
        (copy_a_backup_over, "journal.db was written over"),
        (lambda project: project.db.write_bytes(project.db.read_bytes()), "journal.db was written over"),
        (lambda project: project.db.write_bytes(b""), "journal.db was written over"),
    ],
)
def test_a_run_whose_journal_changes_under_it_halts_before_its_next_effect(project, spoil, says):
    owner = start(project)
    spoil(project)
    project.touch("go")
    assert says in project.finish(owner, 1).stderr
    assert project.effects == ["paid 0", "waiting"]


def resume_to_the_end(project):
    # The commit that found it out may have held the next intent.
    for doubt in project.resume(code=None)["requests"]:
        assert doubt["subject"]["input"] == {"number": 1}
        project.jalon("resolve", "run", doubt["id"], "--retry", "--resume")
    assert project.effects == ALL_ONCE


@pytest.mark.parametrize("suffix", ["", "-wal"])
def test_what_was_in_the_log_is_kept_when_the_file_is_moved_or_the_log_deleted(project, suffix):
    owner = start(project)
    os.rename(f"{project.db}{suffix}", moved := project.folder / "moved")
    project.touch("go")
    project.finish(owner, 1)
    project.db = project.db if suffix else moved
    resume_to_the_end(project)


@pytest.mark.parametrize("is_back_in_time", [True, False])
def test_a_file_that_is_packed_and_unpacked_still_has_its_log(project, is_back_in_time):
    owner = start(project)
    packed = project.db.read_bytes()
    project.db.unlink()
    if is_back_in_time:
        project.db.write_bytes(packed)
    project.touch("go")
    project.finish(owner, 1)
    if not is_back_in_time:
        assert "Put the file back" in project.jalon("run", "flow.py", "--id", "run", code=1).stderr
        assert not project.db.exists()
        project.db.write_bytes(packed)
    resume_to_the_end(project)


@pytest.mark.parametrize(
    "spoil", [replace_with_a_backup, lambda project: [os.unlink(f"{project.db}{end}") for end in ("-wal", "-shm")]]
)
def test_no_process_opens_half_of_a_journal_that_another_has_open(project, spoil):
    owner = start(project)
    owner.send_signal(signal.SIGSTOP)
    spoil(project)
    assert "Stop every process that uses it" in project.jalon("run", "flow.py", "--id", "run", code=1).stderr
    assert project.effects == ["paid 0", "waiting"]


async def test_checkpoints_are_not_taken_for_an_overwrite(world):
    @jalon.step
    async def write(number: int) -> str:
        if number % 7 == 0:
            with closing(sqlite3.connect(world.db)) as client:
                client.execute("PRAGMA wal_checkpoint(TRUNCATE)" if number % 2 else "PRAGMA wal_checkpoint")
        return "x" * 200_000

    @jalon.workflow
    async def main():
        for number in range(30):
            await write(number)

    assert (await world.run(main())).state == "done"


async def test_an_engine_leaves_no_descriptor_and_takes_no_lock_from_the_programs_own_connection(world, project):
    async with world.engine():
        pass
    descriptors = len(os.listdir("/dev/fd"))
    with closing(sqlite3.connect(world.db)) as client:
        client.execute("SELECT * FROM runs").fetchall()
        async with world.engine():
            pass
        project.jalon("workflows", "--db", world.db)
        assert Path(f"{world.db}-wal").exists()
    async with world.engine():
        pass
    assert len(os.listdir("/dev/fd")) <= descriptors
    assert not Path(f"{world.db}-wal").exists()


def test_a_live_owner_is_still_seen_when_the_locks_folder_is_gone_and_so_is_its_death(project):
    owner = start(project)
    shutil.rmtree(f"{project.db}.locks")
    assert project.json("workflow", "run")["state"] == "running"
    assert "already has an owner" in project.jalon("resume", "run", code=1).stderr
    owner.kill()
    project.finish(owner, KILLED)
    resuming = project.spawn("resume", "run", "--no-wait")
    wait_for(lambda: project.effects.count("waiting") == 2)
    project.touch("go")
    project.finish(resuming)


def test_an_owner_with_only_a_lock_file_has_lapsed_when_that_is_gone(project):
    """As are those of an earlier release, and of a system with no locks that belong to a descriptor."""
    owner = start(project, f"\n    import {guard.__name__} as guard\n    guard._SET_LOCK = None\n{PAYS}")
    shutil.rmtree(f"{project.db}.locks")
    [doubt] = project.resume(code=3)["requests"]
    assert "may still be running this step" in doubt["subject"]["why"]
    project.touch("go")
    assert "taken over" in project.finish(owner, 1).stderr
    assert project.effects == ["paid 0", "waiting"]


SUSPENDS_IN_A_COMMIT = """
    import signal
    from jalon.journal.store.store import Store

    def suspend(store, rows):
        probe.mark("suspended")
        os.kill(os.getpid(), signal.SIGSTOP)

    @jalon.workflow
    async def main():
        Store.append = suspend
"""


def test_a_writer_says_which_suspended_process_it_waits_for_and_ctrl_c_ends_it(project):
    running = start(project)
    project.write(SUSPENDS_IN_A_COMMIT, "holder.py")
    holder = project.spawn("run", "holder.py")
    project.wait_for_effect("suspended")
    project.touch("go")
    project.write("@jalon.workflow\nasync def main(): ...\nif __name__ == '__main__': jalon.run(main())", "script.py")
    waiters = [running, project.spawn("run", "flow.py"), project.spawn("stop", "run")]
    script = project.spawn("script.py", program=(sys.executable,))
    for waiter in (*waiters, script):
        assert f"is suspended. Resume it with: kill -CONT {holder.pid}" in waiter.stderr.readline()
        waiter.send_signal(signal.SIGINT)
    for waiter in waiters:
        project.finish(waiter, 130)
    assert script.wait(20) == -signal.SIGINT
    script.communicate()
    assert project.effects == ["paid 0", "waiting", "suspended"]


async def test_a_writer_names_a_client_in_a_long_transaction_and_then_goes_on(world, monkeypatch, caplog):
    @jalon.workflow
    async def main(): ...

    monkeypatch.setattr(waiting, "STALL_SECONDS", 0)
    async with world.engine() as engine:
        with closing(sqlite3.connect(world.db, isolation_level=None)) as client:
            client.execute("BEGIN IMMEDIATE")
            running = asyncio.ensure_future(engine.run(main()))
            await until(lambda: f"Process {os.getpid()} " in caplog.text)
        assert (await running).state == "done"


async def test_a_fork_is_held_off_during_every_statement(world, monkeypatch):
    def connect(*given, **options):
        (connection := real_connect(*given, **options)).set_trace_callback(
            lambda sql: (outside, held)[bool(forks._busy)].append(sql)
        )
        return connection

    @jalon.step
    async def tick(): ...

    @jalon.workflow
    async def main():
        await jalon.gather(tick(), tick())

    real_connect, held, outside = sqlite3.connect, [], []
    monkeypatch.setattr(sqlite3, "connect", connect)
    async with world.engine() as engine:
        await engine.run(main())
        await asyncio.gather(engine.run(main()), engine.run(main()), engine.runs())
    assert "COMMIT" in held and outside == []


async def test_a_fork_need_not_wait_while_an_engine_waits_to_create_its_journal(world, monkeypatch):
    def note(journal, take):
        held.append(dict(forks._busy))
        take()

    held = []
    monkeypatch.setattr("jalon.journal.sqlite.database.wait_to_write", note)
    async with jalon.Engine(world.db.with_name("new.db")):
        assert held == [{}, {}]


def test_a_child_forked_beside_commits_can_open_the_journal_itself(project):
    project.write("""
        import multiprocessing, signal

        @jalon.step(effect="none")
        async def tick(): ...

        @jalon.workflow
        async def busy():
            while True:
                await tick()

        @jalon.workflow
        async def small():
            await tick()

        def child():
            signal.alarm(20)
            jalon.run(small())

        @jalon.step
        def fork() -> list:
            codes = []
            for _ in range(8):
                (process := multiprocessing.get_context("fork").Process(target=child)).start()
                process.join()
                codes.append(process.exitcode)
            return codes

        @jalon.workflow
        async def main() -> list:
            return (await jalon.race(fork(), busy()))[1]
    """)
    assert project.run("-q")["result"] == [0] * 8
