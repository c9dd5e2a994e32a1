"""A typed question is a form, and a wrong value is refused before it is recorded."""

import dataclasses
import enum
import re
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from typing import Annotated, Any, Literal

import msgspec
import pydantic
import pytest
from support.pages import words

import jalon


class Size(enum.Enum):
    SMALL = "small"
    LARGE = "large"


@dataclasses.dataclass
class Address:
    street: str
    floor: Annotated[int, msgspec.Meta(ge=0)]


@dataclasses.dataclass
class Delivery:
    day: date
    at: datetime
    size: Size
    extras: list[Literal["bag", "box"]]
    counts: list[int]
    price: Decimal
    address: Address | None
    is_urgent: bool = False


class Visit(pydantic.BaseModel):
    day: date
    price: Decimal = pydantic.Field(gt=0)
    size: Size = Size.SMALL
    pin: pydantic.SecretStr | None = None


def asking(kind):
    @jalon.workflow
    async def main() -> str:
        return repr(await jalon.ask("Well?", type=kind))

    return main()


def fill(client, **texts):
    form = {".".join(["0", *name.split("_")[1:]]): text for name, text in texts.items()}
    return client.post("/api/runs/run/requests/r1/answer", json={"form": form})


GOOD = {"f_0": "2030-06-01", "f_1": "2030-06-01T09:30+00:00", "f_2": "0", "f_3": "1\n", "f_5": "12.50"}


async def test_a_record_has_a_field_of_the_right_kind_for_each_of_its_own(world, site):
    await world.run(asking(Delivery))
    async with site() as client:
        page = (await client.get("/")).text
        kinds = {name: kind or tag for tag, name, kind in re.findall(r'<(\w+) name="([\d.]+)"(?: type="(\S+)")?', page)}
        assert (kinds["0.0"], kinds["0.1"], kinds["0.2"]) == ("date", "datetime-local", "select")
        assert "JSON" not in page.partition("<fieldset")[2].partition("<footer")[0]
        await fill(client, **GOOD, f_4="12345678901234567891\r\n\r\n2", f_6_0='"Main"', f_6_1="3")
    at, address = datetime(2030, 6, 1, 9, 30, tzinfo=UTC), Address('"Main"', 3)
    wanted = Delivery(date(2030, 6, 1), at, Size.LARGE, ["box"], [12345678901234567891, 2], Decimal("12.50"), address)
    assert (await world.resume()).result == repr(wanted)


async def test_each_wrong_value_is_refused_at_its_field_and_nothing_is_recorded(world, site):
    head = (await world.run(asking(Delivery))).head
    async with site() as client:
        wrong = {
            "f_0": "tomorrow",
            "f_1": "noon",
            "f_2": "",
            "f_4": "1,000",
            "f_5": "a lot",
            "f_6_0": "x",
            "f_6_1": "-1",
        }
        refused = await fill(client, **GOOD | wrong)
    fields = refused.json()["fields"]
    assert refused.status_code == 409 and set(fields) == {"0.0", "0.1", "0.2", "0.4", "0.5", "0.6.1"}
    assert "'tomorrow' is not a date" in fields["0.0"] and "minimum" in fields["0.6.1"]
    assert (await world.inspect()).head == head


@pytest.mark.parametrize(
    ("kind", "text", "value"),
    [
        (Annotated[str, msgspec.Meta(min_length=2)], "hello", "hello"),
        (str | None, "12", "12"),
        (str | None, "", None),
        (time, "09:30", time(9, 30)),
        (float, "1e3", 1000.0),
        (timedelta, "90m", timedelta(minutes=90)),
        (int | str, "hello", "hello"),
        (bool, "1", False),
        (Any, "plain words", "plain words"),
        (dict[str, int], '{"a": 1}', {"a": 1}),
    ],
)
async def test_a_single_value_is_typed_as_it_is(world, site, kind, text, value):
    await world.run(asking(kind))
    async with site() as client:
        assert ("As JSON" in words(await client.get("/"))) == isinstance(value, dict)
        assert (await fill(client, f=text)).status_code == 200
    assert (await world.resume()).result == repr(value)


async def test_a_pydantic_model_is_a_form_too_and_its_secret_is_on_no_page(world, site):
    await world.run(asking(Visit))
    async with site() as client:
        assert 'type="password"' in (await client.get("/")).text
        assert set((await fill(client, f_0="tomorrow", f_1="1.10")).json()["fields"]) == {"0.0"}
        for wrong in ("12,50", "-3", "NaN"):
            assert set((await fill(client, f_0="2030-06-01", f_1=wrong)).json()["fields"]) == {"0.1"}
        await fill(client, f_0="2030-06-01", f_1="1.10", f_3="hunter2")
        assert "hunter2" not in words(await client.get("/runs/run?machine=/"))
        assert "Nothing in this run matches" in words(await client.get("/runs/run?q=hunter2"))
    assert "Decimal('1.10'), size=<Size.SMALL" in (await world.resume()).result


async def test_a_program_is_held_to_the_same_formats_but_to_no_more_than_its_type_reads(world):
    await world.run(asking(Visit))
    with pytest.raises(jalon.Refused, match=r"'tomorrow' is not a date, as in 2030-06-01 \(at \$\.day\)"):
        await world.reply("r1", {"day": "tomorrow", "price": 1})
    await world.reply("r1", {"day": "2030-06-01T00:00:00", "price": 1})
    assert "date(2030, 6, 1)" in (await world.resume()).result
