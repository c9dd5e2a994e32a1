"""The codec gives back all that a value holds, or says by name what it can't keep."""

import cProfile
import dataclasses
import enum
import json
import pstats
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator
from datetime import date, datetime
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal, NotRequired, TypedDict
from zoneinfo import ZoneInfo

import attrs
import jsonschema
import msgspec
import numpy
import pandas
import pydantic
import pytest
from support import values as v
from support.values import WHOLE, Change, Paid, Refunded, changed, state

import jalon
from jalon.journal.errors import Unstorable
from jalon.journal.values import registry
from jalon.journal.values.codec import Codec, digest_of_notes


def round_trip(annotation, value, read_as=None):
    data, notes, live = Codec(annotation, vars(v)).record(value)
    replayed = Codec(read_as or annotation, vars(v)).load(bytes(data), bytes(notes))
    assert read_as or state(live) == state(replayed)
    return replayed


def identity(annotation, value):
    return digest_of_notes({"it": Codec(annotation).copy(value).note})


@pytest.mark.parametrize(("annotation", "value"), WHOLE.values(), ids=WHOLE)
def test_a_value_is_stored_and_copied_whole(annotation, value):
    Codec(annotation).check_storable()
    stored = round_trip(annotation, value)
    assert state(stored) == state(Codec(annotation).copy(value).value) == state(value)
    assert identity(annotation, stored) == identity(annotation, value)
    jsonschema.Draft202012Validator.check_schema(json.loads(bytes(Codec(annotation).schema)))


def test_a_copy_shares_nothing_that_can_change():
    given = v.Ticket(change=Change(tags=["a"]), payload=changed(v.Guarded(id=1, password="p"), _seen=["x"]))
    before, copy = state(given), Codec(v.Ticket).copy(given).value
    copy.change.tags.append("b")
    copy.change.name = "set"
    copy.payload._seen.append("y")
    copy.payload._trace = None
    assert state(given) == before


class Colour(enum.StrEnum):
    RED = "red"


@pytest.mark.parametrize(
    ("annotation", "value", "kept"),
    [
        (float, numpy.float64(1.5), 1.5),
        (float, numpy.float32(0.5), 0.5),
        (float | int, numpy.int64(2), 2),
        (Any, {numpy.int64(1): pandas.Timestamp("2026-01-02")}, {1: datetime(2026, 1, 2)}),
        (bool | None, numpy.True_, True),
        (dict[str, float], {numpy.str_("a"): numpy.int8(1)}, {"a": 1.0}),
        (Any, {numpy.str_("a"): (numpy.float64(1), v.Html("b"), Colour.RED)}, {"a": [1.0, "b", "red"]}),
        (datetime, pandas.Timestamp("2026-01-02 03:04"), datetime(2026, 1, 2, 3, 4)),
        (datetime, numpy.datetime64("2026-01-02T03:04"), datetime(2026, 1, 2, 3, 4)),
        (date, numpy.datetime64("2026-01-02"), date(2026, 1, 2)),
        (Paid | Change, {"reference": v.Html("r")}, Paid("r")),
        (v.Ticket, {"change": Change(name="A")}, v.Ticket(change=Change(name="A"))),
    ],
)
def test_a_result_that_stands_for_what_its_annotation_names_comes_back_as_that(annotation, value, kept):
    assert state(round_trip(annotation, value)) == state(kept)


def test_a_number_that_equals_the_decimal_it_stands_for_is_shown_as_it_was_given():
    data, _, kept = Codec(Decimal).record(0)
    assert (bytes(data), kept) == (b"0", Decimal(0))


class Client:
    pass


class Connected(pydantic.BaseModel, arbitrary_types_allowed=True):
    client: Client


class Lazy(pydantic.BaseModel):
    numbers: Iterable[int]


class Batch(list):
    pass


@attrs.define
class Point:
    x: int


def local_record():
    return dataclasses.make_dataclass("Local", ["x"])(1)


