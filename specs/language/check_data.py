"""A module's enums, records and constants."""

from graphlib import CycleError, TopologicalSorter
from typing import Any, Final

from msgspec import UNSET
from msgspec.structs import replace

from jalon.specs.language import expressions as x
from jalon.specs.language.check_composites import Typer
from jalon.specs.language.compiled import Field
from jalon.specs.language.faults import listed
from jalon.specs.language.modules import UNKNOWN, Module, name_of
from jalon.specs.language.outline import Line
from jalon.specs.language.parsing import Node
from jalon.specs.language.scope import Scope
from jalon.specs.language.values import broken_constraint

_CONSTRAINED: Final = {
    "format": ("Text",),
    "length": ("Text", "List"),
    "min": ("Int", "Float"),
    "max": ("Int", "Float"),
}
_INVALID: Final = "InvalidFieldConstraint"

# The expression of each `define`, by its reference, and of each `default`, by its record's and its field's name.
_Pending = dict[tuple[str, str], Node]


def check_data(module: Module) -> None:
    pending: _Pending = {}
    for ref, line in module.lines("enum"):
        module.program.enums[ref] = tuple(_named(module, line.all("member"), "member"))
    for ref, line in module.lines("record"):
        fields = module.program.records[ref] = {}
        for name, field in _named(module, line.all("field"), "field").items():
            fields[name], default = _field(module, field)
            if default:
                pending[ref, name] = default
                module.build.defaulted.add((ref, name))
    defines = {ref: module.type(line.parts[1]) for ref, line in module.lines("define")}
    pending |= {(ref, ""): line.parts[2] for ref, line in module.lines("define")}
    for ref, name in _in_order(module, pending):
        typer, node = Typer(Scope(module)), pending[ref, name]
        if name:
            _set_default(typer, ref, name, node)
        elif (value := typer.constant(node, defines[ref], f"`{name_of(ref)}`")) is not UNSET:
            module.program.constants[ref], module.build.constant_types[ref] = value, defines[ref]


def _named(module: Module, lines: list[Line], what: str) -> dict[str, Line]:
    named: dict[str, Line] = {}
    for line in lines:
        name = line.parts[0]
        if (first := named.setdefault(name.text, line)) is not line:
            module.repeated(name, f"The {what} `{name.text}` is already declared at line {first.number}.")
    return named


def _field(module: Module, line: Line) -> tuple[Field, Node | None]:
    type, default = module.type(line.parts[1]), None
    given: dict[str, Any] = {}
    for node in line.parts[2:] + [part for below in line.held for part in below.parts]:
        kind = str(node.data)
        if kind in given or (kind == "default" and default):
            module.repeated(node, f"This field has `{kind}` twice.")
        elif kind == "default":
            default = node.parts[0]
        elif type.name in _CONSTRAINED[kind]:
            given[kind] = _constraint(module, node)
        elif type != UNKNOWN:
            hint = f"`{kind}` is for {listed(_CONSTRAINED[kind], 'and')}."
            module.report(node, _INVALID, f"A field of type {type} can't have `{kind}`.", hint)
    field = Field(type=type, **given)
    if field.min is not None and field.max is not None and field.min > field.max:
        module.report(line, _INVALID, "`min` is above `max`, so no value fits.", "Swap them.")
        field = Field(type=type)
    return field, default


def _constraint(module: Module, node: Node) -> Any:
    if node.data == "format":
        if node.parts[0].text == "digits":
            return "digits"
        module.report(node.parts[0], _INVALID, "There is no such format.", 'The only one is "digits".')
        return None
    literals = node.parts if node.data == "length" else node.parts[0].parts
    typed = [Typer(Scope(module)).infer(literal) for literal in literals]
    numbers = [it.value for it, type in typed if isinstance(it, x.Constant) and type != UNKNOWN]
    if len(numbers) < len(literals):
        return None
    if node.data != "length":
        return -numbers[0] if node.parts[0].text.startswith("-") else numbers[0]
    if numbers[0] > numbers[-1]:
        module.report(node, _INVALID, "The least length is above the greatest, so no value fits.", "Swap them.")
        return None
    return numbers[0], numbers[-1]


def _set_default(typer: Typer, ref: str, name: str, node: Node) -> None:
    fields = typer.module.program.records[ref]
    value = typer.constant(node, fields[name].type, f"The default of `{name}`", "InvalidFieldDefault")
    if value is not UNSET and (broken := broken_constraint(fields[name], value)):
        typer.report(node, "InvalidFieldDefault", f"The default of `{name}` {broken}.", "Change it, or the constraint.")
    else:
        fields[name] = replace(fields[name], default=value)


def _in_order(module: Module, pending: _Pending) -> list[tuple[str, str]]:
    """Each constant after those that it is made of."""
    needs = {key: [it for it in _needed(module, node) if it in pending] for key, node in pending.items()}
    while True:
        try:
            return list(TopologicalSorter(needs).static_order())
        except CycleError as error:
            circle = error.args[1][::-1]
            names = " -> ".join(f"{name_of(ref)}.{name}".rstrip(".") for ref, name in circle)
            message = f"This constant is made of itself: {names}."
            module.report(pending[circle[0]], "ConstantCycleDetected", message, "Give one of them a literal.")
            needs |= {key: [] for key in circle}


def _needed(module: Module, expression: Node) -> list[tuple[str, str]]:
    needed = []
    for node in expression.walk():
        if node.data == "word" and (ref := module.visible["define"].get(node.text)):
            needed.append((ref, ""))
        elif node.data == "construction" and (ref := module.visible["type"].get(node.parts[0].text)):
            given = {assignment.parts[0].text for assignment in node.parts[1:]}
            needed += [(ref, name) for name in module.program.records.get(ref, ()) if name not in given]
    return needed
