"""Types and expressions, as compiled."""

from typing import Any

from msgspec import Struct


class Type(Struct, frozen=True, omit_defaults=True):
    """`name` is Text, Boolean, Int, Float, Date, Approval, List, Optional, or a record's or enum's reference."""

    name: str
    of: "Type | None" = None

    def __str__(self) -> str:
        return f"{self.name} of {self.of}" if self.of else self.name.rpartition("/")[2]


class Constant(Struct, frozen=True, tag=True, tag_field="is"):
    value: Any


Expression = Constant
