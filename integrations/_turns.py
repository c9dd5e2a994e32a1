"""Records what a call to a model said and cost, in the one form that all frameworks' messages are turned into."""

import dataclasses
import functools
import json
from collections.abc import Sequence
from decimal import Decimal
from hashlib import sha256
from typing import Any

import genai_prices
import msgspec
import pydantic_core

import jalon

# As `record_turn` takes it: with no time, and no id but a tool call's, so that a replay builds the same one.
Message = dict[str, Any]


@dataclasses.dataclass
class Reply:
    """`input_tokens` includes the cached ones. `cost` is set if the server or the framework has given one."""

    messages: list[Message]
    model: str | None = None
    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    cost: float | Decimal | None = None
    provider: str | None = None


def message(role: str, text: str = "", calls: Sequence[Message] = (), answers: str = "") -> Message:
    # msgspec takes no subclass of str.
    return {"role": role, "text": str.__str__(text), "tool_calls": list(calls), "tool_call_id": answers}


def tool_call(id: str | None, name: str, arguments: object) -> Message:
    return {"id": id or "", "name": name, "arguments": read_arguments(arguments)}


def read_arguments(arguments: object) -> dict[str, Any]:
    """A model may write broken JSON, which is the framework's to refuse."""
    try:
        read = json.loads(arguments or "{}", parse_constant=str) if isinstance(arguments, str) else arguments or {}
    except ValueError:
        read = arguments
    return read if isinstance(read, dict) else {"text": arguments}


def as_json(value: object) -> Any:
    """An object that has no form in JSON is known by its class, since its address would vary."""
    return pydantic_core.to_jsonable_python(
        value, fallback=lambda it: type(it).__name__, bytes_mode="base64", inf_nan_mode="strings"
    )


class PromptDigest:
    """Digests a conversation's prompts. Most only add to the one before, which is then not read again."""

    def __init__(self) -> None:
        self._prompt: list[Message] = []
        self._hash = sha256()

    def of(self, prompt: Sequence[Message]) -> str:
        if list(prompt[: len(self._prompt)]) != self._prompt:
            self._prompt, self._hash = [], sha256()
        for each in prompt[len(self._prompt) :]:
            self._hash.update(msgspec.json.encode(each))
            self._prompt.append(each)
        return self._hash.hexdigest()[:32]


def digest(data: bytes) -> str:
    return sha256(data).hexdigest()[:32]


def attachment(kind: str, content: object) -> str:
    """Stands for an image or a file, so that a change to it is still seen."""
    return f"[{kind} {digest(content if isinstance(content, bytes) else msgspec.json.encode(content, enc_hook=str))}]"


def added_by(prompt: Sequence[Message], *, is_first: bool) -> Sequence[Message]:
    """The messages of a prompt that its conversation has yet to show."""
    last = next((at for at in range(len(prompt) - 1, -1, -1) if prompt[at]["role"] == "assistant"), -1)
    return prompt if is_first else prompt[last + 1 :]


def record(agent: str, conversation: str, added: Sequence[Message], reply: Reply) -> None:
    """In the step that made the call."""
    step = jalon.current()
    step.record_turn(
        agent,
        [*added, *reply.messages],
        conversation=conversation,
        model=reply.model or "",
        provider=reply.provider or "",
        input_tokens=reply.input_tokens,
        output_tokens=reply.output_tokens,
        cache_read_tokens=reply.cache_read_tokens,
        cache_write_tokens=reply.cache_write_tokens,
    )
    if (cost := _price(reply) if reply.cost is None else reply.cost) is not None:
        step.spend(cost)
    else:
        step.spend_unknown(reply.model or f"the model of {agent}")


def _price(reply: Reply) -> Decimal | None:
    if not (reply.model and _has_price(reply.model)):
        return None
    try:
        usage = genai_prices.Usage(
            input_tokens=reply.input_tokens,
            output_tokens=reply.output_tokens,
            cache_read_tokens=reply.cache_read_tokens,
            cache_write_tokens=reply.cache_write_tokens,
        )
        return genai_prices.calc_price(usage, reply.model).total_price
    except ValueError:
        # The server's counts don't add up.
        return None


@functools.lru_cache
def _has_price(model: str) -> bool:
    try:
        genai_prices.calc_price(genai_prices.Usage(), model)
    except LookupError:
        return False
    return True
