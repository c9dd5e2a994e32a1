"""A row that is done gives its slot to the next before its end is committed, so that the two share a commit."""

import asyncio
import sqlite3
from contextlib import closing

import pytest

import jalon
from jalon.journal.store.reader import Reader
from jalon.journal.store.store import Store
from jalon.journal.store.writer import Writer


@pytest.fixture
def rows():
    return [{"number": number} for number in range(24)]


async def test_the_next_row_is_recorded_in_the_commit_that_ends_the_last(world, rows, monkeypatch):
    @jalon.step
    async def work(number: int) -> None:
        with closing(sqlite3.connect(world.db)) as db:
            [(ended,)] = db.execute("SELECT count(*) FROM runs WHERE state = 'done' AND owner IS NULL")
        world.mark(f"{number} after {ended}")

    @jalon.workflow
    async def row(number: int) -> None:
        await work(number)

    def note(store, *given, **options):
        shared.append(bool(store.news))
        return create(store, *given, **options)

    shared, create = [], Store.create
    monkeypatch.setattr(Store, "create", note)
    # So that the test doesn't depend on how soon the next row comes.
    monkeypatch.setattr(Writer, "_linger", lambda self, group: self._loop.call_later(0.2, self._end_linger, group))
    async with world.engine() as engine:
        assert (await engine.batch(row, rows[:4], name="rows", concurrency=1)).counts["done"] == 4
    assert world.effects == [f"{number} after {number}" for number in range(4)]
    assert shared == [False, False, True, True, True]


async def test_no_more_rows_work_at_once_than_there_are_slots(world, rows):
    working, most = set(), []

    @jalon.step
    async def work(number: int) -> None:
        working.add(number)
        for _ in range(number % 5):
            await asyncio.sleep(0)
        most.append(len(working))
        working.remove(number)

    @jalon.workflow
    async def row(number: int) -> None:
        await work(number)

    async with world.engine() as engine:
        assert (await engine.batch(row, rows, name="rows", concurrency=3)).counts["done"] == len(rows)
    assert 1 < max(most) <= 3


@pytest.mark.parametrize(("limit", "started"), [({"max_cost": 3}, 3), ({"max_failures": 1, "concurrency": 2}, 2)])
async def test_no_row_starts_in_a_freed_slot_once_a_limit_of_the_batch_is_reached(world, rows, limit, started):
    both = asyncio.Barrier(limit.get("concurrency", 1))

    @jalon.step
    async def work(number: int) -> None:
        world.mark(str(number))
        jalon.current().spend(1)
        await both.wait()
        assert number != 1 or "max_cost" in limit

    @jalon.workflow
    async def row(number: int) -> None:
        await work(number)

    async with world.engine() as engine:
        await engine.batch(row, rows, name="rows", **{"concurrency": 1} | limit)
    assert len(world.effects) == started


async def test_a_pass_does_not_read_again_the_rows_that_it_has_seen_end(world, rows, monkeypatch):
    @jalon.workflow
    async def row(number: int) -> None: ...

    def note(reader, *given):
        found = select(reader, *given)
        read.extend(each.id for each in found if each.batch and each.state == "done")
        return found

    read, select = [], Reader.select_runs
    monkeypatch.setattr(Reader, "select_runs", note)
    async with world.engine() as engine:
        assert (await engine.batch(row, rows, name="rows")).counts["done"] == len(rows)
    assert read == []
