"""JSON Schema of an annotation, with which a process that lacks the code can check an answer."""

import sys
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime, time
from pathlib import PurePath
from typing import Any

import msgspec

from jalon.journal.values import scalars
from jalon.journal.values.canonical import is_for_pydantic, is_model, plain
from jalon.journal.values.registry import registered
from jalon.journal.values.shapes import Shape, is_pydantic_dataclass

Schema = dict[str, Any]


def _of_foreign(kind: Any) -> Schema:
    if isinstance(kind, type) and not registered(kind):
        if issubclass(kind, PurePath):
            return {"type": "string"}
        if is_for_pydantic(kind) or is_pydantic_dataclass(kind):
            # Pydantic has no schema for an arbitrary type.
            with suppress(Exception):
                adapter = sys.modules["pydantic"].TypeAdapter
                schema = kind.model_json_schema() if is_model(kind) else adapter(kind).json_schema()  # type: ignore[attr-defined]
                # With an id of its own, the model's references resolve inside it.
                return {"$id": f"urn:jalon:{kind.__name__}", **schema}
        if base := scalars.base_of(kind):
            return msgspec.json.schema(base)
    return {"description": str(kind)}


def schemas_of(shapes: Iterable[Shape]) -> tuple[list[Schema], dict[str, Schema]]:
    """The schema of each, and the definitions that they refer to."""
    shapes = list(shapes)
    if all(shape.decoder and not shape.has_pydantic_dataclass for shape in shapes):
        found, shared = msgspec.json.schema_components([it.annotation for it in shapes], schema_hook=_of_foreign)
        return list(found), shared
    names: dict[Shape, str] = {}
    definitions: dict[str, Schema] = {}

    def of(shape: Shape) -> Schema:
        if shape.form == "any":
            return {}
        if shape.form == "union":
            return {"anyOf": list(map(of, shape.members))}
        if shape.form == "choice":
            return {"enum": plain(shape.choices)}
        if shape.form == "mapping":
            return {"type": "object", "additionalProperties": of(shape.members[1])}
        if shape.form == "items":
            items = list(map(of, shape.members))
            return {"type": "array"} | ({"prefixItems": items} if shape.is_fixed_tuple else {"items": items[0]})
        if is_pydantic_dataclass(shape.kind):
            return _of_foreign(shape.kind)
        if shape.form != "fields":
            return msgspec.json.schema(shape.annotation, schema_hook=_of_foreign)
        if shape not in names:
            name = shape.kind.__name__
            names[shape] = name = f"{name}{len(names)}" if name in names.values() else name
            definitions[name] = {"title": shape.kind.__name__} | of_fields(shape)
        return {"$ref": f"#/$defs/{names[shape]}"}

    def of_fields(shape: Shape) -> Schema:
        if shape.is_array:
            return {"type": "array"}
        properties = {key: {"enum": [tag]} for key, tag in shape.tag.items()} | {
            p.key: of(p.shape) for p in shape.parts
        }
        return {"type": "object", "properties": properties, "required": [p.key for p in shape.parts if p.required]}

    return list(map(of, shapes)), definitions


def add_time_formats(shape: Shape, schema: Schema, definitions: dict[str, Schema], seen: set[str]) -> None:
    """msgspec calls a time or a datetime just a string, unless it must have a zone. A form needs to know."""
    if name := schema.get("$ref", "").rpartition("/")[2]:
        if shape.form == "fields" and name not in seen and definitions[name].get("title") == shape.kind.__name__:
            add_time_formats(shape, definitions[name], definitions, seen | {name})
            return
    elif shape.form == "leaf" and shape.kind in (datetime, time) and schema.get("type") == "string":
        is_local = getattr(msgspec.inspect.type_info(shape.annotation), "tz", None) is False
        schema.setdefault("format", "time" if shape.kind is time else "date-time-local" if is_local else "date-time")
    inside: list[tuple[Shape, Any]] = []
    if shape.form == "union":
        # With a plain string beside it, any text will do.
        members = [] if any(member.kind is str for member in shape.members) else shape.members
        inside = [(member, option) for member in members for option in schema.get("anyOf", ())]
    elif shape.form == "items":
        inside = list(zip(shape.members, schema.get("prefixItems") or [schema.get("items")], strict=False))
    elif shape.form == "mapping":
        inside = [(shape.members[1], schema.get("additionalProperties"))]
    elif shape.form == "fields":
        inside = [(part.shape, schema.get("properties", {}).get(part.key)) for part in shape.parts]
    for member, described in inside:
        if isinstance(described, dict):
            add_time_formats(member, described, definitions, seen)
