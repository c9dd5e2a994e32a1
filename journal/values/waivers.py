"""Reading a model that was valid when it was recorded, though its validators would now reject it.

A file that it names may be gone by now, or a date that had to be in the future may have passed.
"""

import functools
import sys
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, Final, TypeVar

T = TypeVar("T")

# Whether the arguments that are being checked have passed that check before.
WAS_ACCEPTED: Final = ContextVar("was_accepted", default=False)
IS_WAIVED: Final = ContextVar("is_waived", default=False)
_AROUND_A_SCHEMA: Final = ("function-before", "function-after", "function-wrap")


def under(flag: ContextVar[bool], function: Callable[..., T], *args: Any) -> T:
    token = flag.set(True)
    try:
        return function(*args)
    finally:
        flag.reset(token)


def can_waive() -> bool:
    return "pydantic" in sys.modules and not IS_WAIVED.get()


def waiving(function: Callable[..., T], *args: Any) -> T:
    """Call `function`, and if it fails, again with validators waived. They run first, since a union may need them."""
    try:
        return function(*args)
    except Exception:
        if can_waive():
            with suppress(Exception):
                return under(IS_WAIVED, function, *args)
        raise


@functools.cache
def lenient_validator(kind: Any) -> Any:
    """Build a validator that checks and converts types as usual, but that no validator function or clock can fail."""
    schema = sys.modules["pydantic"].TypeAdapter(kind).core_schema
    return sys.modules["pydantic_core"].SchemaValidator(_lenient(schema), _use_prebuilt=False)


def _lenient(schema: Any) -> Any:
    if type(schema) in (list, tuple):
        return type(schema)(map(_lenient, schema))
    if type(schema) is not dict:
        return schema
    made = {key: _lenient(part) for key, part in schema.items()}
    if (kind := schema.get("type")) in ("date", "datetime"):
        made.pop("now_op", None)
    if kind in _AROUND_A_SCHEMA:
        made["function"]["function"] = _never_rejecting(schema["function"]["function"], kind == "function-wrap")
    return made


def _never_rejecting(validator: Callable[..., Any], wraps: bool) -> Callable[..., Any]:
    def validate(value: Any, *rest: Any) -> Any:
        try:
            return validator(value, *rest)
        except (ValueError, AssertionError, OSError):
            return rest[0](value) if wraps else value

    return validate
