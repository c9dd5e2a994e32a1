"""Values that JSON alone would not give back, and a way to see all that a value holds without the codec's help."""

import dataclasses
import enum
import ipaddress
import os
import threading
import uuid
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable
from datetime import date, datetime
from decimal import Decimal
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Generic, Literal, NamedTuple, TypedDict, TypeVar
from zoneinfo import ZoneInfo

import msgspec
import numpy
import pydantic
from pydantic import AliasChoices, AliasPath, BaseModel, ConfigDict, Field, PrivateAttr, RootModel, SecretStr
from pydantic.alias_generators import to_camel
from typing_extensions import TypeAliasType

import jalon

T = TypeVar("T")


class Grid:
    """Like an array, it has an `==` that gives no single answer."""

    def __init__(self, *cells):
        self.cells = list(cells)

    def __eq__(self, other):
        return numpy.array([True, False])


jalon.register_type(Grid, encode=lambda grid: grid.cells, decode=lambda cells: Grid(*cells))


class Change(BaseModel):
    name: str | None = None
    email: str | None = None
    tags: list[str] = []


class Urgent(Change):
    level: int = 1


class Ticket(BaseModel):
    change: Change
    others: dict[str, list[Change]] = {}
    payload: Any = None


class Open(BaseModel, extra="allow"):
    id: int


class Guarded(BaseModel):
    id: int
    password: str = Field(exclude=True)
    hint: str = Field("", exclude=True)
    token: SecretStr | None = None
    _seen: list[str] = PrivateAttr(default_factory=list)
    _lock = PrivateAttr(default_factory=threading.Lock)
    _trace = PrivateAttr(default_factory=uuid.uuid4)


class Aliased(BaseModel):
    incoming: int = Field(validation_alias="in")
    outgoing: int = Field(0, serialization_alias="out")
    nested: int = Field(0, validation_alias=AliasPath("deep", 0))
    either: int = Field(0, validation_alias=AliasChoices("a", "b"))


class Camel(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, strict=True, frozen=True, extra="forbid")
    due_on: date
    sub_total: tuple[int, ...] = ()

    @pydantic.computed_field
    def total(self) -> int:
        return sum(self.sub_total)


class Cents(BaseModel):
    amount: int
    at: datetime | None = None

    @pydantic.field_validator("amount")
    @classmethod
    def convert(cls, amount):
        return amount * 100

    @pydantic.field_serializer("at")
    def only_the_day(self, at):
        return at and f"{at:%d %b}"


class Page(BaseModel, Generic[T]):
    items: list[T]


class Changes(RootModel[list[Change]]):
    pass


class Odd(BaseModel, arbitrary_types_allowed=True):
    ratio: float = 0
    blob: bytes = b""
    host: ipaddress.IPv4Address | None = None
    url: pydantic.HttpUrl | None = None
    place: str | Path = ""
    cells: dict[tuple[int, int], str] = {}
    groups: defaultdict[str, set[str]] = Field(default_factory=lambda: defaultdict(set))
    grid: Grid | None = None


class Node(BaseModel):
    children: list["Node"] = []
    _parent: Any = None

    def model_post_init(self, context):
        for child in self.children:
            child._parent = self


@pydantic.dataclasses.dataclass
class Checked:
    count: int = Field(default=1, gt=0)
    key: SecretStr | None = None


@dataclasses.dataclass
class Paid:
    reference: str


@dataclasses.dataclass
class Refunded:
    reference: str


@dataclasses.dataclass
class Late(Paid):
    days: int = 0


@dataclasses.dataclass
class Ledger(Generic[T]):
    last: Paid | Refunded
    entries: list[T]
    change: Change | None = None


@dataclasses.dataclass
class Tally:
    count: int
    seen: Any = dataclasses.field(default=None, compare=False)
    total: int = dataclasses.field(default=0, init=False)

    def __post_init__(self):
        self.count += 1
        self.total = 0
        self.lock = threading.Lock()

    def __eq__(self, other):
        return True

    @cached_property
    def double(self):
        return 2 * self.count


@dataclasses.dataclass(frozen=True, slots=True)
class Scaled:
    size: int
    factor: dataclasses.InitVar[int]

    def __post_init__(self, factor):
        object.__setattr__(self, "size", self.size * factor)


class Sheet(msgspec.Struct, frozen=True, rename="camel"):
    the_grid: Grid
    names: frozenset[str] = frozenset()


class Text(TypedDict):
    type: Literal["text"]
    body: str


class Image(TypedDict):
    type: Literal["image"]
    body: Path


class Pair(NamedTuple):
    change: Change
    outcome: Paid | Refunded


class Size(enum.Enum):
    SMALL = (1, 2)
    HALF = 0.5


class Money(float):
    def __new__(cls, amount, currency):
        made = super().__new__(cls, amount)
        made.currency = currency
        return made


class Html(str):
    pass


Outcome = TypeAliasType("Outcome", Paid | Refunded)


def changed(value, **attributes):
    for name, item in attributes.items():
        setattr(value, name, item)
    return value


def _with_a_tag():
    change = Change(name="A")
    change.tags.append("t")
    return change


