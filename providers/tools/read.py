"""The Read tool."""

from collections.abc import Iterator
from typing import Annotated, BinaryIO

from msgspec import Meta

from jalon.providers.tools.files import open_text
from jalon.providers.tools.listing import Cut, Listing
from jalon.providers.tools.results import ToolResult
from jalon.providers.tools.workspace import Arguments, ToolFailure, Workspace, failures_as_results

_PIECE_BYTES = 1 << 16


class Read(Arguments, frozen=True):
    """Read a text file. Each line comes after its number and a tab, which are not part of the file.
    A long file is cut, with a note that gives the offset to continue from."""

    file_path: Annotated[str, Meta(description="Absolute, or relative to the working directory.")]
    offset: Annotated[int, Meta(ge=0, description="The number of the first line to read.")] = 1
    limit: Annotated[int, Meta(ge=1, description="The most lines to read.")] = 2000


@failures_as_results
def read(arguments: Read, workspace: Workspace) -> ToolResult:
    listing = Listing(workspace, arguments.limit)
    number = 0
    with open_text(workspace.locate(arguments.file_path)) as file:
        try:
            for number, line in enumerate(_line_starts(file, listing), start=1):
                if number >= arguments.offset:
                    text = line.decode("utf-8-sig", "replace").removesuffix("\n").removesuffix("\r")
                    listing.add(f"{number}\t{text}")
        except Cut as reason:
            return listing.cut(reason, f"Continue with offset={max(number, arguments.offset)}.")
    if 0 < number < arguments.offset:
        raise ToolFailure(f"{arguments.file_path} ends at line {number}. Give a smaller offset.")
    return listing.whole("[The file is empty.]")


def _line_starts(file: BinaryIO, listing: Listing) -> Iterator[bytes]:
    """The first piece of each line, so that memory stays bounded whatever its length."""
    starts_line = True
    while piece := file.readline(_PIECE_BYTES):
        listing.check_time()
        if starts_line:
            yield piece
        starts_line = piece.endswith(b"\n")
