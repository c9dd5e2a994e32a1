"""A program's secrets: their values for handlers, and their absence from all else."""

import os
from collections.abc import Mapping
from typing import Any

from jalon.providers.redaction import REDACTED, Secrets
from jalon.specs.hosting.manifest import Source
from jalon.specs.text import InvalidFile, read_text


class _Unprinted(dict[str, str]):
    """So that a handler which prints or logs its whole context gives nothing away."""

    def __repr__(self) -> str:
        return repr(dict.fromkeys(self, REDACTED))


class Vault:
    """It hides each of its values however short, and Jalon's `own` keys too. Its repr shows none."""

    def __init__(self, sources: Mapping[str, Source], own: Secrets) -> None:
        self._values: dict[str, str] = {}
        self._problems: dict[str, str] = {}
        for handle, source in sources.items():
            try:
                self._values[handle] = _read(source)
            except InvalidFile as error:
                self._problems[handle] = str(error)
        variables = [source.variable for source in sources.values() if source.variable]
        self.hidden = own.adding(self._values.values(), names=variables, however_short=True)

    def why_missing(self, handle: str) -> str | None:
        if handle in self._values:
            return None
        return self._problems.get(handle, "no --secrets file says where to find it")

    def values(self, handles: tuple[str, ...]) -> dict[str, str]:
        return _Unprinted({handle: self._values[handle] for handle in handles})

    def redact(self, value: Any) -> Any:
        """A copy of a JSON value. A number that shows a secret becomes text, and so fits no type."""
        return self.hidden.redact_json(
            value, lambda it: REDACTED if type(it) in (int, float) and str(it) in self._values.values() else it
        )


def _read(source: Source) -> str:
    value = read_text(source.file).rstrip("\n") if source.file else os.environ.get(source.variable, "")
    if not value.strip():
        raise InvalidFile(f"{source.file} is empty" if source.file else f"the variable {source.variable} is not set")
    return value
