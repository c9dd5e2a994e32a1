"""One Pydantic AI agent, with and without an engine in turn. Its model is a function, so no network is timed.

python frameworks_agent.py jalon|dbos TURNS FOLDER    prints the seconds of a plain turn, and those that the engine adds
"""

import asyncio
import json
import sys
from collections.abc import Awaitable, Callable
from pathlib import Path
from statistics import median
from typing import Any

from harness import message, now, with_wal
from pydantic_ai import Agent, RequestUsage, UsageLimits
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel

ENGINE, TURNS, DB = sys.argv[1], int(sys.argv[2]), Path(sys.argv[3], "journal.db")
RUNS = max(300 // TURNS, 3)
OPTIONS = {"usage_limits": UsageLimits(request_limit=None)}


async def respond(messages: list[Any], _: object) -> ModelResponse:
    turn = len(messages) // 2
    parts = [ToolCallPart("lookup", {"number": turn}, f"call-{turn}")] if turn < TURNS else [TextPart("done")]
    return ModelResponse(parts, usage=RequestUsage(input_tokens=300 * turn + 1, output_tokens=10))


async def lookup(number: int) -> str:
    return message(number)["content"]


def make_agent(tool: Any, *capabilities: Any) -> Agent:
    model = FunctionModel(respond, model_name="gpt-4o-mini")
    return Agent(model, name="helper", tools=[tool], capabilities=list(capabilities))


async def compare(durable: Callable[[], Awaitable[str]]) -> None:
    agent = make_agent(lookup)

    async def plain() -> str:
        return (await agent.run("Go.", **OPTIONS)).output

    async def timed(run: Callable[[], Awaitable[str]]) -> float:
        began = now()
        assert await run() == "done"
        return (now() - began) / TURNS

    # The first pair pays for the imports.
    pairs = [(await timed(plain), await timed(durable)) for _ in range(RUNS + 1)][1:]
    print(json.dumps({"plain": median(it for it, _ in pairs), "added": median(its - it for it, its in pairs)}))


async def on_jalon() -> None:
    import jalon
    from jalon.integrations.pydantic_ai import Durable, run

    agent = make_agent(lookup, Durable())

    @jalon.workflow
    async def flow() -> str:
        return (await run(agent, "Go.", **OPTIONS)).output

    async def durable() -> str:
        return (await engine.run(flow())).result

    async with jalon.Engine(DB) as engine:
        await compare(durable)


async def on_dbos() -> None:
    from dbos import DBOS
    from pydantic_ai.durable_exec.dbos import DBOSDurability

    DBOS(config={"name": "bench", "system_database_url": f"sqlite:///{with_wal(DB)}", "log_level": "ERROR"})
    # Its integration records a function tool only if that is a step.
    agent = make_agent(DBOS.step()(lookup), DBOSDurability())

    @DBOS.workflow()
    async def flow() -> str:
        return (await agent.run("Go.", **OPTIONS)).output

    DBOS.launch()
    await compare(flow)
    last = (await DBOS.list_workflows_async())[-1]
    assert len(await DBOS.list_workflow_steps_async(last.workflow_id)) == 2 * TURNS + 1
    DBOS.destroy()


asyncio.run({"jalon": on_jalon, "dbos": on_dbos}[ENGINE]())
