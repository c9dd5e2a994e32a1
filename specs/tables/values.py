"""From an annotation to the function that turns a cell into its one canonical JSON value."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from decimal import Decimal
from functools import lru_cache
from pathlib import PurePath
from typing import Any, Final
from uuid import UUID

import msgspec
from msgspec import inspect as kinds

from jalon.specs.tables.dates import read_date, read_datetime, read_duration, read_time
from jalon.specs.tables.habits import Habits
from jalon.specs.tables.names import fold, trim
from jalon.specs.tables.numbers import list_readings, read_number, spell_decimal, split_money, to_whole
from jalon.specs.tables.objects import decode_json
from jalon.specs.tables.rows import AmbiguousValue, BadValue
from jalon.specs.tables.texts import to_text

Parser = Callable[[Any], Any]

_NUMBERS: Final = (kinds.IntType, kinds.FloatType, kinds.DecimalType)
_RECORDS: Final = (kinds.StructType, kinds.DataclassType, kinds.TypedDictType)
_TEXTS: Final = (kinds.StrType, kinds.BytesType, kinds.ByteArrayType)
# In a union the narrowest type is tried first. Text comes last, since it takes anything.
_TRIED_FIRST: Final = (kinds.LiteralType, kinds.EnumType, *_NUMBERS, kinds.BoolType)
_CODE: Final = re.compile(r"0\d|\+")
# Spreadsheets write TRUE and FALSE in the language of their menus.
_TRUE: Final = ("true", "t", "yes", "y", "on", "1", "1.0", "vrai", "wahr", "verdadero", "verdadeiro", "vero", "waar")
_FALSE: Final = ("false", "f", "no", "n", "off", "0", "0.0", "faux", "falsch", "falso", "onwaar")
_BOOLEANS: Final = dict.fromkeys(_TRUE, True) | dict.fromkeys(_FALSE, False)


def list_members(kind: kinds.Type) -> list[kinds.Type]:
    """The alternatives of a union, or else the type itself."""
    if isinstance(kind, kinds.Metadata):
        return list_members(kind.type)
    if isinstance(kind, kinds.UnionType):
        return [member for part in kind.types for member in list_members(part)]
    return [kind]


def is_untyped(kind: kinds.Type) -> bool:
    return isinstance(kind, kinds.AnyType | kinds.RawType) or (
        isinstance(kind, kinds.CustomType) and kind.cls is object
    )


def _rank(kind: kinds.Type) -> int:
    if type(kind) in _TRIED_FIRST:
        return _TRIED_FIRST.index(type(kind))
    return len(_TRIED_FIRST) + isinstance(kind, _TEXTS)


class Parsers:
    """The parsers of one column. Each takes a value that isn't empty, with text already trimmed."""

    def __init__(self, habits: Habits) -> None:
        self._habits = habits
        self._nested: dict[int, Parser] = {}

    def make(self, kind: kinds.Type) -> Parser:
        members = sorted((one for one in list_members(kind) if not isinstance(one, kinds.NoneType)), key=_rank)
        has_fractions = any(isinstance(member, kinds.FloatType | kinds.DecimalType) for member in members)
        # Where text will do, an amount keeps its currency.
        money = not any(isinstance(member, _TEXTS) or is_untyped(member) for member in members)
        parsers = [self._make_member(member, has_fractions, money) for member in members] or [to_text]
        if len(parsers) == 1:
            return parsers[0]
        takes_text = isinstance(members[-1], kinds.StrType)

        def parse_union(value: Any) -> Any:
            if takes_text and isinstance(value, str) and _CODE.match(value):
                return to_text(value)  # As a number, 007 or +3312 would lose its first character.
            for parser in parsers[:-1]:
                try:
                    return parser(value)
                except AmbiguousValue:
                    raise
                except BadValue:
                    continue
            return parsers[-1](value)

        return parse_union

    def read_number(self, value: object, money: bool = True, *, is_whole: bool = False) -> Decimal:
        # Where a whole number is wanted, 1.000 is as likely to be a thousand as to be one.
        find_mark = self._habits.find_whole_mark if is_whole else self._habits.find_mark
        try:
            return read_number(value, find_mark)
        except BadValue:
            if not (money and isinstance(value, str) and (found := split_money(value))[1]):
                raise
        if len(currencies := self._habits.currencies) > 1:
            raise BadValue(f"is in a column that mixes {' and '.join(sorted(currencies))}. Give currencies a column.")
        return read_number(found[0], lambda _: find_mark(value))

    def _read_whole(self, value: object, money: bool) -> int:
        if isinstance(value, str) and value.isdecimal() and len(value) < 100:
            return int(value)
        return to_whole(self.read_number(value, money, is_whole=True), value)

    def _make_member(self, kind: kinds.Type, has_fractions: bool, money: bool) -> Parser:
        find_order, format = self._habits.find_date_order, self._habits.date_format
        match kind:
            case _ if is_untyped(kind):
                return lambda value: to_text(value) if isinstance(value, str) else value
            case kinds.StrType() | kinds.BytesType() | kinds.ByteArrayType():
                return _read_text
            case kinds.IntType() if has_fractions:
                return lambda value: to_whole(self.read_number(value, money), value)
            case kinds.IntType():
                return lambda value: self._read_whole(value, money)
            case kinds.FloatType():
                return lambda value: float(self.read_number(value, money)) or 0.0
            case kinds.DecimalType():
                return lambda value: spell_decimal(self.read_number(value, money))
            case kinds.BoolType():
                return read_bool
            case kinds.DateType():
                # Dates are slow to read, and a column repeats them.
                spell_date = lru_cache(maxsize=4096)(lambda text: read_date(text, find_order, format).isoformat())
                return lambda value: spell_date(to_text(value))
            case kinds.DateTimeType():
                return lambda value: msgspec.to_builtins(read_datetime(to_text(value), find_order, format))
            case kinds.TimeType():
                return lambda value: msgspec.to_builtins(read_time(to_text(value)))
            case kinds.TimeDeltaType():
                return self._read_duration
            case kinds.UUIDType():
                return _read_uuid
            case kinds.LiteralType():
                return make_chooser([value for value in kind.values if value is not None], {})
            case kinds.EnumType():
                by_name = {name: member.value for name, member in kind.cls.__members__.items()}
                return make_chooser([member.value for member in kind.cls], by_name)
            case kinds.CustomType() if issubclass(kind.cls, PurePath):
                return _read_path
        return lambda value: self._settle_parts(_read_structure(value), kind)

    def _read_duration(self, value: object) -> Any:
        return msgspec.to_builtins(read_duration(to_text(value), lambda: float(self.read_number(value, False))))

    def _settle_parts(self, value: list[Any] | dict[str, Any], kind: kinds.Type) -> Any:
        """Gives the parts their canonical form. Decoding and encoding again would add defaults, such as a new id."""
        if isinstance(value, list):
            if isinstance(kind, kinds.CollectionType):
                return [self._settle(item, kind.item_type) for item in value]
            if isinstance(kind, kinds.TupleType) and len(value) == len(kind.item_types):
                return list(map(self._settle, value, kind.item_types))
        elif isinstance(kind, kinds.DictType):
            return {key: self._settle(item, kind.value_type) for key, item in value.items()}
        elif isinstance(kind, _RECORDS) and not getattr(kind, "tag_field", None):
            types = {field.encode_name: field.type for field in kind.fields}
            return {key: self._settle(item, types[key]) if key in types else item for key, item in value.items()}
        return value

    def _settle(self, value: Any, kind: kinds.Type) -> Any:
        # JSON has said what is text, so text is left alone. What doesn't fit is left for the decoder to name.
        if value is None or any(is_untyped(one) or isinstance(one, _TEXTS) for one in list_members(kind)):
            return value
        if id(kind) not in self._nested:
            self._nested[id(kind)] = self.make(kind)
        with suppress(BadValue):
            return self._nested[id(kind)](value)
        return value


