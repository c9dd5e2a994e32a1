import asyncio

import pytest
from support.project import KILLED
from support.world import Crash

import jalon


def test_a_run_killed_right_after_start_is_one_run_with_its_input(project):
    project.write("""
        @jalon.workflow
        async def main(amount: int): return amount

        async def begin():
            async with jalon.Engine() as engine:
                assert (await engine.start(main(42), id="run")).state == "pending"
                probe.die_once()

        if __name__ == "__main__":
            asyncio.run(begin())
    """)
    project.python("flow.py", code=KILLED)
    project.python("flow.py")
    assert [run["state"] for run in project.json("workflows", "--all")] == ["pending"]
    assert (
        "other input" in project.jalon("run", "flow.py:main", "--id", "run", "--input", '{"amount": 1}', code=2).stderr
    )
    assert project.json("resume", "--all")[0]["result"] == 42


async def test_a_known_id_continues_or_returns_its_run(world):
    @jalon.step
    def work():
        world.mark("work")

    @jalon.workflow
    async def main(amount: int) -> int:
        await work()
        return amount

    async with world.engine() as engine:
        runs = await asyncio.gather(*(engine.run(main(1), id="run") for _ in range(5)))
    assert [run.result for run in (*runs, await world.run(main(1)), await world.resume())] == [1] * 7
    assert world.effects == ["work"]


async def test_start_makes_one_independent_run_whatever_happens_to_its_parent(world):
    @jalon.step
    def work(what: str):
        world.mark(what)

    @jalon.step(effect="none")
    def crash():
        world.crash_once("crash")

    @jalon.workflow
    async def other(what: str):
        await work(what)

    @jalon.workflow
    async def main() -> str:
        run_id = await jalon.start(other("started"))
        await crash()
        return run_id

    await world.crash(main())
    async with world.engine() as engine:
        await engine.resume_all()
        started = (await engine.inspect("run")).result
        assert {run.id: run.state for run in await engine.runs(all=True)} == {"run": "done", started: "done"}
    assert world.effects.count("started") == 1


async def test_resume_all_continues_only_what_is_interrupted_or_ready(world):
    @jalon.step(effect="none")
    def work(how: str):
        if how == "crashed":
            world.crash_once(how)
        assert how != "failed" or world.mark(how)

    @jalon.workflow
    async def main(how: str):
        await work(how)
        if how in ("answered", "unanswered", "stopped"):
            await jalon.approve(how)
        await jalon.sleep({"due": "1h", "not due": "3h"}.get(how, 0))

    async with world.engine() as engine:
        for how in ("failed", "answered", "unanswered", "stopped", "due", "not due"):
            await engine.run(main(how), id=how)
        with pytest.raises(Crash):
            await engine.run(main("crashed"), id="crashed")
        await engine.start(main("pending"), id="pending")
        await engine.stop("stopped")
        for how in ("answered", "stopped"):
            await engine.approve(how, "r1")
    world.clock.advance("2h")
    async with world.engine() as engine:
        resumed = await engine.resume_all()
    assert {id: run.state for id, run in resumed.items()} == dict.fromkeys(
        ["answered", "due", "crashed", "pending"], "done"
    )
    assert world.effects.count("failed") == 1


def test_a_run_that_kills_its_process_is_set_aside_and_its_neighbours_finish(project):
    project.write("""
        @jalon.step(effect="none")
        async def work(is_poison: bool):
            if is_poison:
                os.kill(os.getpid(), 9)
            await asyncio.sleep(0.1)

        @jalon.workflow
        async def main(is_poison: bool): await work(is_poison)

        async def begin():
            async with jalon.Engine() as engine:
                for number in range(4):
                    await engine.start(main(number == 1), id=f"run-{number}")

        if __name__ == "__main__":
            asyncio.run(begin())
    """)
    project.python("flow.py")
    codes = [project.jalon("resume", "--all", code=None).returncode for _ in range(7)]
    assert codes == [KILLED] * 5 + [1, 0]
    reasons = {run["id"]: run["reason"] for run in project.json("workflows", "--all") if run["state"] != "done"}
    assert reasons == {"run-1": "crashing"}


@pytest.mark.chaos
def test_each_projects_runs_resume_with_their_own_modules_and_folder(project, tmp_path):
    other = type(project)(tmp_path / "other")
    other.db = project.db
    for name, place in (("one", project), ("two", other)):
        place.write(f"NAME = {name!r}", "settings.py")
        place.write("""
            import settings

            @jalon.workflow
            async def main():
                await jalon.signal("go")
                return [settings.NAME, os.getcwd()]
        """)
        place.jalon("run", "flow.py:main", "--id", name, "--no-wait", code=3)
        place.jalon("signal", name, "go")
    results = {report["id"]: report["result"] for report in project.json("resume", "--all", cwd="/")}
    assert results == {"one": ["one", str(project.folder)], "two": ["two", str(other.folder)]}


RESUME_FROM_PYTHON = """
    async def resume():
        async with jalon.Engine() as engine:
            try:
                await engine.resume("run")
            except jalon.JournalError as error:
                print(error)

    asyncio.run(resume())
"""


def test_a_history_is_checked_with_a_key_that_the_workflows_own_module_sets(project):
    project.write("""
        os.environ["JALON_AUDIT_KEY"] = "as a .env file would set it"

        @jalon.step
        async def pay(to: str) -> str:
            probe.mark(to)
            return "ada"

        @jalon.workflow
        async def main():
            payee = await pay("first")
            await jalon.signal("go")
            await pay(payee)
    """)
    project.run(code=3)
    project.jalon("signal", "run", "go", env={"JALON_AUDIT_KEY": "as a .env file would set it"})
    project.query("DROP TRIGGER entries_refuse_update")
    project.query("""UPDATE entries SET body = replace(body, '"result":"ada"', '"result":"bob"')""")
    project.write(RESUME_FROM_PYTHON, "resume.py")
    assert "doesn't match its hash" in project.python("resume.py").stdout
    assert project.effects == ["first"]


async def test_resume_all_raises_an_unexpected_error_though_another_run_would_wait_for_ever(world):
    @jalon.step
    async def crash():
        world.crash_once("crash")

    @jalon.workflow
    async def main(waits: bool):
        await (jalon.signal("never") if waits else crash())

    async with world.engine() as engine:
        await engine.start(main(True), id="waits")
        await engine.start(main(False))
        with pytest.raises(Crash):
            await engine.resume_all(wait=True)
        assert (await engine.inspect("waits")).state == "waiting"
