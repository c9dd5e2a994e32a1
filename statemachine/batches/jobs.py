"""From a row's cells to a call: by the workflow's annotations, or through an agent's task."""

import functools
import operator
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, Final

import msgspec

from jalon.journal.values.canonical import is_for_pydantic, is_model, plain
from jalon.journal.values.codec import Codec
from jalon.journal.values.keys import input_keys
from jalon.journal.values.registry import registered
from jalon.journal.values.scalars import base_of
from jalon.journal.values.shapes import Shape, is_pydantic_dataclass
from jalon.specs.tables import Converter, Field, Row, Snapshot, Table, read_table
from jalon.statemachine.batches.spec import Job, PassSpec
from jalon.statemachine.core.frontend import InvalidInput, WorkflowCall
from jalon.statemachine.core.runs import AnyWorkflow

# Other braces stay as they are, so a task may show JSON.
_PLACEHOLDER: Final = re.compile(r"\{\{|\}\}|\{(\w[\w .-]*)\}")


class RowJob:
    """`arguments` gives a row's as JSON values by name, or raises BadRow."""

    def __init__(self, spec: PassSpec, workflow: AnyWorkflow, rows: Snapshot | None) -> None:
        self._job = job = spec.job
        self.workflow = workflow
        self.warnings: list[str] = []
        self.decimal_columns: set[str] = set()
        self._record = ""
        self._field_of: dict[str | None, str] = {}
        self._program = None
        self._has_pydantic_dataclass = False
        if job.target.kind == "program":
            from jalon.statemachine.strategies.rows import ProgramRows

            self._program = ProgramRows(job.fixed)
            parameters, record = self._program.parameters, self._program.record
        else:
            parameters = {name: Field(*found) for name, found in self.workflow.signature.parameters().items()}
            record = _record_fields(parameters) if job.task is None else None
            shapes = (Shape(field.annotation) for field in parameters.values())
            self._has_pydantic_dataclass = any(shape.has_pydantic_dataclass for shape in shapes)
        names = _columns_in(job.task) if job.task is not None else list(record or parameters)
        expected = [*names, *filter(None, [spec.key])]
        for name in spec.options.get("columns", {}).keys() - {*expected, *parameters}:
            raise InvalidInput(f"--column names {name!r}, which {job.name} doesn't take. It takes: {', '.join(names)}.")
        options = spec.options | {"encoding": spec.encoding, "keeps_punctuation": spec.naming == 1}
        self.table = read_table(spec.source, expected=expected, rows=rows, **options)
        self._key = spec.key and require_column(self.table, spec.key, "The key")
        self.arguments: Callable[[Row], dict[str, Any]]
        if job.task is not None:
            self.arguments = self._from_task(job.task)
        elif record is not None and self.table.column(name := next(iter(parameters))) is None:
            convert = self._converter(record or dict.fromkeys(self.table.columns, Field(Any, False)))
            self._record = name
            self.arguments = lambda row: {name: convert(row)}
        else:
            self.arguments = self._converter(parameters)
        if program := self._program:
            by_name = self.arguments
            self.arguments = lambda row: {"inputs": program.inputs(by_name(row), self._record)}

    def _converter(self, fields: dict[str, Field]) -> Callable[[Row], dict[str, Any]]:
        if not any(self.table.column(name) or field.required for name, field in fields.items()):
            raise InvalidInput(
                f"No column of {self.table.path} is an argument of {self._job.name}, so every row would be the same. "
                f"Its arguments: {', '.join(fields) or 'none'}. The columns: {', '.join(self.table.columns)}."
            )
        try:
            converter = Converter(
                self.table, {name: _for_cells(field) for name, field in fields.items()}, [self._key or ""]
            )
        except TypeError as error:
            raise InvalidInput(f"The arguments of {self._job.name} can't be read from cells: {error}") from None
        self.warnings, self.decimal_columns = converter.warnings, converter.decimals
        self._field_of = {self.table.column(name): name for name in fields}
        return converter.convert

    def _from_task(self, task: str) -> Callable[[Row], dict[str, Any]]:
        table = self.table
        columns = {name: require_column(table, name, "The task") for name in _columns_in(task)}
        if not columns:
            raise InvalidInput(f"The task must name a column, as in {{{next(iter(table.columns), 'column')}}}.")

        check = cell_checker(table, columns.values())
        self.warnings = check.warnings

        def fill(row: Row) -> dict[str, Any]:
            check.convert(row)
            text = _PLACEHOLDER.sub(lambda found: table.text(row, columns[found[1]]) if found[1] else found[0][0], task)
            return {"task": text}

        return fill

    def identifying(self, arguments: msgspec.Raw) -> dict[str, Any]:
        """A row's arguments, checked, in the form from which its key is made."""
        given = call_for(self._job, self.workflow, arguments).given
        if self._has_pydantic_dataclass:
            with suppress(InvalidInput):
                given = call_for(self._job, self.workflow, arguments, Codec.reread).given
        return {name: value for name, value in given.items() if name != self.workflow.signature.receiver}

    def value_in(self, column: str, arguments: dict[str, Any]) -> object:
        """What a column's cell became among a row's arguments; None if it is not one of them."""
        arguments = arguments["inputs"] if self._program else arguments
        return (arguments[self._record] if self._record else arguments).get(self._field_of.get(column, ""))


