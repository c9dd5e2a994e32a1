"""Finding the header among the first rows of a sheet or a delimited file."""

import re
import statistics
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any, Final, NamedTuple

from jalon.specs.tables.names import fold
from jalon.specs.tables.texts import to_text

SAMPLE_ROWS: Final = 60
_NUMBER_OR_DATE: Final = re.compile(r"[-+]?\d[\d.,/: -]*")

# A row as the file holds it: the line where it starts, and its cells by position.
Record = tuple[int, list[Any]]


class Header(NamedTuple):
    line: int
    names: list[str]
    matches: int
    above: list[Record]
    below: list[Record]


def find_header(records: Iterable[Record], expected: Sequence[str]) -> Header | None:
    """The row with the most `expected` names or, failing that, the first that isn't a title."""
    texts = ((line, [to_text(cell) for cell in cells]) for line, cells in records)
    sample = list(islice((record for record in texts if any(record[1])), SAMPLE_ROWS))
    if not sample:
        return None
    wanted = {fold(name) for name in expected}
    matches = [len(wanted.intersection(map(fold, filter(None, cells)))) for _, cells in sample]
    if any(matches):
        # "Customer: ACME" above the table can hold a name too, but is narrower than the header.
        index = max(range(len(sample)), key=lambda at: (matches[at], measure_reach(sample[at][1])))
    else:
        index = _skip_titles([cells for _, cells in sample])
    return Header(*sample[index], matches[index], sample[:index], sample[index + 1 :])


def measure_reach(cells: Sequence[str]) -> int:
    """How many cells there are up to the last that isn't empty."""
    return max((at + 1 for at, cell in enumerate(cells) if cell), default=0)


def _skip_titles(rows: list[list[str]]) -> int:
    usual_reach = max(statistics.multimode(map(measure_reach, rows)))
    for index, cells in enumerate(rows):
        if measure_reach(cells) >= usual_reach and not cells[0].startswith("# "):
            # If this row holds data, what came before was a narrow header and no title.
            return 0 if any(map(_NUMBER_OR_DATE.fullmatch, cells)) else index
    return 0
