"""Inside a process that runs out of threads or disk, forks, raises odd things and is interrupted."""

import asyncio
import json
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.liveness import wait_for
from support.project import KILLED
from support.world import until

import jalon
from jalon.journal.store.store import Store
from jalon.providers.processes import NotStarted, run_process


class Threads:
    """While `is_full`, none can be started, as under a container's limit on processes."""

    is_full = False

    def __init__(self, monkeypatch):
        start = threading.Thread.start

        def limited(thread):
            if self.is_full:
                raise RuntimeError("can't start new thread")
            start(thread)

        monkeypatch.setattr(threading.Thread, "start", limited)


@pytest.fixture
def threads(monkeypatch):
    return Threads(monkeypatch)


async def has_logged(engine, text):
    return await engine.runs(all=True) and any(text in event.text for event in await engine.logs("run"))


async def test_steps_with_no_thread_to_start_take_turns_on_those_that_there_are(world, threads):
    @jalon.step
    def pay(number: int) -> int:
        world.mark(number)
        threads.is_full = True
        return number

    @jalon.workflow
    async def main() -> list[int]:
        return [await pay(0), *await jalon.parallel(pay, range(1, 12))]

    assert (await world.run(main())).result == list(range(12))
    assert sorted(map(int, world.effects)) == list(range(12))


@pytest.mark.parametrize("end", ["stop", "cancel"])
async def test_a_step_that_waits_for_a_thread_says_so_and_never_starts_once_its_run_has_ended(world, threads, end):
    @jalon.step
    async def fill():
        threads.is_full = True

    @jalon.step
    def pay():
        world.mark("paid")

    @jalon.workflow
    async def main():
        await fill()
        await pay()

    async with world.engine() as engine:
        running = asyncio.create_task(engine.run(main(), id="run"))
        await until(lambda: has_logged(engine, "pay waits for a thread"))
        await getattr(engine, end)("run")
        threads.is_full = False
        run = await running
        assert (run.state, run.requests, world.effects) == ("error", [], [])
        assert await has_logged(engine, "pay had no effect: it was not started")
        await engine.resume("run")
    assert world.effects == ["paid"] * (end == "stop")


async def test_work_that_an_async_steps_pool_refused_does_not_run_later(world, threads):
    pool = ThreadPoolExecutor(2)

    @jalon.step
    async def pay():
        threads.is_full = True
        try:
            await asyncio.get_running_loop().run_in_executor(pool, world.mark, "paid")
        finally:
            threads.is_full = False

    @jalon.workflow
    async def main():
        await pay()

    assert "can't start new thread" in (await world.run(main())).error
    pool.submit(int)
    pool.shutdown()
    assert world.effects == []


async def test_an_engine_with_no_thread_for_its_journal_says_so(world, threads):
    threads.is_full = True
    with pytest.raises(jalon.JournalError, match="can't start another thread"):
        await world.inspect()


async def test_a_command_is_not_started_if_no_thread_could_watch_it(tmp_path, threads):
    threads.is_full = True
    with pytest.raises(NotStarted, match="limit on processes"):
        await run_process(["/bin/true"], cwd=tmp_path, env={}, timeout_seconds=5)


async def test_a_thread_that_a_step_starts_is_no_daemon(world):
    @jalon.step
    def look() -> bool:
        return threading.Thread().daemon

    @jalon.workflow
    async def main() -> bool:
        return await look()

    assert (await world.run(main())).result is False


async def test_a_run_stays_owned_after_its_engine_has_gone_for_as_long_as_its_effect_is_running(world):
    release = threading.Event()

    @jalon.step
    def pay():
        world.mark("began")
        release.wait()

    @jalon.workflow
    async def main():
        await pay()

    before = asyncio.all_tasks()
    running = asyncio.create_task(world.run(main()))
    await until(lambda: world.effects)
    # As the end of `asyncio.run` does.
    for task in asyncio.all_tasks() - before:
        task.cancel()
    await asyncio.wait([running])
    assert (await world.inspect()).state == "running"

    async def is_interrupted():
        return (await world.inspect()).reason == "interrupted"

    release.set()
    await until(is_interrupted)


