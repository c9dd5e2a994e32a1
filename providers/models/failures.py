"""Turning a response that holds no answer into the error that says what to do."""

import json
import math
import re
import time
from collections.abc import Mapping
from email.utils import mktime_tz, parsedate_tz

from jalon.providers.models import errors
from jalon.providers.redaction import REDACTED
from jalon.providers.text import storable

EXCERPT_CHARS = 400

# Servers agree on no status for these, so their words decide.
_TOO_LONG = re.compile(
    r"ContextWindowExceeded|exceed_context_size|context_length_exceeded|maximum context length"
    r"|prompt is too long|exceeds the (available )?context",
    re.IGNORECASE,
)
_NO_MODEL = re.compile(r"model_not_found|invalid model|model.{0,200}(not found|does not exist)", re.IGNORECASE)
# LiteLLM without a database reports a wrong key as a 400 about the database.
_BAD_KEY = re.compile(r"no_db_connection|No connected db|invalid_api_key|API key not valid", re.IGNORECASE)


def explain(status: int, headers: Mapping[str, str], body: str, *, address: str, key: str) -> errors.ModelError:
    said = f"{address} answered {status}: {excerpt(body, key)}"
    if 300 <= status < 400:
        target = excerpt(headers.get("location", ""), key)
        return errors.RequestRefused(
            f"{address} redirects to {target} The key is never sent on: configure the final address."
        )
    if "insufficient_quota" in body:
        return errors.AccessDenied(f"The account is out of credit. {said} Add credit, or use another key.")
    if status == 429:
        return errors.Retryable(f"The server is limiting requests. {said} Try again later.", retry_after(headers))
    if status == 413 or _TOO_LONG.search(body):
        return errors.ContextTooLong(
            f"The conversation is too long for the model. {said} "
            "Split the task among sub-agents, or use a model with a larger context."
        )
    if status in (401, 402, 403) or _BAD_KEY.search(body):
        return errors.AccessDenied(f"The server denied access. {said} Check the API key and what it may use.")
    if status < 300:
        return errors.Retryable(f"The response holds no reply. {said} Try again; if it lasts, check the address.")
    if status >= 500 or status in (408, 409):
        # LiteLLM answers a missing key with a bare 500.
        advice = "Try again later." if key else "Try again later, or set an API key if it needs one."
        return errors.Retryable(f"The server failed. {said} {advice}", retry_after(headers))
    if _NO_MODEL.search(body):
        return errors.UnknownModel(f"The server doesn't have that model. {said} Name one that it lists.")
    return errors.RequestRefused(f"The server refused the request. {said} Check the address and the model's name.")


def excerpt(body: str, key: str) -> str:
    """The server's own words on one short line, without the key."""
    try:
        document = json.loads(body)
        match document:
            case {"error": {"message": str(words)}} | {"error": str(words)} | {"message": str(words)}:
                body = words
            case _:
                body = json.dumps(document, ensure_ascii=False)
    except (ValueError, RecursionError):
        pass
    # Before the cut, which could leave half of the key.
    words = " ".join((body.replace(key, REDACTED) if key else body).split())
    return f'"{storable(words[:EXCERPT_CHARS])}{"…" if len(words) > EXCERPT_CHARS else ""}".'


def retry_after(headers: Mapping[str, str]) -> float | None:
    """The wait in seconds that the server, or the provider behind a LiteLLM proxy, asks for."""
    for name in ("retry-after", "llm_provider-retry-after"):
        value = headers.get(name, "")
        try:
            date = parsedate_tz(value)
            seconds = mktime_tz(date) - time.time() if date else float(value)
        except (ValueError, OverflowError):
            continue
        if math.isfinite(seconds):
            return max(seconds, 0.0)
    return None
