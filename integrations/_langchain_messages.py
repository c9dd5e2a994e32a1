"""LangChain's messages and LangGraph's states, in forms that are the same in a replay."""

import dataclasses
import uuid
from collections.abc import Mapping, Sequence
from typing import Any, Final

from langchain_core.documents import Document
from langchain_core.messages import AIMessage, BaseMessage, convert_to_messages
from langchain_core.utils.utils import LC_AUTO_PREFIX, LC_ID_PREFIX
from langgraph.graph import add_messages
from langgraph.types import Command, Send

from jalon.integrations import _turns

_ROLES: Final = {"human": "user", "ai": "assistant", "system": "system", "tool": "tool"}


def prompt_of(messages: Sequence[BaseMessage]) -> list[_turns.Message]:
    return [
        _turns.message(
            _ROLES.get(each.type, "assistant" if isinstance(each, AIMessage) else "user"),
            _text(each),
            [_turns.tool_call(call["id"], call["name"], call["args"]) for call in getattr(each, "tool_calls", ())],
            getattr(each, "tool_call_id", ""),
        )
        for each in messages
    ]


def _text(message: BaseMessage) -> str:
    blocks = () if isinstance(message.content, str) or isinstance(message, AIMessage) else message.content
    others = [{**it, "id": None} for it in blocks if isinstance(it, dict) and it.get("type") != "text"]
    return "\n".join([str(message.text), *(_turns.attachment(str(it.get("type")), it) for it in others)])


def reply_of(messages: Sequence[BaseMessage]) -> _turns.Reply:
    reply = _turns.Reply(prompt_of([each for each in messages if isinstance(each, AIMessage)]))
    for each in (each for each in messages if isinstance(each, AIMessage)):
        reply.model = each.response_metadata.get("model_name") or each.response_metadata.get("model")
        reply.provider = each.response_metadata.get("model_provider")
        if usage := each.usage_metadata:
            cached = usage.get("input_token_details", {})
            reply.input_tokens += usage["input_tokens"]
            reply.output_tokens += usage["output_tokens"]
            reply.cache_read_tokens += cached.get("cache_read") or 0
            reply.cache_write_tokens += cached.get("cache_creation") or 0
    return reply


def plain(value: Any) -> Any:
    """JSON that is the same in a replay: no ids of messages, no order of sets, no addresses of objects."""
    match value:
        case BaseMessage():
            return prompt_of([value])[0]
        case dict():
            return {str(name): plain(each) for name, each in value.items()}
        case list() | tuple():
            return [plain(each) for each in value]
        case set() | frozenset():
            return sorted(map(plain, value), key=repr)
        case Document():
            return plain([value.page_content, value.metadata])
        case Send():
            return plain([value.node, value.arg])
    if dataclasses.is_dataclass(value) or hasattr(value, "__pydantic_fields__"):
        fields = getattr(value, "__pydantic_fields__", None)
        names = fields or [field.name for field in dataclasses.fields(value)]
        # A default that is made anew for each node, such as an id, says nothing of the state.
        made = {name for name, it in (fields or {}).items() if it.default_factory}
        made -= getattr(value, "model_fields_set", made)
        return {name: plain(getattr(value, name)) for name in names if name not in made}
    return _turns.as_json(value)


class MessageIds:
    """A new message gets a random id. A recorded update may name it, so it is given one that doesn't vary."""

    def __init__(self, channels: Mapping[str, object], seed: uuid.UUID) -> None:
        self.seed = seed
        self._channels = [name for name, it in channels.items() if getattr(it, "operator", None) is add_messages]

    def fill(self, update: Any, place: str, state: Any = None) -> Any:
        """The messages that are in `state` already keep their ids."""
        if isinstance(update, list) and any(isinstance(each, Command) for each in update):
            return [self.fill(each, f"{place}.{at}", state) for at, each in enumerate(update)]
        if isinstance(update, Command):
            return dataclasses.replace(update, update=self.fill(update.update, place, state))
        if not isinstance(update, dict):
            return update
        filled = dict(update)
        for name in self._channels:
            if isinstance(update.get(name), list | tuple | str | dict | BaseMessage):
                earlier = state.get(name) if isinstance(state, dict) else getattr(state, name, None)
                known = {getattr(each, "id", None) for each in earlier} if isinstance(earlier, list) else set()
                filled[name] = self._with_ids(update[name], f"{place} {name}", known)
        return filled

    def _with_ids(self, given: Any, place: str, known: set[Any]) -> list[BaseMessage]:
        messages = convert_to_messages(given if isinstance(given, list) else [given])
        for at, each in enumerate(messages):
            is_random = each.id and each.id.startswith(LC_AUTO_PREFIX) and not each.id.startswith(LC_ID_PREFIX)
            if not each.id or (is_random and each.id not in known and each.type != "remove"):
                messages[at] = each.model_copy(update={"id": str(uuid.uuid5(self.seed, f"{place} {at}"))})
        return messages
