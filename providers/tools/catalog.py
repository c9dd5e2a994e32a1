"""The built-in tools by name: how each is described to a model, and how its arguments are checked."""

from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec

from jalon.providers.models.messages import ToolDefinition
from jalon.providers.tools.bash import Bash
from jalon.providers.tools.edit import Edit
from jalon.providers.tools.read import Read
from jalon.providers.tools.results import Effect, ToolResult
from jalon.providers.tools.search import Glob, Grep
from jalon.providers.tools.workspace import Arguments
from jalon.providers.tools.write import Write

EFFECTS: dict[type[Arguments], Effect] = {
    Read: "none",
    Write: "idempotent",
    Edit: "once",
    Glob: "none",
    Grep: "none",
    Bash: "once",
}
BUILT_IN = {tool.__name__: tool for tool in EFFECTS}
_SUBJECTS = ("command", "file_path", "pattern", "subagent_type", "skill", "path", "url")
_LONGEST_SUBJECT = 120

_S = TypeVar("_S", bound=msgspec.Struct)


def define(tool: type[msgspec.Struct]) -> ToolDefinition:
    """A tool named after the Struct of its arguments, and described by that Struct's docstring."""
    (reference,), components = msgspec.json.schema_components([tool])
    # Servers want the object at the top, not behind a `$ref`.
    name = reference["$ref"].rpartition("/")[2]
    schema = dict(components[name])
    if b'"$ref"' in msgspec.json.encode(schema):
        schema["$defs"] = components
    del schema["title"]
    for parameter in schema["properties"].values():
        # Some servers refuse an `enum` that has no type.
        if "enum" in parameter and all(isinstance(choice, str) for choice in parameter["enum"]):
            parameter["type"] = "string"
    return ToolDefinition(tool.__name__, " ".join(schema.pop("description", "").split()), schema)


def describe_call(tool: str, arguments: Mapping[str, Any]) -> str:
    """The tool with its command, path or the like, for a line of progress."""
    subject = next((it for name in _SUBJECTS if isinstance(it := arguments.get(name), str)), None)
    if subject is None:
        return tool
    line = " ".join(subject.split())
    return f"{tool}({line if len(line) <= _LONGEST_SUBJECT else f'{line[:_LONGEST_SUBJECT]}…'})"


def check_arguments(tool: type[_S], arguments: Mapping[str, Any]) -> _S | ToolResult:
    """The arguments as their Struct, or the failure to give back to the model.

    Models write null for what they leave out and quote their numbers; both are understood.
    """
    fields = msgspec.structs.fields(tool)
    optional = {field.encode_name for field in fields if not field.required}
    given = {name: value for name, value in arguments.items() if value is not None or name not in optional}
    try:
        return msgspec.convert(given, tool, strict=False)
    except msgspec.ValidationError as error:
        takes = ", ".join(field.encode_name + ("" if field.required else " (optional)") for field in fields)
        return ToolResult(f"{tool.__name__} was not run: {str(error)[:500]}. It takes {takes}.", is_error=True)
