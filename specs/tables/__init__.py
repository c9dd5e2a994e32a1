"""A batch's input file, read into checked values, and its output file."""

from jalon.specs.tables.converter import Converter, Field
from jalon.specs.tables.options import Options
from jalon.specs.tables.reading import read_table
from jalon.specs.tables.rows import RESULT_COLUMNS, RESULTS, BadRow, Row
from jalon.specs.tables.snapshot import Snapshot
from jalon.specs.tables.table import Table
from jalon.specs.tables.writing import MOST_SHEET_ROWS, check_output, output_format, write_table

__all__ = [
    "MOST_SHEET_ROWS", "RESULTS", "RESULT_COLUMNS", "BadRow", "Converter", "Field", "Options", "Row", "Snapshot",
    "Table", "check_output", "output_format", "read_table", "write_table",
]  # fmt: skip