class Panic(BaseException):
    pass


@pytest.mark.parametrize("kind", [Panic, KeyboardInterrupt, GeneratorExit, SystemExit, jalon.Cancelled])
async def test_whatever_a_step_raises_fails_that_step_alone(world, kind):
    @jalon.step
    def blocking():
        raise kind("no")

    @jalon.step
    async def awaiting():
        raise kind("no")

    @jalon.workflow
    async def main() -> list[str]:
        failures = await jalon.parallel(lambda step: step(), [blocking, awaiting], errors="collect")
        return [failure.type for failure in failures]

    assert (await world.run(main())).result == [kind.__name__] * 2


async def test_a_base_exception_in_a_workflows_own_code_fails_it(world):
    @jalon.workflow
    async def main():
        raise Panic("no")

    run = await world.run(main())
    assert (run.reason, run.error.startswith("Panic: no")) == ("failed", True)


@pytest.mark.parametrize(("end", "reason"), [("approve", None), ("deny", "rejected"), ("cancel", "cancelled")])
async def test_an_approval_inside_a_task_group_ends_as_any_other(world, end, reason):
    @jalon.workflow
    async def main():
        async with asyncio.TaskGroup():
            await jalon.approve("this")

    assert (await world.run(main())).state == "waiting"
    await (world.cancel() if end == "cancel" else world.approve("r1", deny=end == "deny"))
    run = await world.resume()
    assert (run.reason, "clean-up failed" in (run.error or "")) == (reason, False)


@pytest.mark.parametrize(("handler", "code"), [("signal.default_int_handler", 130), ("lambda *_: sys.exit(7)", 7)])
def test_what_a_signals_handler_raises_in_a_step_ends_the_program_and_is_no_failure(project, handler, code):
    project.write(f"""
        import signal, sys

        @jalon.step
        async def pay():
            probe.mark("paid")
            signal.raise_signal(signal.SIGTERM)

        @jalon.workflow
        async def main():
            await pay()

        if __name__ == "__main__":
            signal.signal(signal.SIGTERM, {handler})
            try:
                jalon.run(main(), id="run")
            except KeyboardInterrupt:
                sys.exit(130)
    """)
    project.python("flow.py", code=code, fresh=False)
    assert [request["kind"] for request in project.resume(code=3)["requests"]] == ["doubt"]
    assert project.effects == ["paid"]


@pytest.mark.parametrize("way", ["jalon.run(main(), id='run')", "asyncio.run(own())"])
def test_an_interrupt_that_makes_asyncio_lose_a_task_does_not_hang(project, way):
    project.write(f"""
        import sys

        @jalon.step(effect="none")
        async def work():
            loop = asyncio.get_running_loop()
            woken = loop.create_future()

            def wake():
                # The interrupt falls between a future's end and the queueing of its task.
                woken.remove_done_callback(woken._callbacks[0][0])
                woken.set_result(None)
                raise KeyboardInterrupt

            loop.call_soon(wake)
            await woken

        @jalon.workflow
        async def main():
            await work()

        async def own():
            async with jalon.Engine() as engine:
                await engine.run(main(), id="run")

        if __name__ == "__main__":
            try:
                {way}
            except KeyboardInterrupt:
                os.system(f"{{sys.executable}} -P -m jalon.cli workflow run --json")
    """)
    script = project.spawn("flow.py", program=(sys.executable,))
    assert json.loads(script.communicate(timeout=30)[0])["reason"] == "interrupted"


FORKS = """
    import multiprocessing

    @jalon.step
    def work() -> list:
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[60])
        child.start()
        child.terminate()
        child.join()
        with multiprocessing.get_context("fork").Pool(2) as pool:
            return [child.exitcode, sum(pool.map(abs, range(10)))]

    @jalon.workflow
    async def main() -> list:
        return [await work() for _ in range(3)]
"""


