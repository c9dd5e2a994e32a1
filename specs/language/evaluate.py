"""The value of a checked expression."""

import math
import operator
from collections.abc import Callable, Mapping
from typing import Any, Final

from jalon.specs.language import expressions as x
from jalon.specs.language import values as v
from jalon.specs.language.compiled import Program

# Each value is bounded, but one expression can make many. A character counts 1, and an item more, as in memory.
MAX_WORK: Final = 64_000_000
_WORK_OF_AN_ITEM: Final = 16


def _quotient(left: int, right: int) -> int:
    return abs(left) // abs(right) * (1 if (left < 0) == (right < 0) else -1)


_OPERATORS: Final[dict[str, Callable[[Any, Any], Any]]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "//": _quotient,
    "%": lambda left, right: left - right * _quotient(left, right),
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
# Text sorts by UTF-16 code unit, whatever the locale.
_SORT_KEYS: Final[dict[x.Type | None, Callable[[Any], Any]]] = {
    x.DATE: v.instant_of,
    x.TEXT: lambda text: text.encode("utf-16-be"),
}


def evaluate(program: Program, expression: x.Expression, names: Mapping[str, object], tick: Callable[[], None]) -> Any:
    """Changes nothing, and calls `tick` at each turn of a comprehension. Raises ValueFault."""
    value = _Evaluation(program, names, tick).of(expression)
    if isinstance(value, list | dict) and not isinstance(expression, x.Name | x.Access | x.Defined):
        v.measure(value, "The value")
    return value


def _calculate(sign: str, left: Any, right: Any) -> Any:
    try:
        result = _OPERATORS[sign](left, right)
    except ZeroDivisionError:
        raise v.ValueFault("DivisionByZero", f"The right side of `{sign}` is zero") from None
    if isinstance(result, int) and abs(result) > v.MAX_INT:
        raise v.ValueFault("IntOutOfRange", f"The result of `{sign}` is outside ±{v.MAX_INT}, the range of an Int")
    if not math.isfinite(result):
        raise v.ValueFault("FloatNotFinite", f"The result of `{sign}` is too large for a Float")
    return result


class _Evaluation:
    def __init__(self, program: Program, names: Mapping[str, object], tick: Callable[[], None]) -> None:
        self._program = program
        self._names = names
        self._tick = tick
        self._each: dict[str, Any] = {}
        self._work = 0

    def of(self, expression: x.Expression) -> Any:
        match expression:
            case x.Name(name):
                return self._each[name] if name in self._each else self._names[name]
            case x.Constant(value):
                return value
            case x.Defined(ref):
                return self._program.constants[ref]
            case x.Access(of, fields):
                value = self.of(of)
                for name in fields:
                    value = value[name]
                return value
            case x.Logic(word, operands):
                return (all if word == "and" else any)(map(self.of, operands))
            case x.Compare(sign, left, right, type):
                return self._compare(sign, self.of(left), self.of(right), type)
            case x.Arithmetic(signs, operands):
                value = self.of(operands[0])
                for sign, operand in zip(signs, operands[1:], strict=True):
                    value = _calculate(sign, value, self.of(operand))
                return value
            case x.Joined(parts):
                return self._join([v.as_text(self.of(part)) for part in parts], "")
            case x.Items(items):
                self._spend(items=len(items))
                return [self.of(item) for item in items]
            case x.Comprehension():
                return self._comprehend(expression)
            case x.Record():
                return self._record(expression)
            case x.Apply(name, arguments, type):
                return self._apply(name, type, *map(self.of, arguments))

    def _spend(self, *, items: int = 0, characters: int = 0) -> None:
        self._work += items * _WORK_OF_AN_ITEM + characters
        if self._work > MAX_WORK:
            raise v.ValueFault("ExpressionTooCostly", "One expression handles too many items or characters. Split it")

    def _compare(self, sign: str, left: Any, right: Any, type: x.Type) -> Any:
        if sign in ("==", "!="):
            return self._equal(left, right, type) == (sign == "==")
        if type == x.DATE:
            left, right = v.instant_of(left), v.instant_of(right)
        return _OPERATORS[sign](left, right)

    def _equal(self, left: Any, right: Any, type: x.Type) -> bool:
        pairs = [(left, right, type)]
        while pairs:
            left, right, type = pairs.pop()
            self._spend(items=1)
            if isinstance(left, list | dict) and len(left) != len(right):
                return False
            if type.of and type.name == "List":
                pairs += [(*pair, type.of) for pair in zip(left, right, strict=True)]
            elif type.of:
                pairs += [(left["value"], right["value"], type.of)] if left["present"] else []
            elif (fields := v.fields_of(self._program, type)) is not None:
                pairs += [(left[name], right[name], field.type) for name, field in fields.items()]
            elif left != right and (type != x.DATE or v.instant_of(left) != v.instant_of(right)):
                return False
        return True

    def _join(self, texts: list[str], between: str) -> str:
        characters = sum(map(len, texts)) + len(between) * max(len(texts) - 1, 0)
        v.check_size("The Text", characters=characters)
        self._spend(items=len(texts), characters=characters)
        return between.join(texts)

    def _comprehend(self, expression: x.Comprehension) -> list[Any]:
        made = []
        for item in self.of(expression.items):
            self._each[expression.each] = item
            self._tick()
            self._spend(items=1)
            if expression.condition is None or self.of(expression.condition):
                made.append(self.of(expression.value))
        self._each.pop(expression.each, None)
        return made

    def _record(self, expression: x.Record) -> dict[str, Any]:
        type = x.Type(expression.type)
        fields = v.fields_of(self._program, type) or {}
        self._spend(items=len(fields))
        copied = self.of(expression.copies) if expression.copies else {}
        made = {name: copied.get(name, field.default) for name, field in fields.items()}
        for name, part in expression.fields.items():
            made[name] = self.of(part)
            if broken := v.broken_constraint(fields[name], made[name]):
                raise v.ValueFault("FieldConstraintViolated", f"`{type}.{name}` {broken}")
        return made

    def _apply(self, name: str, type: x.Type | None, first: Any, second: Any = None) -> Any:
        match name:
            case "not":
                return not first
            case "float":
                return float(first)
            case "some":
                return {"present": True, "value": first}
            case "date":
                if v.instant_of(first) is None:
                    raise v.ValueFault("InvalidDate", f"`date` needs {v.DATE_FORMS}")
                return first
            case "sum":
                self._spend(items=len(first))
                total = 0.0 if type == x.FLOAT else 0
                # Python's own sum of floats differs between its versions, and a replay must not.
                for number in first:
                    total = _calculate("+", total, number)
                return total
            case "sort":
                self._spend(items=len(first), characters=sum(map(len, first)) if type == x.TEXT else 0)
                return sorted(first, key=_SORT_KEYS.get(type))
            case "concat":
                v.check_size("The List", parts=len(first) + len(second))
                self._spend(items=len(first) + len(second))
                return first + second
        return self._join(first, second)
