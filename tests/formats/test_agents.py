"""Agents that a release left waiting to write go on."""

from pathlib import Path

import pytest
from formats.restoring import on_postgres_in_chaos, restore

from jalon.statemachine.core.engine import relocation
from jalon.testing import Engine, Script

pytestmark = [on_postgres_in_chaos, pytest.mark.parametrize("version", [1, 2])]


@pytest.fixture
def db(version, tmp_path, url, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if version > 1:
        # As `--root` does. The paths of its planned writes are recorded from `.`.
        monkeypatch.setattr(relocation, "current", relocation.Relocation(".", str(tmp_path)))
    return restore(f"v{version}_agents", tmp_path, url)


async def test_its_open_write_goes_on_and_its_next_is_bound_to_the_file(db, version):
    async with Engine(db) as engine:
        assert (await engine.verify()).ok
        await engine.approve("writer", "r1")
        [request] = (await engine.resume("writer")).requests
        assert "-first\n+second" in request.subject["diff"]
        Path("asked.txt").write_text("mine\n")
        await engine.approve("writer", request.id)
        assert (await engine.resume("writer")).result == "Written."
        assert (await engine.replay("writer")).divergence is None
        changes = await engine.changes("writer")
    assert (Path("asked.txt").read_text(), Path("free.txt").read_text()) == ("mine\n", "b\n")
    assert (changes.unrecorded, len(changes.files)) == {1: (2, 1), 2: (0, 2)}[version]


async def test_what_it_wrote_can_be_undone_from_format_2_on(db, version):
    async with Engine(db) as engine:
        await engine.undo("writer")
    assert Path("free.txt").exists() == (version == 1)


@pytest.mark.parametrize("is_edited", [False, True])
async def test_its_open_write_is_made_unless_the_file_has_changed_since_its_read(db, is_edited):
    if is_edited:
        Path("notes.txt").write_text("mine\n")
    async with Engine(db) as engine:
        await engine.approve("rewriter", "r1")
        assert (await engine.resume("rewriter")).result == "Rewritten."
        assert (await engine.replay("rewriter")).divergence is None
    assert Path("notes.txt").read_text() == ("mine\n" if is_edited else "new\n")


async def test_its_edits_of_one_file_that_were_asked_together_go_on_in_order(db):
    async with Engine(db, script=Script(approve=True)) as engine:
        assert (await engine.resume("editor", wait=True)).result == "Edited."
        assert (await engine.replay("editor")).divergence is None
    assert Path("copy.txt").read_text() == "1 2 three\n"


async def test_a_finished_one_can_be_told_more(db):
    Path("replies.json").write_text('{"checker": ["Nothing to do.", "Still nothing."]}')
    async with Engine(db) as engine:
        assert (await engine.resume(await engine.tell("checker", "And now?"))).result == "Still nothing."
