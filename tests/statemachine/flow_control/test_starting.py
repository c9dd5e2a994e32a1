"""Priority, delay and debounce."""

import asyncio

import pytest
from formats.restoring import on_both_stores
from support.world import Crash, until

import jalon
from jalon.statemachine.core.engine.host import Host
from jalon.testing import Engine


@jalon.step
async def note(text: str) -> None:
    jalon.current().resources.append(text)


@jalon.workflow
async def index(text: str) -> str:
    await note(text)
    return text


@on_both_stores
async def test_a_higher_priority_goes_before_runs_that_were_already_read_ahead(world, calls):
    work = calls.workflow(None)
    async with world.engine() as outsider:
        for label, priority in (("low", -1), ("holder", 0), ("a", 0), ("b", 0)):
            await outsider.start("work", {"label": label}, priority=priority)
        async with world.engine(serve=[work], concurrency=1) as engine:
            await until(lambda: calls.begun)
            heard = asyncio.Event()
            with engine._host.permits.watched(heard.set):
                for label, priority in (("high", 1), ("highest", 7)):
                    await outsider.start("work", {"label": label}, priority=priority)
                await heard.wait()
            calls.let_all_go()
            await until(lambda: len(calls.begun) == 6)
    assert calls.begun == ["holder", "highest", "high", "a", "b", "low"]


@on_both_stores
async def test_a_priority_is_found_behind_a_queue_longer_than_is_read_at_once(world, calls):
    work = calls.workflow(None)
    async with world.engine() as outsider:
        await asyncio.gather(*(outsider.start("work", {"label": "plain"}) for _ in range(300)))
        await outsider.start("work", {"label": "urgent"}, priority=1)
    async with world.engine(serve=[work], concurrency=1):
        await until(lambda: calls.begun)
        assert calls.begun == ["urgent"]
        calls.let_all_go()


@on_both_stores
async def test_a_delayed_run_is_pending_until_its_time_whatever_it_is_sent(url):
    async with Engine(url, resources=(done := [])) as engine:
        run = await engine.start(index("late"), delay="10m")
        [wait] = run.waiting_for
        assert (run.label, run.is_ready, (wait["until"] - engine.now).seconds) == (
            "pending, to start later",
            False,
            600,
        )
        await engine.signal(run.id, "early")
        await engine.advance("599s")
        assert (done, await engine.resumable(), [it.is_ready for it in await engine.runs()]) == ([], [], [False])
        assert await engine.result(run.id) == "late"
        assert engine.now == wait["until"]


@on_both_stores
async def test_debounced_starts_make_one_run_with_the_last_input_once_they_are_quiet(url):
    async with Engine(url, resources=(done := []), serve=[index]) as engine:
        first = await engine.start(index("v1"), debounce=("page", "30s"))
        other = await engine.start(index("other"), debounce=("other page", "30s"))
        await engine.advance("20s")
        assert (await engine.start(index("v2"), debounce=("page", "30s"))).id == first.id != other.id
        await engine.advance("20s")
        assert (await engine.start("index", {"text": "v3"}, debounce=("page", "30s"))).id == first.id
        await engine.advance("29s")
        assert done == ["other"]
        await engine.advance("1s")
        assert await engine.result(first.id) == "v3"
        assert (await engine.start(index("v4"), debounce=("page", "30s"))).id != first.id
        await engine.advance()
        assert done == ["other", "v3", "v4"]
        assert not (await engine.replay(first.id)).divergence and (await engine.verify()).ok


@on_both_stores
async def test_debounced_starts_from_many_processes_at_once_make_one_run(world):
    async with world.engine() as one, world.engine() as two, world.engine() as three:
        starts = [engine.start(index(str(n)), debounce=(7, "1h")) for n in range(5) for engine in (one, two, three)]
        assert len({run.id for run in await asyncio.gather(*starts)}) == len(await one.runs()) == 1


