"""Reading JSON Lines and JSON arrays, where each object is a row."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from decimal import Decimal
from functools import partial
from typing import Any, Final

import msgspec

from jalon.specs.tables.names import trim
from jalon.specs.tables.rows import Flaw, FlawedCells, Row
from jalon.specs.tables.snapshot import TextFile
from jalon.specs.tables.table import Table
from jalon.specs.text import InvalidFile

MAX_ARRAY_BYTES: Final = 50_000_000
MAX_COLUMNS: Final = 16_384
_FLOAT_DIGITS: Final = 17
_NOT_AN_OBJECT: Final = 'is not a JSON object. Write each row like {"column": "value"}.'

_Items = Callable[[], Iterable[tuple[int, str]]]


def _read_float(text: str) -> float | str:
    """A number that a float would round stays text, so that a Decimal gets all of it."""
    number = float(text)
    if not math.isfinite(number):
        return text
    is_long = len(text) > _FLOAT_DIGITS and len(Decimal(text).as_tuple().digits) > _FLOAT_DIGITS
    return text if is_long and Decimal(repr(number)) != Decimal(text) else number


decode_json: Final = msgspec.json.Decoder(float_hook=_read_float).decode


def read_objects(file: TextFile, expected: Sequence[str], *, may_be_empty: bool = False) -> Table:
    with file.open() as stream:
        start = next(filter(None, map(str.strip, iter(lambda: stream.read(4096), ""))), "")
    if not (start or may_be_empty):
        # More likely a failed export than a batch of nothing.
        raise InvalidFile(f"{file.path} is empty. Give it a JSON object for each row.")
    is_array = start.startswith("[")
    return _Objects(file, _index_array(file) if is_array else partial(_read_lines, file), expected)


def _read_lines(file: TextFile) -> Iterator[tuple[int, str]]:
    with file.open() as stream:
        for line, text in enumerate(stream, 1):
            if trimmed := trim(text):
                yield line, trimmed


def _index_array(file: TextFile) -> _Items:
    if file.snapshot.size_bytes > MAX_ARRAY_BYTES:
        raise InvalidFile(
            f"{file.path} is over the limit of {MAX_ARRAY_BYTES:,} bytes for a JSON array. "
            "Convert it to JSON Lines, which has none: jq -c '.[]'"
        )
    with file.open() as stream:
        data = stream.read().encode()
    try:
        items = msgspec.json.decode(data, type=list[msgspec.Raw])
    except (msgspec.DecodeError, RecursionError) as error:
        offset = re.search(r"\(byte (\d+)\)", str(error))
        line = data.count(b"\n", 0, int(offset[1]) if offset else len(data.rstrip())) + 1
        raise InvalidFile(f"{file.path}, line {line}: {error}. Make it one JSON array of objects.") from None

    def read_items() -> Iterator[tuple[int, str]]:
        line, position = 1, data.index(b"[") + 1
        line += data.count(b"\n", 0, position)
        for item in map(bytes, items):
            start = data.index(item, position)
            line += data.count(b"\n", position, start)
            yield line, item.decode()
            line += item.count(b"\n")
            position = start + len(item)

    return read_items


def _decode_object(text: str) -> dict[str, Any] | Flaw:
    try:
        value = decode_json(text)
    except (msgspec.DecodeError, RecursionError) as error:
        return Flaw("", text, f"can't be read ({error}). Write one whole JSON object on each line.", spoils_row=True)
    return value if isinstance(value, dict) else Flaw("", text, _NOT_AN_OBJECT, spoils_row=True)


class _Objects(Table):
    def __init__(self, file: TextFile, read_items: _Items, expected: Sequence[str]) -> None:
        self._read_items = read_items
        keys: dict[str, Any] = {}
        first_problem = None
        for line, text in read_items():
            found = _decode_object(text)
            if not isinstance(found, Flaw):
                keys.update(dict.fromkeys(found))
            elif not first_problem:
                first_problem = f"{file.path}, line {line}: {text[:60]!r} {found.problem}"
            if len(keys) > MAX_COLUMNS:
                raise InvalidFile(f"{file.path} has over {MAX_COLUMNS:,} different keys. Use the same in every row.")
        if first_problem and not keys:
            raise InvalidFile(first_problem)
        self._keys = tuple(keys)
        # Without rows there are no keys, and no column should be reported as missing.
        super().__init__(file.path, [trim(key) for key in keys] or list(dict.fromkeys(expected)))

    def __iter__(self) -> Iterator[Row]:
        for line, text in self._read_items():
            found = _decode_object(text)
            if isinstance(found, Flaw):
                yield Row(line, FlawedCells(dict.fromkeys(self.columns), [found]))
            elif any(value not in (None, "") for value in found.values()):
                yield Row(line, dict(zip(self.columns, map(found.get, self._keys), strict=True)))
