"""The workflows of the runs in `journal.sql`. Those runs must always resume, so never change what these call."""

from dataclasses import dataclass, field
from datetime import datetime
from decimal import Decimal
from typing import Any
from zoneinfo import ZoneInfo

import pydantic

import jalon


class Change(pydantic.BaseModel):
    name: str | None = None
    email: str | None = pydantic.Field(None, alias="eMail")
    tags: set[str] = set()
    _source: str = "form"


class Login(pydantic.BaseModel):
    name: str
    password: pydantic.SecretStr


@dataclass
class Order:
    amount: float
    change: Change
    tries: int = field(default=0, compare=False)

    def __post_init__(self):
        self.tries += 1


@pydantic.dataclasses.dataclass
class Row:
    code: str

    @pydantic.field_validator("code")
    @classmethod
    def shout(cls, code):
        return code.upper()


class Client:
    pass


def note(effect: object) -> None:
    with open("effects", "a") as file:
        print(effect, file=file)


@jalon.step
async def draft(name: str) -> Change:
    note(f"draft {name}")
    return Change(name=name, tags={"a", "b"})


@jalon.step
async def send(change: Change, order: Order | None = None, more: Any = None) -> dict:
    note(f"send {sorted(change.model_fields_set)}")
    return change.model_dump(mode="json", exclude_unset=True, exclude={"tags"})


@jalon.step
async def tell(what: Any) -> None:
    note(f"tell {what}")


@jalon.step
async def connect() -> Client | None:
    return None


@jalon.step
async def names() -> set[str]:
    return {"ann", "bob", "cy", "di", "ed"}


@jalon.workflow
async def child(change: Change) -> Change:
    await tell(sorted(change.model_fields_set))
    await jalon.approve(change)
    return change


@jalon.workflow
async def models(given: Change, order: Order) -> list[Any]:
    drafted = await draft("A")
    when = datetime(2026, 7, 1, tzinfo=ZoneInfo("Europe/Paris"))
    await send(drafted, Order(1, Change(name="B")), (Decimal("1.0"), when, {"x", "y"}, Login(name="u", password="p")))
    await tell(sorted(given.model_fields_set))
    await connect()
    answer, row = await jalon.ask("Which change?", Change), await jalon.signal("row", Row)
    await tell([answer.name, row.code])
    await child(Change(name="C"))
    return [await send(Change(name="D")), sorted((await draft("E")).model_fields_set)]


@jalon.workflow
async def each(people: set[str]) -> None:
    for name in people:
        await tell(name)
    await jalon.approve(people)


@jalon.workflow
async def sets(given: frozenset[str]) -> int:
    found = await names()
    for name in [*given, *found]:
        await tell(name)
    await each(found)
    return len(found)


edits = jalon.Machine(
    "edits", data=list[Change], initial="asking", transitions=[("again", "asking", "asking"), ("end", "asking", "over")]
)


@edits.state
async def asking(data: list[Change]) -> tuple[str, list[Change]]:
    if data:
        await jalon.approve(data)
    data.append(Change(name=str(len(data))))
    return "again" if len(data) < 2 else "end", data


@jalon.workflow
async def model_row(change: Change) -> None:
    pass


@jalon.workflow
async def dataclass_row(row: Row) -> None:
    pass
