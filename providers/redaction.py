"""Keeping secrets out of output and out of the environment of commands."""

import os
from collections.abc import Callable, Iterable
from typing import Any

REDACTED = "[redacted]"

# Local servers take placeholder keys such as "x" or "ollama": hiding those would garble ordinary text.
SHORTEST_SECRET = 7
LONGEST_WORD = 10


def _is_placeholder(key: str) -> bool:
    return len(key) < SHORTEST_SECRET or (key.isalpha() and key.islower() and len(key) <= LONGEST_WORD)


class Secrets:
    """Values to hide, and the names of variables whose values are hidden too. Its repr shows none."""

    def __init__(self, values: Iterable[str] = (), names: Iterable[str] = ()) -> None:
        self._names = frozenset(names)
        given = {value.strip() for value in (*values, *(os.environ.get(name, "") for name in self._names))}
        # Longest first, or a secret that contains another would be left half shown.
        self._values = sorted((v for v in given if not _is_placeholder(v)), key=len, reverse=True)

    def adding(self, values: Iterable[str], *, names: Iterable[str] = (), however_short: bool = False) -> "Secrets":
        added = [value.strip() for value in values]
        more = Secrets([*self._values, *added], [*self._names, *names])
        if however_short:
            more._values = sorted({*more._values, *filter(None, added)}, key=len, reverse=True)
        return more

    def redact(self, text: str) -> str:
        for value in self._values:
            text = text.replace(value, REDACTED)
        return text

    def redact_json(self, value: Any, other: Callable[[Any], Any] = lambda it: it) -> Any:
        """A copy of a JSON value. `other` is given each part of it that is neither a text nor a container."""
        if isinstance(value, dict):
            return {self.redact(key): self.redact_json(item, other) for key, item in value.items()}
        if isinstance(value, list):
            return [self.redact_json(item, other) for item in value]
        return self.redact(value) if isinstance(value, str) else other(value)

    def redact_around_gap(self, head: str, tail: str) -> tuple[str, str]:
        """Redact the two ends of a text whose middle is lost, where a secret may have been cut in two."""
        head, tail = self.redact(head), self.redact(tail)
        margin = len(self._values[0]) if self._values else 0
        return head[: max(len(head) - margin, 0)], tail[margin:]

    def environment(self) -> dict[str, str]:
        """This process's environment, less each variable that is named or that holds a secret."""
        return {
            name: value
            for name, value in os.environ.items()
            if name not in self._names and not any(s in value for s in self._values if not _is_placeholder(s))
        }
