"""Reading one of the host's JSON files into a checked struct."""

import codecs
import json
from collections.abc import Collection
from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Final, TypeVar

import msgspec

from jalon.specs.text import InvalidFile, read_json_object

T = TypeVar("T")
# A list that a reader adds to: what the file says that Jalon doesn't act on.
Ignored = list[str] | None

_REMARKS: Final = ("comment", "comments", "description", "note", "notes")
_REMARK_SIGNS: Final = ("$", "_", "#", "//", "x-")
_NO_COMPENSATION: Final = (
    "is never run: Jalon undoes no effect by itself. Call the tool that undoes it from the program, "
    "as from the fallback of a skill's `on failure`."
)


def read_versioned(path: Path, key: str, version: str, others: Collection[str], ignored: Ignored) -> dict[str, Any]:
    """`others` are its other keys, the one that holds its entries first."""
    document = {} if _is_blank(path) else read_json_object(path)
    if document.get(key) != version:
        least = json.dumps({key: version, next(iter(others)): {}})
        problem = f'it must have "{key}": "{version}"' if document else "it is empty"
        raise InvalidFile(f"{path}: {problem}. Check the path, or start from {least}")
    _refuse_slips(document, others, path, "the file")
    note_unknown(document, [key, *others], "", ignored)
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


def note_unknown(written: dict[str, Any], known: Collection[str], where: str, ignored: Ignored) -> None:
    """`where` goes before each. A value is never repeated, since it may be a secret."""
    for key, value in written.items():
        is_remark = key in _REMARKS or key.startswith(_REMARK_SIGNS)
        if ignored is not None and key not in known and value is not None and not is_remark:
            fate = _NO_COMPENSATION if key.lower().startswith("compensat") else "is ignored: Jalon has no such key."
            ignored.append(f"{where}{key!r:.80} {fate}")


def _note_within(written: Any, converted: object, where: str, ignored: list[str]) -> None:
    if isinstance(converted, tuple):
        for pair in zip(written, converted, strict=True):
            _note_within(*pair, where, ignored)
    elif isinstance(converted, msgspec.Struct):
        fields, tag = msgspec.structs.asdict(converted), converted.__struct_config__.tag_field
        note_unknown(written, [*fields, *filter(None, [tag])], f"in {where}: ", ignored)
        for name in (name for name in written if name in fields):
            _note_within(written[name], fields[name], f"`{name}` of {where}", ignored)


def convert_each(document: dict[str, Any], key: str, kind: type[T], path: Path, ignored: Ignored) -> dict[str, T]:
    """One by one, so that an error names its entry."""
    entries = convert(document.get(key, {}), dict[str, Any], path, f"`{key}`")
    converted = {name: convert(entry, kind, path, repr(name)) for name, entry in entries.items()}
    if ignored is not None:
        for name, entry in entries.items():
            _note_within(entry, converted[name], repr(name), ignored)
    return converted
