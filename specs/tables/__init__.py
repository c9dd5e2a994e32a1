"""A batch's input file, read into checked values, and its output file."""

from jalon.specs.tables.converter import Converter, Field
from jalon.specs.tables.reading import read_table
from jalon.specs.tables.rows import BadRow, Row
from jalon.specs.tables.table import Table
from jalon.specs.tables.writing import check_output, write_table

__all__ = ["BadRow", "Converter", "Field", "Row", "Table", "check_output", "read_table", "write_table"]