@pytest.mark.parametrize(
    ("annotation", "value", "named"),
    [
        (Paid, changed(Paid("r"), client=Client()), "in Paid.client, Client objects .* jalon.register_type"),
        (Paid, Refunded("r"), "Expected `Paid`, got `Refunded`"),
        (list[Paid], [Paid(7)], r"Expected `str`, got `int` - at `\$\[0\].reference`"),
        (Paid | Refunded, Change(), "the Change at `\\$` fits no member"),
        (v.Page[int], v.Page(items=["x"]), "valid integer"),
        (Annotated[list[str | Path], msgspec.Meta(max_length=1)], ["a", "b"], "length"),
        (datetime, pandas.Timestamp("2026-01-02 03:04:05.000000006"), "a datetime can't hold Timestamp"),
        (float, numpy.float32("nan"), "NaN"),
        (pydantic.AwareDatetime, datetime(2026, 1, 2), "should have timezone info"),
        (list[int], changed(Batch([1]), cursor="next"), "the attributes of the Batch"),
        (Any, local_record(), "doesn't name the class Local"),
        (Point, {"x": 1, "y": 2}, "`\\$.y` is not a field"),
    ],
)
def test_what_would_be_lost_is_refused_by_name(annotation, value, named):
    with pytest.raises(Unstorable, match=named):
        Codec(annotation).record(value)


def test_an_argument_that_can_be_read_only_once_is_refused():
    with pytest.raises(Unstorable, match="Make it a list"):
        Codec(Lazy).copy(Lazy(numbers=[1]))


@pytest.mark.parametrize(
    "annotation",
    [
        Client,
        list[Client | None],
        Iterator[int],
        Callable[[], int],
        type[Change],
        Connected,
        Lazy,
        v.Ledger[Client],
        dict[tuple[int, int], int],
    ],
)
def test_an_annotation_that_can_never_be_stored_is_known_ahead(annotation):
    with pytest.raises(Unstorable, match=r"register_type|Make it a list|Use text"):
        Codec(annotation).check_storable()


RECORDS = {
    "dataclass": lambda kind, default: dataclasses.make_dataclass("Job", [("it", kind, default)]),
    "struct": lambda kind, default: msgspec.defstruct("Job", [("it", kind, default)]),
    "attrs": lambda kind, default: attrs.define(type("Job", (), {"__annotations__": {"it": kind}, "it": default})),
    "model": lambda kind, default: pydantic.create_model(
        "Job", it=(kind, default), __config__={"arbitrary_types_allowed": True}
    ),
}


@pytest.mark.parametrize(
    "record",
    [
        *(make(*field) for make in RECORDS.values() for field in ((type[Exception], KeyError), (Callable, len))),
        RECORDS["dataclass"](Client, dataclasses.field(default_factory=Client)),
        RECORDS["model"](Client, pydantic.Field(default_factory=Client)),
        RECORDS["model"](type, int),
    ],
)
def test_a_field_that_can_never_be_stored_is_known_ahead_though_it_has_a_default(record):
    with pytest.raises(Unstorable):
        Codec(record).record(record())
    with pytest.raises(Unstorable, match=r"register_type|Give a name"):
        Codec(record).check_storable()


@pytest.mark.parametrize(
    "record",
    [
        *(make(Client | None, None) for make in RECORDS.values()),
        *(RECORDS[name](Client, None) for name in ("dataclass", "struct", "model")),
        RECORDS["dataclass"](list[Client], dataclasses.field(default_factory=list)),
        RECORDS["dataclass"](Client, dataclasses.field(init=False, repr=False, compare=False)),
        RECORDS["model"](list[Client], []),
        RECORDS["model"](type[Exception], pydantic.Field(KeyError, exclude=True)),
        msgspec.defstruct("Job", [("it", type[Exception], KeyError)], omit_defaults=True),
    ],
)
def test_a_field_that_is_empty_or_left_out_by_default_is_not_refused_ahead(record):
    Codec(record).check_storable()
    assert round_trip(record, record()) == record()


@pytest.mark.parametrize(
    ("annotation", "one", "other"),
    [
        (Change, Change(), Change(email=None)),
        (Any, [v.Ticket(change=Change())], [v.Ticket(change=Change(email=None))]),
        (Paid | Refunded, Paid("r"), Refunded("r")),
        (Any, Paid("r"), Refunded("r")),
        (str | Path, "a", Path("a")),
        (v.Guarded, v.Guarded(id=1, password="a"), v.Guarded(id=1, password="b")),
        (v.Checked, v.Checked(key="a"), v.Checked(key="b")),
        (v.Guarded, v.Guarded(id=1, password="a"), changed(v.Guarded(id=1, password="a"), _seen=["x"])),
        (Paid, changed(Paid("r"), note=1), changed(Paid("r"), note=2)),
    ],
)
def test_arguments_with_the_same_json_are_told_apart(annotation, one, other):
    assert identity(annotation, one) != identity(annotation, other)