@on_both_stores
async def test_a_start_that_is_sent_again_changes_nothing(url):
    async def send(*numbers):
        return [(await engine.start(index(f"v{n}"), id=f"e{n}", debounce=("page", "30s"))).id for n in numbers]

    async with Engine(url, resources=(done := [])) as engine:
        assert await send(1, 2, 3, 2, 1) == ["e1"] * 5
        await engine.advance()
        assert await send(3, 1, 4, 1, 2) == ["e1", "e1", "e4", "e1", "e1"]
        await engine.advance()
        assert (await engine.verify()).ok
    assert done == ["v3", "v4"]


async def test_one_id_may_come_with_each_new_input():
    async with Engine(resources=[]) as engine:
        for text in "aba":
            await engine.start(index(text), id="page", debounce=("page", "30s"))
        assert await engine.result("page") == "a"


async def test_a_machine_has_the_last_input_after_its_history_is_summed_up():
    machine = jalon.Machine("long", data=str, initial="a", transitions=[("go", "a", "b"), ("go", "b", "c")])

    @machine.state
    async def a(data: str) -> tuple[str, str]:
        jalon.log("." * 20_000)
        return "go", data

    @machine.state
    async def b(data: str) -> tuple[str, str]:
        await jalon.sleep("1h")
        return "go", data

    async with Engine() as engine:
        for text in ("first", "last"):
            run = await engine.start(machine(text), debounce=("key", 1))
        assert await engine.result(run.id) == "last"
        assert bytes((await engine.inspect(run.id))._history.created.input) == b'{"data":"last"}'


async def test_a_workflow_that_crashed_after_a_debounced_start_does_not_make_it_twice(world, monkeypatch):
    create = Host.create

    async def create_and_crash(host, run_id, created, *arguments, **options):
        lease = await create(host, run_id, created, *arguments, **options)
        if created.parent:
            raise Crash
        return lease

    @jalon.workflow
    async def edit() -> str:
        return await jalon.start(index("edited"), debounce=("page", "30s"), priority=2)

    async with world.engine() as engine:
        waiting = await engine.start(index("first"), debounce=("page", "30s"))
    with monkeypatch.context() as patch:
        patch.setattr(Host, "create", create_and_crash)
        await world.crash(edit())
    world.clock.advance("1m")
    assert (await world.run(edit())).result == waiting.id
    async with world.engine() as engine:
        assert len(await engine.runs(workflow="index")) == 1


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"priority": 1.5}, "priority is a whole number"),
        ({"priority": 10**10}, "priority is a whole number"),
        ({"delay": "soon"}, "is not a duration"),
        ({"debounce": "30s"}, "debounce is a key"),
        ({"debounce": ("", "30s")}, "debounce is a key"),
        ({"debounce": ("key", "a while")}, "is not a duration"),
    ],
)
async def test_options_that_make_no_sense_record_nothing(world, options, said):
    async with world.engine() as engine:
        with pytest.raises(jalon.InvalidInput, match=said):
            await engine.start(index("text"), **options)
        assert await engine.runs(all=True) == []


def test_the_command_queues_with_the_same_options_and_a_worker_keeps_to_them(project):
    project.write("""
        @jalon.step
        def note(text: str) -> None:
            probe.mark(text)

        @jalon.workflow
        async def main(text: str) -> None:
            await note(text)
    """)

    def queue(text, *flags, **options):
        return project.jalon("run", "flow.py:main", "--input", f'{{"text": "{text}"}}', *flags, **options)

    queue("plain", "--queue")
    queue("urgent", "--queue", "--priority", "5")
    queue("next week", "--queue", "--delay", "7d")
    ids = {queue(text, "--queue", "--debounce", f"a=b={quiet}").stdout for text, quiet in (("v1", "1h"), ("v2", "1ms"))}
    assert len(ids) == 1
    assert "go with --queue" in queue("now", "--delay", "1m", code=2).stderr
    assert "KEY=DURATION" in queue("now", "--queue", "--debounce", "30s", code=2).stderr
    worker = project.spawn("worker", "--concurrency", "1")
    project.wait_for_effect("v2")
    worker.terminate()
    project.finish(worker)
    project.jalon("resume", "--all")
    assert project.effects == ["urgent", "plain", "v2"]
