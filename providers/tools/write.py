"""The Write tool."""

import functools
import os
from codecs import BOM_UTF8
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from msgspec import Meta

from jalon.providers.tools import changes
from jalon.providers.tools.changes import Change
from jalon.providers.tools.files import SAMPLE_BYTES, open_regular, uses_crlf
from jalon.providers.tools.results import ToolResult
from jalon.providers.tools.workspace import Arguments, ToolFailure, Workspace, failures_as_results


class Write(Arguments, frozen=True):
    """Create a file, with its folders, or replace all of its content. A file that exists keeps its style
    of line ending. To change part of a file, use Edit."""

    file_path: Annotated[str, Meta(description="Absolute, or relative to the working directory.")]
    content: Annotated[str, Meta(description="The whole text of the file.")]


@failures_as_results
def plan_write(arguments: Write, workspace: Workspace) -> Change:
    """What the write would do, or why it can't be done. Nothing is written."""
    if arguments.file_path.endswith("/"):
        raise ToolFailure(f"{arguments.file_path} names a folder. Add the file's name.")
    path, old = workspace.locate(arguments.file_path), None
    with suppress(FileNotFoundError), open_regular(path) as file:
        old = file.read() if os.fstat(file.fileno()).st_size <= changes.MAX_BYTES else None
    data = _in_style_of(path, arguments.content.encode())
    return changes.describe(path, old, data, f"Wrote {len(data)} bytes to {arguments.file_path}.", workspace)


def write(
    arguments: Write, workspace: Workspace, change: Change | None = None, *, is_repeat: bool = False
) -> ToolResult:
    """With no `change`, it replaces whatever the file holds now."""
    if isinstance(planned := change or plan_write(arguments, workspace), ToolResult):
        return planned
    content = functools.partial(_in_style_of, workspace.locate(arguments.file_path), arguments.content.encode())
    return changes.apply(arguments.file_path, planned, content, workspace, is_repeat=is_repeat)


def _in_style_of(path: Path, data: bytes) -> bytes:
    """Read shows neither a byte-order mark nor CRLF, so a model can't be expected to write them back."""
    try:
        with open_regular(path) as file:
            sample = file.read(SAMPLE_BYTES)
    except FileNotFoundError:
        return data
    if b"\r" not in data and b"\0" not in sample and uses_crlf(sample):
        data = data.replace(b"\n", b"\r\n")
    return BOM_UTF8 + data.removeprefix(BOM_UTF8) if sample.startswith(BOM_UTF8) else data
