import asyncio
import dataclasses
import datetime
import threading

import agents
import pytest
from pydantic_ai import RunContext
from support.frameworks import OpenAIAgents, PydanticAI, workflow_of
from support.model_server import call, reply

import jalon

TODAY = datetime.date(2030, 1, 2)


@dataclasses.dataclass
class Booking:
    day: datetime.date | None = None
    seats: list[int] = dataclasses.field(default_factory=list)
    lock: object = dataclasses.field(default_factory=threading.Lock)


@pytest.fixture(params=[PydanticAI, OpenAIAgents])
def booking_flow(request, world, model):
    """Two tools change the context side by side, and a third reads it after an approval."""
    is_pydantic, both = request.param is PydanticAI, asyncio.Barrier(2)
    Context = RunContext[Booking] if is_pydantic else agents.RunContextWrapper[Booking]
    name = "deps" if is_pydantic else "context"

    async def choose(ctx: Context, seat: int) -> str:
        await both.wait()
        getattr(ctx, name).day = TODAY
        getattr(ctx, name).seats.append(seat)
        return "chosen"

    def pay(ctx: Context) -> str:
        world.mark(f"{getattr(ctx, name).day!r} {sorted(getattr(ctx, name).seats)}")
        return "paid"

    choices = reply(call("choose", {"seat": 1}, id="a"), call("choose", {"seat": 2}, id="b"))
    model.script = [choices, reply(call("pay", {})), "All done."]
    agent = request.param(model.url, [choose, pay], asks=["pay"])

    def make(make_context):
        @jalon.workflow
        async def flow() -> str:
            return agent.text(await agent.call("Go.", **{name: make_context()}))

        return flow()

    return make


async def test_what_tools_changed_in_the_context_is_there_after_a_resume(world, booking_flow):
    await world.run(booking_flow(Booking))
    await world.approve("r1")
    assert ((await world.resume()).result, world.effects) == ("All done.", [f"{TODAY!r} [1, 2]"])


async def test_a_context_that_outlives_the_run_keeps_its_later_changes(world, booking_flow):
    shared = Booking()
    await world.run(booking_flow(lambda: shared))
    shared.seats.append(3)
    await world.approve("r1")
    assert ((await world.resume()).result, world.effects) == ("All done.", [f"{TODAY!r} [1, 2, 3]"])


async def test_a_change_that_would_come_back_as_another_value_is_logged(world, model, monkeypatch):
    def choose(ctx: RunContext[dict]) -> str:
        ctx.deps["day"] = TODAY
        return "chosen"

    model.script = [reply(call("choose", {})), "All done."]
    monkeypatch.setattr(jalon, "log", (said := []).append)
    await world.run(workflow_of(PydanticAI(model.url, [choose]), deps={}))
    assert said == ["A resume will lose this change to the context's items. Annotate it with its type."]
