"""Where models are served, and the key to use there."""

import os
import re
from typing import NamedTuple

from jalon.specs.folders import SETTINGS_FILES, global_folder
from jalon.specs.settings import settings_files, text_setting
from jalon.specs.text import InvalidFile

KEY_VARIABLES = ("LITELLM_API_KEY", "OPENAI_API_KEY")


class _Service(NamedTuple):
    key_variables: tuple[str, ...]
    url_variable: str
    url: str


# By the prefix of a model's name, as in `anthropic:NAME`.
PROTOCOLS = {
    "anthropic": _Service(("ANTHROPIC_API_KEY",), "ANTHROPIC_BASE_URL", "https://api.anthropic.com"),
    "google": _Service(
        ("GOOGLE_API_KEY", "GEMINI_API_KEY"), "GOOGLE_GEMINI_BASE_URL", "https://generativelanguage.googleapis.com"
    ),
    "openai-responses": _Service(("OPENAI_API_KEY",), "OPENAI_BASE_URL", "https://api.openai.com/v1"),
}


class NoEndpoint(InvalidFile):
    """No usable address is set. The message says how to set one."""


class Endpoint:
    """Not a struct or a dataclass, so that trying to record it fails rather than leaks the key."""

    __slots__ = ("api_key", "source", "url")

    def __init__(self, url: str, api_key: str | None, source: str) -> None:
        self.url = url
        self.api_key = api_key
        self.source = source

    def __repr__(self) -> str:
        return f"<Endpoint from {self.source}>"  # An address can hold a password too.


def find_endpoint() -> Endpoint:
    """From the global settings, else the environment. A key goes only to an address of its own kind."""
    url = key = None
    source = ""
    for path, values in settings_files(global_folder()):
        block = values.get("LiteLLM") or {}
        if not isinstance(block, dict) or (not block.keys() & {"url", "apiKey"} and block):
            raise InvalidFile(f'{path}: `LiteLLM` must be like {{"url": "http://…", "apiKey": "…"}}.')
        key = text_setting(block, "apiKey", path) or key
        if address := text_setting(block, "url", path):
            url, source = address, str(path)
    key = key or _variable("LITELLM_API_KEY")
    for address, its_key, origin in (
        (url, key, source),
        (_variable("LITELLM_BASE_URL"), key, "LITELLM_BASE_URL"),
        (_variable("OPENAI_BASE_URL"), _variable("OPENAI_API_KEY"), "OPENAI_BASE_URL"),
    ):
        if address:
            if not re.match(r"https?://[^/\s]", address, re.IGNORECASE):
                raise NoEndpoint(f"The model server's address in {origin} must start with http:// or https://.")
            return Endpoint(address.rstrip("/"), its_key, origin)
    raise NoEndpoint(
        "No model server is set. Set OPENAI_BASE_URL and OPENAI_API_KEY, or LITELLM_BASE_URL and"
        ' LITELLM_API_KEY, or put {"LiteLLM": {"url": "…", "apiKey": "…"}} in'
        f" {global_folder() / SETTINGS_FILES[0]}."
    )


def protocol_of(model: str | None) -> str | None:
    """None for a model that is reached by chat completions."""
    prefix, colon, _ = (model or "").partition(":")
    return prefix if colon and prefix in PROTOCOLS else None


def find_endpoint_of(protocol: str) -> Endpoint:
    service = PROTOCOLS[protocol]
    if (key := next(filter(None, map(_variable, service.key_variables)), None)) is None:
        raise NoEndpoint(f"A model named {protocol}:NAME needs a key. Set {' or '.join(service.key_variables)}.")
    return Endpoint((_variable(service.url_variable) or service.url).rstrip("/"), key, service.url_variable)


def keys_in_settings() -> list[str]:
    """Whether or not they are in use."""
    blocks = (values.get("LiteLLM") for _, values in settings_files(global_folder()))
    return [key for block in blocks if isinstance(block, dict) and isinstance(key := block.get("apiKey"), str)]


def _variable(name: str) -> str | None:
    return os.environ.get(name, "").strip() or None
