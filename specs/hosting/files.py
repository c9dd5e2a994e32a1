"""Reading one of the host's JSON files into a checked struct."""

from pathlib import Path
from typing import Any, TypeVar

import msgspec

from jalon.specs.errors import InvalidFile
from jalon.specs.mcp import read_json_object

T = TypeVar("T")


def read_versioned(path: Path, key: str, version: str) -> dict[str, Any]:
    document = read_json_object(path)
    if document.get(key) != version:
        raise InvalidFile(f'{path}: this version of Jalon reads files that have "{key}": "{version}". Write that.')
    return document


def convert(value: object, kind: type[T], path: Path, where: str) -> T:
    try:
        return msgspec.convert(value, kind)
    except (msgspec.ValidationError, UnicodeEncodeError) as error:
        raise InvalidFile(f"{path}: in {where}: {error}. docs/programs.md has the format.") from None


def convert_each(document: dict[str, Any], key: str, kind: type[T], path: Path) -> dict[str, T]:
    """One by one, so that an error names its entry."""
    entries = convert(document.get(key, {}), dict[str, Any], path, f"`{key}`")
    return {name: convert(entry, kind, path, repr(name)) for name, entry in entries.items()}
