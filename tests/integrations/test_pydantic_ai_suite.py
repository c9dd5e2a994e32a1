"""Pydantic AI's own suite for durable engines."""

import gc
import itertools

import pytest
from pydantic_ai.durable_exec.conformance import DurableEngineSuite, EngineRun

import jalon
from jalon.integrations.pydantic_ai import Durable, run
from jalon.journal.format import entries as e


class OnJalon:
    name = "Jalon"

    def __init__(self, engine):
        self._engine = engine
        self._ids = (f"run-{number}" for number in itertools.count())
        self._output = None

    def durability(self):
        return Durable()

    async def run(self, agent, prompt):
        @jalon.workflow
        async def flow() -> None:
            try:
                self._output = (await run(agent, prompt)).output
            except Exception as error:
                self._output = error
            # It never ends, so that a recovery is a whole replay and not a stored result.
            await jalon.signal("never")

        return await self._report(await self._engine.run(flow(), id=next(self._ids)))

    async def recover(self, recorded, *, after=None):
        id = recorded.id
        if after is not None:
            ends = [event.seq for event in await self._engine.logs(id) if isinstance(event.entry, e.StepFinished)]
            id = (await self._engine.fork(id, at=ends[after - 1])).id
        return await self._report(await self._engine.resume(id))

    async def _report(self, ran):
        assert (ran.state, ran.requests) == ("waiting", []), ran.error
        entries = [event.entry for event in await self._engine.logs(ran.id)]
        names = {entry.path: entry.name for entry in entries if isinstance(entry, e.StepStarted)}
        units = [names[entry.path] for entry in entries if isinstance(entry, e.StepFinished)]
        failed = [names[entry.path] for entry in entries if isinstance(entry, e.AttemptFailed)]
        output, self._output = self._output, None
        return EngineRun(ran.id, output, units, failed=failed)


@pytest.fixture
def anyio_backend():
    # An earlier test's OpenAI client would close itself on this loop when it is collected, and anyio reports the error.
    gc.collect()
    return "asyncio"


class TestJalon(DurableEngineSuite):
    @pytest.fixture
    async def engine(self, tmp_path):
        async with jalon.Engine(tmp_path / "journal.db") as engine:
            yield OnJalon(engine)
