"""Checking a value against a stored JSON Schema, in a process that lacks the code which it came from."""

import functools
from collections.abc import Iterator
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import TYPE_CHECKING, Any, Final
from uuid import UUID

import msgspec

from jalon.statemachine.core.text import storable_text

if TYPE_CHECKING:
    from jsonschema import FormatChecker, ValidationError

# For each format: the class that it is read as, and what a person should give.
_FORMATS: Final[dict[str, tuple[type, str]]] = {
    "date": (date, "a date, as in 2030-06-01"),
    "date-time": (datetime, "a date and time, as in 2030-06-01T09:30:00Z"),
    "date-time-local": (datetime, "a date and time, as in 2030-06-01T09:30:00"),
    "time": (time, "a time, as in 09:30:00"),
    "duration": (timedelta, "a duration, as in PT1H30M"),
    "decimal": (Decimal, "a number, as in 12.50"),
    "uuid": (UUID, "a UUID"),
}


def _can_read(kind: type, is_for_pydantic: bool, value: object) -> bool:
    """The workflow's own reader has the last word, so only what that would refuse is refused."""
    try:
        msgspec.convert(value, kind, strict=False)
    except msgspec.ValidationError:
        if not isinstance(value, str):
            return True
        return is_for_pydantic and _pydantic_can_read(kind, value)
    return True


def _pydantic_can_read(kind: type, text: str) -> bool:
    try:
        from pydantic import TypeAdapter
    except ImportError:
        return True
    TypeAdapter(kind).validate_python(text)
    return True


@functools.cache
def _readers(is_for_pydantic: bool) -> "FormatChecker":
    import jsonschema

    checker = jsonschema.FormatChecker(())
    for name, (kind, _) in _FORMATS.items():
        checker.checks(name, raises=ValueError)(functools.partial(_can_read, kind, is_for_pydantic))
    return checker


def _errors(value: object, schema: Any, *, is_own: bool) -> "Iterator[ValidationError]":
    import jsonschema
    import referencing

    checker = _readers("urn:jalon:" in str(schema)) if is_own else jsonschema.FormatChecker()
    # An empty registry: a reference in a stored schema must never be fetched.
    validator = jsonschema.Draft202012Validator(schema, registry=referencing.Registry(), format_checker=checker)
    return validator.iter_errors(value)


def _describe(error: "ValidationError") -> str:
    known = _FORMATS.get(str(error.validator_value)) if error.validator == "format" else None
    return storable_text(f"{error.instance!r} is not {known[1]}" if known else error.message, 300)


def schema_problem(value: object, schema: Any, *, is_own: bool = True) -> str | None:
    """Unless the schema `is_own`, made from an annotation, its formats are as the standard has them."""
    if not schema:
        return None
    from jsonschema.exceptions import best_match

    error = best_match(_errors(value, schema, is_own=is_own))
    return error and _describe(error) + (f" (at {error.json_path})" if error.absolute_path else "")


def problems_by_path(value: object, schema: Any) -> dict[tuple[str | int, ...], str]:
    """A problem for each part of the value that has one."""
    from jsonschema.exceptions import best_match

    errors = (best_match([error]) for error in _errors(value, schema, is_own=True))
    return {tuple(error.absolute_path): _describe(error) for error in errors}
