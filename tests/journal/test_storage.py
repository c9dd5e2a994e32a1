import ctypes
import hashlib
import json
import os
import resource
import sqlite3
import stat
import subprocess
from contextlib import closing

import pytest
from support.project import KILLED

import jalon
from jalon.journal.format.entries import FORMAT_VERSION
from jalon.statemachine.core.state.lifecycle import next_state

WRITES = """
    @jalon.step
    async def write(number: int, size: int) -> str:
        probe.mark(f"{jalon.current().run_id} {number}")
        return "x" * size

    @jalon.workflow
    async def main(steps: int = 3, size: int = 10) -> int:
        for number in range(steps):
            await write(number, size)
        return steps
"""


def query(db, sql):
    with closing(sqlite3.connect(db, isolation_level=None)) as connection:
        return connection.execute(sql).fetchall()


@pytest.fixture
def used(project):
    project.write(WRITES)
    project.run()
    return project


def test_any_sqlite_client_can_check_the_chain_and_none_can_change_an_entry(used):
    link, state = hashlib.sha256(b"run").digest(), "pending"
    for body, stored in query(used.db, "SELECT body, hash FROM entries ORDER BY seq"):
        link = hashlib.sha256(link + body.encode()).digest()
        assert link == stored
        if (entry := json.loads(body))["type"] == "transitioned":
            assert (state := next_state(state, entry["trigger"])) == entry["state"]
    assert (link.hex(), state) == (used.json("workflow", "run")["head"], "done")
    for sql in (
        "UPDATE entries SET body = '{}'",
        "DELETE FROM entries",
        "REPLACE INTO entries VALUES ('run', 1, '', '')",
    ):
        with pytest.raises(sqlite3.IntegrityError, match="append-only"):
            query(used.db, sql)
    assert stat.S_IMODE(used.db.stat().st_mode) == 0o600


def test_an_edited_entry_is_noticed_and_the_run_can_still_be_looked_into(used):
    query(used.db, "DROP TRIGGER entries_refuse_update")
    query(used.db, "UPDATE entries SET body = replace(body, 'xxx', 'yyy') WHERE seq = 5")
    assert "entry 5 of run run" in used.jalon("workflow", "run", code=2).stderr
    assert "yyy" in used.jalon("logs", "run").stdout
    query(used.db, "DROP TRIGGER entries_refuse_delete")
    query(used.db, "DELETE FROM entries WHERE seq = 4")
    assert "is damaged" in used.jalon("logs", "run", code=2).stderr


async def test_a_step_starts_only_once_its_intent_and_all_before_it_are_committed(world):
    @jalon.step
    async def look() -> list[str]:
        return [kind for (kind,) in query(world.db, "SELECT body ->> 'type' FROM entries ORDER BY seq DESC LIMIT 2")]

    @jalon.workflow
    async def main():
        await look()
        return await look()

    assert (await world.run(main())).result == ["step_started", "step_finished"]


async def test_an_owner_whose_epoch_has_passed_appends_nothing_and_starts_no_effect(world):
    @jalon.step
    async def write(number: int):
        world.mark(number)
        query(world.db, "UPDATE runs SET epoch = epoch + 1")

    @jalon.workflow
    async def main():
        await write(1)
        await write(2)

    with pytest.raises(jalon.JournalError, match="taken over"):
        await world.run(main())
    assert world.effects == ["1"]
    assert query(world.db, "SELECT body ->> 'type' FROM entries ORDER BY seq DESC LIMIT 1") == [("step_started",)]


@pytest.mark.chaos
def test_sixteen_processes_create_and_write_one_file_while_the_cli_reads(project):
    project.write(WRITES)
    writers = [project.spawn("run", "flow.py:main", "-q", "--input", '{"steps": 40}') for _ in range(16)]
    while any(writer.poll() is None for writer in writers):
        project.json("workflows", "--all")
    assert [project.finish(writer).stdout for writer in writers] == ["40\n"] * 16
    assert len(set(project.effects)) == len(project.effects) == 16 * 40


def test_when_the_disk_fills_no_effect_lacks_its_intent_and_the_run_resumes(project):
    def fill_up():
        resource.setrlimit(resource.RLIMIT_FSIZE, (600_000, 600_000))

    project.write(WRITES)
    arguments = ("run", "flow.py:main", "--id", "run", "--input", '{"steps": 60, "size": 20000}', "-q")
    assert "disk has space" in project.jalon(*arguments, code=1, preexec_fn=fill_up).stderr
    assert 0 < len(project.effects) == project.count("entries WHERE body LIKE '%step_started%'") < 60
    [doubt] = project.resume(code=3)["requests"]
    project.jalon("resolve", "run", doubt["id"], "--applied", '""', "--resume")
    assert project.effects == [f"run {number}" for number in range(60)]


def test_a_read_only_journal_gives_a_clear_error_and_no_effect(used):
    def obey_permissions():
        drop_capability, override_permissions = 24, 1
        if os.getuid() == 0:
            ctypes.CDLL(None).prctl(drop_capability, override_permissions)

    used.db.chmod(0o400)
    assert "you may write the file" in used.jalon("run", "flow.py:main", code=1, preexec_fn=obey_permissions).stderr
    assert len(used.effects) == 3
    assert used.jalon("result", "run", preexec_fn=obey_permissions).stdout == "3\n"


def cut_short(db):
    db.write_bytes(db.read_bytes()[:10_000])


def of_another_program(db):
    db.unlink()
    query(db, "CREATE TABLE notes (text)")


@pytest.mark.parametrize(
    ("spoil", "says"),
    [
        (cut_short, "is damaged"),
        (lambda db: db.write_text("my notes\n" * 500), "not a Jalon journal"),
        (of_another_program, "not a Jalon journal"),
        (lambda db: query(db, f"PRAGMA user_version = {FORMAT_VERSION + 1}"), "Upgrade Jalon"),
    ],
)
def test_a_file_that_cannot_be_used_is_named_and_left_as_it_is(used, spoil, says):
    spoil(used.db)
    before = used.db.read_bytes()
    for command in (["run", "flow.py:main"], ["workflows"]):
        message = used.jalon(*command, code=2).stderr
        assert says in message and str(used.db) in message
    assert (used.db.read_bytes(), len(used.effects)) == (before, 3)


def test_a_dead_owner_is_seen_at_once_even_if_a_child_it_forked_lives_on(project):
    project.write("""
        @jalon.step(effect="none")
        async def work():
            if not probe.exists("died") and os.fork() == 0:
                probe.block_until("release")
                os._exit(0)
            probe.die_once()

        @jalon.workflow
        async def main(): await work()
    """)
    try:
        project.run(code=KILLED, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        assert project.resume()["state"] == "done"
    finally:
        project.touch("release")
