"""The workloads on Jalon, through its public API, with default `once` steps."""

import asyncio
from pathlib import Path
from typing import Any

import harness

import jalon


@jalon.step
async def work(number: int) -> dict[str, Any]:
    return harness.result(number)


@jalon.step
def work_in_thread(number: int) -> dict[str, Any]:
    return harness.result(number)


@jalon.step
async def turn(history: list[dict[str, str]]) -> dict[str, str]:
    return harness.message(len(history))


@jalon.workflow
async def chain(size: int, threads: bool = False, gate: bool = False) -> int:
    results = [await (work_in_thread if threads else work)(number) for number in range(size)]
    if gate:
        await jalon.approve("go on")
        results.append(await work(size))
    return len(results)


@jalon.workflow
async def fan(size: int) -> int:
    return len(await jalon.parallel(work, range(size), max_concurrency=harness.CONCURRENCY))


@jalon.workflow
async def talk(turns: int) -> int:
    history: list[dict[str, str]] = []
    for _ in range(turns):
        history.append(await turn(history))
    return len(history)


countdown = jalon.Machine(
    "countdown",
    data=int,
    initial="counting",
    transitions=[("again", "counting", "counting"), ("stop", "counting", "gate"), ("pass", "gate", "over")],
)
dialogue = jalon.Machine(
    "dialogue",
    data=tuple[int, list[dict[str, str]]],
    initial="talking",
    transitions=[("again", "talking", "talking"), ("stop", "talking", "over")],
)


@countdown.state
async def counting(left: int) -> tuple[str, int]:
    await work(left)
    return "again" if left > 1 else "stop", left - 1


@countdown.state
async def gate(left: int) -> tuple[str, int]:
    await jalon.approve("go on")
    await work(left)
    return "pass", left


@dialogue.state
async def talking(data: tuple[int, list[dict[str, str]]]) -> tuple[str, tuple[int, list[dict[str, str]]]]:
    turns, history = data
    history.append(await turn(history))
    return "again" if len(history) < turns else "stop", data


def timed(db: Path, calls: list[jalon.Call[int]], steps: int) -> harness.Measures:
    async def main() -> harness.Measures:
        async with jalon.Engine(db) as engine:
            started = harness.now()
            runs = await asyncio.gather(*map(engine.run, calls))
            measures = harness.since(started)
        assert sum(run.result for run in runs) == steps
        return measures

    return asyncio.run(main())


def sequence(db: Path, size: int) -> harness.Measures:
    return timed(db, [chain(size)], size)


def sync_sequence(db: Path, size: int) -> harness.Measures:
    return timed(db, [chain(size, threads=True)], size)


def many_runs(db: Path, size: int) -> harness.Measures:
    return timed(db, [chain(harness.STEPS_PER_RUN) for _ in range(size)], size * harness.STEPS_PER_RUN)


def fan_out(db: Path, size: int) -> harness.Measures:
    return timed(db, [fan(size)], size)


def park(db: Path, size: int) -> harness.Measures:
    assert jalon.run(chain(size, gate=True), db=db, id="parked").state == "waiting"
    return {}


def resumed(db: Path, expected: int) -> harness.Measures:
    """From opening the journal, through the answer, to the end of the run that another process parked."""

    async def main() -> harness.Measures:
        # The first engine imports what the peers import before their clocks start.
        async with jalon.Engine(db.with_name("other.db")):
            pass
        started = harness.now()
        async with jalon.Engine(db) as engine:
            await engine.approve("parked", "r1")
            assert (await engine.resume("parked")).result == expected
            return harness.since(started)

    return asyncio.run(main())


def replay(db: Path, size: int) -> harness.Measures:
    return resumed(db, size + 1)


def conversation(db: Path, size: int) -> harness.Measures:
    assert jalon.run(talk(size), db=db).result == size
    return harness.disk_bytes(db)


def park_machine(db: Path, size: int) -> harness.Measures:
    assert jalon.run(countdown(size), db=db, id="parked").state == "waiting"
    return {}


def resume_machine(db: Path, size: int) -> harness.Measures:
    return resumed(db, 0)


def growing_machine(db: Path, size: int) -> harness.Measures:
    assert len(jalon.run(dialogue((size, [])), db=db).result[1]) == size
    return harness.disk_bytes(db)


if __name__ == "__main__":
    harness.main(globals())
