"""A program's parameters as the columns of a batch."""

import datetime
from collections.abc import Mapping
from typing import Any, Final, Literal

from msgspec import UNSET

from jalon.specs.language.expressions import Type
from jalon.specs.tables import Field
from jalon.statemachine.strategies.launch import check_inputs, decode

_SCALARS: Final = {"Text": str, "Boolean": bool, "Int": int, "Float": float, "Date": datetime.date}


class ProgramRows:
    """`record` has the fields of its one parameter, if that is a record: they may be the columns instead."""

    def __init__(self, recorded: Mapping[str, Any]) -> None:
        self._program, self._ref = decode(recorded["program"]), recorded["entry"]
        self._takes = self._program.routines[self._ref].takes
        self.parameters = {name: self._column(kind) for name, kind in self._takes.items()}
        only = next(iter(self._takes.values())) if len(self._takes) == 1 else None
        fields = self._program.records.get(only.name) if only else None
        self.record = None
        if fields:
            self.record = {name: self._column(it.type, it.default is not UNSET) for name, it in fields.items()}

    def _column(self, kind: Type, has_default: bool = False) -> Field:
        is_optional = kind.name == "Optional"
        return Field(self._annotation(kind.of if is_optional and kind.of else kind), not (is_optional or has_default))

    def _annotation(self, kind: Type) -> Any:
        """What is not a scalar is JSON, as it would be in `--input`."""
        if members := self._program.enums.get(kind.name):
            return Literal[members]
        return _SCALARS.get(kind.name) or (list[Any] if kind.name == "List" else dict[str, Any])

    def inputs(self, cells: dict[str, Any], record: str) -> dict[str, Any]:
        """From converted cells; those of the parameter `record`, if named, are its fields. Raises InvalidInput."""
        inputs = _with_optionals(cells, self._takes)
        if record:
            fields, given = self._program.records[self._takes[record].name], cells[record]
            types = {name: it.type for name, it in fields.items() if it.default is UNSET or name in given}
            inputs[record] = _with_optionals(given, types)
        return check_inputs(self._program, self._ref, inputs)


def _with_optionals(cells: dict[str, Any], types: Mapping[str, Type]) -> dict[str, Any]:
    """An Optional's cell holds its value, or nothing."""
    optionals = (name for name, kind in types.items() if kind.name == "Optional")
    return cells | {
        name: {"present": True, "value": cells[name]} if name in cells else {"present": False} for name in optionals
    }
