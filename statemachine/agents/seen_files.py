"""What an agent knows of each file's content, so that it doesn't write over a change that it has not seen."""

import asyncio
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Final

from jalon.journal.values.codec import Codec
from jalon.providers.models.messages import Message, ToolCall
from jalon.providers.tools.changes import MAX_BYTES, Change
from jalon.providers.tools.files import digest_of_file
from jalon.providers.tools.read import read
from jalon.providers.tools.workspace import FAILURES, Workspace
from jalon.statemachine.agents.occasions import comes_next, is_value
from jalon.statemachine.agents.tools import as_text, checked, is_failure
from jalon.statemachine.core.frontend import find_out

FILE_WRITERS: Final = ("Write", "Edit")
_DIGEST: Final = "file digest"
_TEXT: Final = Codec(str)
# In place of a digest: it was seen in an earlier run, or it is too large to digest at each Read.
_NOT_RECORDED: Final = "?"
_NOT_MEASURED: Final = "-"
# Up to this size, a file may be digested on the event loop.
_SMALL_BYTES: Final = 64 * 1024


class SeenFiles:
    """Digests by each file's name as the model wrote it, empty for no file. They all come from recorded values."""

    def __init__(self, folder: str, earlier: Iterable[Message], known: Mapping[str, str]) -> None:
        self._folder, self._known = folder, known
        calls = (call for message in earlier for call in message.tool_calls if call.name in ("Read", *FILE_WRITERS))
        self._seen = {**dict.fromkeys(map(_name, calls), _NOT_RECORDED), **known}
        # The model wrote all the calls of a reply before it saw what any of them read.
        self._just_read: dict[str, str] = {}
        self._held_back: set[str] = set()
        # A Read of format 1 has no digest, and is checked by making it again.
        self._texts: dict[str, tuple[ToolCall, str]] = {}

    @property
    def news(self) -> dict[str, str]:
        """What a later conversation should add to its `known`."""
        seen = sorted((self._seen | self._just_read).items())
        return {name: digest for name, digest in seen if digest not in (_NOT_RECORDED, self._known.get(name))}

    def begin_reply(self) -> None:
        self._seen |= self._just_read
        self._held_back -= self._just_read.keys()
        self._just_read = {}

    def file_of(self, call: ToolCall) -> str:
        return self._locate(_name(call))

    def _locate(self, name: str) -> str:
        return os.path.normpath(os.path.join(self._folder, os.path.expanduser(name.replace("\0", ""))))

    async def digest_before_read(self, call: ToolCall) -> str | None:
        """None for any other tool, for a small file that is as it was last seen, and in a run of format 1."""
        if call.name != "Read":
            return None
        file, seen = self.file_of(call), self._seen.get(_name(call))

        def is_news() -> bool:
            return seen in (None, _NOT_MEASURED) or _digest(file, _SMALL_BYTES) != seen

        async def look() -> tuple[str, str]:
            return await asyncio.to_thread(_digest, file, MAX_BYTES), ""

        return await find_out(_DIGEST, _TEXT, look) if comes_next(is_value(_DIGEST), is_news) else None

    def note_read(self, call: ToolCall, digest: str | None, text: str) -> None:
        name = _name(call)
        # A part of a file may not show what has changed in it, so it counts only once the agent has been told.
        is_part = call.arguments.get("offset") or call.arguments.get("limit")
        if (is_failure(text) and digest != "") or (is_part and name in self._seen and name not in self._held_back):
            return
        if digest is None and name not in self._seen:
            self._texts[self.file_of(call)] = call, text
            return
        digest = self._seen[name] if digest is None else digest
        # Reads run side by side, and a replay must keep the same digest whichever of them ends last.
        self._just_read[name] = min(digest, self._just_read.get(name, digest))

    def note_change(self, call: ToolCall, change: Change | None) -> None:
        """A Write of format 1 has no `change`."""
        self._texts.pop(self.file_of(call), None)
        for digests in (self._seen, self._just_read):
            # An Edit shows the agent nothing of what others have done to the rest of the file.
            if change and (call.name == "Write" or change.before in digests.values()):
                digests[_name(call)] = change.after

    def note_held_back(self, call: ToolCall) -> None:
        self._held_back.add(_name(call))

    def is_unread(self, call: ToolCall) -> bool:
        return not (self._under_any_name(call, self._seen | self._just_read) or self.file_of(call) in self._texts)

    def is_out_of_date(self, call: ToolCall, change: Change, workspace: Workspace) -> bool:
        if change.before in ("", change.after):
            return False
        if seen := self._under_any_name(call, self._seen.copy()):
            return seen.isdisjoint((change.before, _NOT_MEASURED))
        earlier = self._texts.get(self.file_of(call))
        return earlier is not None and as_text(read(checked("Read", earlier[0].arguments), workspace)) != earlier[1]

    def _under_any_name(self, call: ToolCall, digests: Mapping[str, str]) -> set[str]:
        """This looks at the disk, so only a recorded value may depend on it."""
        real = os.path.realpath(self.file_of(call))
        return {digest for name, digest in digests.items() if os.path.realpath(self._locate(name)) == real}


def _name(call: ToolCall) -> str:
    return str(call.arguments.get("file_path"))


def _digest(file: str, most_bytes: int) -> str:
    try:
        return digest_of_file(path) if (path := Path(file)).stat().st_size <= most_bytes else _NOT_MEASURED
    except FileNotFoundError:
        return ""
    except FAILURES:
        return _NOT_MEASURED
