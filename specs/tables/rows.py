"""A row, and what can be wrong with one."""

from typing import Any, Final, NamedTuple

# The table or sheet that results go to, and the columns that are added to the input's.
RESULTS: Final = "results"
RESULT_COLUMNS: Final = ("state", "result", "error", "run")
_SHOWN_CHARACTERS: Final = 80


class Row(NamedTuple):
    line: int
    cells: dict[str, Any]


class BadRow(Exception):
    """One row can't be used, though the others can. `column` is empty if the whole row is at fault."""

    def __init__(self, line: int, column: str, value: object, problem: str) -> None:
        super().__init__(line, column, value, problem)
        self.line = line
        self.column = column
        self.value = value
        self.problem = problem

    def __str__(self) -> str:
        shown = repr(self.value)
        if len(shown) > _SHOWN_CHARACTERS:
            shown = shown[:_SHOWN_CHARACTERS] + "…"
        place = f"Line {self.line}, column {self.column!r}" if self.column else f"Line {self.line}"
        return f"{place}: {shown} {self.problem}"


class BadValue(Exception):
    """Its message continues a sentence that starts with the value, and ends with the fix."""


class AmbiguousValue(BadValue):
    """It has two readings, so no other type of a union may claim it."""


class Flaw(NamedTuple):
    column: str
    value: object
    problem: str
    spoils_row: bool


class FlawedCells(dict[str, Any]):
    """Cells that carry what the reader found wrong, so that reading goes on and converting refuses."""

    def __init__(self, cells: dict[str, Any], flaws: list[Flaw]) -> None:
        super().__init__(cells)
        self.flaws = flaws
