"""The Write tool."""

from codecs import BOM_UTF8
from pathlib import Path
from typing import Annotated

from msgspec import Meta

from jalon.providers.tools.files import SAMPLE_BYTES, WRITING, open_regular, replace_file, uses_crlf
from jalon.providers.tools.results import ToolResult
from jalon.providers.tools.workspace import Arguments, ToolFailure, Workspace, failures_as_results


class Write(Arguments, frozen=True):
    """Create a file, with its folders, or replace all of its content. A file that exists keeps its style
    of line ending. To change part of a file, use Edit."""

    file_path: Annotated[str, Meta(description="Absolute, or relative to the working directory.")]
    content: Annotated[str, Meta(description="The whole text of the file.")]


@failures_as_results
def write(arguments: Write, workspace: Workspace) -> ToolResult:
    """Atomic, and the same in effect and in result when it is repeated."""
    if arguments.file_path.endswith("/"):
        raise ToolFailure(f"{arguments.file_path} names a folder. Add the file's name.")
    path = workspace.locate(arguments.file_path)
    with WRITING:
        data = _in_style_of(path, arguments.content.encode())
        replace_file(path, data)
    return workspace.result(f"Wrote {len(data)} bytes to {arguments.file_path}.")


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
