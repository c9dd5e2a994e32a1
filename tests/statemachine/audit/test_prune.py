import asyncio
import sqlite3

import pytest
from support.tampering import approved_refund, payment, put_rows, refund, rows_of, sql, unguarded
from support.world import Crash, until

import jalon
from jalon.journal.format.chain import KEY_VARIABLE
from jalon.journal.location import log_file
from jalon.journal.maintenance import base
from jalon.statemachine.audit import prune


@jalon.workflow
async def broken(asks: bool = False):
    @jalon.workflow
    async def fails():
        await jalon.sleep(0.01)
        raise ValueError("no")

    await (jalon.gather(refund(1), fails()) if asks else fails())


def removed(outcome):
    return [run.id for run in outcome.removed]


async def test_only_runs_that_are_over_and_old_enough_go(world):
    async with world.engine() as engine:
        calls = {"done": payment(1), "denied": refund(1), "waits": refund(1), "stopped": refund(1)}
        for id, call in (calls | {"failed": broken(), "asks": broken(True)}).items():
            await engine.run(call, id=id)
        await engine.start(payment(1), id="pending")
        await engine.approve("denied", "r1", deny=True)
        await engine.resume("denied")
        await engine.approve("stopped", "r1")
        await engine.stop("stopped")
        live = asyncio.create_task(engine.run(refund(2), id="live", wait=True))
        await until(lambda: engine.requests("live"))
        world.clock.advance("31d")
        await engine.run(payment(1), id="recent")
        assert removed(await engine.prune("30d", dry_run=True)) == ["done", "denied"]
        assert await engine.pruned() == []
        outcome = await engine.prune("30d")
        assert (removed(outcome), set(outcome.kept)) == (["done", "denied"], {"stopped", "failed", "asks"})
        assert removed(await engine.prune("30d", failed=True)) == ["failed"]
        left = {"waits", "stopped", "asks", "pending", "live", "recent"}
        assert {id for (id,) in sql(world.db, "SELECT run_id FROM entries UNION SELECT run_id FROM requests")} == left
        await engine.approve("live", "r1")
        assert (await live).result == "paid 2"
        assert ((verified := await engine.verify()).ok, verified.runs, verified.pruned) == (True, 6, 3)


async def test_a_pruned_run_stays_on_record_and_its_id_never_runs_again(world):
    run = await approved_refund(world)
    log = log_file(world.db, "run")
    log.parent.mkdir()
    log.write_text("output")
    async with world.engine() as engine:
        await engine.start(payment(1), id="run-17")
        await engine.prune(0)
        assert [(record.id, record.head) for record in await engine.pruned()] == [("run", run.head)]
        with pytest.raises(jalon.InvalidInput, match="was pruned"):
            await engine.find("run")
    assert not log.exists()
    outcome = await world.verify(head=run.head)
    assert outcome.ok and "was pruned by" in outcome.notes[0]
    with pytest.raises(jalon.RunPruned, match="never runs twice"):
        await world.run(refund(120))
    for statement in ("DELETE FROM entries", "DELETE FROM pruned", "UPDATE pruned SET run_id = 'x'"):
        with pytest.raises(sqlite3.IntegrityError, match="append-only"):
            sql(world.db, statement)


@pytest.mark.parametrize(
    ("statement", "kind"),
    [
        ("DELETE FROM pruned WHERE seq = 1", "edited"),
        ("UPDATE pruned SET run_id = 'x' WHERE seq = 1", "edited"),
        ("UPDATE pruned SET body = replace(body, 'done', 'failed')", "edited"),
        ("DELETE FROM pruned WHERE seq = 2", "head"),
    ],
)
async def test_a_change_to_the_record_of_prunes_is_caught(world, statement, kind):
    async with world.engine() as engine:
        await asyncio.gather(engine.run(payment(1)), engine.run(payment(2)))
        await engine.prune(0)
        head = (await engine.verify()).head
        assert (await engine.verify(head=head)).ok
        with unguarded(world.db) as connection:
            connection.execute(statement)
        assert (await engine.verify(head=head)).findings[0].kind == kind


async def test_the_space_comes_back_and_the_data_is_gone(world):
    async with world.engine() as engine:
        await engine.run(payment(1, padding=3_000_000))
        await engine.run(refund(1), id="run")
        assert (await engine.prune(0)).freed_bytes > 5_900_000
        data = b"".join(path.read_bytes() for path in world.db.parent.glob("journal.db*") if path.is_file())
        assert len(data) < 200_000 and b"xxxxxxxx" not in data
        assert (await engine.verify()).ok


async def test_a_prune_that_dies_between_its_transactions_is_finished_by_the_next(world, monkeypatch):
    def delete_and_die(self, left):
        if len(rows_of(world.db)) < whole:
            raise Crash
        delete(self, left)

    await approved_refund(world)
    whole, delete = len(rows_of(world.db)), base.Maintenance._delete_batch
    async with world.engine() as engine:
        with monkeypatch.context() as patch, pytest.raises(Crash):
            patch.setattr(base, "_BATCH_ENTRIES", 3)
            patch.setattr(base.Maintenance, "_delete_batch", delete_and_die)
            await engine.prune(0)
        assert len(rows_of(world.db)) == whole - 3
        assert (await engine.verify(reindex=True)).ok and await engine.runs(all=True) == []
        await engine.prune("30d")
    assert rows_of(world.db) == []


async def test_a_run_that_is_resumed_as_it_is_being_chosen_is_kept(world, monkeypatch):
    def choose_then_resume(*args, **options):
        chosen = choose(*args, **options)
        asyncio.run(world.resume())
        return chosen

    choose = prune._choose
    await world.run(broken())
    monkeypatch.setattr(prune, "_choose", choose_then_resume)
    async with world.engine() as engine:
        assert "meanwhile" in (await engine.prune(0, failed=True)).kept["run"]


async def test_a_run_that_does_not_verify_is_kept_as_evidence(world, monkeypatch):
    await approved_refund(world)
    put_rows(world.db, rows_of(world.db)[1:])
    async with world.engine() as engine:
        await engine.run(refund(1), id="mislabelled")
        await engine.approve("mislabelled", "r1")
        sql(world.db, "UPDATE runs SET state = 'done', final = 1")
        monkeypatch.setenv(KEY_VARIABLE, "a key")
        await engine.run(payment(1), id="keyed")
        monkeypatch.delenv(KEY_VARIABLE)
        assert list((await engine.prune(0)).kept) == ["run", "mislabelled", "keyed"]
        monkeypatch.setenv(KEY_VARIABLE, "a key")
        assert removed(await engine.prune(0)) == ["keyed"]
        assert (await engine.verify("keyed")).ok


@pytest.mark.parametrize("age", ["30", -1, "soon"])
async def test_an_age_that_could_be_misread_removes_nothing(world, age):
    async with world.engine() as engine:
        with pytest.raises(jalon.InvalidInput):
            await engine.prune(age)
