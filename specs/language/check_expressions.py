"""An expression's tree, checked and compiled."""

import math
from collections.abc import Callable
from typing import Any, Final, Literal

from msgspec import UNSET

from jalon.specs.language import expressions as x
from jalon.specs.language.faults import MAX_LEVELS, listed, suggest
from jalon.specs.language.modules import UNKNOWN, a
from jalon.specs.language.parsing import Node
from jalon.specs.language.scope import Scope
from jalon.specs.language.values import MAX_INT, ValueFault, fields_of

Typed = tuple[x.Expression, x.Type]

AT_FAULT: Final[Typed] = (x.Constant(False), UNKNOWN)
MISMATCH: Final = "IncompatibleExpressionType"
NUMBERS: Final = (x.INT, x.FLOAT)
COUNT_HINT: Final = "Count a list's items with `sum([1 for item in items])`."


def is_empty_list(node: Node) -> bool:
    return node.data == "list" and not node.parts


class ScalarTyper:
    """Checks literals, names, operators and fields. Its subclass `Typer` adds lists, records and built-ins.

    An expression at fault is reported and gets the type UNKNOWN, about which nothing more is said.
    """

    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self.module = scope.module
        self.report = scope.module.report
        self.unknowns = 0
        self._depth = 0
        self._too_deep = False
        self._rules: dict[str, Callable[[Node, x.Type | None], Typed]] = {
            "disjunction": self._logic,
            "conjunction": self._logic,
            "comparison": self._comparison,
            "sum": self._arithmetic,
            "product": self._arithmetic,
            "negation": self._negation,
            "selection": self._selection,
            "template": self._template,
        }

    def infer(self, node: Node, wanted: x.Type | None = None) -> Typed:
        """`wanted` only guides it: it gives `[]` its type, and makes Floats of a list's Ints."""
        while node.data == "parenthesis":
            [node] = node.parts
        if not (rule := self._rules.get(node.data)):
            typed = self._leaf(node)
        elif self._depth < MAX_LEVELS:
            self._depth += 1
            typed = rule(node, wanted)
            self._depth -= 1
        else:
            if not self._too_deep:
                self.report.too_deep(node, "This expression")
            self._too_deep, typed = True, AT_FAULT
        self.unknowns += typed[1] == UNKNOWN
        return typed

    def check(self, node: Node, wanted: x.Type, what: str, code: str = MISMATCH) -> x.Expression:
        return self.fit(node, self.infer(node, wanted), wanted, what, code)

    def fit(self, node: Node, typed: Typed, wanted: x.Type, what: str, code: str = MISMATCH) -> x.Expression:
        expression, type = typed
        if (type, wanted) == (x.INT, x.FLOAT):
            if isinstance(expression, x.Constant):
                return x.Constant(float(expression.value))
            return x.Apply("float", (expression,))
        if type != wanted and UNKNOWN not in (type, wanted):
            given, needed = (type.name, wanted.name) if str(type) == str(wanted) else (type, wanted)
            self.report(node, code, f"{what} must be {needed}, and this is {given}.", self._remedy(type, wanted))
        return expression

    def inside(self, node: Node, wrapper: str, what: str, wanted: x.Type | None = None) -> Typed:
        """A List or an Optional, with the type that it holds."""
        expression, type = self.infer(node, wanted)
        if type.of and type.name == wrapper:
            return expression, type.of
        if type != UNKNOWN:
            hint = "Name a list, or write one: `[a, b]`." if wrapper == "List" else "It is always present: just use it."
            if type.name == "Optional":
                hint = "Open it first, with `if present value as name`."
            self.report(node, MISMATCH, f"{what} must be {a(wrapper)}, and this is {type}.", hint)
        return AT_FAULT

    def constant(self, node: Node, wanted: x.Type, what: str, code: str = MISMATCH) -> Any:
        """Its value, or UNSET after a fault."""
        if variable := next((it for it in _variables(node) if it.text in self.scope.types), None):
            self.report(variable, code, f"{what} must be a constant.", "Write a literal, or the name of a `define`.")
            return UNSET
        before = len(self.report.found), self.unknowns
        expression = self.check(node, wanted, what, code)
        if wanted == UNKNOWN or before != (len(self.report.found), self.unknowns):
            return UNSET
        return self.fold(node, expression)

    def positive(self, node: Node, what: str, code: str, most: int = MAX_INT) -> int | None:
        value = self.constant(node, x.INT, what, code)
        if value is not UNSET and not 0 < value <= most:
            allowed = "from 1 up" if most == MAX_INT else f"from 1 to {most:,}"
            self.report(node, code, f"{what} must be {allowed}, and is {value}.", "Choose one in that range.")
        return None if value is UNSET or value <= 0 else int(value)

    def fold(self, node: Node, expression: x.Expression) -> Any:
        try:
            return self.module.build.fold(expression)
        except ValueFault as fault:
            self.report(node, fault.code, f"{fault.message}.", "Change this value.")
            return UNSET

    def printable(self, node: Node) -> x.Expression:
        expression, type = self.infer(node)
        if type.of or type == x.APPROVAL or type.name in self.module.program.records:
            hint = {"List": "Use `join`.", "Optional": "Open it with `if present`."}.get(type.name, "Name a field.")
            self.report(node, MISMATCH, f"{type} can't be written as Text.", hint)
        return expression

    def _remedy(self, type: x.Type, wanted: x.Type) -> str:
        if type.name == "Optional" and wanted.name != "Optional":
            return "Open it first, with `if present value as name`."
        if wanted.of == type:
            return "Write `some(value)`." if wanted.name == "Optional" else "Write `[value]`."
        if wanted == x.TEXT and not type.of and type.name not in (*self.module.program.records, "Approval"):
            return "Write `text(value)`."
        if wanted.name in self.module.program.enums:
            return f"Write {listed(f'{wanted}.{it}' for it in self.module.program.enums[wanted.name][:8])}."
        known = {
            (x.FLOAT, x.INT): "A Float never becomes an Int. To divide Ints and get one, use `//`.",
            (x.TEXT, x.DATE): 'Write `date("2026-10-21")`.',
        }
        otherwise = "Compare it with something." if wanted == x.BOOLEAN else f"Give a value of type {wanted}."
        return known.get((type, wanted), otherwise)

    def _leaf(self, node: Node) -> Typed:
        text = node.text
        match node.data:
            case "text":
                return x.Constant(text), x.TEXT
            case "boolean":
                return x.Constant(text == "true"), x.BOOLEAN
            case "int" if float(text) <= MAX_INT:
                return x.Constant(int(float(text))), x.INT
            case "int":
                self.report(node, "IntOutOfRange", f"An Int is at most {MAX_INT}.", "Use a Float, or Text.")
            case "float" if math.isfinite(float(text)):
                return x.Constant(float(text)), x.FLOAT
            case "float":
                self.report(node, "FloatNotFinite", "This is too large for a Float.", "Stay under 1.7e308.")
            case "wrapped":
                self.report(node, MISMATCH, "This is a type, and a value is needed.", "Only `none` takes a type.")
            case _ if text in self.scope.types:
                return x.Name(text), self.scope.types[text]
            case _ if ref := self.module.visible["define"].get(text):
                return x.Defined(ref), self.module.build.constant_types.get(ref, UNKNOWN)
            case _:
                self.scope.missing(node)
        return AT_FAULT

    def _logic(self, node: Node, _: x.Type | None) -> Typed:
        word: Literal["and", "or"] = "or" if node.data == "disjunction" else "and"
        operands = [self.check(part, x.BOOLEAN, f"Each side of `{word}`") for part in node.parts]
        return x.Logic(word, tuple(operands)), x.BOOLEAN

    def _negation(self, node: Node, _: x.Type | None) -> Typed:
        operand, type = self.infer(node.parts[0])
        if type not in (x.BOOLEAN, UNKNOWN):
            hint = "`not` binds tighter than a comparison. Write `not (a == b)`."
            self.report(node.parts[0], MISMATCH, f"`not` needs a Boolean, and this is {type}.", hint)
        return (x.Apply("not", (operand,)), type) if type == x.BOOLEAN else AT_FAULT

    def _comparison(self, node: Node, _: x.Type | None) -> Typed:
        first, sign, second, *chained = node.parts
        if chained:
            self.report(chained[0], "AstError", "Comparisons can't be chained.", "Write `a < b and b < c`.")
            return AT_FAULT
        if is_empty_list(first):
            right, other = self.infer(second)
            left, type = self.infer(first, other)
        else:
            left, type = self.infer(first)
            right, other = self.infer(second, type)
        if UNKNOWN in (type, other):
            return AT_FAULT
        if type != other and not (type in NUMBERS and other in NUMBERS):
            self.report(node, MISMATCH, f"{type} can't be compared with {other}.", self._remedy(other, type))
        elif sign.text not in ("==", "!=") and type not in (*NUMBERS, x.DATE):
            self.report(sign, MISMATCH, f"`{sign.text}` orders numbers and Dates, not {type}.", "Use `==` or `!=`.")
        return x.Compare(sign.text, left, right, type), x.BOOLEAN

    def _arithmetic(self, node: Node, _: x.Type | None) -> Typed:
        parts = node.parts
        signs = tuple(sign.text for sign in parts[1::2])
        if set(signs) == {"++"}:
            return x.Joined(tuple([self.check(part, x.TEXT, "Each side of `++`") for part in parts[::2]])), x.TEXT
        operands = [self.infer(part) for part in parts[::2]]
        type = operands[0][1]
        for sign, part, (operand, other) in zip(parts[1::2], parts[2::2], operands[1:], strict=True):
            type = UNKNOWN if UNKNOWN in (type, other) else self._result(sign, type, other)
            if sign.text in ("/", "//", "%") and type != UNKNOWN and operand == x.Constant(0):
                self.report(part, "DivisionByZero", "This divides by zero.", "Divide by something else.")
        return x.Arithmetic(signs, tuple(operand for operand, _ in operands)), type

    def _result(self, sign: Node, left: x.Type, right: x.Type) -> x.Type:
        hint = "Both sides must be Int." if sign.text in ("//", "%") else "Both sides must be Int or Float."
        if "Optional" in (left.name, right.name):
            hint = "Open the Optional first, with `if present value as name`."
        elif sign.text in ("+", "++") and left.name == right.name == "List":
            hint = "Write `concat(a, b)` to join two lists."
        elif sign.text == "+" and x.TEXT in (left, right):
            hint = 'Join Text with `++`, or write a template: `f"{a}{b}"`.'
        elif sign.text == "++" or x.TEXT in (left, right):
            hint = "`++` joins Text to Text, and the other signs take numbers. Convert a number with `text(a + b)`."
        elif left == right == x.INT:
            return x.FLOAT if sign.text == "/" else x.INT
        elif left in NUMBERS and right in NUMBERS and sign.text not in ("//", "%"):
            return x.FLOAT
        self.report(sign, MISMATCH, f"`{sign.text}` can't take {left} and {right}.", hint)
        return UNKNOWN

    def _template(self, node: Node, _: x.Type | None) -> Typed:
        parts = [x.Constant(part.text) if part.data == "piece" else self.printable(part) for part in node.parts]
        return x.Joined(tuple(parts)), x.TEXT

    def _selection(self, node: Node, _: x.Type | None) -> Typed:
        first, *names = node.parts
        is_free = first.data == "word" and first.text not in self.scope.types
        ref = self.module.visible["type"].get(first.text, "") if is_free else ""
        if ref in self.module.program.enums:
            expression, type = self.member(ref, names.pop(0))
        else:
            expression, type = self.infer(first)
        for name in names:
            type = self.field_type(type, name)
        return x.Access(expression, tuple(name.text for name in names)) if names else expression, type

    def field_type(self, type: x.Type, name: Node) -> x.Type:
        fields = fields_of(self.module.program, type)
        if fields and name.text in fields:
            return fields[name.text].type
        if type != UNKNOWN and type.name not in self.module.build.damaged:
            hint = "Only a record has fields."
            if fields:
                hint = suggest(name.text, fields, f"Its fields are {listed(fields, 'and')}.")
            elif type.name == "List" and name.text in ("length", "count", "size"):
                hint = COUNT_HINT
            elif type.name == "Optional":
                hint = "Open it first, with `if present value as name`."
            self.report(name, "UnknownField", f"{type} has no field `{name.text}`.", hint)
        return UNKNOWN

    def member(self, ref: str, name: Node) -> Typed:
        members, type = self.module.program.enums[ref], x.Type(ref)
        if name.text in members:
            return x.Constant(name.text), type
        if ref not in self.module.build.damaged:
            hint = suggest(name.text, members, f"Its members are {listed(members, 'and')}.")
            self.report(name, "UnknownEnumMember", f"{type} has no member `{name.text}`.", hint)
        return AT_FAULT


def _variables(node: Node) -> list[Node]:
    """The words that stand for values, and so not those that name fields or built-ins."""
    found, nodes = [], [node]
    for it in nodes:
        if it.data == "word":
            found.append(it)
        parts = it.parts
        nodes += parts[:1] if it.data == "selection" else parts[1:] if it.data in ("builtin", "assignment") else parts
    return found