def call_for(
    job: Job,
    workflow: AnyWorkflow,
    arguments: bytes | msgspec.Raw,
    decode: Callable[[Codec, msgspec.Raw], Any] = Codec.read,
) -> WorkflowCall[Any]:
    if job.fixed:
        arguments = msgspec.json.encode(job.fixed | msgspec.json.decode(arguments))
    call = workflow.call(workflow.signature.load(arguments, decode))
    call.name, call.target, call.cwd = job.name, job.target, job.cwd
    return call


def require_column(table: Table, name: str, who: str) -> str:
    if column := table.column(name):
        return column
    raise InvalidInput(
        f"{who} names {name!r}, which {table.path} lacks. Its columns: {', '.join(table.columns)}. "
        f"Name one of those, or give it this name with --column {name}=COLUMN."
    )


def cell_checker(table: Table, columns: Iterable[str]) -> Converter:
    """For cells that are used as text: it still refuses a shifted row, or a spreadsheet's error."""
    return Converter(table, dict.fromkeys(columns, Field(Any, False)))


def _columns_in(task: str) -> list[str]:
    return [name for name in _PLACEHOLDER.findall(task) if name]


def _record_fields(parameters: dict[str, Field]) -> dict[str, Field] | None:
    """The fields of the first argument, if it is a record and the only one needed. A dict has none of its own."""
    first, *others = parameters.values() or [Field(None, False)]
    shape = Shape(first.annotation)
    kind = shape.kind
    if any(other.required for other in others):
        return None
    if kind is Any or kind is dict:
        return {}
    if (is_model(kind) and not registered(kind)) or is_pydantic_dataclass(kind):
        return _pydantic_fields(kind)
    if shape.form == "fields" and not shape.is_named_tuple:
        return {part.key: Field(part.shape.annotation, part.required) for part in shape.parts}
    return None


def _pydantic_fields(kind: Any) -> dict[str, Field]:
    """A column for each key that validation reads. With a choice of keys, it is left to say which is lacking."""
    found = {}
    for name, paths in input_keys(kind).items():
        field = kind.__pydantic_fields__[name]
        # Format 1 read a field with a plain alias from that column alone, and rows' keys depend on it.
        paths = [(field.alias,)] if (field.alias,) in paths and isinstance(field.validation_alias, str) else paths
        for key, *inner in paths:
            annotation = dict[str, Any] | list[Any] if inner else field.annotation
            found[str(key)] = Field(annotation, field.is_required() and len(paths) == 1)
    return found


def _for_cells(field: Field) -> Field:
    """The converter knows only what msgspec does. For the rest, it is told which kinds of JSON to make of a cell."""
    shape = Shape(field.annotation)
    members = shape.members if shape.form == "union" else [shape]
    if shape.decoder and not any(map(_is_foreign, members)):
        return field
    return Field(functools.reduce(operator.or_, (kind for it in members for kind in _json_kinds(it))), field.required)


def _is_foreign(shape: Shape) -> bool:
    if shape.form != "leaf" or (is_model(shape.kind) and not registered(shape.kind)):
        return False
    return bool(registered(shape.kind)) or is_for_pydantic(shape.kind) or base_of(shape.kind) not in (None, shape.kind)


def _json_kinds(shape: Shape) -> list[Any]:
    if shape.form == "choice":
        return [type(value) for value in plain(shape.choices)]
    if shape.form != "leaf" or is_model(shape.kind):
        return [dict, list]
    if registered(shape.kind):
        return [dict, list, str]
    base = base_of(shape.kind) or shape.kind
    return [base if base in (bool, int, float, type(None)) else str]
