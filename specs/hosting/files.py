"""Reading one of the host's JSON files into a checked struct."""

import codecs
import json
from collections.abc import Collection
from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from jalon.specs.text import InvalidFile, read_json_object

T = TypeVar("T")


def read_versioned(path: Path, key: str, version: str, others: Collection[str]) -> dict[str, Any]:
    """`others` are its other keys, the one that holds its entries first."""
    document = {} if _is_blank(path) else read_json_object(path)
    if document.get(key) != version:
        least = json.dumps({key: version, next(iter(others)): {}})
        problem = f'it must have "{key}": "{version}"' if document else "it is empty"
        raise InvalidFile(f"{path}: {problem}. Check the path, or start from {least}")
    _refuse_slips(document, others, path, "the file")
    return document


def _is_blank(path: Path) -> bool:
    with suppress(OSError):
        return path.is_file() and not path.read_bytes().removeprefix(codecs.BOM_UTF8).strip()
    return False


def convert(value: object, kind: type[T], path: Path, where: str) -> T:
    try:
        converted = msgspec.convert(value, kind)
    except (msgspec.ValidationError, UnicodeEncodeError) as error:
        raise InvalidFile(f"{path}: in {where}: {error}. docs/programs.md has the format.") from None
    _check_keys(value, converted, path, where)
    return converted


def _check_keys(written: Any, converted: object, path: Path, where: str) -> None:
    if isinstance(converted, msgspec.Struct):
        fields = msgspec.structs.asdict(converted)
        _refuse_slips(written, fields, path, where)
        for name in fields.keys() & written.keys():
            _check_keys(written[name], fields[name], path, where)


def _refuse_slips(written: Collection[str], known: Collection[str], path: Path, where: str) -> None:
    """Other programs' keys are passed over, but a misspelt one would take its limit or contract with it."""
    absent = [key for key in known if key not in written]
    for key in written:
        if key not in known and (meant := get_close_matches(key.lower(), absent, n=1, cutoff=0.8)):
            raise InvalidFile(f"{path}: in {where}: {key!r} means nothing. Did you mean {meant[0]!r}?")


def convert_each(document: dict[str, Any], key: str, kind: type[T], path: Path) -> dict[str, T]:
    """One by one, so that an error names its entry."""
    entries = convert(document.get(key, {}), dict[str, Any], path, f"`{key}`")
    return {name: convert(entry, kind, path, repr(name)) for name, entry in entries.items()}