def _read_text(value: object) -> str:
    if isinstance(value, list | dict):
        raise BadValue("is not text. Write it as one JSON string.")
    return to_text(value)


def _read_path(value: object) -> str:
    # A file's name in another Unicode form is another name.
    return trim(value) if isinstance(value, str) else _read_text(value)


def _read_uuid(value: object) -> str:
    try:
        return str(UUID(to_text(value)))
    except ValueError:
        raise BadValue("is not a UUID. Write its 32 hexadecimal digits.") from None


def _read_structure(value: object) -> list[Any] | dict[str, Any]:
    if isinstance(value, str):
        with suppress(msgspec.DecodeError, RecursionError):
            value = decode_json(value)
    if not isinstance(value, list | dict):
        raise BadValue('is not a JSON list or object. Write it like ["a", "b"] or {"a": 1}.')
    return value


def read_bool(value: object) -> bool:
    try:
        return _BOOLEANS[to_text(value).casefold()]
    except KeyError:
        raise BadValue("is neither true nor false. Write true, false, yes, no, 1 or 0.") from None


def make_chooser(choices: list[Any], by_name: Mapping[str, Any]) -> Callable[[object], Any]:
    """A value wins over a member's name, and an exact spelling over a loose one that fits a single choice."""
    exact = {**by_name, **{to_text(choice): choice for choice in choices}}
    loose: dict[str, set[Any]] = {}
    for spelling, choice in exact.items():
        if isinstance(choice, str | bool) or spelling in by_name:
            loose.setdefault(_loosen(spelling), set()).add(choice)
    numbers = [choice for choice in choices if type(choice) in (int, float)]

    def choose(value: object) -> Any:
        text = to_text(value)
        if text in exact:
            return exact[text]
        found = loose.get(_loosen(text), set())
        if not found and len(readings := set(list_readings(text).values())) == 1:
            found = {number for number in numbers if number in readings}
        if len(found) != 1:
            raise BadValue(f"is not one of the choices. Write one of: {', '.join(map(to_text, choices))}.")
        return next(iter(found))

    return choose


def _loosen(text: str) -> str:
    # A dash is a gap in `in-progress`, but a sign in `A-` and `-1`.
    return "-" * text.startswith("-") + fold(text) + "-" * text.endswith("-")
