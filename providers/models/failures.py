"""Turning a response that holds no answer into the error that says what to do."""

import json
import math
import re
import ssl
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz

from jalon.common.durations import read_seconds
from jalon.providers.models import errors
from jalon.providers.redaction import REDACTED
from jalon.providers.text import storable

EXCERPT_CHARS = 400
_SEARCHED_CHARS = 20_000

# Servers agree on no status for these, so their words decide.
_TOO_LONG = re.compile(
    r"ContextWindowExceeded|exceed_context_size|context_length_exceeded|model_context_window_exceeded"
    r"|maximum context (length|limit)|exceeds? (the )?(available |model's )?context|than the model's context length"
    r"|(prompt|input) (is )?too long|too many (input )?tokens|input tokens exceed|maximum input length is"
    r"|exceeds the maximum number of tokens|current length is.{0,40}while limit is|length limit exceeded"
    r"|`inputs` tokens \+ `max_new_tokens`|input text length should not exceed|request payload size exceeds"
    r"|context size has been exceeded|maximum prompt length is|exceeded model token limit|reduce the length of the mes"
    r"|prompt: length|expected maxLength:|invalid '(messages|input)[^']*': string too long"
    r"|^(?!.*invalid ').*string too long\. expected a string",
    re.IGNORECASE,
)
_NO_CREDIT = re.compile(
    r"insufficient_quota|credit balance is too low|insufficient (credits|balance)|credits are depleted"
    r"|budget has been exceeded|budget_exceeded",
    re.IGNORECASE,
)
# Local servers answer 500 for these, and no wait will mend them.
_BADLY_SET_UP = re.compile(r"requires --jinja|requires more system memory|does not support tools", re.IGNORECASE)
_STALE_REASONING = re.compile(
    r"bound to a different conversation|invalid .?signature|invalid_encrypted_content|signature is not valid",
    re.IGNORECASE,
)
_STATUS_OF_KIND = {
    **dict.fromkeys(("overloaded_error", "api_error", "server_error"), 503),
    **dict.fromkeys(("rate_limit_error", "rate_limit_exceeded"), 429),
}
_WAIT = re.compile(
    r"""(?:(?:try again|retry) (?:in|after) |retry_?(?:delay|after)(?:_seconds)?\\?["']?: ?\\?["']?)"""
    r"(\d[\d.]*(?:(?:ms|[hms])(?:\d[\d.]*(?:ms|[ms]))*\b| (?:second|minute|hour)s?)?)",
    re.IGNORECASE,
)
_NO_MODEL = re.compile(
    r"model_not_found|invalid model|model.{0,200}(not found|does not exist)|not_found_error.{0,40}model:", re.IGNORECASE
)
# LiteLLM without a database reports a wrong key as a 400 about the database.
_BAD_KEY = re.compile(r"no_db_connection|No connected db|invalid_api_key|API key not valid", re.IGNORECASE)


def explain(status: int, headers: Mapping[str, str], body: str, *, address: str, key: str) -> errors.ModelError:
    status = status_within(body) or status if status < 300 else status
    said, wait = f"{address} answered {status}: {excerpt(body, key)}", retry_after(headers, body)
    if 300 <= status < 400:
        target = excerpt(headers.get("location", ""), key)
        return errors.RequestRefused(
            f"{address} redirects to {target} The key is never sent on: configure the final address."
        )
    if status == 402 or _NO_CREDIT.search(body):
        return errors.AccessDenied(f"The account is out of credit. {said} Add credit, or use another key.")
    # A request that is larger than all that a minute allows would be refused for ever.
    if status == 429 and "request too large" not in body.lower():
        return errors.Unavailable(f"The server is limiting requests. {said} Try again later.", wait)
    if status in (413, 429) or _TOO_LONG.search(body[:_SEARCHED_CHARS]):
        return errors.ContextTooLong(
            f"The conversation is too long for the model. {said} "
            "Split the task among sub-agents, or use a model with a larger context."
        )
    if status in (401, 403) or _BAD_KEY.search(body):
        return errors.AccessDenied(f"The server denied access. {said} Check the API key and what it may use.")
    if status < 300:
        return errors.Retryable(f"The response holds no reply. {said} Try again; if it lasts, check the address.")
    if status == 500 and _BADLY_SET_UP.search(body):
        return errors.RequestRefused(f"The server can't run this model as it is set up. {said} Mend that, then resume.")
    if status >= 500 or status in (408, 409):
        # LiteLLM answers a missing key with a bare 500.
        advice = "Try again later." if key else "Try again later, or set an API key if it needs one."
        return errors.Unavailable(f"The server failed. {said} {advice}", wait)
    if _STALE_REASONING.search(body):
        return errors.StaleReasoning(f"The server refused the model's earlier reasoning. {said} Try another model.")
    if _NO_MODEL.search(body):
        return errors.UnknownModel(f"The server doesn't have that model. {said} Name one that it lists.")
    return errors.RequestRefused(f"The server refused the request. {said} Check the address and the model's name.")


