"""Where each secret's value is to be found. The file never holds one."""

from pathlib import Path
from typing import Any

from msgspec import Struct

from jalon.specs.hosting.files import convert, read_versioned
from jalon.specs.text import InvalidFile


class Source(Struct, frozen=True):
    """An environment variable, or else a file."""

    variable: str = ""
    file: Path | None = None


def read_secrets(path: Path) -> dict[str, Source]:
    document = read_versioned(path, "secrets_version", "touba-secrets-v1", ["secrets"])
    entries = convert(document.get("secrets", {}), dict[str, Any], path, "`secrets`")
    return {handle: _source(path, handle, entry) for handle, entry in entries.items()}


def _source(path: Path, handle: str, entry: object) -> Source:
    match entry:
        case {"source": "env", "name": str(name)} if name and name.isprintable():
            return Source(variable=name)
        case {"source": "file", "path": str(file)} if file and file.isprintable():
            return Source(file=path.parent / file)
    # What was written is not repeated: it may be the secret itself.
    raise InvalidFile(
        f'{path}: write {handle!r} as {{"source": "env", "name": "VARIABLE"}} or {{"source": "file", "path": "FILE"}}.'
    )
