"""How the results of LangChain's calls and LangGraph's nodes are stored, since they have no annotations to go by."""

import dataclasses
from collections.abc import Callable, Iterator
from enum import Enum
from typing import Any, Final

from langchain_core.documents import Document
from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, SystemMessage, ToolMessage
from langgraph.types import Command, Overwrite, Send

import jalon

# With their subclasses, these may be in any step's result.
CLASSES: Final = (BaseMessage, Document, Command, Overwrite, Send)
_MESSAGE: Final = "$message"
_CLASS: Final = "$class"
_KINDS: Final[dict[str, Any]] = {"ai": AIMessage, "human": HumanMessage, "system": SystemMessage, "tool": ToolMessage}

jalon.register_type(
    Send, encode=lambda it: [it.node, it.arg, it.timeout], decode=lambda it: Send(*it[:2], timeout=it[2])
)


def pack(value: Any) -> Any:
    """Turn messages into plain fields. As models, their whole text would be stored a second time, in the notes."""
    if isinstance(value, BaseMessage) and _KINDS.get(value.type) is type(value):
        return {_MESSAGE: value.type} | {name: it for name, it in value if name != "type" and _is_set(name, it)}
    if isinstance(value, tuple) or (isinstance(value, Enum) and isinstance(value, str | int)):
        # Where no annotation names them, these would come back as a list, a text or a number.
        plain = [pack(it) for it in value] if isinstance(value, tuple) else value.value
        return {_CLASS: type(value).__qualname__, "in": type(value).__module__, "value": plain}
    return _within(value, pack)


def _is_set(name: str, value: object) -> bool:
    return name in ("content", "tool_call_id") or not (
        value is None or (type(value) in (list, dict) and not value and name != "artifact")
    )


def unpack(value: Any) -> Any:
    if isinstance(value, dict) and value.get(_MESSAGE) in tuple(_KINDS):
        return _KINDS[value[_MESSAGE]](**{name: it for name, it in value.items() if name != _MESSAGE})
    if isinstance(value, dict) and _CLASS in value:
        plain = unpack(value["value"])
        alike = [
            kind
            for kind in _with_subclasses(tuple if type(plain) is list else Enum)
            if kind.__qualname__ == value[_CLASS]
        ]
        # A script's module has another name in a resume.
        kind = min(alike, key=lambda it: it.__module__ != value["in"], default=type(plain))
        return getattr(kind, "_make", kind)(plain)
    return _within(value, unpack)


def _with_subclasses(kind: type) -> Iterator[type]:
    yield kind
    children: list[type] = kind.__subclasses__()
    for child in reversed(children):
        yield from _with_subclasses(child)


def _within(value: Any, change: Callable[[Any], Any]) -> Any:
    if type(value) is dict:
        return {name: change(it) for name, it in value.items()}
    if type(value) is list:
        return [change(it) for it in value]
    return dataclasses.replace(value, update=change(value.update)) if isinstance(value, Command) else value
