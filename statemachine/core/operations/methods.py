"""Steps and workflows that are methods: binding them, and what a call does with its `self` or `cls`."""

import inspect
import logging
from collections.abc import Mapping
from enum import Enum
from typing import Any, Final

from jalon.common.signatures import signature_of
from jalon.journal.errors import Unstorable
from jalon.journal.values.canonical import class_name, plain
from jalon.journal.values.codec import Copy
from jalon.journal.values.conversions import state_of
from jalon.journal.values.identity import Identifier
from jalon.journal.values.objects import attributes, clone, layout_of
from jalon.journal.values.registry import registered

_RECEIVERS: Final = ("self", "cls")
_warned: set[str] = set()


def unwrap(declared: Any) -> tuple[Any, str, bool]:
    """The function, the name of its `self` or `cls` if it is a method, and whether that is a class."""
    kind = type(declared)
    fn = declared.__func__ if kind in (staticmethod, classmethod) else declared
    if not inspect.isfunction(fn) or kind is staticmethod:
        return fn, "", False
    first = next(iter(signature_of(fn).parameters), "")
    is_in_a_class = fn.__qualname__.rpartition(".")[0].rpartition(".")[2] not in ("", "<locals>")
    receiver = first if kind is classmethod or (is_in_a_class and first in _RECEIVERS) else ""
    return fn, receiver, kind is classmethod or receiver == "cls"


def is_data(kind: type) -> bool:
    return bool(layout_of(kind) or registered(kind) or issubclass(kind, (str, int, float, tuple, Enum)))


def copy_receiver(receiver: object) -> Copy:
    """Data is copied and compared, but for the clients in it. Any other object is shared, and known by its class."""
    if not is_data(type(receiver)):
        return Copy(receiver, class_name(receiver), is_plain=False)
    value = clone(receiver, shares=True)
    shown = plain(value, defaults=False, otherwise=class_name)
    return Copy(value, shown, Identifier(fields_only=True).describe(value), is_plain=False)


class Snapshot:
    """The attributes of a step's `self` as the step begins. No replay would set again those that it changes."""

    def __init__(self, receiver: object) -> None:
        self._receiver = receiver
        self._before = self._read()

    def _read(self) -> dict[str, Any]:
        layout = layout_of(type(self._receiver))
        return attributes(self._receiver, layout) if layout else state_of(self._receiver)

    def report_changes(self, step_name: str) -> str | None:
        """Return a warning if the step changed data on `self`, and log it once. Clients and the like are ignored."""
        changed = [
            f"self.{name}"
            for name, item in self._read().items()
            if (is_data(type(item)) or isinstance(item, list | dict | set)) and item is not self._before.get(name)
        ]
        if not changed:
            return None
        kept = "only on its own copy" if is_data(type(self._receiver)) else "only in this process, not in a resume"
        warning = f"{step_name} set {', '.join(changed)} {kept}. Return what later steps need, and pass it to them."
        if warning not in _warned:
            _warned.add(warning)
            logging.getLogger("jalon").warning("The step %s", warning)
        return warning


def receivers_in(namespace: Mapping[str, Any], owner: type | None) -> dict[str, object]:
    """The classes and shared objects that a run may start from: a resume finds them again by these names."""
    if owner is None:
        return {}
    found = {
        name: value
        for name, value in namespace.items()
        if isinstance(value, owner) or (isinstance(value, type) and issubclass(value, owner))
    }
    return {owner.__name__: owner} | found


def name_receiver(receiver: object, receivers: Mapping[str, object]) -> str:
    for name, value in receivers.items():
        if value is receiver:
            return name
    raise Unstorable(
        f"a resume could not find this {class_name(receiver)} again. Keep it in a variable at the top level of its "
        "module, make its class a dataclass, or await the method from a workflow that makes the object"
    )
