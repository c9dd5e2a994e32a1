"""Types and expressions, as compiled. Chains of operators are flat, so only brackets make an expression deep."""

from typing import Any, Final, Literal

from msgspec import Struct


class Type(Struct, frozen=True, omit_defaults=True):
    """`name` is Text, Boolean, Int, Float, Date, Approval, List, Optional, or a record's or enum's reference."""

    name: str
    of: "Type | None" = None

    def __str__(self) -> str:
        return f"{self.name} of {self.of}" if self.of else self.name.rpartition("/")[2]


TEXT: Final = Type("Text")
BOOLEAN: Final = Type("Boolean")
INT: Final = Type("Int")
FLOAT: Final = Type("Float")
DATE: Final = Type("Date")
APPROVAL: Final = Type("Approval")


class _Expression(Struct, frozen=True, omit_defaults=True, tag=True, tag_field="is"):
    pass


class Constant(_Expression, frozen=True):
    value: Any


class Defined(_Expression, frozen=True):
    """One of the program's `constants`."""

    ref: str


class Name(_Expression, frozen=True):
    name: str


class Access(_Expression, frozen=True):
    of: "Expression"
    fields: tuple[str, ...]


class Logic(_Expression, frozen=True):
    operator: Literal["and", "or"]
    operands: "tuple[Expression, ...]"


class Compare(_Expression, frozen=True):
    operator: str
    left: "Expression"
    right: "Expression"
    type: Type


class Arithmetic(_Expression, frozen=True):
    """From left to right, with one operator between each two operands."""

    operators: tuple[str, ...]
    operands: "tuple[Expression, ...]"


class Joined(_Expression, frozen=True):
    """`++`, a template or `text(e)`."""

    parts: "tuple[Expression, ...]"


class Items(_Expression, frozen=True):
    items: "tuple[Expression, ...]"


class Comprehension(_Expression, frozen=True):
    value: "Expression"
    each: str
    items: "Expression"
    condition: "Expression | None" = None


class Record(_Expression, frozen=True):
    """The fields left out come from `copies`, or else from their defaults."""

    type: str
    fields: "dict[str, Expression]"
    copies: "Expression | None" = None


class Apply(_Expression, frozen=True):
    """A built-in. `sum` and `sort` are told the `type` of their items."""

    name: Literal["not", "float", "some", "date", "sum", "sort", "concat", "join"]
    arguments: "tuple[Expression, ...]"
    type: Type | None = None


Expression = (
    Constant | Defined | Name | Access | Logic | Compare | Arithmetic | Joined | Items | Comprehension | Record | Apply
)
