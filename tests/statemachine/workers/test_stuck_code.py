"""Code that blocks the event loop, or never ends in its thread."""

import json
import signal

import pytest
from support.liveness import is_alive, wait_for

import jalon
from jalon.statemachine.core.engine import watchdog

BLOCKS = """
    import ctypes, signal
    from jalon.statemachine.core.engine import watchdog
    watchdog.TICK_SECONDS = 0.02

    async def block(how: str):
        probe.mark(f"blocked {os.getpid()}")
        if how == "deaf":
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGVTALRM])
        if how == "native":
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
            ctypes.PyDLL(None).sleep(10**5)
        while how == "stubborn":
            try:
                time.sleep(10**5)
            except BaseException:
                probe.mark("swallowed")
        probe.block_until("go")

    @jalon.step(effect=os.environ.get("EFFECT", "none"), timeout=os.environ.get("TIMEOUT"))
    async def fetch(how: str):
        await (asyncio.create_task(block(how)) if how == "task" else block(how))

    @jalon.workflow
    async def main(how: str = "sleep"):
        await fetch(how)

    @jalon.workflow
    async def good() -> int:
        return 1
"""


def blocked_process(project):
    wait_for(lambda: project.effects)
    return int(project.effects[0].split()[1])


@pytest.mark.parametrize("how", ["sleep", "task"])
def test_a_step_that_blocks_the_loop_is_named_and_its_time_out_ends_it(project, how):
    project.write(BLOCKS)
    done = project.jalon("run", "flow.py:main", "--id", "run", "--input", json.dumps({"how": how}), "--json",
                         env={"TIMEOUT": "0.1"}, code=1)  # fmt: skip
    assert "The step fetch of run run (" in done.stderr and "in block_until) has blocked the event loop" in done.stderr
    assert "TimeoutError" in json.loads(done.stdout)["error"]


@pytest.mark.parametrize(
    ("end", "reason"),
    [
        (lambda project, owner: owner.send_signal(signal.SIGINT), "stopped"),
        (lambda project, owner: project.jalon("stop", "run"), "stopped"),
        (lambda project, owner: project.jalon("cancel", "run"), "cancelled"),
    ],
    ids=["ctrl-c", "stop", "cancel"],
)
def test_an_effect_that_blocks_the_loop_can_be_ended_and_is_not_run_again(project, end, reason):
    project.write(BLOCKS)
    owner = project.start(env={"EFFECT": "once"})
    blocked_process(project)
    end(project, owner)
    assert json.loads(project.finish(owner, 130).stdout)["reason"] == reason
    if reason == "stopped":
        assert [request["kind"] for request in project.resume(code=3)["requests"]] == ["doubt"]
    assert len(project.effects) == 1


def test_code_that_cannot_be_interrupted_takes_its_process_with_it_when_stopped(project):
    project.write(BLOCKS)
    owner = project.start("--input", '{"how": "deaf"}')
    blocked_process(project)
    project.jalon("stop", "run")
    assert "can't be interrupted" in project.finish(owner, 1).stderr
    project.jalon("resume", "--all", code=130)
    assert len(project.effects) == 1


def test_a_step_that_another_kept_from_ending_in_time_has_that_one_named_in_its_log(project):
    project.write(f"""{BLOCKS}
    @jalon.step(timeout=0.5)
    async def innocent():
        await asyncio.Event().wait()

    @jalon.workflow
    async def both():
        await jalon.gather(innocent(), fetch("sleep"))
    """)
    project.jalon("run", "flow.py:both", "--id", "run", "--no-wait", env={"TIMEOUT": "1"}, code=None)
    logged = project.jalon("logs", "run").stdout
    assert "innocent ran out of time while other code blocked the event loop: The step fetch" in logged
    assert "fetch ran out of time while" not in logged


def test_a_step_that_swallows_the_interrupt_gets_no_second_one(project):
    project.write(BLOCKS)
    owner = project.start("--input", '{"how": "stubborn"}')
    blocked_process(project)
    owner.send_signal(signal.SIGINT)
    project.finish(owner, 1)
    assert project.effects[1:] == ["swallowed"]


def test_a_drain_lets_an_effect_that_blocks_the_loop_end(project):
    project.write(BLOCKS + "    watchdog._TICKS_OF_PATIENCE = 10**6")
    owner = project.start(env={"EFFECT": "once"})
    blocked_process(project)
    owner.terminate()
    wait_for(lambda: "the process is draining" in owner.stderr.readline())
    project.touch("go")
    assert json.loads(project.finish(owner).stdout)["state"] == "done"


