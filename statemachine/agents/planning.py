"""Records what a Write or an Edit will do, so that its approval and its step are bound to the file as it is."""

import asyncio
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Final

from msgspec import Struct
from msgspec.structs import replace

from jalon.journal.values.codec import Codec
from jalon.providers.models.messages import Message, ToolCall
from jalon.providers.tools import edit, write
from jalon.providers.tools.changes import MAX_BYTES, Change
from jalon.providers.tools.files import digest_of_file
from jalon.providers.tools.results import ToolResult
from jalon.providers.tools.workspace import FAILURES
from jalon.statemachine.agents.authority import Authority
from jalon.statemachine.agents.occasions import comes_next, is_value
from jalon.statemachine.agents.tools import as_text, checked
from jalon.statemachine.core.frontend import find_out, local_path, recorded_path

FILE_WRITERS: Final = ("Write", "Edit")
# The name of the recorded value. Format 1 has one only for an Edit, and only after its approval.
PLAN: Final = "edit"
_DIGEST: Final = "file digest"
_NOT_KNOWN: Final = "?"
# Up to this size, a file may be digested on the event loop.
_SMALL_BYTES: Final = 64 * 1024
_OUT_OF_DATE: Final = (
    "Error: {path} may have changed since you last read it, so nothing was written. "
    "Read it again, keep what was changed, and make a new call."
)


class Planned(Struct, frozen=True, omit_defaults=True):
    """The change, or why it can't be made. If the agent has not read the file, that reason tells it something of it."""

    plan: Change | None = None
    failure: str = ""
    is_unread: bool = False


_PLANNED: Final = Codec(Planned)
_TEXT: Final = Codec(str)


class Planner:
    """It knows each file's digest as of one conversation's last look at it. Only recorded values may depend on that."""

    def __init__(self, folder: str, earlier: Iterable[Message]) -> None:
        self._folder = folder
        calls = (call for message in earlier for call in message.tool_calls if call.name in ("Read", *FILE_WRITERS))
        self._seen = dict.fromkeys(map(self.file_of, calls), _NOT_KNOWN)

    def file_of(self, call: ToolCall) -> str:
        return os.path.normpath(os.path.join(self._folder, os.path.expanduser(str(call.arguments.get("file_path")))))

    async def digest_before_read(self, call: ToolCall) -> str | None:
        """None for any other tool, for a small file that is as it was last seen, and in a run of format 1."""
        file = self.file_of(call)

        def is_news() -> bool:
            return not self._seen.get(file) or _digest(file, _SMALL_BYTES) != self._seen[file]

        async def look() -> tuple[str, str]:
            return await asyncio.to_thread(_digest, file, MAX_BYTES), ""

        is_due = call.name == "Read" and comes_next(is_value(_DIGEST), is_news)
        return await find_out(_DIGEST, _TEXT, look) if is_due else None

    def note_success(self, call: ToolCall, read: str | None, change: Change | None) -> None:
        file = self.file_of(call)
        if read is not None:
            self._seen[file] = read
        # An Edit shows the agent nothing of what others have done to the rest of the file.
        elif change and (call.name == "Write" or self._seen.get(file) == change.before):
            self._seen[file] = change.after

    async def plan(self, call: ToolCall, authority: Authority) -> Planned | None:
        """None for any other tool, and where a run of format 1 has recorded something else."""

        def plan(seen: str | None) -> Planned:
            make = edit.plan_edit if call.name == "Edit" else write.plan_write
            found = make(checked(call.name, call.arguments), authority.workspace())
            if isinstance(found, ToolResult):
                return Planned(failure=as_text(found), is_unread=call.name == "Edit" and seen is None)
            if call.name == "Write" and seen and found.before not in ("", seen, found.after):
                return Planned(failure=_OUT_OF_DATE.format(path=call.arguments["file_path"]))
            return Planned(replace(found, path=recorded_path(found.path)))

        async def look() -> tuple[Planned, str]:
            return await asyncio.to_thread(plan, self._seen.get(self.file_of(call))), ""

        if call.name not in FILE_WRITERS or not comes_next(is_value(PLAN), lambda: True):
            return None
        planned = await find_out(PLAN, _PLANNED, look)
        change = planned.plan
        return Planned(replace(change, path=local_path(change.path))) if change and change.path else planned


def _digest(file: str, most_bytes: int) -> str:
    """Empty for a file that is larger, or can't be read."""
    with suppress(*FAILURES):
        if (path := Path(file)).stat().st_size <= most_bytes:
            return digest_of_file(path)
    return ""