def test_a_private_id_or_lock_that_each_object_gets_and_the_order_of_keys_tell_no_arguments_apart():
    assert len({identity(v.Guarded, v.Guarded(id=1, password="p")) for _ in range(2)}) == 1
    assert identity(Any, {1: Change(), 2: Path("a")}) == identity(Any, {2: Path("a"), 1: Change()})


def test_a_new_field_with_a_default_changes_neither_a_call_nor_what_is_read():
    before = pydantic.create_model("Item", id=(int, Change.model_fields["name"].default))
    after = pydantic.create_model("Item", id=(int, None), weight=(float, 0), tags=(set[str], set()))
    for annotation in (lambda kind: kind, lambda kind: Any):
        assert identity(annotation(before), before(id=1)) == identity(annotation(after), after(id=1))
    assert state(round_trip(before, before(), read_as=after)) == state(after())


def test_the_same_member_comes_back_when_a_union_is_reordered_and_none_when_it_is_removed():
    assert type(round_trip(Paid | Refunded, Paid("r"), read_as=Refunded | Paid)) is Paid
    with pytest.raises(Unstorable, match="Paid"):
        round_trip(Paid | Refunded, Paid("r"), read_as=Refunded | None)


def test_an_attribute_that_the_constructor_takes_from_the_clock_is_kept_though_it_was_right_at_the_time():
    today = ["monday"]

    @dataclasses.dataclass
    class Report:
        rows: list[list[int]]

        def __post_init__(self):
            self.day, self.first = today[0], self.rows[0]

    data, notes, live = Codec(Report).record(Report([[1]]))
    passed_on = identity(Report, live)
    today[0] = "tuesday"
    report = Codec(Report).load(data, notes)
    assert report.day == "monday" and report.first is report.rows[0]
    assert identity(Report, report) == passed_on


@pytest.mark.parametrize("module", ["this", "support.values", "subprocess"])
@pytest.mark.parametrize("name", ["Popen", "Paid"])
def test_a_class_that_only_the_journal_names_is_neither_imported_nor_made(name, module):
    notes = json.dumps({"is": name, "in": module, "json": {"reference": "r"}, "of": "true"}).encode()
    with pytest.raises(Unstorable, match=f"doesn't name the class {name}"):
        Codec(Any, {"subprocess": subprocess}).load(b"null", notes)
    assert "this" not in sys.modules


@pytest.mark.parametrize(
    ("annotation", "typed", "value"),
    [
        (Change | Paid, {"reference": "r"}, Paid("r")),
        (Path | str, "a", "a"),
        (Path | int, "3", Path("3")),
        (v.Ledger[date | Literal[0]], {"last": {"reference": "r"}, "entries": ["0"]}, v.Ledger(Paid("r"), [0])),
        (v.Aliased, {"in": 1, "deep": [2], "a": 3}, v.Aliased.model_validate({"in": 1, "deep": [2], "a": 3})),
        (list[v.Checked], [{"key": "k"}], [v.Checked(key="k")]),
    ],
)
def test_json_from_outside_fits_the_schema_and_is_read_as_the_member_that_takes_all_of_it(annotation, typed, value):
    codec = Codec(annotation)
    assert state(codec.parse(json.dumps(typed).encode())) == state(value)
    if not isinstance(value, v.Ledger):
        jsonschema.validate(typed, json.loads(bytes(codec.schema)))


@pytest.mark.parametrize(
    ("annotation", "typed", "named"),
    [
        (v.Aliased, {"in": 1, "either": 2}, "either"),
        (v.Ticket | Paid, {"change": {"nmae": "A"}}, "change.nmae"),
        (v.Checked, {"count": 0}, "greater than 0"),
    ],
)
def test_typed_json_that_would_be_passed_over_or_is_invalid_is_refused(annotation, typed, named):
    with pytest.raises(Unstorable, match=named):
        Codec(annotation).parse(json.dumps(typed).encode())


