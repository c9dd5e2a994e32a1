"""What both stores must do alike. Engines in one process still race: each has its own connections and threads."""

import asyncio
import random
from collections import Counter
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress

import pytest
from support.postgres import query
from support.world import until

import jalon
from jalon.journal.format.pruned import RunPruned
from jalon.journal.journal import open_database
from jalon.journal.location import locate
from jalon.statemachine.core.errors import UnknownRun
from jalon.statemachine.testing.simulation import Environment
from jalon.testing import Script, crash_sweep


@pytest.fixture(params=["sqlite", "postgres"])
def store(request):
    return request.param


@asynccontextmanager
async def engines(world, count):
    async with AsyncExitStack() as stack:
        yield await asyncio.gather(*(stack.enter_async_context(world.engine()) for _ in range(count)))


@pytest.fixture
def pay(world):
    @jalon.step
    async def write(text: str) -> str:
        world.mark(text)
        return text

    @jalon.workflow
    async def pay(text: str, ask: bool = True) -> str:
        if ask:
            await jalon.approve(text)
        return await write(text)

    return pay


@pytest.mark.parametrize("store", ["sqlite", pytest.param("postgres", marks=pytest.mark.chaos)])
@pytest.mark.chaos
async def test_a_crash_at_any_commit_or_in_any_step_repeats_and_loses_nothing(url, monkeypatch):
    @contextmanager
    def emptied(environment):
        open_database(locate(url)).close()
        tables = ("entries", "runs", "requests", "inbox")
        query(url, "SET session_replication_role = replica;" + "".join(f"DELETE FROM {table};" for table in tables))
        yield locate(url)

    @jalon.step
    async def charge(what: str) -> str:
        jalon.current().resources["charged"].append(what)
        return what

    @jalon.workflow
    async def main() -> list[str]:
        await jalon.approve("deposit")
        return [await charge("deposit")]

    if url:
        monkeypatch.setattr(Environment, "empty_journal", emptied)
        monkeypatch.setattr(Environment, "connect", lambda environment: open_database(environment.location))
    report = await crash_sweep(
        main(),
        script=Script(approve=True),
        setup=lambda: {"charged": []},
        check=lambda run, resources: resources["charged"] == run.result == ["deposit"],
    )
    assert len(report.points) > 30 and not report.missed and not report.uncompared


async def test_of_eight_contrary_answers_one_wins_and_eight_resumes_pay_once(world, pay):
    async with engines(world, 8) as crowd:
        for round in range(5):
            await crowd[0].run(pay(id := f"run-{round}"), id=id)
            answers = [engine.approve(id, "r1", deny=number % 2 == 1) for number, engine in enumerate(crowd)]
            resumes = [engine.resume(id) for engine in crowd]
            told = (await asyncio.gather(*answers, *resumes, return_exceptions=True))[:8]
            [winner] = [number for number, answer in enumerate(told) if answer == ["r1"]]
            assert all("answered once" in str(answer) for answer in told[1 - winner % 2 :: 2])
            await asyncio.gather(*(engine.resume(id) for engine in crowd), return_exceptions=True)
            run = await crowd[0].inspect(id)
            assert (run.reason, world.effects.count(id)) == (("rejected", 0) if winner % 2 else (None, 1))
        assert (await crowd[0].verify()).ok


async def test_an_answer_at_the_moment_its_owner_parks_is_never_lost(world, pay):
    async def answer(engine, id):
        while not await engine.requests(id):
            pass
        await engine.approve(id, "r1")

    async with engines(world, 2) as (owner, person):
        ids = [f"run-{number}" for number in range(40)]
        for id in ids:
            await asyncio.gather(owner.run(pay(id), id=id), answer(person, id))
        await owner.resume_all()
        assert sorted(world.effects) == sorted(ids)
        assert (await owner.verify()).ok


async def test_signals_from_many_senders_each_come_once_and_in_their_senders_order(world):
    @jalon.workflow
    async def main() -> list[list[int]]:
        return [await jalon.signal("next") for _ in range(40)]

    async def send(sender, engine):
        for number in range(10):
            await engine.signal("run", "next", [sender, number])

    async with engines(world, 5) as (owner, *senders):
        await owner.start(main(), id="run")
        run, *_ = await asyncio.gather(owner.resume("run", wait=True), *map(send, range(4), senders))
    assert sorted(run.result, key=lambda signal: signal[0]) == [[s, n] for s in range(4) for n in range(10)]


async def test_sixteen_engines_create_one_journal_and_race_to_start_the_same_runs(world, pay):
    ids = [f"run-{number}" for number in range(6)]
    async with engines(world, 16) as crowd:
        starts = [engine.start(pay(id, False), id=id) for engine in crowd for id in random.sample(ids, len(ids))]
        await asyncio.gather(*starts)
        await asyncio.gather(*(engine.resume_all() for engine in crowd))
        assert sorted(world.effects) == ids
        assert (await crowd[0].verify()).runs == 6


async def test_a_run_that_was_taken_over_is_left_out_of_a_shared_commit_and_its_neighbours_are_not(world, project):
    gate = asyncio.Event()

    @jalon.step
    async def write(text: str):
        world.mark(text)
        await gate.wait()

    @jalon.workflow
    async def main(id: str):
        await write(f"{id} first")
        await write(f"{id} second")

    project.db = world.db
    async with world.engine() as engine:
        running = [asyncio.create_task(engine.run(main(id), id=id)) for id in "abcde"]
        await until(lambda: len(world.effects) == 5)
        project.query("UPDATE runs SET epoch = epoch + 1 WHERE id = 'c'")
        gate.set()
        ended = await asyncio.gather(*running, return_exceptions=True)
        assert "taken over" in str(ended.pop(2)) and {run.state for run in ended} == {"done"}
        assert sorted(world.effects[5:]) == [f"{id} second" for id in "abde"]
        assert (await engine.verify()).ok


