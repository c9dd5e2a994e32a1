"""From rows to the arguments of a target."""

import difflib
from collections.abc import Collection, Mapping
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any, Final, NamedTuple
from uuid import UUID

import msgspec
from msgspec import inspect as kinds

from jalon.common.decoding import decode_model_or_path
from jalon.specs.tables.habits import Habits
from jalon.specs.tables.names import fold, trim
from jalon.specs.tables.rows import BadRow, BadValue, FlawedCells, Row
from jalon.specs.tables.table import Table
from jalon.specs.tables.totals import Totals
from jalon.specs.tables.values import Parser, Parsers, is_untyped, list_members
from jalon.specs.text import InvalidFile

_MOST_NAMED: Final = 10
_UNCONSTRAINED: Final = (Any, str, int, float, Decimal, bool, date, datetime, time, timedelta, UUID)


class Field(NamedTuple):
    annotation: Any
    required: bool


class Converter:
    """Gives the same values for a row however its file spells them."""

    def __init__(self, table: Table, fields: Mapping[str, Field], also_used: Collection[str] = ()) -> None:
        columns = _match_columns(table, fields)
        unused = [column for column in table.columns if column not in (*columns.values(), *also_used)]
        if missing := [name for name, field in fields.items() if field.required and name not in columns]:
            raise InvalidFile(
                f"{table.path} has no column for {', '.join(map(repr, missing))}. "
                f"Its columns are {', '.join(map(repr, table.columns))}. Rename or add one in its header, or give "
                f"--column {missing[0]}=HEADER{' or --delimiter' * bool(table.separator and len(table.columns) == 1)}."
            )
        self.warnings = table.warnings + _warn_of_unused(table, unused, fields, columns)
        parsers = {column: Parsers(Habits(table, column)) for column in table.columns}
        self._bindings = [
            (name, column, _check(parsers[column], fields[name].annotation), fields[name].required)
            for name, column in columns.items()
        ]
        self._kinds = {name: list_members(kinds.type_info(fields[name].annotation)) for name in columns}
        self.decimals = {columns[name] for name, found in self._kinds.items() if kinds.DecimalType() in found}
        self._used = set(columns.values())
        self._totals = Totals(table, {column: found.read_number for column, found in parsers.items()})

    def convert(self, row: Row) -> dict[str, Any]:
        """Plain JSON values by field name, which decode into the annotations. BadRow if one wouldn't."""
        line, cells = row
        self._totals.refuse(row)
        if isinstance(cells, FlawedCells):
            for flaw in cells.flaws:
                if flaw.spoils_row or flaw.column in self._used:
                    raise BadRow(line, flaw.column, flaw.value, flaw.problem)
        values = {}
        for name, column, parse, required in self._bindings:
            value = cells[column]
            if isinstance(value, str):
                value = value.strip() if value.isascii() else trim(value)
            try:
                if value is not None and value != "":
                    values[name] = parse(value)
                elif required:
                    values[name] = self._fill(name, value, parse)
            except BadValue as error:
                raise BadRow(line, column, cells[column], str(error)) from None
        return values

    def _fill(self, name: str, empty: str | None, parse: Parser) -> Any:
        for kind in sorted(self._kinds[name], key=lambda kind: isinstance(kind, kinds.StrType)):
            choices = kind.values if isinstance(kind, kinds.LiteralType) else ()
            if is_untyped(kind):
                return empty
            if isinstance(kind, kinds.NoneType) or None in choices:
                return None
            if empty == "" and (isinstance(kind, kinds.StrType) or "" in choices):
                return parse("")
        raise BadValue(f"is empty, but {name!r} needs a value. Fill it in, or give {name!r} a default.")


def _match_columns(table: Table, fields: Mapping[str, Field]) -> dict[str, str]:
    # With fields `x` and `X`, a column spelt like one of them isn't also the other's.
    columns = {name: table.column(name) for name in fields}
    chosen = table.options.columns
    return {name: it for name, it in columns.items() if it and (it == name or it not in fields or name in chosen)}


def _warn_of_unused(
    table: Table, unused: list[str], fields: Mapping[str, Field], columns: Mapping[str, str]
) -> list[str]:
    unfilled = {fold(name): name for name in fields if name not in columns}
    filled = {fold(name): name for name in columns}
    warnings, others = [], []
    for column in unused:
        if name := filled.get(fold(column)):
            warnings.append(f"{table.path}: column {column!r} is not used, as {name!r} is read from {columns[name]!r}.")
        elif close := difflib.get_close_matches(fold(column), unfilled, n=1, cutoff=0.75):
            warnings.append(f"{table.path}: column {column!r} is not used. Did you mean {unfilled.pop(close[0])!r}?")
        else:
            others.append(column)
    if unfilled and others:
        names, spare = (", ".join(map(repr, list(some)[:_MOST_NAMED])) for some in (unfilled.values(), others))
        warnings.append(
            f"{table.path} has no column for {names}, so the default is used, and nothing reads {spare}. "
            f"If they belong together, give --column {next(iter(unfilled.values()))}=HEADER."
        )
    return warnings


def _check(parsers: Parsers, annotation: Any) -> Parser:
    """The annotation's parser, followed by its constraints and validators if it can have any."""
    parse = parsers.make(kinds.type_info(annotation))
    if annotation in _UNCONSTRAINED:
        return parse
    decoder = msgspec.json.Decoder(annotation, strict=False, dec_hook=decode_model_or_path)

    def parse_and_check(value: object) -> Any:
        parsed = parse(value)
        try:
            decoder.decode(msgspec.json.encode(parsed))
        except Exception as error:  # A user's validator may raise anything.
            raise BadValue(f"doesn't fit its type: {' '.join(str(error).split())}. Correct the value.") from None
        return parsed

    return parse_and_check
