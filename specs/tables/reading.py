"""Opening an input file in the format that its name gives."""

from collections.abc import Sequence
from pathlib import Path
from typing import Final

from jalon.specs.tables.delimited import read_delimited
from jalon.specs.tables.objects import read_objects
from jalon.specs.tables.snapshot import Snapshot, TextFile
from jalon.specs.tables.table import Table
from jalon.specs.text import InvalidFile

_JSON: Final = (".json", ".jsonl", ".ndjson")
_WORKBOOKS: Final = (".xlsx", ".xlsm")
_UNSUPPORTED: Final = (".xls", ".xlsb", ".ods", ".numbers", ".parquet", ".pdf", ".gz", ".zip", ".xml", ".yaml", ".yml")
_ZIP_START: Final = b"PK\x03\x04"
_OLE_START: Final = b"\xd0\xcf\x11\xe0"


def read_table(path: str | Path, *, encoding: str | None = None, expected: Sequence[str] = ()) -> Table:
    """Open CSV, TSV, JSON Lines, a JSON array or xlsx. `expected` names help to find sheet, header and separator."""
    path = Path(path)
    suffix = path.suffix.lower()
    if suffix in _UNSUPPORTED:
        raise InvalidFile(f"{path} is in a format that can't be read. Save it as CSV, TSV, JSON Lines, JSON or xlsx.")
    try:
        with path.open("rb") as file:
            snapshot = Snapshot(iter(lambda: file.read(1 << 16), b""))
    except OSError as error:
        raise InvalidFile(f"{path} can't be read: {error.strerror}. Check its path and permissions.") from None
    start = snapshot.read_at(0, 4)
    if start == _OLE_START:
        raise InvalidFile(f"{path} is an old or password-protected workbook. Save it as .xlsx without a password.")
    if suffix in _WORKBOOKS or start == _ZIP_START:
        from jalon.specs.tables.workbook import read_workbook

        return read_workbook(path, snapshot, expected)
    is_json = suffix in _JSON or (not suffix and start.startswith((b"{", b"[")))
    return (read_objects if is_json else read_delimited)(TextFile(path, snapshot, encoding), expected)