async def test_an_owner_whose_epoch_has_passed_appends_nothing_and_starts_no_effect(world, project):
    @jalon.step
    async def write(number: int):
        world.mark(number)
        project.query("UPDATE runs SET epoch = epoch + 1")

    @jalon.workflow
    async def main():
        await write(1)
        await write(2)

    project.db = world.db
    with pytest.raises(jalon.JournalError, match="taken over"):
        await world.run(main())
    assert (world.effects, project.count("entries WHERE body LIKE '%step_finished%'")) == (["1"], 0)


async def test_no_client_can_change_an_entry(world, project, pay):
    await world.run(pay("x", False))
    project.db, before = world.db, (await world.inspect()).head
    for sql in ("UPDATE entries SET body = '{}'", "DELETE FROM entries"):
        with pytest.raises(Exception, match="append-only"):
            project.query(sql)
    assert (await world.verify(head=before)).ok


async def test_awkward_text_comes_back_as_it_went_in(world):
    odd = "nul \0, \\x41 \\\\ é 🙂 %s :name ? '"

    @jalon.workflow
    async def main(value: dict[str, str], fails: bool) -> dict[str, str]:
        answer = await jalon.ask(odd)
        assert not fails, odd
        return {**value, "a": answer}

    async with world.engine() as engine:
        for id, fails in (("50%_?:a\\é", False), ("other", True)):
            await engine.run(main({"z": odd, odd: ""}, fails), id=id)
            await engine.reply(id, "r1", odd)
        done, failed = (await engine.resume_all()).values()
        assert list((await engine.inspect(done.id)).result.items()) == [("z", odd), (odd, ""), ("a", odd)]
        assert odd in failed.error and await engine.find("%_?") == done.id
        for unknown in (engine.find("a\0"), engine.approve("a\0", "r1"), engine.find("5_%")):
            with pytest.raises(UnknownRun):
                await unknown
        assert (await engine.verify()).ok


async def test_a_long_machine_resumes_from_its_summary_and_can_be_replayed_forked_and_exported(world, tmp_path):
    transitions = [("again", "count", "count"), ("end", "count", "over")]
    machine = jalon.Machine("counter", data=int, initial="count", transitions=transitions)

    @machine.state
    async def count(number: int) -> tuple[str, int]:
        if number == 300:
            await jalon.approve(number)
        return "again" if number < 300 else "end", number + 1

    async with world.engine() as engine:
        await engine.run(machine(0), id="run")
        whole, recent = await engine._host.journal.read(lambda r: (r.snapshot(row := r.run("run")), r.recent(row)))
        assert len(recent.entries) < len(whole.entries) / 2
        await engine.fork("run", at=len(whole.entries), fork_id="fork")
        for id in ("run", "fork"):
            await engine.approve(id, "r1")
            assert (await engine.resume(id)).result == 301
        assert (await engine.replay("run")).to_json()["verdict"] == "identical"
        await engine.export("run", tmp_path / "out")
    assert (await jalon.Engine.verify_bundle(tmp_path / "out")).ok


async def test_prunes_at_once_keep_one_chain_and_an_id_being_pruned_never_runs_again(world, pay):
    ids = [f"run-{number}" for number in range(120)]

    async def run_again(engine):
        for id in ids:
            with suppress(RunPruned, UnknownRun):
                await engine.run(pay(id, False), id=id)

    async with engines(world, 3) as (first, second, third):
        await asyncio.gather(*(first.run(pay(id, False), id=id) for id in ids))
        await asyncio.gather(first.prune(0), second.prune(0), run_again(third))
        assert sorted(run.id for run in await first.pruned()) == sorted(world.effects) == sorted(ids)
        assert (await first.verify()).ok and await first.runs(all=True) == []


async def test_lost_and_wrong_indexes_are_found_and_rebuilt(world, project, pay):
    project.db = world.db
    async with world.engine() as engine:
        for id in "abc":
            await engine.run(pay(id), id=id)
        for sql in ("DELETE FROM runs WHERE id = 'c'", "UPDATE runs SET state = 'done'", "DELETE FROM requests"):
            project.query(sql)
        assert Counter(finding.kind for finding in (await engine.verify()).findings) == {"index": 3}
        assert (await engine.verify(reindex=True)).ok
        await engine.answer_all(await engine.requests(), "approved")
        await engine.run(pay("d", False))
        await engine.resume_all()
    assert sorted(world.effects) == list("abcd")


async def test_a_backup_is_a_file_from_which_a_parked_batch_finishes(world, pay, tmp_path):
    (tmp_path / "rows.csv").write_text("text,ask\na,no\nb,yes\n")
    async with world.engine() as engine:
        batch = await engine.batch(pay, tmp_path / "rows.csv")
        assert (await engine.backup(tmp_path / "copies/copy.db")).runs == 3
    assert [path.name for path in (tmp_path / "copies").iterdir()] == ["copy.db"]
    (tmp_path / "rows.csv").unlink()
    async with jalon.Engine(tmp_path / "copies/copy.db") as engine:
        await engine.answer_all(await engine.requests(batch.id), "approved")
        assert (await engine.resume(batch.id)).counts["done"] == 2 and (await engine.verify()).ok
    assert world.effects == ["a", "b"]


async def test_a_stop_from_another_engine_reaches_a_waiting_owner(world, pay):
    async with engines(world, 2) as (owner, person):
        running = asyncio.create_task(owner.run(pay("x"), id="run", wait=True))
        await until(person.requests)
        with pytest.raises(jalon.Refused, match="already has an owner: process"):
            await person.resume("run")
        assert (await person.stop("run")).reason == (await running).reason == "stopped"
