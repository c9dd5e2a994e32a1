import asyncio
from collections import defaultdict
from unittest import mock

import pytest
from support.world import until

import jalon
from jalon.statemachine.core.operations.limiter import DECLARED


@pytest.fixture(autouse=True)
def _as_a_new_process():
    with mock.patch.dict(DECLARED, clear=True):
        yield


class Calls:
    """A workflow of one limited step. Each call notes its label, and then stays in flight until it is let go."""

    def __init__(self):
        self.begun = []
        self._gates = defaultdict(asyncio.Event)
        self._is_open = False
        self.tasks = {}

    def workflow(self, limiter, name="work", **options):
        @jalon.step(effect="none", limiter=limiter, **options)
        async def call(label: str, tenant: str = "t") -> str:
            self.begun.append(label)
            if not self._is_open:
                await self._gates[label].wait()
            return label

        async def work(label: str, tenant: str = "t") -> str:
            return await call(label, tenant)

        return jalon.workflow(name=name)(work)

    def let_go(self, label):
        self._gates[label].set()

    def let_all_go(self):
        self._is_open = True
        for gate in self._gates.values():
            gate.set()

    async def add(self, engine, call, wait=True, **options):
        """Start a run, whose id is its label, and return once it has begun its call or waits to."""
        label = call.given["label"]
        task = self.tasks[label] = asyncio.create_task(engine.run(call, id=label, wait=wait, **options))

        async def has_asked():
            runs = {run.id: run.state for run in await engine.runs()}
            return label in self.begun or task.done() or runs.get(label) == "waiting"

        await until(has_asked)

    async def ended(self):
        return {label: await task for label, task in self.tasks.items()}

    @staticmethod
    async def usage(engine):
        return {limiter.name: (limiter.in_use, limiter.waiting) for limiter in await engine.limiters()}


@pytest.fixture
def calls():
    made = Calls()
    yield made
    made.let_all_go()
