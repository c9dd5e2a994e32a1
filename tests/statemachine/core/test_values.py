import dataclasses
import enum
import sqlite3
from contextlib import closing
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple, TypedDict
from uuid import UUID, uuid4
from zoneinfo import ZoneInfo

import msgspec
import pydantic
import pytest

import jalon


class Colour(enum.Enum):
    RED = "red"


class Point(NamedTuple):
    x: int
    y: int


class Row(TypedDict):
    when: date


class Model(pydantic.BaseModel):
    amount: Decimal
    tags: list[str] = []


@dataclasses.dataclass
class Order:
    model: Model
    colour: Colour


class Frozen(msgspec.Struct, frozen=True):
    at: datetime


def nested(depth):
    return [nested(depth - 1)] if depth else 0


KEPT = [
    (datetime, datetime(2026, 3, 8, 12, tzinfo=ZoneInfo("America/New_York"))),
    (datetime, datetime(2026, 3, 8, 12)),
    (tuple[int, str], (1, "a")),
    (Point, Point(1, 2)),
    (Colour, Colour.RED),
    (Decimal, Decimal("0.10")),
    (int, 10**100),
    (Any, -(2**64) - 1),
    (float, 0.1 + 0.2),
    (str, "nul \0 and \x1b and 🙂"),
    (bytes, b"\xff\0"),
    (Any, {"type": "step_finished", "$ref": 1, "__class__": "os.system"}),
    (dict[str, int], {"z": 1, "a": 2}),
    (dict[int, timedelta], {2: timedelta(days=1)}),
    (set[UUID], {UUID(int=1), UUID(int=2)}),
    (Row, {"when": date(2026, 1, 1)}),
    (Order, Order(Model(amount=Decimal("1.50")), Colour.RED)),
    (Frozen | None, Frozen(datetime(2026, 1, 1, tzinfo=UTC))),
    (Path, Path("/tmp/x")),
    (Any, nested(200)),
    (dict[str, Any], {"total": Decimal("1.50"), "at": datetime(2026, 1, 1), "id": UUID(int=1), "raw": b"\xff"}),
    (dict[bool, int], {True: 2, False: 1}),
    (dict[str | None, int], {None: 2, "a": 1}),
    (Any, {1: Path("/tmp/x"), date(2026, 1, 1): timedelta(days=1)}),
]
REFUSED = [
    (float, float("nan"), "NaN"),
    (Any, {"x": [float("inf")]}, "infinity"),
    (str, "\ud800", "surrogate"),
    (int, "seven", "Expected `int`"),
    (Any, {1: "a", "1": "b"}, "key"),
    (bytes, "password", "bytes"),
    (float, 2**53 + 1, "float"),
    (Any, object(), "object"),
    (Any, nested(201), "200 levels"),
    (Row, {"when": date(2026, 1, 1), "extra": 1}, "extra"),
    (str, "x" * 40 * 2**20, "32 MiB"),
]


def giving(world, annotation, value, effect="once"):
    def give():
        world.mark("gave")
        return value

    give.__annotations__["return"] = annotation
    return jalon.step(effect=effect)(give)


@pytest.mark.parametrize(("annotation", "value"), KEPT, ids=range(len(KEPT)))
async def test_a_value_is_the_same_live_and_on_replay(world, annotation, value):
    seen, give = [], giving(world, annotation, value)

    @jalon.workflow
    async def main():
        seen.append(await give())
        await jalon.signal("end")

    await world.run(main())
    await world.resume()
    live, replayed = seen
    assert live == replayed == value
    assert type(live) is type(replayed) is type(value)
    assert repr(live) == repr(replayed)
    assert not isinstance(value, dict) or list(live) == list(value)


@pytest.mark.parametrize(("annotation", "value", "named"), REFUSED, ids=range(len(REFUSED)))
async def test_what_cannot_be_stored_is_refused_by_name(world, annotation, value, named):
    give = giving(world, annotation, value, "none")

    @jalon.workflow
    async def main():
        await give()

    run = await world.run(main())
    assert run.reason == "failed"
    assert "give" in run.error and named in run.error


@pytest.mark.parametrize("value", [7, "x" * 40 * 2**20], ids=["wrong type", "too large"])
async def test_a_write_whose_result_cannot_be_stored_is_not_repeated(world, value):
    give = giving(world, str, value)

    @jalon.workflow
    async def main():
        return await give()

    await world.run(main())
    [doubt] = (await world.resume()).requests
    assert "the result of give can't be stored" in doubt.subject["why"]
    assert world.effects == ["gave"]
    assert len(await world.logs()) > 3


