import asyncio
import os
import random
import signal
import sys

import pytest
from support.liveness import wait_for
from support.project import KILLED

import jalon

DIES_AFTER_WRITING = """
    @jalon.step(effect="{effect}")
    def write(what: str) -> int:
        probe.mark(jalon.current().key)
        probe.die_once()
        return jalon.current().attempt

    @jalon.workflow
    async def main() -> int:
        return await write("x")
"""


@pytest.mark.parametrize(
    ("resolution", "code", "writes", "result"),
    [(["--applied", "7"], 0, 1, 7), (["--retry"], 0, 2, 2), (["--fail"], 1, 1, None)],
)
def test_a_kill_after_a_once_steps_write_opens_a_doubt(project, resolution, code, writes, result):
    project.write(DIES_AFTER_WRITING.format(effect="once"))
    project.run(code=KILLED)
    assert project.json("workflow", "run")["reason"] == "interrupted"
    [doubt] = project.resume(code=3)["requests"]
    assert (doubt["kind"], doubt["subject"]["step"], doubt["subject"]["input"]) == ("doubt", "write", {"what": "x"})
    assert project.effects == [doubt["subject"]["key"]]
    for _ in range(2):
        project.jalon("resolve", "run", "r1", *resolution, "--resume", code=code)
    assert len(project.effects) == writes
    assert project.json("workflow", "run")["result"] == result


def test_an_idempotent_step_that_was_killed_runs_again_with_the_same_key(project):
    project.write(DIES_AFTER_WRITING.format(effect="idempotent"))
    project.run(code=KILLED)
    assert project.resume()["result"] == 2
    first, second = project.effects
    assert first == second


def test_relabelling_a_step_does_not_make_its_doubt_go_away(project):
    project.write(DIES_AFTER_WRITING.format(effect="once"))
    project.run(code=KILLED)
    project.edit('effect="once"', 'effect="none"')
    assert project.resume(code=3)["requests"][0]["kind"] == "doubt"


async def test_five_rounds_of_draft_and_review_make_five_drafts(world):
    @jalon.step
    def draft() -> None:
        world.mark("draft")

    @jalon.workflow
    async def main():
        while True:
            await draft()
            if await jalon.ask("Good?", bool):
                return

    await world.run(main())
    for round in range(1, 6):
        await world.reply(f"r{round}", round == 5)
        run = await world.resume()
    assert (run.state, world.effects) == ("done", ["draft"] * 5)


@pytest.mark.parametrize("reconciles", [False, True])
def test_a_race_losers_doubt_surfaces_before_the_run_is_done(project, reconciles):
    project.write(f"""
        @jalon.step
        def slow() -> str:
            probe.mark("slow")
            probe.block_until("never")

        if {reconciles}:
            @slow.reconcile
            def found() -> str:
                probe.mark("reconciled")
                return "slow"

        @jalon.step(effect="none")
        async def quick() -> str:
            while not open("effects").read():
                await asyncio.sleep(0.005)
            return "quick"

        @jalon.step(effect="none")
        def after(): probe.die_once()

        @jalon.workflow
        async def loser():
            await slow()
            await slow()

        @jalon.workflow
        async def main():
            winner = await jalon.race(loser(), quick())
            await after()
            return winner
    """)
    project.run(code=KILLED)
    if not reconciles:
        assert [request["kind"] for request in project.resume(code=3)["requests"]] == ["doubt"]
        project.jalon("resolve", "run", "r1", "--retry")
    assert project.resume()["result"] == [1, "quick"]
    assert project.effects == ["slow"] + ["reconciled"] * reconciles


@pytest.mark.parametrize(
    ("answer", "writes", "result"), [("found", 1, "found"), (jalon.NotApplied, 2, "written"), (OSError, 1, None)]
)
async def test_after_a_crash_reconcile_decides(world, answer, writes, result):
    @jalon.step
    def write(items: list[int]) -> str:
        items.clear()
        world.crash_once("write")
        return "written"

    @write.reconcile
    async def check(items: list[int]) -> str:
        assert items == [1]
        if isinstance(answer, str):
            return answer
        raise answer

    @jalon.workflow
    async def main():
        return await write([1])

    await world.crash(main())
    run = await world.resume()
    assert len(world.effects) == writes
    assert run.result == result if result else "OSError" in run.requests[0].subject["why"]


