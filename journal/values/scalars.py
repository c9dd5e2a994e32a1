"""Subclasses of numbers, text and dates, and numpy's scalars, as the built-in values that they stand for."""

import sys
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any, Final

from jalon.journal.errors import Unstorable

_TIME: Final = ("hour", "minute", "second", "microsecond", "tzinfo")
# The arguments of each constructor. A datetime is a date too, so it comes first.
_PARTS: Final[dict[type, tuple[str, ...]]] = {
    datetime: ("year", "month", "day", *_TIME),
    date: ("year", "month", "day"),
    time: _TIME,
    timedelta: ("days", "seconds", "microseconds"),
}
# `str(value)` and the like are avoided, since a subclass may have redefined them.
_EXTRACT: Final[dict[type, Any]] = {
    bool: bool,
    int: int.__int__,
    float: float.__float__,
    str: str.__str__,
    bytes: bytes.__bytes__,
    Decimal: Decimal,
}
_NUMPY_BASES: Final = {
    "bool_": bool,
    "timedelta64": timedelta,
    "integer": int,
    "floating": float,
    "datetime64": datetime,
}


def base_of(kind: type) -> type | None:
    """The built-in scalar type that `kind` is or stands for."""
    if (numpy := sys.modules.get("numpy")) and issubclass(kind, numpy.generic):
        for name, base in _NUMPY_BASES.items():
            if issubclass(kind, getattr(numpy, name)):
                return base
    return next((base for base in (*_EXTRACT, *_PARTS) if issubclass(kind, base)), None)


def to_base(value: Any, base: type) -> Any:
    try:
        if not isinstance(value, base):
            simple = value.item()
            # A datetime64 that counts in days gives a date.
            base = date if type(simple) is date else base
        else:
            simple = _EXTRACT[base](value) if base in _EXTRACT else _construct(base, base, value)
    except (TypeError, ValueError):
        simple = None
    # The conversion may have lost something, such as the nanoseconds of a pandas Timestamp.
    if type(simple) is not base or (base in _PARTS and value != simple):
        raise Unstorable(
            f"a {base.__name__} can't hold {value!r}. "
            f"Convert it to one, or register {type(value).__qualname__} with jalon.register_type"
        )
    return simple


def from_base(kind: type, simple: Any) -> Any:
    try:
        # Bypass the subclass's constructor, which has already done its work and may take other arguments.
        return _construct(lambda *parts, **fold: type(simple).__new__(kind, *parts, **fold), type(simple), simple)
    except TypeError:
        return kind(simple)


def _construct(make: Any, base: type, value: Any) -> Any:
    parts = [getattr(value, part) for part in _PARTS[base]] if base in _PARTS else [value]
    return make(*parts, fold=value.fold) if base in (datetime, time) else make(*parts)
