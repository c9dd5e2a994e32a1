"""How front ends call a model: its client, its limiters, its retries and its cost."""

import functools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Final

from msgspec.structs import replace

from jalon.common.wording import missing_extra
from jalon.providers.models.chat import ChatModel, api_root
from jalon.providers.models.errors import (
    InvalidEndpoint,
    ModelError,
    RequestRefused,
    Retryable,
    StaleReasoning,
    Unavailable,
)
from jalon.providers.models.messages import Message, Model, Reply, Usage
from jalon.providers.models.prices import has_prices
from jalon.providers.models.scripted import ScriptedModel
from jalon.specs.endpoint import PROTOCOLS, Endpoint, NoEndpoint, find_endpoint, find_endpoint_of, protocol_of
from jalon.specs.settings import ModelLimiter, Settings, read_settings
from jalon.specs.text import InvalidFile
from jalon.statemachine import connections
from jalon.statemachine.core import frontend
from jalon.statemachine.core.frontend import Retry, current

SCRIPTED: Final = "scripted:"
_QUICK_RETRIES: Final = 6
_FIRST_WAIT_SECONDS: Final = 0.5
_LONGEST_WAIT_SECONDS: Final = 120
# By name. One is made again only when its settings change, since the latest to be made overrides other processes'.
_LIMITERS: Final[dict[str, tuple[ModelLimiter, frontend.ConfiguredLimiter]]] = {}


def anchored(model: str | None, folder: str) -> str | None:
    """The model's name as it is recorded. A script's path is made absolute, since a resume may start in any folder."""
    if model and model.startswith(SCRIPTED):
        script = os.path.abspath(Path(folder) / os.path.expanduser(model.removeprefix(SCRIPTED)))
        return SCRIPTED + frontend.recorded_path(script)
    return model


def hide_keys_of(models: Iterable[str | None]) -> None:
    """From now on, commands don't get the keys of these models' services."""
    for protocol in filter(None, map(protocol_of, models)):
        connections.KEYS_IN_USE.update(PROTOCOLS[protocol].key_variables)


def check_model(model: str | None) -> None:
    """Raise before anything is recorded if the model has no address or key, or its script can't be read."""
    if model and model.startswith(SCRIPTED):
        ScriptedModel(Path(frontend.local_path(model.removeprefix(SCRIPTED))))
        return
    try:
        _connect(model, _endpoint(model))
    except InvalidEndpoint as error:
        raise NoEndpoint(str(error)) from None


def model_client(model: str | None) -> Model:
    if model and model.startswith(SCRIPTED):
        script = Path(frontend.local_path(model.removeprefix(SCRIPTED)))
        return frontend.run_cache().get(script, lambda: ScriptedModel(script))
    endpoint, clients = _endpoint(model), frontend.engine_cache()
    return clients.get((protocol_of(model), endpoint.url, endpoint.api_key), lambda: _connect(model, endpoint))


def _endpoint(model: str | None) -> Endpoint:
    protocol = protocol_of(model)
    return find_endpoint_of(protocol) if protocol else find_endpoint()


def _connect(model: str | None, endpoint: Endpoint) -> Model:
    if (protocol := protocol_of(model)) is None:
        return ChatModel(endpoint.url, endpoint.api_key)
    if model == f"{protocol}:":
        raise InvalidEndpoint(f"Name the model too, as in {protocol}:NAME.")
    hide_keys_of([model])
    root = api_root(endpoint.url)
    try:
        from jalon.providers.models.native import NativeModel

        return NativeModel(protocol, root if protocol == "openai-responses" else endpoint.url, endpoint.api_key)
    except ImportError as error:
        raise InvalidEndpoint(missing_extra(f"The model {model}", "models", error)) from None


async def choose(name: str | None) -> tuple[str, int | None]:
    """In a step: the exact name of the model that `name` means, and its context window if that is known.

    Once the run's model has been changed, the new one stands for every name.
    """
    name = changed_model() or name
    client = model_client(name)
    chosen = await client.choose(name)
    if name and name.startswith(SCRIPTED):
        return name, None
    # A listed name may look like one of another protocol.
    is_ambiguous = protocol_of(chosen) != protocol_of(name)
    return f"litellm:{chosen}" if is_ambiguous else chosen, client.context_window(chosen)


def changed_model() -> str | None:
    change = frontend.run_history().model_change
    return change.model if change else None


async def send(model: str, options: Mapping[str, Any], messages: Sequence[Message], **request: Any) -> Reply:
    """In a step: one attempt at a reply from a chosen model. Its cost is recorded even if it fails."""
    change = frontend.run_history().model_change
    merged = {name: it for name, it in {**options, **(change.options if change else {})}.items() if it is not None}
    ask = functools.partial(model_client(model).reply, model=model.removeprefix("litellm:"), options=merged, **request)
    try:
        try:
            reply = await ask(messages=messages)
        except StaleReasoning:
            reply = await ask(messages=[replace(message, reasoning=None) for message in messages])
    except ModelError as error:
        if merged and isinstance(error, RequestRefused):
            error.args = (f"{error} It had the options {', '.join(merged)}; --model-option NAME=null takes one away.",)
        if error.usage.total_tokens:
            _charge(model, error.usage)
        # A reply that can't be used is paid for, so only an outage gets more than the quick retries.
        if isinstance(error, Retryable) and not isinstance(error, Unavailable):
            await current().save(unusable := (current().saved or 0) + 1)
            error.is_last = unusable % (_QUICK_RETRIES + 1) == 0
        raise
    _charge(model, reply.usage)
    return replace(reply, model=model)


def _charge(model: str, usage: Usage) -> None:
    if usage.cost is not None:
        current().spend(usage.cost)
    elif not model.startswith(SCRIPTED):
        current().spend_unknown(model if has_prices() else f"{model} (prices come with the models extra)")


class _ModelRetry(Retry):
    def wait_after(self, failures: int, error: BaseException) -> int | None:
        return None if isinstance(error, Retryable) and error.is_last else super().wait_after(failures, error)


def _retry_for(seconds: float) -> Retry:
    """It counts its waits and not the time, so a run that nobody resumed for a day still has its tries."""
    retries, waited, wait = 0, 0.0, _FIRST_WAIT_SECONDS
    while retries < _QUICK_RETRIES or waited < seconds:
        retries, waited, wait = retries + 1, waited + wait, min(2 * wait, _LONGEST_WAIT_SECONDS)
    return _ModelRetry(retries, wait=_FIRST_WAIT_SECONDS, max_wait=_LONGEST_WAIT_SECONDS, jitter=0.25, on=Retryable)


def step_options(read: Callable[[], Settings] = read_settings) -> dict[str, Any]:
    """In workflow code, just before a call to a model: its `retries` and `limiter`, by the settings as they are now."""
    recorded = frontend.next_recorded()
    if frontend.is_replay() or (
        isinstance(recorded, frontend.records.StepRecord) and recorded.status in ("done", "failed")
    ):
        return {"retries": 0}
    try:
        settings = read()
    except InvalidFile as error:
        raise frontend.halt(frontend.capture(error, note="Then resume the run")) from None
    for each in settings.model_limiters:
        if each.name not in _LIMITERS or _LIMITERS[each.name][0] != each:
            _LIMITERS[each.name] = each, frontend.ConfiguredLimiter(each.name, each.rate, each.concurrency)
    limiters = [_LIMITERS[each.name][1] for each in settings.model_limiters]
    return {"retries": _retry_for(settings.outage_seconds), "limiter": limiters}