async def test_outcome_unknown_opens_a_doubt_whose_result_must_fit(world):
    @jalon.step(retries=2)
    def write() -> int:
        world.mark("write")
        raise jalon.OutcomeUnknown("the line dropped")

    @jalon.workflow
    async def main():
        return await write()

    assert "the line dropped" in (await world.run(main())).requests[0].subject["why"]
    with pytest.raises(jalon.Refused, match="integer"):
        await world.resolve("r1", applied="five")
    await world.resolve("r1", applied=5)
    assert ((await world.resume()).result, world.effects) == (5, ["write"])


async def test_steps_that_share_a_lock_take_turns(world):
    @jalon.step(lock="ledger")
    async def write(number: int):
        world.mark(f"in {number}")
        await asyncio.sleep(0)
        world.mark(f"out {number}")

    @jalon.workflow
    async def main():
        await jalon.parallel(write, range(5))

    await world.run(main())
    assert world.effects == [f"{way} {number}" for number in range(5) for way in ("in", "out")]


async def test_keys_differ_by_place_and_by_run_and_resources_stay_unrecorded(world):
    @jalon.step
    def key() -> str:
        assert jalon.current().resources == {"token": "s3cret-token"}
        return jalon.current().key

    @jalon.workflow
    async def main() -> list[str]:
        return [await key(), *await jalon.gather(key(), key())]

    async with world.engine(resources={"token": "s3cret-token"}) as engine:
        keys = [*(await engine.run(main())).result, *(await engine.run(main())).result]
    assert len(set(keys)) == 6
    assert b"s3cret-token" not in world.db.read_bytes()


@pytest.mark.chaos
def test_thirty_random_kills_repeat_nothing_and_lose_nothing(project):
    project.write("""
        @jalon.step
        def append(number: int) -> int:
            time.sleep(random.random() / 200)
            probe.mark(number)
            time.sleep(random.random() / 200)
            return number

        @jalon.workflow
        async def row(start: int) -> list[int]:
            return [await append(number) for number in range(start, start + 10)]

        @jalon.workflow
        async def main() -> list[list[int]]:
            rows = await jalon.parallel(row, range(0, 1000, 10), max_concurrency=3)
            await jalon.signal("finish")
            return rows
    """)
    project.write(
        """
        async def main():
            import flow
            async with jalon.Engine() as engine:
                await engine.start(flow.main(), id="run")
                running = asyncio.create_task(engine.resume("run", wait=True))
                while not running.done():
                    for doubt in await engine.requests():
                        number = doubt.subject["input"]["number"]
                        was_written = str(number) in open("effects").read().split()
                        await engine.resolve("run", doubt.id, **{"applied": number} if was_written else {"retry": True})
                    await asyncio.wait([running], timeout=0.01)
        asyncio.run(main())
        """,
        "operator_.py",
    )
    seed = random.randrange(2**32)
    chance = random.Random(seed)
    for _ in range(30):
        enough = len(project.effects) + chance.randint(1, 12)
        process = project.spawn("operator_.py", program=(sys.executable,))
        wait_for(lambda enough=enough: len(project.effects) >= enough)
        process.kill()
        project.finish(process, KILLED)
    project.jalon("signal", "run", "finish")
    project.python("operator_.py")
    assert sorted(map(int, project.effects)) == list(range(1000)), f"seed {seed}"
    assert project.json("result", "run") == [list(range(start, start + 10)) for start in range(0, 1000, 10)]
    assert "(doubt)" in project.jalon("logs", "run").stdout


def test_ctrl_c_that_also_kills_a_steps_command_leaves_a_doubt(project):
    project.write("""
        import subprocess

        @jalon.step
        def deploy():
            subprocess.run("echo deployed >> effects; exec sleep 60", shell=True, check=True)

        @jalon.workflow
        async def main(): await deploy()
    """)
    process = project.start(start_new_session=True)
    project.wait_for_effect("deployed")
    os.killpg(process.pid, signal.SIGINT)
    project.finish(process, 130)
    assert project.resume(code=3)["requests"][0]["kind"] == "doubt"
