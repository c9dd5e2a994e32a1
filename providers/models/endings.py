"""Whether a reply is whole, by the reason that the server gives for its end. It is the same for every protocol."""

import json
from collections.abc import Iterable, Sequence
from typing import Any, Final

import msgspec

from jalon.providers.models import errors
from jalon.providers.models.messages import Message, Reasoning, Reply, ToolCall, Usage, with_unique_ids
from jalon.providers.text import storable_json

# Some servers give no reason at all.
_FINISHED: Final = {
    *("", "stop", "stop_sequence", "end_turn", "eos", "eos_token", "complete", "completed"),
    *("tool_call", "tool_calls", "tool_use", "function_call"),
}
_CUT_OFF: Final = {"length", "model_length", "max_tokens", "max_output_tokens"}
_FILTERED: Final = {
    *("content_filter", "content_filtered", "refusal", "safety", "recitation", "sensitive", "blocklist"),
    *("prohibited_content", "spii", "guardrail_intervened"),
}

# A tool call as it came: its id, its name and its arguments.
Called = tuple[object, str | None, object]


def whole_reply(
    ending: str | None,
    text: str,
    calls: Sequence[Called],
    usage: Usage,
    reasoning: Reasoning | None,
    messages: Sequence[Message],
    refusal: str | None = None,
) -> Reply:
    """The reply that follows `messages`, or a ModelError when it is not a whole one."""
    try:
        _check_ending((ending or "").lower(), refusal, has_calls=bool(calls))
        read = with_unique_ids(_read_calls(calls), messages)
        if not read and not text.strip():
            raise errors.EmptyReply("The model replied with neither text nor a tool call. Try again.")
    except errors.ModelError as error:
        error.usage = usage
        raise
    return Reply(text, read, usage, reasoning)


def _check_ending(ending: str, refusal: str | None, *, has_calls: bool) -> None:
    if refusal or ending in _FILTERED:
        reason = refusal or "the server's content filter stopped it"
        raise errors.RequestRefused(f"The model did not answer: {reason}. Reword the task, or use another model.")
    if ending == "model_context_window_exceeded":
        raise errors.ContextTooLong("The model's context filled up during its reply. Use one with a larger context.")
    # Arguments that parse prove nothing here: a server may have closed the braces, or lost a later call.
    if ending in _CUT_OFF and has_calls:
        raise errors.Retryable("The model's tool call was cut off at the output limit. Try again, or raise the limit.")
    if ending in _CUT_OFF:
        raise errors.ReplyTooLong(
            "The model's answer was cut off at the output limit. "
            "Ask for a shorter answer, or raise the model's max_tokens or context size on the server."
        )
    if ending not in _FINISHED:
        raise errors.Retryable(f"The model's reply stopped part-way, for the reason {ending!r:.80}. Try again.")


def _read_calls(calls: Iterable[Called]) -> Iterable[ToolCall]:
    for id, name, arguments in calls:
        if not name:
            raise errors.Retryable("The model made a tool call with no name. Try again.")
        try:
            # Not strict: small models put bare line breaks inside strings.
            given = json.loads(arguments.strip() or "{}", strict=False) if isinstance(arguments, str) else arguments
            checked = msgspec.convert(storable_json({} if given is None else given), dict[str, Any])
        except (ValueError, msgspec.ValidationError, RecursionError):
            problem = f"The model's arguments for {name} are cut off or are not a JSON object. Try again."
            raise errors.Retryable(problem) from None
        yield ToolCall(str(id or ""), name, checked)
