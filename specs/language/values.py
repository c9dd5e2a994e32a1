"""A program's values, which are plain JSON: checking those that come from outside, and describing them."""

import math
import re
from collections.abc import Mapping
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any, Final, NoReturn

import msgspec
from msgspec import UNSET

from jalon.specs.language.compiled import Field, Program
from jalon.specs.language.expressions import TEXT, Type

MAX_INT: Final = 2**53 - 1
MAX_DEPTH: Final = 150
MAX_PARTS: Final = 1_000_000
MAX_CHARACTERS: Final = 8_000_000

APPROVAL_FIELDS: Final = {
    "decision": Field(type=TEXT),
    "request_id": Field(type=TEXT),
    "run_id": Field(type=TEXT),
    "accepted_at": Field(type=TEXT),
    "subject_ref": Field(type=Type("Optional", TEXT)),
    "comment": Field(type=Type("Optional", TEXT)),
    "attested_roles": Field(type=Type("List", TEXT)),
}
DATE_FORMS: Final = "a day such as 2026-10-21, or an instant with its zone such as 2026-10-21T09:30:00Z"

_DATE: Final = re.compile(r"\d{4}-\d\d-\d\d(T\d\d:\d\d(:\d\d(\.\d{1,9})?)?(Z|[+-]\d\d:[0-5]\d))?", re.ASCII)
_SURROGATE: Final = re.compile("[\ud800-\udfff]")
_KINDS: Final = {type(None): "null", bool: "a Boolean", int: "an Int", float: "a Float", str: "Text", list: "a list"}
_SCHEMAS: Final[dict[str, dict[str, Any]]] = {
    "Text": {"type": "string"},
    "Boolean": {"type": "boolean"},
    "Int": {"type": "integer"},
    "Float": {"type": "number"},
    "Date": {"type": "string", "description": f"ISO 8601: {DATE_FORMS}"},
}


class ValueFault(Exception):
    """Its message never quotes the value, which may be private."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return self.message


def fields_of(program: Program, type: Type) -> Mapping[str, Field] | None:
    """None unless it is a record."""
    return APPROVAL_FIELDS if type.name == "Approval" else program.records.get(type.name)


def instant_of(text: str) -> datetime | None:
    """When a Date is, a day being its midnight in UTC. None if it is not a Date."""
    try:
        moment = datetime.fromisoformat(text) if _DATE.fullmatch(text) else None
    except ValueError:
        return None
    return moment and moment.replace(tzinfo=moment.tzinfo or UTC)


def as_text(value: object) -> str:
    """What `text(e)` gives. A Float is written as JavaScript writes it, so 2.0 is "2"."""
    if isinstance(value, str):
        return value
    if isinstance(value, float):
        if value and not 1e-6 <= abs(value) < 1e21:
            return format(Decimal(repr(value)), "e")
        return format(Decimal(repr(value + 0.0)), "f").removesuffix(".0")
    return msgspec.json.encode(value).decode()


def broken_constraint(field: Field, value: Any) -> str | None:
    """What a value of the field's type must be, and is not."""
    if field.format and not (value.isascii() and value.isdigit()):
        return "must be digits only, 0 to 9"
    if field.length and not field.length[0] <= len(value) <= field.length[1]:
        least, most = field.length
        return f"must have a length of {least if least == most else f'{least} to {most}'}, and has {len(value):,}"
    if field.min is not None and value < field.min:
        return f"must be at least {field.min}"
    if field.max is not None and value > field.max:
        return f"must be at most {field.max}"
    return None


def check_size(what: str, *, parts: int = 0, characters: int = 0, depth: int = 0) -> None:
    if depth > MAX_DEPTH:
        raise ValueFault("ValueTooDeep", f"{what} is nested more than {MAX_DEPTH} levels deep, which is the limit")
    if parts > MAX_PARTS:
        raise ValueFault("ValueTooLarge", f"{what} holds more than {MAX_PARTS:,} values, which is the limit")
    if characters > MAX_CHARACTERS:
        raise ValueFault("ValueTooLarge", f"{what} holds more than {MAX_CHARACTERS:,} characters, which is the limit")


