"""How a value that is neither JSON nor a record is taken apart into simpler ones, and put together again."""

import base64
import re
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from pathlib import PosixPath, PurePath, PurePosixPath, PureWindowsPath
from typing import Any, Final
from uuid import UUID
from zoneinfo import ZoneInfo

import msgspec

from jalon.journal.errors import Unstorable
from jalon.journal.values import scalars
from jalon.journal.values.canonical import is_for_pydantic
from jalon.journal.values.objects import is_alike
from jalon.journal.values.registry import REGISTERED, Conversion, registered
from jalon.journal.values.sets import UNSORTED, in_order, make_set

_FACTORIES: Final = {str(kind): kind for kind in (None, list, dict, set, int, float, str)}


def _moment(kind: Any) -> Conversion:
    """Convert a datetime or a time. Any time zone other than a ZoneInfo is stored as its offset."""

    def encode(value: Any) -> list[Any]:
        return [value.isoformat(), value.tzinfo.key if isinstance(value.tzinfo, ZoneInfo) else None, value.fold]

    def decode(parts: list[Any]) -> Any:
        text, zone, fold = parts
        moment = kind.fromisoformat(text)
        return moment.replace(tzinfo=ZoneInfo(zone) if zone else moment.tzinfo, fold=fold)

    return Conversion(encode, decode)


def _binary(kind: Callable[[bytes], Any]) -> Conversion:
    return Conversion(lambda value: base64.b64encode(value).decode(), lambda text: kind(base64.b64decode(text)))


def _pairs(mapping: dict[Any, Any]) -> list[list[Any]]:
    return [[key, item] for key, item in mapping.items()]


def _to_defaultdict(parts: list[Any]) -> Any:
    if parts[0] not in _FACTORIES:
        raise Unstorable("a defaultdict's own function can't be stored. Use a dict")
    return defaultdict(_FACTORIES[parts[0]], parts[1])


# The names of these classes, and the forms that they take, are part of the journal's format.
BUILT_IN: Final[dict[type, Conversion]] = {
    dict: Conversion(_pairs, dict),
    tuple: Conversion(list, tuple),
    set: Conversion(in_order, lambda items: make_set(set, items)),
    frozenset: Conversion(in_order, lambda items: make_set(frozenset, items)),
    OrderedDict: Conversion(_pairs, OrderedDict),
    Counter: Conversion(dict, Counter),
    defaultdict: Conversion(lambda it: [str(it.default_factory).partition(" at 0x")[0], dict(it)], _to_defaultdict),
    deque: Conversion(lambda it: [list(it), it.maxlen], lambda parts: deque(*parts)),
    float: Conversion(repr, float),
    complex: Conversion(repr, complex),
    Decimal: Conversion(str, Decimal),
    UUID: Conversion(str, UUID),
    bytes: _binary(bytes),
    bytearray: _binary(bytearray),
    datetime: _moment(datetime),
    time: _moment(time),
    date: Conversion(date.isoformat, date.fromisoformat),
    timedelta: Conversion(lambda it: [it.days, it.seconds, it.microseconds], lambda parts: timedelta(*parts)),
    re.Pattern: Conversion(lambda it: [it.pattern, it.flags], lambda parts: re.compile(*parts)),
    **{kind: Conversion(str, kind) for kind in (PosixPath, PurePosixPath, PureWindowsPath)},
    msgspec.UnsetType: Conversion(lambda _: None, lambda _: msgspec.UNSET),
}


def stored_class(kind: type) -> type:
    """The class as which a value of `kind` is stored."""
    if (model := getattr(kind, "__pydantic_generic_metadata__", None)) and not registered(kind):
        # The class `Page[Item]` is created on first use, so a resumed process may not have it yet.
        return model["origin"] or kind
    return UNSORTED.get(kind) or registered(kind) or kind


def conversion_of(kind: Any) -> Conversion | None:
    if known := REGISTERED.get(kind) or BUILT_IN.get(kind):
        return known
    if issubclass(kind, Enum):
        return Conversion(lambda member: member.value, kind)
    if issubclass(kind, PurePath):
        return Conversion(str, kind)
    if issubclass(kind, tuple) and hasattr(kind, "_fields"):
        return Conversion(lambda row: row._asdict(), lambda fields: kind(**fields))
    if base := scalars.base_of(kind):
        return _of_scalar_subclass(kind, base)
    if not is_for_pydantic(kind):
        return None
    if hasattr(kind, "get_secret_value"):
        return Conversion(kind.get_secret_value, kind)
    return _through_pydantic(kind)


def _of_scalar_subclass(kind: type, base: type) -> Conversion:
    def decode(parts: list[Any]) -> Any:
        value = scalars.from_base(kind, parts[0])
        for name, item in parts[1].items():
            if hasattr(value, "__dict__") and not hasattr(kind, name):
                vars(value)[name] = item
            else:
                object.__setattr__(value, name, item)
        return value

    return Conversion(lambda value: [scalars.to_base(value, base), state_of(value)], decode)


def state_of(value: Any) -> dict[str, Any]:
    """The attributes that an instance of a subclass of a built-in type has been given."""
    slots = (name for base in type(value).__mro__ for name in vars(base).get("__slots__", ()) if name[:2] != "__")
    own = (
        {}
        if type(value) in (UUID, *UNSORTED)
        else {name: getattr(value, name) for name in slots if hasattr(value, name)}
    )
    return {**getattr(value, "__dict__", {}), **own}


def _through_pydantic(kind: type) -> Conversion:
    def decode(data: Any) -> Any:
        return sys.modules["pydantic"].TypeAdapter(kind).validate_json(msgspec.json.encode(data))

    def encode(value: Any) -> Any:
        try:
            data = sys.modules["pydantic"].TypeAdapter(kind).dump_python(value, mode="json")
            if is_alike(value, decode(data)):
                return data
        except Exception:
            pass
        raise Unstorable(
            f"the {kind.__qualname__} would come back with another value. Register it with jalon.register_type"
        )

    return Conversion(encode, decode)