def test_an_exception_with_keyword_only_arguments_takes_the_same_handler_on_replay(project):
    project.write("""
        class Declined(LookupError):
            def __init__(self, *, code):
                super().__init__(f"code {code}")

        @jalon.step
        def charge(): raise Declined(code=51)

        @jalon.workflow
        async def main():
            try:
                await charge()
            except jalon.StepFailed as error:
                matches = [error.matches(kind) for kind in (Declined, LookupError, KeyError)]
                probe.mark([error.step, error.type, error.message, matches])
            await jalon.approve("x")

        if __name__ == "__main__":
            jalon.run(main(), id="run")
    """)
    project.python("flow.py")
    project.jalon("approve", "run", "r1", "--resume", cwd="/")
    assert project.effects == [str(["charge", "Declined", "code 51", [True, True, False]])] * 2
    (project.folder / "flow.py").unlink()
    assert "Declined: code 51" in project.jalon("logs", "run").stdout


async def test_arguments_are_checked_and_converted_before_the_step_runs(world):
    @jalon.step
    def take(order: Order, /, *rest: int, scale: float = 1, **named: date) -> str:
        return repr((order.colour, rest, scale, named))

    @jalon.workflow
    async def main(count: Any) -> str:
        return await take(Order(Model(amount=1), Colour.RED), 1, count, scale=2, due=date(2026, 1, 2))

    async with world.engine() as engine:
        assert (await engine.run(main(2))).result == repr((Colour.RED, (1, 2), 2.0, {"due": date(2026, 1, 2)}))
        assert "`rest` of take doesn't fit" in (await engine.run(main("two"))).error
        with pytest.raises(jalon.InvalidInput, match="`count` of main"):
            await engine.run(main(object()))


async def test_the_journal_grows_with_what_is_new_not_with_the_history_passed_along(tmp_path):
    @jalon.step(effect="none")
    async def turn(history: list[str]) -> str:
        return f"{len(history):04}" * 250

    @jalon.workflow
    async def talk(turns: int):
        history = []
        for _ in range(turns):
            history.append(await turn(history))

    sizes = []
    for turns in (300, 600):
        async with jalon.Engine(db := tmp_path / f"{turns}.db") as engine:
            assert (await engine.run(talk(turns))).state == "done"
        with closing(sqlite3.connect(db)) as connection:
            connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        sizes.append(db.stat().st_size)
    assert 1.8 < sizes[1] / sizes[0] < 2.2
    assert sizes[0] < 900_000


class InCents(pydantic.BaseModel):
    amount: int

    @pydantic.field_validator("amount")
    @classmethod
    def convert(cls, amount):
        return amount * 100


async def test_a_validator_that_converts_is_not_applied_again_behind_an_approval(world):
    @jalon.step
    def pay(payment: InCents):
        world.mark(payment.amount)

    give = giving(world, InCents, InCents(amount=5), "none")

    @jalon.workflow
    async def main():
        await jalon.approve(payment := InCents(amount=5))
        await pay(payment)
        return (await give()).amount

    assert (await world.run(main())).requests[0].subject == {"amount": 500}
    await world.approve("r1")
    assert (await world.resume()).result == 500
    assert world.effects == ["500", "gave"]


@dataclasses.dataclass
class Ticket:
    count: int
    id: UUID = dataclasses.field(default_factory=uuid4)

    def __post_init__(self):
        assert self.count > 0


async def test_defaults_that_a_type_fills_in_are_the_same_on_replay_and_its_checks_only_refuse(world):
    seen, give = [], giving(world, Ticket, {"count": 1})

    @jalon.workflow
    async def main():
        seen.append([await give(), await jalon.signal("ticket", Ticket), await jalon.ask("Which?", Ticket)])
        await jalon.signal("end")

    await world.run(main())
    for count in (0, 2):
        await world.signal("ticket", {"count": count})
    for request, count in (("r1", 0), ("r2", 3)):
        await world.resume()
        await world.reply(request, {"count": count})
    for _ in range(2):
        await world.resume()
    assert seen[0] == seen[1]
    assert [ticket.count for ticket in seen[0]] == [1, 2, 3]
