import asyncio
import stat

import pytest
from support.tampering import refund
from support.world import until

import jalon


async def test_a_run_that_waits_under_a_live_owner_resumes_from_a_private_copy(world, tmp_path):
    copy = tmp_path / "backups/copy.db"
    async with world.engine() as engine:
        live = asyncio.create_task(engine.run(refund(120), id="run", wait=True))
        await until(engine.requests)
        assert (await engine.backup(copy)).runs == 1
        assert list(copy.parent.iterdir()) == [copy] and stat.S_IMODE(copy.stat().st_mode) == 0o600
        async with jalon.Engine(copy) as restored:
            await restored.approve("run", "r1")
            assert (await restored.resume_all())["run"].result == "paid 120"
            assert (await restored.verify()).ok
            assert (await restored.prune(0)).removed
        assert len(await engine.requests()) == 1
    await live


async def test_a_backup_replaces_only_a_closed_journal_and_only_on_request(world, tmp_path):
    copy, notes = tmp_path / "copy.db", tmp_path / "notes.txt"
    notes.write_text("mine")
    async with world.engine() as engine:
        await engine.backup(copy)
        await engine.run(refund(1))
        with pytest.raises(jalon.InvalidInput, match="exists already"):
            await engine.backup(copy)
        async with jalon.Engine(copy):
            for file in (copy, notes, notes / "x", tmp_path, world.db, f"{world.db}-wal", f"{world.db}.locks/write"):
                with pytest.raises(jalon.InvalidInput, match="Can't back up"):
                    await engine.backup(file, replace=True)
        assert (await engine.backup(copy, replace=True)).runs == 1
    assert notes.read_text() == "mine"
