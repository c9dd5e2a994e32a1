"""The types that a program has taught Jalon to store."""

import dataclasses
import enum
import sys
from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any, Final, NamedTuple, TypeVar
from uuid import UUID

import msgspec

from jalon.journal.errors import Unstorable

T = TypeVar("T")

# msgspec writes these without asking, so an `encode` for one would never be called.
_BUILT_IN: Final = (object, type(None), bool, int, float, str, bytes, date, datetime, time, timedelta, Decimal)
_BUILT_IN_WITH_SUBCLASSES: Final = (dict, list, tuple, set, frozenset, UUID, enum.Enum, msgspec.Struct)


class Conversion(NamedTuple):
    """Converts between the values of one class and simpler values."""

    encode: Callable[[Any], Any]
    decode: Callable[[Any], Any]


REGISTERED: Final[dict[type, Conversion]] = {}


def register_type(cls: type[T], *, encode: Callable[[T], Any], decode: Callable[[Any], T]) -> None:
    """Let steps and workflows take and return instances of `cls`, such as a DataFrame.

    Call this at the top level of a module that the workflow's file imports, so that a resume calls it too. Raises a
    `JalonError` for a class that Jalon has its own way to store, such as a dataclass.

    Args:
        encode: Converts an instance to a value that Jalon can store. It must return the same value each time.
        decode: Converts that value back to an instance.
    """
    if not isinstance(cls, type) or not callable(encode) or not callable(decode):
        raise Unstorable("register_type takes a class and two functions, as in register_type(C, encode=f, decode=g).")
    name = cls.__qualname__
    is_record = dataclasses.is_dataclass(cls) or hasattr(cls, "__attrs_attrs__")
    if is_record or cls in _BUILT_IN or issubclass(cls, _BUILT_IN_WITH_SUBCLASSES):
        raise Unstorable(
            f"{name} can't be registered, since Jalon has its own way to store it. "
            "If something inside it can't be stored, register the type of that."
        )
    REGISTERED[cls] = Conversion(_guarded(encode, f"the encode of {name}"), _guarded(decode, f"the decode of {name}"))
    if pandas := sys.modules.get("pandas"):
        # NaT marks a missing date in a frame. It claims to be a datetime, but no datetime can hold it.
        REGISTERED.setdefault(type(pandas.NaT), Conversion(lambda _: None, lambda _: pandas.NaT))


def _guarded(function: Callable[[Any], Any], what: str) -> Callable[[Any], Any]:
    def call(value: Any) -> Any:
        try:
            return function(value)
        except Exception as error:
            raise Unstorable(f"{what} raised {error!r}") from None

    return call


def registered(kind: type) -> type | None:
    """Return `kind` or its nearest base class that is registered, if there is one."""
    return next((base for base in kind.__mro__ if base in REGISTERED), None) if REGISTERED else None
