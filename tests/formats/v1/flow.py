"""The workflows of the runs in `journal.sql`. Those runs must always resume, so never change what these call."""

from dataclasses import dataclass

import jalon


@dataclass
class Order:
    item: str
    amount: int


def note(effect: str) -> None:
    jalon.current().resources["effects"].append(effect)


@jalon.step(effect="none")
async def price(item: str) -> Order:
    note(f"price {item}")
    return Order(item, 10 * len(item))


@jalon.step
async def charge(order: Order) -> str:
    if order.item in jalon.current().resources["trouble"]:
        raise jalon.current().resources["trouble"][order.item]
    note(f"charge {order.item}")
    return f"paid {order.amount}"


@jalon.step(effect="idempotent", retries=jalon.Retry(1, wait="1h"))
async def ship(item: str) -> str:
    if item in jalon.current().resources["trouble"]:
        raise jalon.current().resources["trouble"][item]
    note(f"ship {item} {jalon.current().key}")
    return "shipped"


@jalon.workflow
async def buy(item: str) -> str:
    jalon.log(f"buying {item}")
    return await charge(await price(item))


@jalon.workflow
async def approval(item: str) -> str:
    order = await price(item)
    await jalon.approve(order)
    return await charge(order)


@jalon.workflow
async def question() -> str:
    return await charge(await jalon.ask("Which order?", Order, timeout="30d"))


@jalon.workflow
async def signal() -> list[int]:
    return [await jalon.signal(name, int) for name in ("first", "awaited", "early")]


@jalon.workflow
async def timer() -> str:
    began, token = await jalon.now(), await jalon.uuid()
    await jalon.sleep("7d" if await jalon.patched("a week") else "1d")
    return f"{token} after {(await jalon.now() - began).days} days"


@jalon.workflow
async def delivery(item: str) -> str:
    return await ship(item)


@jalon.workflow(limits=jalon.Limits(max_steps=7))
async def groups() -> list[str]:
    winner, _ = await jalon.race(jalon.ask("Never mind?"), price("race"))
    outcomes, said = await jalon.gather(
        jalon.parallel(approval, ["a", "bb", "ccc"], max_concurrency=2, errors="collect"),
        jalon.race(jalon.sleep("30d"), jalon.signal("go", str)),
    )
    return [f"winner {winner}", *(it if isinstance(it, str) else type(it).__name__ for it in outcomes), said[1]]


ROUNDS = 12
rounds = jalon.Machine(
    "rounds", data=list[str], initial="asking", transitions=[("again", "asking", "asking"), ("end", "asking", "over")]
)


@rounds.state
async def asking(data: list[str]) -> tuple[str, list[str]]:
    await jalon.approve(len(data))
    data.append((await price("round")).item)
    return "again" if len(data) < ROUNDS else "end", data