def measure(value: Any, what: str) -> int:
    """Its parts and characters as if written out, found in a time that sharing doesn't multiply."""
    seen: dict[int, tuple[int, int, int]] = {}

    def visit(container: Any) -> tuple[int, int, int]:
        if (known := seen.get(id(container))) is None:
            parts, characters, depth = len(container), 0, 0
            for part in container.values() if isinstance(container, dict) else container:
                if isinstance(part, str):
                    characters += len(part)
                elif isinstance(part, list | dict):
                    inner = visit(part)
                    parts, characters, depth = parts + inner[0], characters + inner[1], max(depth, inner[2])
            known = seen[id(container)] = parts, characters, depth + 1
        return known

    parts, characters, depth = visit([value])
    check_size(what, parts=parts - 1, characters=characters, depth=depth - 1)
    return parts + characters


def conform(program: Program, type: Type, value: object, what: str = "the input") -> Any:
    """The value as a program holds it, or a ValueFault that names the part that doesn't fit."""
    return _Conformer(program, what).value(type, value)


def conform_arguments(program: Program, takes: Mapping[str, Type], given: object, what: str) -> dict[str, Any]:
    return _Conformer(program, what).record(_as_fields(takes), given, "an object of arguments by name")


def _as_fields(takes: Mapping[str, Type]) -> dict[str, Field]:
    return {name: Field(type=type) for name, type in takes.items()}


class _Conformer:
    def __init__(self, program: Program, what: str) -> None:
        self._program = program
        self._what = what[:1].upper() + what[1:]
        self._within = what
        self._path: list[str | int] = []
        self._parts = self._characters = 0

    def value(self, type: Type, value: Any) -> Any:
        match type.name:
            case "Text" if isinstance(value, str):
                return self._text(value)
            case "Boolean" if isinstance(value, bool):
                return value
            case "Int" | "Float" if isinstance(value, int | float) and not isinstance(value, bool):
                return self._int(value) if type.name == "Int" else self._float(value)
            case "Date" if isinstance(value, str):
                return value if instant_of(value) else self._refuse("InvalidDate", f"must be {DATE_FORMS}")
            case "List" if type.of and isinstance(value, list | tuple):
                self._count(len(value))
                return [self._part(index, type.of, item) for index, item in enumerate(value)]
            case "Optional" if type.of:
                return self._optional(type.of, value)
        if members := self._program.enums.get(type.name):
            if isinstance(value, str) and value in members:
                return members[members.index(value)]
            self._refuse("ValueTypeMismatch", f"must be one of {', '.join(members)}")
        if (fields := fields_of(self._program, type)) is not None:
            return self.record(fields, value, f"an object of type {type}")
        return self._mismatch(str(type), value)

    def record(self, fields: Mapping[str, Field], value: object, wanted: str) -> dict[str, Any]:
        if not isinstance(value, dict):
            self._mismatch(wanted, value)
        self._count(len(fields))
        for key in value:
            if key not in fields:
                known = f"Its names are {', '.join(fields)}" if fields else "It must be empty"
                self._refuse("ValueTypeMismatch", f"can't have {key!r:.60}. {known}")
        made = {}
        for name, field in fields.items():
            given = value.get(name, field.default)
            if given is UNSET:
                self._refuse("ValueTypeMismatch", f"must have `{name}`, which is {field.type}")
            made[name] = self._part(name, field.type, given)
            if broken := broken_constraint(field, made[name]):
                self._path.append(name)
                self._refuse("FieldConstraintViolated", broken)
        return made

    def _optional(self, of: Type, value: object) -> dict[str, Any]:
        self._count(2)
        match value:
            case {"present": False, **rest} if not rest:
                return {"present": False}
            case {"present": True, "value": inner, **rest} if not rest:
                return {"present": True, "value": self._part("value", of, inner)}
        return self._refuse("ValueTypeMismatch", 'must be {"present": false} or {"present": true, "value": ...}')

    def _text(self, value: str) -> str:
        self._characters += len(value)
        check_size(self._what, characters=self._characters)
        if not value.isascii() and _SURROGATE.search(value):
            self._refuse("ValueTypeMismatch", "must be valid Unicode, and holds half of a surrogate pair")
        return str.__str__(value)

    def _int(self, value: int | float) -> int:
        if isinstance(value, float) and not value.is_integer():
            self._mismatch("Int", value)
        return int(value) if abs(value) <= MAX_INT else self._refuse("IntOutOfRange", f"must be within ±{MAX_INT}")

    def _float(self, value: int | float) -> float:
        finite = math.isfinite(value) if isinstance(value, float) else value.bit_length() < 1024
        return float(value) if finite else self._refuse("FloatNotFinite", "must be a finite number")

    def _part(self, key: str | int, type: Type, value: object) -> Any:
        self._path.append(key)
        made = self.value(type, value)
        self._path.pop()
        return made

    def _count(self, parts: int) -> None:
        self._parts += parts
        check_size(self._what, parts=self._parts, depth=len(self._path) + 1)

    def _mismatch(self, wanted: str, value: object) -> NoReturn:
        kind = "an object" if isinstance(value, dict) else _KINDS.get(type(value), f"a Python {type(value).__name__}")
        self._refuse("ValueTypeMismatch", f"must be {wanted}, not {kind}")

    def _refuse(self, code: str, problem: str) -> NoReturn:
        path = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in self._path).removeprefix(".")
        raise ValueFault(code, f"In {self._within}, `{path}` {problem}" if path else f"{self._what} {problem}")


