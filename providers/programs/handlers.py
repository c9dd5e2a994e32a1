"""Calling a tool's handler: a process, with one JSON line in and one out, or a Python function."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Final, Literal, NamedTuple

import msgspec

from jalon.common.signatures import signature_of
from jalon.providers.processes import Finished, NotStarted, run_process
from jalon.providers.programs.vault import Vault
from jalon.providers.text import storable_json
from jalon.specs.hosting.manifest import ProcessHandler

PROTOCOL: Final = "touba-tool-handler-v1"
_SHOWN_CHARACTERS: Final = 500

Applied = Literal["applied", "not_applied", "unknown"]
_CONTEXT = "context"


class Answer(NamedTuple):
    """A value or, with a `code`, why there is none. `applied` is a write's receipt, or else the reply's `ok`."""

    applied: Applied
    value: Any = None
    code: str = ""
    message: str = ""


class _Error(msgspec.Struct):
    code: str = ""
    message: str = ""


class _Receipt(msgspec.Struct):
    effect_id: str
    request_digest: str
    outcome: Applied


class _Reply(msgspec.Struct):
    ok: bool
    value: Any = None
    error: _Error | None = None
    effect_receipt: _Receipt | None = None


async def ask_process(
    handler: ProcessHandler, request: Mapping[str, Any], *, folder: Path, vault: Vault, lock: Path
) -> Answer:
    """Nothing in the answer holds a secret."""
    limits = request["limits"]
    try:
        finished = await run_process(
            [handler.command, *handler.args],
            cwd=folder / handler.cwd,
            env=vault.values(request["secret_handles"]),
            timeout_seconds=limits["timeout_ms"] / 1000,
            stdin=msgspec.json.encode(request) + b"\n",
            kept_bytes=limits["max_payload_bytes"] + 2,
            lock_path=lock,
        )
    except NotStarted as error:
        return Answer("not_applied", code="ToolHandlerNotStarted", message=str(error))
    if finished.stdout.dropped_bytes:
        message = f"It printed more than max_payload_bytes={limits['max_payload_bytes']}"
        return Answer("unknown", code="ToolPayloadTooLarge", message=message)
    try:
        printed = json.loads(finished.stdout.head + finished.stdout.tail)
        reply = msgspec.convert(storable_json(printed), _Reply)
        return _answer(reply, request.get("effect"), vault)
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        return _no_reply(finished, vault.redact(str(error)), limits["timeout_ms"], vault)


def _answer(reply: _Reply, effect: Mapping[str, Any] | None, vault: Vault) -> Answer:
    receipt = reply.effect_receipt
    asked = effect and (effect["effect_id"], effect["request_digest"])
    applied = receipt.outcome if receipt and (receipt.effect_id, receipt.request_digest) == asked else "unknown"
    if effect is None:
        applied = "applied" if reply.ok else "not_applied"
    if reply.ok:
        return Answer(applied, vault.redact(reply.value))
    error = reply.error or _Error()
    return Answer(applied, code=vault.redact(error.code) or "ToolHandlerFailed", message=vault.redact(error.message))


def _no_reply(finished: Finished, problem: str, timeout_ms: int, vault: Vault) -> Answer:
    if finished.timed_out:
        return Answer("unknown", code="ToolHandlerTimeout", message=f"It was killed after timeout_ms={timeout_ms}")
    if not finished.exit_code:
        message = f'It must print one JSON object, such as {{"ok": true, "value": 1}}, and nothing else: {problem}'
        return Answer("unknown", code="ToolHandlerReplyInvalid", message=message)
    errors = finished.stderr
    if errors.dropped_bytes:
        _, said = vault.hidden.redact_around_gap("", errors.tail.decode(errors="replace"))
    else:
        said = vault.redact((errors.head + errors.tail).decode(errors="replace"))
    message = f"It exited with {finished.exit_code}, with no reply. {said.strip()[-_SHOWN_CHARACTERS:]}"
    return Answer("unknown", code="ToolHandlerFailed", message=message.strip())


def call_function(fn: Callable[..., Any], request: Mapping[str, Any], vault: Vault) -> Any:
    """It gets the tool's arguments by name and, if it asks for `context`, the rest of what a process would."""
    arguments = request["arguments"]
    if _CONTEXT in arguments or _CONTEXT not in signature_of(fn).parameters:
        return fn(**arguments)
    return fn(**arguments, context={**request, "secrets": vault.values(request["secret_handles"])})


def misfit(fn: Callable[..., Any], parameters: list[str]) -> str | None:
    """Why it can't be called for a tool with these parameters. Known beforehand, this is no doubtful effect."""
    signature = signature_of(fn)
    try:
        signature.bind(**dict.fromkeys([*parameters, *{_CONTEXT} & signature.parameters.keys()]))
    except TypeError as error:
        return f"{fn.__name__} must take ({', '.join(parameters)}): {error}"
    return None
