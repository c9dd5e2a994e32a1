"""The Edit tool, in three parts, so that after a crash the file's digest tells whether it happened."""

import re
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from jalon.providers.tools.files import WRITING, digest, open_text, replace_file, uses_crlf
from jalon.providers.tools.results import ToolResult
from jalon.providers.tools.workspace import FAILURES, Arguments, ToolFailure, Workspace, failures_as_results

MAX_MIB = 16
MAX_BYTES = MAX_MIB << 20


class Edit(Arguments, frozen=True):
    """Replace exact text in a file. Read the file first, and copy the text without its line numbers.
    It fails unless the text occurs exactly once or replace_all is true."""

    file_path: Annotated[str, Meta(description="Absolute, or relative to the working directory.")]
    old_string: Annotated[str, Meta(description="The text to replace, with its indentation.")]
    new_string: Annotated[str, Meta(description="The text to put in its place.")]
    replace_all: Annotated[bool, Meta(description="Replace every occurrence.")] = False


class EditPlan(msgspec.Struct, frozen=True):
    """The file's SHA-256 before and after, and the result once applied. It holds none of the file's text."""

    before: str
    after: str
    result: ToolResult


@failures_as_results
def plan_edit(arguments: Edit, workspace: Workspace) -> EditPlan:
    """What the edit would do, or why it can't be done. Nothing is written."""
    before = _load(workspace.locate(arguments.file_path))
    after, count = _edited(before, arguments)
    summary = f"Replaced {count} occurrence{'s' if count > 1 else ''} in {arguments.file_path}."
    return EditPlan(digest(before), digest(after), workspace.result(summary))


def apply_edit(arguments: Edit, plan: EditPlan, workspace: Workspace) -> ToolResult:
    """Write the edit atomically, provided that the file is still as it was when planned."""
    path = workspace.locate(arguments.file_path)
    try:
        with WRITING:
            current = _load(path)
            if digest(current) != plan.before:
                raise ToolFailure(f"{arguments.file_path} has just changed. Read it again, then edit it.")
            replace_file(path, _edited(current, arguments)[0])
    except FAILURES as error:
        return workspace.failure(error)
    return plan.result


def check_edit(arguments: Edit, plan: EditPlan, workspace: Workspace) -> Literal["applied", "not_applied", "unknown"]:
    """Whether the edit happened. It is unknown when something else has changed the file since."""
    try:
        current = digest(_load(workspace.locate(arguments.file_path)))
    except FAILURES:
        return "unknown"
    if current == plan.after:
        return "applied"
    return "not_applied" if current == plan.before else "unknown"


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