@pytest.mark.chaos
def test_a_worker_goes_on_beside_an_import_that_never_ends_and_can_be_drained(project):
    project.write(BLOCKS)
    project.write(BLOCKS + "    if probe.exists('hangs'): probe.mark('importing'), time.sleep(10**5)", "hangs.py")
    project.jalon("run", "hangs.py:good", "--queue")
    project.jalon("run", "flow.py:good", "--queue")
    project.touch("hangs")
    worker = project.spawn("worker")
    wait_for(lambda: project.count("runs WHERE state = 'done'"))
    worker.terminate()
    assert "An import (" in project.finish(worker).stderr
    assert len(project.effects) <= 2


def test_a_workers_process_waits_for_a_thread_that_a_step_started_on_purpose(project):
    project.write("""
        import signal, threading

        def upload():
            threading.main_thread().join()
            probe.mark(f"alarm in {signal.alarm(0)}")

        @jalon.step
        def begin(): threading.Thread(target=upload).start()

        @jalon.workflow
        async def main(): await begin()
    """)
    project.jalon("run", "flow.py", "--queue")
    project.spawn("worker")
    wait_for(lambda: project.effects)
    assert project.effects == ["alarm in 0"]


@pytest.mark.parametrize("how", ["sleep", pytest.param("native", marks=pytest.mark.chaos)])
@pytest.mark.chaos
def test_a_worker_goes_on_beside_a_blocked_process_and_can_be_drained(project, how):
    project.write(BLOCKS)
    project.jalon("run", "flow.py:main", "--id", "bad", "--input", json.dumps({"how": how}), "--queue")
    worker = project.spawn("worker", "--concurrency", "2")
    blocked = blocked_process(project)
    for number in range(3):
        project.jalon("run", "flow.py:good", "--id", f"good-{number}", "--queue")
    wait_for(lambda: project.count("runs WHERE state = 'done'") == 3)
    assert is_alive(blocked)
    worker.terminate()
    assert project.finish(worker).stderr.count("good-0: done") == 1
    assert not is_alive(blocked)


async def test_in_another_program_a_blocked_loop_and_its_time_out_are_reported_and_left_alone(
    world, monkeypatch, caplog
):
    @jalon.step(timeout=0.01)
    async def fetch() -> str:
        wait_for(lambda: "its time-out has passed" in caplog.text)
        return "late"

    @jalon.workflow
    async def main() -> str:
        return await fetch()

    monkeypatch.setattr(watchdog, "TICK_SECONDS", 0.005)
    assert (await world.run(main())).result == "late"
    assert "The step fetch of run run" in caplog.text
    async with world.engine() as engine:
        assert any("fetch outlived its time-out" in event.text for event in await engine.logs("run"))


HANGS = """
    from concurrent.futures import ThreadPoolExecutor

    def hang():
        probe.mark(f"hung {os.getpid()}")
        time.sleep(10**5)

    @jalon.step(effect="none", timeout=0.2)
    def plain(): hang()

    @jalon.step(effect="none", timeout=0.2)
    async def offloaded(): await asyncio.to_thread(hang)

    @jalon.step(effect="none", timeout=0.2)
    async def pooled(): await asyncio.get_running_loop().run_in_executor(ThreadPoolExecutor(), hang)

    @jalon.workflow
    async def main(step: str):
        await globals()[step]()

    if __name__ == "__main__":
        print(jalon.run(main(os.environ["STEP"])).reason)
"""


@pytest.mark.parametrize("step", ["plain", pytest.param("pooled", marks=pytest.mark.chaos)])
def test_a_hung_thread_does_not_keep_a_projects_process(project, step):
    project.write(HANGS)
    project.jalon("run", "flow.py", "--input", json.dumps({"step": step}), "--queue")
    worker = project.spawn("worker")
    hung = blocked_process(project)
    wait_for(lambda: not is_alive(hung))
    worker.terminate()
    assert "TimeoutError" in project.finish(worker).stderr


@pytest.mark.parametrize("step", ["plain", "offloaded"])
def test_a_hung_thread_does_not_keep_a_script(project, step):
    project.write(HANGS)
    assert project.python("flow.py", env={"STEP": step}, fresh=False).stdout == "failed\n"
