"""The expressions that make and open lists, records and optionals."""

from typing import Final

from msgspec import UNSET

from jalon.specs.language import expressions as x
from jalon.specs.language.check_expressions import (
    AT_FAULT,
    COUNT_HINT,
    MISMATCH,
    NUMBERS,
    ScalarTyper,
    Typed,
    is_empty_list,
)
from jalon.specs.language.faults import MAX_LEVELS, listed, suggest
from jalon.specs.language.modules import UNKNOWN
from jalon.specs.language.parsing import Node
from jalon.specs.language.scope import Scope
from jalon.specs.language.values import broken_constraint

_BUILTINS: Final = {
    "text": "text(value)",
    "date": "date(text)",
    "some": "some(value)",
    "none": "none(Type)",
    "sum": "sum(numbers)",
    "sort": "sort(list)",
    "concat": "concat(list, list)",
    "join": "join(texts, separator)",
}


def _held(wanted: x.Type | None, wrapper: str) -> x.Type | None:
    return wanted.of if wanted and wanted.name == wrapper else UNKNOWN if wanted == UNKNOWN else None


class Typer(ScalarTyper):
    """Checks every kind of expression."""

    def __init__(self, scope: Scope) -> None:
        super().__init__(scope)
        self._rules |= {
            "list": self._items,
            "comprehension": self._comprehension,
            "construction": self._construction,
            "copy": self._copy,
            "builtin": self._builtin,
        }

    def _items(self, node: Node, wanted: x.Type | None) -> Typed:
        parts, type = node.parts, _held(wanted, "List")
        if type is None and all(map(is_empty_list, parts)):
            hint = "Give it one first: `bind items as List of Text = []`."
            self.report(node, MISMATCH, "Nothing here tells the type of this empty list.", hint)
            return AT_FAULT
        typed = [None if is_empty_list(part) else self.infer(part, type) for part in parts]
        if type is None:
            types = [it[1] for it in typed if it]
            type = x.FLOAT if types[0] == x.INT and x.FLOAT in types else types[0]
        items = [
            self.fit(part, it or self.infer(part, type), type, "Each item of this list")
            for part, it in zip(parts, typed, strict=True)
        ]
        return self._wrapped(node, x.Items(tuple(items)), "List", type)

    def _comprehension(self, node: Node, wanted: x.Type | None) -> Typed:
        made, each, source, *filters = node.parts
        items, item_type = self.inside(source, "List", "What follows `in`")
        with self.scope.block():
            name = self.scope.bind(each, item_type)
            condition = self.check(filters[0], x.BOOLEAN, "A condition") if filters else None
            value, type = self._guided(made, _held(wanted, "List"))
        return self._wrapped(node, x.Comprehension(value, name, items, condition), "List", type)

    def _guided(self, node: Node, wanted: x.Type | None) -> Typed:
        typed = self.infer(node, wanted)
        return (self.fit(node, typed, x.FLOAT, ""), x.FLOAT) if (typed[1], wanted) == NUMBERS else typed

    def _wrapped(self, node: Node, expression: x.Expression, wrapper: str, type: x.Type) -> Typed:
        if str(type).count(" of ") >= MAX_LEVELS:
            self.report.too_deep(node, "The type of this expression")
            return AT_FAULT
        return AT_FAULT if type == UNKNOWN else (expression, x.Type(wrapper, type))

    def _construction(self, node: Node, _: x.Type | None) -> Typed:
        build, type = self.module.build, self._record_type(node.parts[0], self.module.type(node.parts[0]))
        given = self._assignments(node, type)
        if type == UNKNOWN or type.name in build.damaged:
            return AT_FAULT
        fields = build.program.records[type.name]
        left_out = [name for name in fields if name not in given]
        missing = [name for name in left_out if (type.name, name) not in build.defaulted]
        if missing and given.keys() <= fields.keys():
            hint = f"Add `{missing[0]} as ...`, or give the field a `default`."
            self.report(node.parts[0], "MissingRecordField", f"This {type} lacks {listed(missing, 'and')}.", hint)
        if any(fields[name].default is UNSET for name in left_out):
            return AT_FAULT
        return x.Record(type.name, given), type

    def _copy(self, node: Node, _: x.Type | None) -> Typed:
        original, type = self.infer(node.parts[0])
        type = self._record_type(node.parts[0], type)
        return x.Record(type.name, self._assignments(node, type), original), type

    def _record_type(self, node: Node, type: x.Type) -> x.Type:
        if type.name in self.module.program.records:
            return type
        if type != UNKNOWN:
            hint = "`record` and `copy` make only what a `type` declares."
            self.report(node, MISMATCH, f"{type} is not a declared record.", hint)
        return UNKNOWN

    def _assignments(self, node: Node, type: x.Type) -> dict[str, x.Expression]:
        given: dict[str, x.Expression] = {}
        for name, value in (assignment.parts for assignment in node.parts[1:]):
            if name.text in given:
                self.module.repeated(name, f"The field `{name.text}` is given twice.")
            wanted = self.field_type(type, name)
            typed = self.infer(value, wanted)
            made = given[name.text] = self.fit(value, typed, wanted, f"The field `{name.text}`")
            if wanted == UNKNOWN:
                self.unknowns += 1
            elif typed[1] == wanted and isinstance(made, x.Constant):
                field = self.module.program.records[type.name][name.text]
                if broken := broken_constraint(field, made.value):
                    message = f"`{type}.{name.text}` {broken}."
                    self.report(value, "FieldConstraintViolated", message, "Change the value, or the constraint.")
        return given

    def _builtin(self, node: Node, wanted: x.Type | None) -> Typed:
        word, *arguments = node.parts
        if (name := word.text) not in _BUILTINS:
            hint = suggest(name, _BUILTINS, f"The built-ins are {listed(_BUILTINS, 'and')}.")
            if name in ("len", "length", "count", "size"):
                hint = COUNT_HINT
            elif name[0].isupper():
                hint = "Call a function on a line of its own, with `with` and `into` under it."
            self.report(word, "UnknownReference", f"There is no built-in named `{name}`.", hint)
            return AT_FAULT
        is_type = bool(arguments) and arguments[0].data in ("word", "wrapped")
        if len(arguments) != _BUILTINS[name].count(",") + 1 or (name == "none" and not is_type):
            self.report(node, MISMATCH, f"`{name}` can't take these arguments.", f"Write `{_BUILTINS[name]}`.")
            return AT_FAULT
        first, what = arguments[0], f"The argument of `{name}`"
        match name:
            case "text":
                return x.Joined((self.printable(first),)), x.TEXT
            case "date":
                date = x.Apply("date", (self.check(first, x.TEXT, what),))
                return AT_FAULT if first.data == "text" and self.fold(first, date) is UNSET else (date, x.DATE)
            case "some":
                value, type = self._guided(first, _held(wanted, "Optional"))
                return self._wrapped(node, x.Apply("some", (value,)), "Optional", type)
            case "none":
                return self._wrapped(node, x.Constant({"present": False}), "Optional", self.module.type(first))
            case "join":
                texts = self.check(first, x.Type("List", x.TEXT), "The first argument of `join`")
                return x.Apply("join", (texts, self.check(arguments[1], x.TEXT, "A separator"))), x.TEXT
            case "concat":
                return self._concat(node, wanted)
        return self._sum_or_sort(name, first, wanted)

    def _concat(self, node: Node, wanted: x.Type | None) -> Typed:
        order = -1 if is_empty_list(node.parts[1]) else 1
        leading, other = node.parts[1:][::order]
        first, item_type = self.inside(leading, "List", "Each argument of `concat`", wanted)
        type = self._wrapped(node, first, "List", item_type)[1]
        second = self.check(other, type, "The other argument of `concat`")
        return x.Apply("concat", (first, second)[::order]), type

    def _sum_or_sort(self, name: str, node: Node, wanted: x.Type | None) -> Typed:
        if name == "sum":
            wanted = x.Type("List", wanted) if wanted in NUMBERS and is_empty_list(node) else None
        items, type = self.inside(node, "List", f"The argument of `{name}`", wanted)
        allowed = NUMBERS if name == "sum" else (*NUMBERS, x.TEXT, x.DATE)
        if type in allowed and name == "sum":
            return x.Apply("sum", (items,), type), type
        if type in allowed:
            return x.Apply("sort", (items,), type), x.Type("List", type)
        if type != UNKNOWN:
            hint = f"Give it a list of {listed(map(str, allowed))}, such as `[item.field for item in items]`."
            self.report(node, MISMATCH, f"`{name}` can't take List of {type}.", hint)
        return AT_FAULT
