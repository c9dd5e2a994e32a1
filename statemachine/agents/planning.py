"""Records what a Write or an Edit will do, so that its approval and its step are bound to the file as it is."""

import asyncio
from typing import Final

from msgspec import Struct
from msgspec.structs import replace

from jalon.journal.values.codec import Codec
from jalon.providers.models.messages import ToolCall
from jalon.providers.tools import edit, write
from jalon.providers.tools.changes import Change
from jalon.providers.tools.results import ToolResult
from jalon.statemachine.agents.authority import Authority
from jalon.statemachine.agents.occasions import comes_next, is_value
from jalon.statemachine.agents.seen_files import FILE_WRITERS, SeenFiles
from jalon.statemachine.agents.tools import as_text, checked
from jalon.statemachine.core.frontend import find_out, local_path, recorded_path

# The name of the recorded value. Format 1 has one only for an Edit, and only after its approval.
PLAN: Final = "edit"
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


async def plan_change(call: ToolCall, authority: Authority, seen: SeenFiles) -> Planned | None:
    """None for any other tool, and where a run of format 1 has recorded something else."""

    def plan() -> Planned:
        make = edit.plan_edit if call.name == "Edit" else write.plan_write
        found = make(checked(call.name, call.arguments), workspace := authority.workspace())
        if isinstance(found, ToolResult):
            return Planned(failure=as_text(found), is_unread=call.name == "Edit" and seen.is_unread(call))
        if call.name == "Write" and seen.is_out_of_date(call, found, workspace):
            return Planned(failure=_OUT_OF_DATE.format(path=call.arguments["file_path"]))
        return Planned(replace(found, path=recorded_path(found.path)))

    async def look() -> tuple[Planned, str]:
        return await asyncio.to_thread(plan), ""

    if call.name not in FILE_WRITERS or not comes_next(is_value(PLAN), lambda: True):
        return None
    planned = await find_out(PLAN, _PLANNED, look)
    if planned.failure and call.name == "Write":
        seen.note_held_back(call)
    change = planned.plan
    return Planned(replace(change, path=local_path(change.path))) if change and change.path else planned
