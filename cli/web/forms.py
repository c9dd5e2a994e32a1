"""A form made from a request's JSON Schema, and the value that its filled-in fields give."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from datetime import timedelta
from typing import Any, Final, NamedTuple

import msgspec
from msgspec import Raw

from jalon.common.durations import read_seconds
from jalon.journal.errors import Unstorable
from jalon.journal.values.codec import JSON
from jalon.statemachine.core.engine.schemas import problems_by_path, schema_problem
from jalon.statemachine.core.errors import Refused

_DEEPEST: Final = 3
_INPUTS: Final = ("date", "date-time", "date-time-local", "time", "password", "decimal", "duration")
_NUMBERS: Final = {
    "integer": (re.compile(r"-?(0|[1-9][0-9]*)"), "Give a whole number in digits alone, such as 1200."),
    "number": (re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?"), "Give a number, such as 1200 or 12.5."),
}
_HINTS: Final = {
    "json": 'As JSON, such as "text", 12, [1, 2] or null',
    "lines": "One on each line",
    "duration": "As in 90m or 2 days",
    "date-time": "In your time zone",
}
_MINUTES_ONLY: Final = re.compile(r"(^|T)\d\d:\d\d(?![:\d])")
_EMPTY: Final = object()

Path = tuple[str, ...]


class Unfit(Refused):
    """`fields` has a message for each field that is wrong, by its name."""

    def __init__(self, fields: dict[str, str], message: str) -> None:
        super().__init__(message)
        self.fields = fields


class Field(NamedTuple):
    """`name` is made of numbers, since a key may hold any text. `parts` are a record's fields, or a list's one item."""

    name: str
    path: Path
    kind: str
    is_required: bool
    takes_null: bool
    hint: str = ""
    options: tuple[Any, ...] = ()
    parts: tuple["Field", ...] = ()
    label: str = ""
    # For a decimal: the schema that it must fit as a number, though it is sent as text.
    bounds: Any = None

    @property
    def choices(self) -> list[str]:
        return [("No", "Yes")[it] if isinstance(it, bool) else _in_words(it) for it in self.options]

    def walk(self) -> Iterator["Field"]:
        yield self
        for part in self.parts if self.kind == "record" else ():
            yield from part.walk()


def _in_words(value: object) -> str:
    return value if isinstance(value, str) and value.strip() else json.dumps(value, ensure_ascii=False)


def form_of(schema: Any, kind: str) -> Field:
    """With no type, a question takes any text, and a doubt's result is JSON."""
    if not schema:
        return (
            Field("0", (), "json", True, False, _HINTS["json"])
            if kind == "doubt"
            else Field("0", (), "any", True, False)
        )
    return _field(schema, schema, "0", (), is_required=True)


def _resolve(schema: Any, scope: Any) -> tuple[dict[str, Any], Any, bool]:
    """Follow references and leave null out. Also gives where references now lead, and whether null is allowed."""
    takes_null = False
    # Bounded, since references may form a circle.
    for _ in range(10):
        if not isinstance(schema, dict):
            break
        scope = schema if "$id" in schema else scope
        rest = {key: value for key, value in schema.items() if key not in ("$ref", "$id", "anyOf")}
        options = [option for option in schema.get("anyOf", ()) if option != {"type": "null"}]
        takes_null |= len(options) < len(schema.get("anyOf", ()))
        if "$ref" in schema:
            schema = scope.get("$defs", {}).get(schema["$ref"].rpartition("/")[2], {}) | rest
        elif len(options) == 1:
            schema = rest | options[0]
        elif [option.get("type") for option in options] == ["number", "string"]:
            # That is how pydantic describes a Decimal.
            return rest | {"type": "string", "format": "decimal", "bounds": options[0]}, scope, takes_null
        else:
            return schema, scope, takes_null
    return {}, scope, takes_null