def status_within(body: str) -> int | None:
    """A gateway that has already answered 200 can give its provider's failure only in the body."""
    with suppress(ValueError, RecursionError):
        match json.loads(body):
            case {"error": {"code": str(kind)}} | {"error": {"type": str(kind)}} if kind in _STATUS_OF_KIND:
                return _STATUS_OF_KIND[kind]
            case {"error": {"code": code}} | {"choices": [{"error": {"code": code}}, *_]}:
                return int(code) if re.fullmatch(r"[45]\d\d", str(code)) else None
    return None


def no_response(error: BaseException, *, address: str, key: str) -> errors.ModelError:
    """For a call that got no response. A certificate or a proxy that refuses now will refuse later too."""
    cause: BaseException | None = error
    while cause:
        words = excerpt(str(cause), key)
        if isinstance(cause, ssl.SSLCertVerificationError):
            return errors.InvalidEndpoint(
                f"The certificate of {address} was refused: {words} "
                "If your own authority signed it, name that authority's file in SSL_CERT_FILE."
            )
        if isinstance(cause, ssl.SSLError) and "WRONG_VERSION_NUMBER" in words:
            return errors.InvalidEndpoint(f"{address}, or its proxy, doesn't speak TLS. Write http:// for https://.")
        if type(cause).__name__ == "ProxyError" and re.match(r'"40[37]', words):
            return errors.InvalidEndpoint(f"The proxy refused to reach {address}: {words} Check HTTPS_PROXY.")
        cause = cause.__cause__ or cause.__context__
    return errors.Unavailable(
        f"The call to {address} failed: {type(error).__name__} {excerpt(str(error), key)} "
        "Check that the server is up at that address."
    )


def no_reply_in(seconds: float, address: str) -> errors.ModelError:
    """Not an outage: the model may have been writing all that time, and be paid for it."""
    return errors.Retryable(f"The call to {address} failed: no reply within {seconds:g} s.")


def excerpt(body: str, key: str) -> str:
    """The server's own words on one short line, without the key."""
    try:
        document = json.loads(body)
        match document:
            case {"error": {"message": str(words)}} | {"error": str(words)} | {"message": str(words)}:
                body = words
            case {"choices": [{"error": {"message": str(words)}}, *_]} | [{"error": {"message": str(words)}}]:
                body = words
            case _:
                body = json.dumps(document, ensure_ascii=False)
    except (ValueError, RecursionError):
        pass
    # Before the cut, which could leave half of the key.
    words = " ".join((body.replace(key, REDACTED) if key else body).split())
    return f'"{storable(words[:EXCERPT_CHARS])}{"…" if len(words) > EXCERPT_CHARS else ""}".'


def retry_after(headers: Mapping[str, str], body: str = "") -> float | None:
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
    found = _WAIT.search(body[:_SEARCHED_CHARS])
    written = found[1].rstrip(".") if found else ""
    return read_seconds(f"{written}s" if written[-1:].isdigit() else written)