PARIS = datetime(2026, 10, 25, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Paris"))
WHOLE = {
    "unset fields": (Change, Change(name="A")),
    "a field set to its default": (Change, Change(email=None)),
    "a mutated default": (Change, _with_a_tag()),
    "models in collections": (dict[int, tuple[Change, ...]], {1: (Change(), Change(name=None))}),
    "models in a model": (Ticket, Ticket(change=Change(name="A"), others={"x": [Change(email="e")]})),
    "a model under Any": (Any, {"changes": [Change(name="A"), Paid("r")]}),
    "anything under a model's Any": (
        Ticket,
        Ticket(change=Change(), payload=[Change(), (Decimal("1.0"), b"\xff"), {1: PARIS}, deque([Size.HALF], 3)]),
    ),
    "a subclass": (list[Change], [Urgent(level=2), Change()]),
    "a subclass in a model": (Ticket, Ticket(change=Urgent(level=2))),
    "a subclass of a dataclass": (Paid, Late("r", 3)),
    "extras": (Open, Open(id=1, due=date(2026, 1, 2), more=OrderedDict(a=1))),
    "private, excluded and secret": (
        Guarded,
        changed(Guarded(id=1, password="p", hint="h", token="t"), _seen=["x"]),
    ),
    "one-way aliases": (Aliased, Aliased.model_validate({"in": 1, "outgoing": 2, "deep": [3], "b": 4})),
    "strict, generated aliases, computed": (Camel, Camel(dueOn=date(2026, 1, 2))),
    "a validator and a serializer that convert": (Cents, Cents(amount=5, at=PARIS)),
    "a generic model": (Page[Change], Page[Change](items=[Change(name="A")])),
    "a root model": (Changes, Changes([Change(name="A")])),
    "what JSON has no form for": (
        Odd,
        Odd(ratio=float("nan"), blob=b"\xff", host="10.0.0.1", url="http://a.example", place=Path("p")),
    ),
    "odd collections": (Odd, Odd(cells={(1, 2): "x"}, groups={"g": {"a", "b"}}, grid=Grid(1, 2))),
    "a model that refers to its parent": (Node, Node(children=[Node()])),
    "a pydantic dataclass": (Checked, Checked(key="k")),
    "pydantic's own types": (
        tuple[SecretStr, pydantic.HttpUrl],
        (SecretStr("s"), pydantic.HttpUrl("http://a.example")),
    ),
    "the first of two alike": (Paid | Refunded, Paid("r")),
    "the second of two alike": (list[Outcome], [Refunded("r"), Paid("r")]),
    "a union of models": (Change | Open | None, Open(id=1)),
    "a union in a generic dataclass": (Ledger[str | Path], Ledger(Refunded("r"), ["a", Path("a")], Change())),
    "a union of TypedDicts": (
        list[Text | Image],
        [{"type": "image", "body": Path("p")}, {"type": "text", "body": "p"}],
    ),
    "text that looks like a time": (list[datetime | str], ["2026-01-02T00:00:00", datetime(2026, 1, 2)]),
    "a union of lists": (list[Path] | list[str], ["a"]),
    "a union of keys": (dict[int | str, int], {1: 1, "2": 2}),
    "a named tuple": (Pair, Pair(Change(), Refunded("r"))),
    "state that == ignores": (Tally, changed(Tally(1, seen=Paid("r")), total=7, note="by hand")),
    "an InitVar": (Scaled, Scaled(2, 3)),
    "an enum of anything": (list[Size], [Size.SMALL, Size.HALF]),
    "a time zone": (Annotated[datetime, "when"], PARIS),
    "sets": (dict[str, set[frozenset[str]]], {"a": {frozenset("xy"), frozenset()}}),
    "a set under Any": (Any, {"x", ("y", 1)}),
    "a registered type": (Grid, Grid(1, 2.0)),
    "one whose encode gives more than JSON": (Any, [Grid(b"\0", float("nan"), PARIS, {1: 2})]),
    "one in a Struct": (Sheet, Sheet(Grid(1), frozenset("ab"))),
    "a float with attributes": (float, Money(1.5, "EUR")),
    "named scalar classes": (
        tuple[Html, numpy.float32, numpy.int64, numpy.bool_, numpy.str_],
        (Html("<b>"), numpy.float32(0.1), numpy.int64(2), numpy.True_, numpy.str_("s")),
    ),
    "other collections": (tuple[deque[int], OrderedDict[str, int]], (deque([1], 2), OrderedDict(a=1))),
    "a PathLike": (str | os.PathLike, Path("a")),
    "an Iterable": (Iterable[Change], [Change(name="A")]),
}


def state(value, above=()):
    """Two values are the same to whoever gets them if this gives the same for both."""
    if any(value is outer for outer in above):
        return "its parent"
    name, above = type(value).__name__, (*above, value)
    if isinstance(value, set | frozenset):
        return isinstance(value, set), sorted(repr(state(item, above)) for item in value)
    if isinstance(value, dict):
        return name, [(state(key, above), state(item, above)) for key, item in value.items()]
    if isinstance(value, list | tuple | deque):
        return name, [state(item, above) for item in value]
    if isinstance(value, BaseModel):
        parts = (vars(value), value.model_extra, value.model_fields_set, value.__pydantic_private__)
        return name, state(parts, above)
    if isinstance(value, msgspec.Struct):
        return name, state(msgspec.structs.astuple(value), above)
    if hasattr(value, "__dict__") and not isinstance(value, enum.Enum | pydantic.AnyUrl):
        return name, isinstance(value, str | float) and repr(value), state(dict(sorted(vars(value).items())), above)
    return name if name == "lock" else (name, repr(value))