def _field(given: Any, scope: Any, name: str, path: Path, *, is_required: bool) -> Field:
    schema, scope, takes_null = _resolve(given, scope)
    kind, options, parts = "json", tuple[Any, ...](), tuple[Field, ...]()
    match schema:
        case {"enum": [*listed]}:
            kind, options = "choice", tuple(listed)
        case {"const": only}:
            kind, options = "choice", (only,)
        case {"type": "boolean"}:
            kind, options = "choice", (True, False)
        case {"anyOf": [*options_of]} if all(it.get("type") in (*_NUMBERS, "string", "null") for it in options_of):
            kind = "any"
        case {"type": "integer" | "number" as number}:
            kind = number
        case {"type": "string"}:
            kind = schema["format"] if schema.get("format") in _INPUTS else "text"
        case {"type": "object", "properties": {**properties}} if properties and len(path) < _DEEPEST:
            kind, required = "record", schema.get("required", ())
            parts = tuple(
                _field(part, scope, f"{name}.{number}", (*path, str(key)), is_required=key in required)
                for number, (key, part) in enumerate(properties.items())
            )
        case {"type": "array", "items": {**items}} if "prefixItems" not in schema and len(path) < _DEEPEST:
            item = _field(items, scope, name, (*path, ""), is_required=True)
            if item.kind in ("choice", "text", "date", "decimal", *_NUMBERS):
                kind, options, parts = "choices" if item.options else "lines", item.options, (item,)
    default = "" if schema.get("default") is None else f"Left empty, it is {_in_words(schema['default'])}"
    description = schema.get("description", "") if kind != "record" else ""
    hints = (description, _HINTS.get(kind), default)
    hint = ". ".join(str(it).rstrip(".") for it in hints if it)
    # The title of what it refers to is a class's name, so only its own will do.
    label = path and str((isinstance(given, dict) and "$id" not in given and given.get("title")) or path[-1])
    return Field(name, path, kind, is_required, takes_null, hint, options, parts, label or "", schema.get("bounds"))


def read(form: Field, schema: Any, texts: Mapping[str, str]) -> Raw:
    """The value as JSON, with its numbers as they were typed. Raises Unfit, with every field that is wrong."""
    problems: dict[str, str] = {}
    value = _read(form, texts, problems)
    data = Raw(msgspec.json.encode(None if value is _EMPTY else value))
    fields = {field.path: field for field in form.walk()}
    for path, problem in problems_by_path(JSON.load(data), schema or {}).items():
        field = next(fields[at] for end in range(len(path), -1, -1) if (at := tuple(map(str, path[:end]))) in fields)
        # A field that couldn't be read was left out, and its record's complaint of that adds nothing.
        if not any(name.startswith(f"{field.name}.") or name == field.name for name in problems):
            inner = (f"item {it + 1}" if isinstance(it, int) else it for it in path[len(field.path) :])
            problems[field.name] = ": ".join(filter(None, (", ".join(inner), problem)))
    if problems:
        labels = {field.name: ".".join(field.path) for field in fields.values()}
        said = (f"{labels[name]}: {why}" if labels[name] else why for name, why in problems.items())
        raise Unfit(problems, f"Nothing was answered. {' '.join(said)}")
    return data


def _read(field: Field, texts: Mapping[str, str], problems: dict[str, str]) -> object:
    is_empty = not any(texts.get(part.name, "").strip() for part in field.walk())
    if is_empty and not field.is_required:
        return _EMPTY
    if is_empty and field.takes_null:
        return None
    if field.kind == "record":
        values = ((part.path[-1], _read(part, texts, problems)) for part in field.parts)
        return {key: value for key, value in values if value is not _EMPTY}
    text = texts.get(field.name, "")
    try:
        if field.parts:
            return [_convert(field.parts[0], line.strip()) for line in text.split("\n") if line.strip()]
        if is_empty:
            raise ValueError("Choose one." if field.options else "Fill this in.")
        return _convert(field, text)
    except ValueError as error:
        problems[field.name] = str(error)
        return _EMPTY


def _convert(field: Field, text: str) -> object:
    if field.kind in ("text", "password"):
        return text
    bare = text.strip()
    if field.kind == "choice":
        if bare not in map(str, range(len(field.options))):
            raise ValueError("Choose one.")
        return field.options[int(bare)]
    if field.kind == "duration":
        if (seconds := read_seconds(bare)) is None or seconds == math.inf:
            raise ValueError("Give a length of time, such as 90m or 2 days.")
        return timedelta(seconds=seconds)
    if field.kind == "decimal":
        _convert(field._replace(kind="number"), bare)
        if problem := schema_problem(JSON.load(bare.encode()), field.bounds):
            raise ValueError(problem)
    if field.kind in _NUMBERS and not _NUMBERS[field.kind][0].fullmatch(bare):
        raise ValueError(_NUMBERS[field.kind][1])
    if field.kind in (*_NUMBERS, "json", "any"):
        try:
            JSON.load(bare.encode())
        except Unstorable:
            if field.kind == "any":
                return text
            raise ValueError(_NUMBERS.get(field.kind, (None, "That is not JSON. Text goes in quotes."))[1]) from None
        return Raw(bare.encode())
    # A browser's picker leaves the seconds out.
    return _MINUTES_ONLY.sub(r"\g<0>:00", bare) if "time" in field.kind else bare