def schema_of(program: Program, type: Type) -> dict[str, Any]:
    """Its JSON Schema, with no `$ref` at the top."""
    schemas = _Schemas(program)
    return schemas.whole(schemas.of(type))


def schema_of_arguments(program: Program, takes: Mapping[str, Type]) -> dict[str, Any]:
    schemas = _Schemas(program)
    return schemas.whole(schemas.record(_as_fields(takes)))


class _Schemas:
    """Small models follow records best in place. Those that recur, or would make it large, go under `$defs`."""

    _MOST_IN_PLACE: Final = 32

    def __init__(self, program: Program) -> None:
        self._program = program
        self._open: list[str] = []
        self._in_place = 0
        self._keys: dict[Type, str] = {}
        self._owed: list[Type] = []

    def whole(self, schema: dict[str, Any]) -> dict[str, Any]:
        self._in_place = self._MOST_IN_PLACE
        for type in self._owed:
            schema.setdefault("$defs", {})[self._keys[type]] = self.record(fields_of(self._program, type) or {})
        return schema

    def of(self, type: Type, depth: int = 0) -> dict[str, Any]:
        if type.of and type.name == "List":
            return {"type": "array", "items": self.of(type.of, depth + 1)}
        if type.of:
            absent = {"present": {"type": "boolean", "enum": [False]}}
            present = {"present": {"type": "boolean", "enum": [True]}, "value": self.of(type.of, depth + 1)}
            return {"anyOf": [_object(absent, list(absent)), _object(present, list(present))]}
        if type.name in self._program.enums:
            return {"type": "string", "enum": list(self._program.enums[type.name])}
        if (fields := fields_of(self._program, type)) is None:
            return dict(_SCHEMAS[type.name])
        if type.name in self._open or self._in_place >= self._MOST_IN_PLACE or depth > 8:
            return self._reference(type)
        self._in_place += 1
        self._open.append(type.name)
        schema = self.record(fields, depth + 1)
        self._open.pop()
        return schema

    def record(self, fields: Mapping[str, Field], depth: int = 0) -> dict[str, Any]:
        properties = {name: self.of(field.type, depth) | _bounds(field) for name, field in fields.items()}
        return _object(properties, list(fields))

    def _reference(self, type: Type) -> dict[str, Any]:
        if type not in self._keys:
            self._keys[type] = type.name.removeprefix("type:").replace("/", ".")
            self._owed.append(type)
        return {"$ref": f"#/$defs/{self._keys[type]}"}


def _object(properties: dict[str, Any], required: list[str]) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


def _bounds(field: Field) -> dict[str, Any]:
    unit = "Items" if field.type.of else "Length"
    least, most = field.length or (None, None)
    bounds = {f"min{unit}": least, f"max{unit}": most, "minimum": field.min, "maximum": field.max}
    return {key: it for key, it in bounds.items() if it is not None} | ({"pattern": "^[0-9]+$"} if field.format else {})
