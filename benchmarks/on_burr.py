"""The workloads on Apache Burr, with its SQLite persisters and the file switched to WAL."""

import asyncio
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import harness
from burr.core import ApplicationBuilder, Condition, State, action, default
from burr.core.persistence import SQLitePersister


@action(reads=["i"], writes=["i", "last"])
def work(state: State) -> State:
    return state.update(i=state["i"] + 1, last=harness.result(state["i"]))


@action(reads=["i"], writes=["i", "last"])
async def work_on_loop(state: State) -> State:
    return state.update(i=state["i"] + 1, last=harness.result(state["i"]))


@action(reads=["i", "messages"], writes=["i", "messages"])
def turn(state: State) -> State:
    return state.update(i=state["i"] + 1).append(messages=harness.message(state["i"]))


@contextmanager
def opened(path: str) -> Iterator[SQLitePersister]:
    with SQLitePersister(path, connect_kwargs={"check_same_thread": False, "timeout": 60}) as persister:
        persister.initialize()
        harness.check_durability(persister.connection)
        yield persister


def chain(size: int, persister: Any, node: Any = work, run: int = 0) -> ApplicationBuilder:
    more = Condition.lmda(lambda state: state["i"] < size - 1, ["i"])
    built = ApplicationBuilder().with_actions(step=node, last=node).with_identifiers(app_id=str(run))
    return built.with_transitions(("step", "step", more), ("step", "last", default)).with_state_persister(persister)


def fresh(size: int, persister: Any, node: Any = work, run: int = 0, **state: Any) -> ApplicationBuilder:
    return chain(size, persister, node, run).with_state(i=0, **state).with_entrypoint("step" if size > 1 else "last")


def finish(builder: ApplicationBuilder) -> int:
    return builder.build().run(halt_after=["last"])[2]["i"]


def sequence(db: Path, size: int) -> harness.Measures:
    with opened(harness.with_wal(db)) as persister:
        started = harness.now()
        assert finish(fresh(size, persister)) == size
        return harness.since(started)


def many_runs(db: Path, size: int) -> harness.Measures:
    from burr.integrations.persisters.b_aiosqlite import AsyncSQLitePersister

    async def one(persister: Any, run: int) -> int:
        application = await fresh(harness.STEPS_PER_RUN, persister, work_on_loop, run).abuild()
        return (await application.arun(halt_after=["last"]))[2]["i"]

    async def main() -> harness.Measures:
        persister = await AsyncSQLitePersister.from_values(harness.with_wal(db))
        try:
            await persister.initialize()
            started = harness.now()
            done = await asyncio.gather(*(one(persister, run) for run in range(size)))
            assert sum(done) == size * harness.STEPS_PER_RUN
            return harness.since(started)
        finally:
            await persister.cleanup()

    return asyncio.run(main())


def fan_out(db: Path, size: int) -> harness.Measures:
    from burr.core.parallelism import MapStates

    class Fan(MapStates):
        reads = writes = ("i",)

        def action(self, state: State, inputs: Any) -> Any:
            return work

        def states(self, state: State, context: Any, inputs: Any) -> Iterator[State]:
            return (state.update(i=number) for number in range(size))

        def reduce(self, state: State, results: Any) -> State:
            return state.update(i=sum(1 for _ in results))

    with opened(harness.with_wal(db)) as persister:
        builder = ApplicationBuilder().with_actions(last=Fan()).with_transitions().with_state(i=0)
        builder = builder.with_entrypoint("last").with_state_persister(persister)
        builder = builder.with_parallel_executor(lambda: ThreadPoolExecutor(harness.CONCURRENCY))
        started = harness.now()
        assert finish(builder) == size
        return harness.since(started)


def park_machine(db: Path, size: int) -> harness.Measures:
    with opened(harness.with_wal(db)) as persister:
        assert fresh(size + 1, persister).build().run(halt_before=["last"])[2]["i"] == size
    return {}


def resume_machine(db: Path, size: int) -> harness.Measures:
    started = harness.now()
    with opened(str(db)) as persister:
        builder = chain(size + 1, persister).initialize_from(
            persister, resume_at_next_action=True, default_state={}, default_entrypoint="step"
        )
        assert finish(builder) == size + 1
        return harness.since(started)


def growing_machine(db: Path, size: int) -> harness.Measures:
    with opened(harness.with_wal(db)) as persister:
        assert finish(fresh(size, persister, turn, messages=[])) == size
    return harness.disk_bytes(db)


if __name__ == "__main__":
    harness.main(globals())
