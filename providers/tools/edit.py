"""The Edit tool, in three parts, so that after a crash the file's digest tells whether it happened."""

import re
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta
from msgspec.structs import replace

from jalon.providers.tools import changes
from jalon.providers.tools.changes import MAX_BYTES, MAX_MIB, Change
from jalon.providers.tools.files import digest_of_file, open_text, uses_crlf
from jalon.providers.tools.results import ToolResult
from jalon.providers.tools.workspace import FAILURES, Arguments, ToolFailure, Workspace, failures_as_results


class Edit(Arguments, frozen=True):
    """Replace exact text in a file. Read the file first, and copy the text without its line numbers.
    It fails unless the text occurs exactly once or replace_all is true."""

    file_path: Annotated[str, Meta(description="Absolute, or relative to the working directory.")]
    old_string: Annotated[str, Meta(description="The text to replace, with its indentation.")]
    new_string: Annotated[str, Meta(description="The text to put in its place.")]
    replace_all: Annotated[bool, Meta(description="Replace every occurrence.")] = False


@failures_as_results
def plan_edit(arguments: Edit, workspace: Workspace) -> Change:
    """What the edit would do, or why it can't be done. Nothing is written."""
    before = _load(path := workspace.locate(arguments.file_path))
    after, count = _edited(before, arguments)
    summary = f"Replaced {count} occurrence{'s' if count > 1 else ''} in {arguments.file_path}."
    return replace(changes.describe(path, before, after, summary, workspace), occurrences=count)


def apply_edit(arguments: Edit, change: Change, workspace: Workspace) -> ToolResult:
    path = workspace.locate(arguments.file_path)
    return changes.apply(arguments.file_path, change, lambda: _edited(_load(path), arguments)[0], workspace)


def check_edit(arguments: Edit, change: Change, workspace: Workspace) -> Literal["applied", "not_applied", "unknown"]:
    """Whether the edit happened. It is unknown when something else has changed the file since."""
    try:
        current = digest_of_file(workspace.locate(arguments.file_path))
    except FAILURES:
        return "unknown"
    if current == change.after:
        return "applied"
    return "not_applied" if current == change.before else "unknown"


def _load(path: Path) -> bytes:
    with open_text(path) as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise ToolFailure(f"{path} is over {MAX_MIB} MiB. Change it with a command.")
    return data


def _edited(data: bytes, edit: Edit) -> tuple[bytes, int]:
    """Works on bytes, so that all around the text stays as it is, whatever its encoding."""
    old, new = edit.old_string.encode(), edit.new_string.encode()
    if not old:
        raise ToolFailure("old_string is empty. Give the text to replace, or use Write for a whole file.")
    if b"\r" in old or b"\r\n" not in data:
        pieces = data.split(old)
    else:
        # Read shows every line ending as LF, so an LF in the text stands for either kind.
        pieces = re.split(rb"\r?\n".join(map(re.escape, old.split(b"\n"))), data)
        new = re.sub(rb"\r?\n", b"\r\n", new) if uses_crlf(data) else new
    count = len(pieces) - 1
    if count == 0:
        raise ToolFailure(f"old_string is not in {edit.file_path}. Read the file, and copy the text exactly.")
    if count > 1 and not edit.replace_all:
        raise ToolFailure(
            f"old_string occurs {count} times in {edit.file_path}. "
            "Add the lines around it to make it unique, or set replace_all."
        )
    if sum(map(len, pieces)) + count * len(new) > MAX_BYTES:
        raise ToolFailure(f"The edit would take {edit.file_path} over {MAX_MIB} MiB. Use a command.")
    edited = new.join(pieces)
    if edited == data:
        raise ToolFailure("The edit changes nothing. Give a new_string that differs from old_string.")
    return edited, count
