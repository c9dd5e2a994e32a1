"""Workers are killed and frozen and the database crashes, while runs go on. `make chaos` runs it at full size."""

import asyncio
import random
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from support.liveness import wait_for
from support.machines import Machine
from support.postgres import Server
from support.project import Project

import jalon

FLOW = """
    async def act(text):
        await asyncio.sleep(0.01)
        probe.mark(text)
        await asyncio.sleep(0.01)

    # A permit that any blow leaked would soon bring the runs to a halt.
    limiters = [
        jalon.Limiter("all", rate="1000/s", concurrency=24),
        jalon.Limiter("each", concurrency=2, by=lambda text: int(text[:-1]) % 20),
    ]

    @jalon.step(limiter=limiters)
    async def blind(text: str): await act(text)

    # Longer than any freeze, as a step with a reconcile must promise.
    @jalon.step(timeout=4)
    async def checked(text: str): await act(text)

    @checked.reconcile
    def has_acted(text: str):
        if text not in open("effects").read().split():
            raise jalon.NotApplied

    @jalon.workflow
    async def main(number: int):
        await blind(f"{number}a")
        await (blind if number % 4 else checked)(f"{number}b")

    async def begin(count):
        async with jalon.Engine() as engine:
            await asyncio.gather(*(engine.start(main(number), id=f"run-{number}") for number in range(count)))

    if __name__ == "__main__":
        asyncio.run(begin(int(os.environ["COUNT"])))
"""


def chaos(server, project, *, runs, workers, blows):
    """Gives the counts of takeovers and doubts. Each blow comes once the runs have got further."""

    def count(rows):
        # Each look is a new connection, and must leave the processor to the workers.
        time.sleep(0.1)
        return project.count(rows)

    def left(where="state != 'done'"):
        return count(f"runs WHERE {where}")

    def takeovers():
        return count("entries WHERE body LIKE '%owner_lapsed%'")

    project.write(FLOW)
    project.python("flow.py", env={"COUNT": str(runs)})
    machines = [Machine(project) for _ in range(workers)]
    try:
        for number, blow in enumerate(blows, 1):
            wait_for(lambda number=number: len(project.effects) >= runs * 1.6 * number / (len(blows) + 1), 90)
            busy = [machine for machine in machines if "done" in machine.log.read_text()]
            victim = random.choice(busy or machines)
            if blow == "kill":
                victim.kill()
                machines[machines.index(victim)] = Machine(project)
            elif blow == "freeze":
                before, wake_at = takeovers(), time.monotonic() + 2.5
                victim.freeze()
                wait_for(lambda before=before, wake_at=wake_at: takeovers() > before or time.monotonic() > wake_at)
                victim.thaw()
            else:
                for machine in machines:
                    machine.wait_until_up()
                server.restart()
        wait_for(lambda: not left("state != 'done' AND id NOT IN (SELECT run_id FROM requests)"), 90)
        for machine in machines:
            machine.wait_until_up().drain()
    finally:
        for machine in machines:
            machine.kill()
    doubts = asyncio.run(resolve_doubts(project))
    project.jalon("resume", "--all", "-q")
    assert left() == 0
    assert Counter(project.effects) == {f"{number}{part}": 1 for number in range(runs) for part in "ab"}
    assert [(it["inUse"], it["waiting"]) for it in project.json("limiters")] == [(0, 0)] * 2
    assert project.json("verify")["runs"] == runs
    return takeovers(), doubts


async def resolve_doubts(project):
    """As a person would: by looking at the outside world, once the old workers are gone."""
    async with jalon.Engine(project.db) as engine:
        doubts = await engine.requests()
        for doubt in doubts:
            assert "may still be running" in doubt.subject["why"], doubt
            is_applied = doubt.subject["input"]["text"] in project.effects
            await engine.answer_all([doubt], "applied" if is_applied else "retry")
    return len(doubts)


if __name__ == "__main__":
    random.seed(seed := int(sys.argv[1]) if sys.argv[1:] else random.randrange(10**6))
    order = random.sample(["kill", "freeze", "restart"] * 2, 6)
    print(f"Seed {seed}: 2,000 runs on 4 workers, with {', '.join(order)}", flush=True)
    began = time.monotonic()
    with Server() as own, tempfile.TemporaryDirectory() as folder:
        counts = chaos(own, Project(Path(folder, "project"), own.new_database()), runs=2000, workers=4, blows=order)
    print("All ended, verified and acted once: {} takeovers, {} doubts, ".format(*counts), end="")
    print(f"{time.monotonic() - began:.0f} s")