def test_a_sorted_set_stays_sorted_through_what_a_set_can_do():
    letters = round_trip(set[str], set("qwertyuiop"))
    for made in (letters, letters - {"q"}, set("asdfgh") | letters, letters.copy(), letters.union("zxcv")):
        assert list(made) == sorted(made)
    assert (repr(letters & set("we")), letters.pop()) == ("{'e', 'w'}", "e")


def test_a_data_frame_is_kept_by_the_functions_registered_for_it(monkeypatch):
    monkeypatch.setitem(registry.REGISTERED, pandas.DataFrame, None)
    jalon.register_type(pandas.DataFrame, encode=lambda frame: frame.to_dict("list"), decode=pandas.DataFrame)
    frame = pandas.DataFrame({"x": [1.5, None], 2: ["a", "b"], "at": pandas.to_datetime(["2026-01-02", None])})
    for annotation in (pandas.DataFrame, Any, pandas.DataFrame | Paid):
        data, notes, _ = (codec := Codec(annotation)).record(frame)
        assert codec.load(data, notes).equals(frame) and codec.copy(frame).value.equals(frame)
    with pytest.raises(jalon.JalonError, match="Paid can't be registered"):
        jalon.register_type(Paid, encode=str, decode=Paid)


def test_importing_jalon_imports_neither_pydantic_nor_numpy():
    check = "import sys, jalon; sys.exit('pydantic' in sys.modules or 'numpy' in sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)


@pytest.mark.parametrize("annotation", [v.Guarded, list[v.Guarded] | v.Guarded, v.Guarded | Paid])
def test_a_model_that_is_refused_is_not_quoted_since_it_may_hold_a_secret(annotation):
    with pytest.raises(Unstorable, match=r"Guarded\.id: Field required") as refusal:
        Codec(annotation).parse(b'{"token": "hunter2"}')
    assert "hunter2" not in str(refusal.value)


@dataclasses.dataclass
class Folder:
    children: list["Folder"]

    def __post_init__(self):
        for child in self.children:
            child.parent = self


def store_tree(count):
    Codec(Folder).record(Folder([Folder([]) for _ in range(count)]))


def empty_set(count):
    left = round_trip(set[tuple[str]], {(str(number),) for number in range(count)})
    while left:
        left.pop()


@pytest.mark.parametrize("work", [store_tree, empty_set])
def test_the_cost_of_a_value_grows_only_with_its_size(work):
    def calls(count):
        (profile := cProfile.Profile()).runcall(work, count)
        return pstats.Stats(profile).total_calls

    assert calls(160) < 12 * calls(20)


def test_an_object_that_an_argument_holds_twice_is_one_object_in_its_copy():
    first, second = Codec(Any).copy([[when := datetime(2026, 1, 2)], [when]]).value
    assert first[0] is second[0]


def test_a_set_of_secrets_has_one_order():
    secrets = {(1, pydantic.SecretStr(letter)) for letter in "qwertyuiop"}
    stored = round_trip(set[tuple[int, pydantic.SecretStr]], secrets)
    assert [secret.get_secret_value() for _, secret in stored] == sorted("qwertyuiop")


class Visit(TypedDict):
    at: NotRequired[pydantic.AwareDatetime]
    outcome: NotRequired[Paid | Refunded]
    count: NotRequired[int]


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (pydantic.AwareDatetime, datetime(2026, 1, 2, tzinfo=ZoneInfo("Europe/Paris"))),
        (list[pydantic.PastDate | None], [date(2000, 1, 2), None]),
        (Visit, {"outcome": Refunded("r"), "count": 1}),
        (Visit, {"at": datetime(2026, 1, 2, tzinfo=ZoneInfo("Europe/Paris"))}),
    ],
)
def test_pydantics_checked_types_and_optional_keys_work_outside_models(annotation, value):
    (codec := Codec(annotation)).check_storable()
    assert state(round_trip(annotation, value)) == state(codec.copy(value).value) == state(value)
    jsonschema.validate(json.loads(bytes(codec.record(value)[0])), json.loads(bytes(codec.schema)))


class Moved(Change):
    pass


def test_a_class_that_a_function_defined_is_found_once_it_is_at_the_top_level():
    data, notes, _ = Codec(Change).record(Moved())
    notes = bytes(notes).replace(b'"Moved"', b'"make.<locals>.Moved"')
    assert b"<locals>" in notes and type(Codec(Change).load(data, notes)) is Moved