def test_children_that_a_step_forks_keep_their_signals_to_themselves(project):
    project.write(FORKS)
    expected = [[-signal.SIGTERM, 45]] * 3
    assert project.run()["result"] == expected
    project.jalon("run", "flow.py", "--id", "queued", "--queue")
    worker = project.spawn("worker")
    wait_for(lambda: project.count("runs WHERE state = 'done'") == 2)
    worker.terminate()
    project.finish(worker)
    assert project.json("result", "queued") == expected


@pytest.mark.parametrize("command", ["run flow.py", "worker", "ui --port 0"])
def test_a_signal_at_the_very_end_is_not_written_to_a_closed_descriptor(project, command):
    project.write("""
        import signal
        from asyncio.selector_events import BaseSelectorEventLoop as Loop
        from jalon.cli.main import main as command

        @jalon.workflow
        async def main(): pass

        def close_and_look(loop, close=Loop._close_self_pipe):
            close(loop)
            probe.mark(f"signals go to {signal.set_wakeup_fd(-1)}")

        def add_and_tell(loop, number, *handler, add=asyncio.SelectorEventLoop.add_signal_handler):
            add(loop, number, *handler)
            probe.mark(number.name)

        if __name__ == "__main__":
            Loop._close_self_pipe, asyncio.SelectorEventLoop.add_signal_handler = close_and_look, add_and_tell
            command()
    """)
    process = project.spawn("flow.py", *command.split(), program=(sys.executable,))
    project.wait_for_effect("SIGTERM")
    if command != "run flow.py":
        process.terminate()
    project.finish(process)
    assert project.effects[-1] == "signals go to -1"


@pytest.mark.parametrize("kind", ["def", "async def"])
def test_a_forked_child_that_leaves_its_step_ends_there(project, kind):
    project.write(f"""
        import sys

        @jalon.step
        {kind} fork(exits: bool) -> int:
            if child := os.fork():
                return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            return sys.exit(4) if exits else -1

        @jalon.workflow
        async def main() -> list[int]:
            return [await fork(True), await fork(False)]
    """)
    assert project.run()["result"] == [4, 0]


@pytest.mark.parametrize("resumed_here", [True, False])
async def test_a_run_dropped_on_a_full_disk_is_free_again_once_there_is_room(world, monkeypatch, resumed_here):
    writing, refusals = Store.writing, []

    def full(store, **options):
        refusals.append(options)
        raise jalon.JournalError("database or disk is full")

    @jalon.step(effect="none")
    async def fill():
        if not refusals:
            monkeypatch.setattr(Store, "writing", full)

    @jalon.workflow
    async def main():
        await fill()

    async with world.engine() as engine, world.engine() as other:
        with pytest.raises(jalon.JournalError, match="full"):
            await engine.run(main(), id="run")
        monkeypatch.setattr(Store, "writing", writing)
        if not resumed_here:
            await until(other.resumable)
        assert (await (engine if resumed_here else other).resume("run")).state == "done"


@pytest.mark.parametrize("together", ["gathered", "joined"])
def test_a_run_is_not_set_aside_for_the_deaths_that_another_in_its_engine_caused(project, together):
    project.write(f"""
        @jalon.step(effect="none")
        async def work(kills: bool):
            probe.mark(os.getpid())
            if kills:
                os.kill(os.getpid(), 9)
            await probe.until("go")

        @jalon.workflow
        async def main(kills: bool):
            await work(kills)

        async def serve():
            async with jalon.Engine() as engine:
                if probe.exists("go"):
                    return await engine.resume_all(["run"])
                innocent = asyncio.ensure_future(engine.run(main(False), id="run"))
                while {together == "joined"} and str(os.getpid()) not in (probe.HERE / "effects").read_text().split():
                    await asyncio.sleep(0.005)
                await asyncio.gather(innocent, engine.run(main(True)))

        if __name__ == "__main__":
            asyncio.run(serve())
    """)
    for _ in range(4):
        project.python("flow.py", code=KILLED, fresh=False)
    project.touch("go")
    project.python("flow.py", fresh=False)
    assert project.json("workflow", "run")["state"] == "done"
