"""The workflows of the runs in `journal.sql`. Those runs must always resume, so never change what these call."""

import asyncio
from collections import Counter, OrderedDict, defaultdict, deque
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from pathlib import PurePosixPath
from typing import Any, NamedTuple
from uuid import UUID
from zoneinfo import ZoneInfo

import jalon

# By effect, what happens right after it. Only the maker puts anything here.
TROUBLE = {}


def note(effect: str) -> str:
    with open("effects", "a") as file:
        file.write(f"{effect}\n")
    TROUBLE.pop(effect, bool)()
    return effect


@jalon.step
async def do(effect: str) -> str:
    return note(effect)


@jalon.workflow
async def sale(name: str) -> str:
    await do(f"{name} held")
    await jalon.approve(name)
    return await do(f"{name} paid")


async def shopping(name: str) -> list[str]:
    """The calls end in another order than they began, and one is cancelled."""

    async def slowly() -> str:
        await jalon.keyed("pause", jalon.sleep("1m"))
        return await jalon.keyed("slow", do(f"{name} slow"))

    async def ask() -> str:
        return await jalon.keyed("unwanted", jalon.ask("Never mind?"))

    unwanted = asyncio.create_task(ask())
    calls = [asyncio.create_task(slowly()), jalon.keyed("fast", do(f"{name} fast"))]
    quotes = [await each for each in asyncio.as_completed(calls)]
    unwanted.cancel()
    return [*quotes, await jalon.keyed("buy", sale(name))]


@jalon.workflow
async def embedded(name: str) -> list[str]:
    async def greet() -> str:
        return await jalon.keyed("greet", do(f"{name} greeted"))

    return [await jalon.embed(greet()), *await jalon.embed(shopping(name))]


class Colour(Enum):
    RED = "red"


class Point(NamedTuple):
    x: int
    y: float


@dataclass
class Parcel:
    content: Any


def values() -> tuple[Any, ...]:
    twice_that_day = datetime(2030, 10, 27, 2, 30, tzinfo=ZoneInfo("Europe/Paris"), fold=1)
    untyped = [
        *({1: "a"}, {3}, frozenset("a"), deque([1], 2), Decimal("1.10"), UUID(int=7), b"a", bytearray(b"b")),
        *(twice_that_day, date(2030, 1, 2), time(3, 4), timedelta(1, 2, 3), PurePosixPath("a/b"), Colour.RED),
    ]
    return untyped, Point(1, 2.0), OrderedDict(b=1, a=2), Counter("aab"), defaultdict(list, a=[1])


@jalon.step
async def collect() -> tuple[Any, Point, OrderedDict[str, int], Counter[str], defaultdict[str, list[int]]]:
    note("values collected")
    return values()


@jalon.workflow
async def noted(given: Any) -> str:
    kept = [given, await collect(), await jalon.signal("sent", Parcel), await jalon.ask("Which?", Parcel)]
    await jalon.approve(given)
    return repr(kept)


tally = jalon.Machine(
    "tally", data=list[Any], initial="adding", transitions=[("again", "adding", "adding"), ("end", "adding", "over")]
)


@tally.state
async def adding(data: list[Any]) -> tuple[str, list[Any]]:
    data.append(Decimal(await jalon.signal("add", int)))
    return "again" if len(data) < 2 else "end", data


@jalon.workflow
async def summed() -> str:
    """The machine has the whole run summed up, with an embed that waits and with notes."""
    return repr(list(await jalon.gather(embedded("summed"), tally([]))))


@jalon.workflow
async def row(name: str, cents: int) -> str:
    return await (sale(name) if cents >= 100 else do(f"{name} paid"))


@jalon.workflow
async def signed() -> list[Any]:
    first = await jalon.approve("Pay?", role="finance")
    second = await jalon.approve("Sure?", role="finance", distinct_from="previous")
    return [[it.by, it.verified] for it in (first, second)]


@jalon.step(timeout="1h")
async def wire(name: str) -> str:
    return note(f"{name} tried")


@wire.reconcile
async def wired(name: str) -> str:
    note(f"{name} reconciled")
    raise jalon.NotApplied


@jalon.workflow
async def transfer(name: str) -> str:
    result = await wire(name)
    await jalon.approve(name)
    return result


@jalon.step(effect="idempotent")
async def speak() -> str:
    step = jalon.current()
    step.emit({"attempt": step.attempt})
    # This puts the chunk on disk too.
    await step.save(step.attempt)
    return note("inbox spoke")


@jalon.workflow
async def inbox() -> list[Any]:
    approval, _ = await jalon.gather(jalon.approve("Go?"), speak())
    return [approval.comment, await jalon.signal("number", int)]


@jalon.workflow(limiter=jalon.Limiter("format 2 till", concurrency=1))
async def queued(name: str) -> str:
    return await sale(name)
