"""What a run's agents changed with Write and Edit, read from its journal, and putting those files back."""

import asyncio
import dataclasses
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

import msgspec

from jalon.journal.format import entries as e
from jalon.journal.store.reader import Reader
from jalon.providers.tools.changes import Change
from jalon.providers.tools.files import digest, digest_of_file, replace_file
from jalon.providers.tools.workspace import FAILURES, ToolFailure
from jalon.statemachine.agents.planning import PLAN, Planned
from jalon.statemachine.agents.seen_files import FILE_WRITERS
from jalon.statemachine.agents.tools import TOOL_CALLS
from jalon.statemachine.core.frontend import Refused, local_path
from jalon.statemachine.core.runs import Host, require_run

State = Literal["changed", "restored", "refused"]


@dataclasses.dataclass
class ChangedFile:
    """`state` is `changed` while the file can be restored. If it is `refused`, `why` says why."""

    path: str
    changes: list[Change]
    state: State = "changed"
    why: str = ""

    @property
    def diff(self) -> str:
        return "".join(change.diff for change in self.changes)

    def to_json(self) -> dict[str, Any]:
        created = not self.changes[0].before
        return {"path": self.path, "created": created, "diff": self.diff, "state": self.state, "why": self.why or None}

    def restore(self, *, dry_run: bool) -> None:
        try:
            if digest_of_file(path := Path(self.path)) == self.changes[0].before:
                self.state = "restored"
                return
            if os.path.realpath(path) != self.path or not path.exists():
                raise ToolFailure("it has been moved or deleted since")
            original = self._original(path.read_bytes())
            if not dry_run:
                path.unlink() if original is None else replace_file(path, original)
                self.state = "restored"
        except FAILURES as error:
            self.state, self.why = "refused", str(error)

    def _original(self, content: bytes) -> bytes | None:
        """None if the run created the file."""
        now: bytes | None = content
        for change in reversed(self.changes):
            held = "" if now is None else digest(now)
            # One that a crash cut short may never have been made.
            if held == change.before:
                continue
            if now is None or held != change.after:
                raise ToolFailure("something else has changed it since")
            if change.before and change.undo is None:
                raise ToolFailure("what it held was not kept, since it was too large or had a key in it")
            now = change.undo.apply(now) if change.before and change.undo else None
        return now


@dataclasses.dataclass
class Changes:
    """`unrecorded` counts the calls that the first release made, which kept nothing of the file."""

    files: list[ChangedFile]
    unrecorded: int
    commands: int

    def to_json(self) -> dict[str, Any]:
        return {"files": [it.to_json() for it in self.files], "unrecorded": self.unrecorded, "commands": self.commands}


async def list_changes(host: Host, run_id: str, *, restore: bool) -> Changes:
    def read(reader: Reader) -> Changes:
        row = require_run(reader, run_id)
        if restore and row.is_owned:
            raise Refused(f"A process is running {run_id}, and may write again. Stop it first: jalon stop {run_id}")
        if restore and not os.path.isdir(folder := local_path(reader.creation(row.id).cwd)):
            raise Refused(f"Run {run_id} worked in {folder}, which is gone. Say where its project is now, with --root.")
        return _read_changes(reader.entries(row.id))

    found = await host.read(read)
    for file in found.files:
        await asyncio.to_thread(file.restore, dry_run=not restore)
    return found


def _read_changes(entries: Iterable[e.Entry]) -> Changes:
    planned: dict[str, Change | None] = {}
    begun: dict[tuple[str, int], Change | None] = {}
    commands = 0
    for entry in entries:
        match entry:
            case e.ValueRecorded() if entry.name == PLAN:
                planned[entry.path] = msgspec.json.decode(entry.value, type=Planned).plan
            case e.StepStarted(attempt=1) if entry.counts_toward == TOOL_CALLS:
                commands += entry.name == "Bash"
                if entry.name in FILE_WRITERS:
                    begun[entry.path, entry.position] = planned.pop(entry.path, None)
            case e.StepFinished() if (entry.path, entry.position) in begun:
                # In the order in which they were made, and without those that wrote nothing.
                change = begun.pop((entry.path, entry.position))
                if not bytes(entry.result).startswith(b'"Error: '):
                    begun[entry.path, entry.position] = change
    by_path: dict[str, list[Change]] = {}
    for change in begun.values():
        if change and change.path and change.before != change.after:
            by_path.setdefault(local_path(change.path), []).append(change)
    unrecorded = sum(not (change and change.path) for change in begun.values())
    return Changes([ChangedFile(path, changes) for path, changes in by_path.items()], unrecorded, commands)
