"""Output made of lines, which stops at a whole line and says why."""

import time

from jalon.providers.tools.results import OUTPUT_CHARS, ToolResult
from jalon.providers.tools.workspace import Workspace

SECONDS = 30.0
LINE_CHARS = 2000
_ROOM_FOR_NOTES = 500


class Cut(Exception):
    """Raised to leave the loops that fill a listing. Its message is the reason."""


class Listing:
    def __init__(self, workspace: Workspace, max_lines: int) -> None:
        self.lines: list[str] = []
        self._workspace = workspace
        self._max_lines = max_lines
        self._room = OUTPUT_CHARS - _ROOM_FOR_NOTES
        self._deadline = time.monotonic() + SECONDS

    def add(self, line: str) -> None:
        # Redacted before it is shortened, or half of a secret could stay.
        line = self._workspace.secrets.redact(line)
        if len(line) > LINE_CHARS:
            line = f"{line[:LINE_CHARS]} [Line cut.]"
        self._room -= len(line) + 1
        if len(self.lines) == self._max_lines or self._room < 0:
            raise Cut(f"after {len(self.lines)} lines")
        self.lines.append(line)

    def check_time(self) -> None:
        if time.monotonic() > self._deadline:
            raise Cut(f"after {SECONDS:g} s")

    def whole(self, if_empty: str) -> ToolResult:
        return self._workspace.result("\n".join(self.lines) or if_empty)

    def cut(self, reason: Cut, advice: str) -> ToolResult:
        return self._workspace.result("\n".join([*self.lines, f"[Output cut {reason}. {advice}]"]))
