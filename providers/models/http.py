"""The HTTP client by which a model's server is reached."""

import os
import re
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from jalon.providers.models.errors import InvalidEndpoint

if TYPE_CHECKING:
    import httpx2

# An unstreamed reply is silent until it is whole, which takes minutes with a reasoning or local model.
REPLY_SECONDS = 600.0
CONNECT_SECONDS = 10.0

_PROXIED = ("http", "https", "all")
_SETTINGS = re.compile(r"(?:https?|all|no)_proxy|ssl_cert_(?:file|dir)", re.IGNORECASE)


def checked_key(given: str | None) -> str:
    key = (given or "").strip()
    if not re.fullmatch(r"[ -~]*", key):
        raise InvalidEndpoint("The API key holds a line break or a non-ASCII character. Copy it again.")
    return key


def open_client(**options: Any) -> "httpx2.AsyncClient":
    """It follows no redirect, so the key goes to one address only. The caller sets the deadline of each exchange."""
    from urllib.request import getproxies

    import httpx2

    try:
        # Reading a port checks its range, which would otherwise fail only deep inside a call.
        _ = [
            urlsplit(url if "//" in url else f"//{url}").port for kind, url in getproxies().items() if kind in _PROXIED
        ]
        return httpx2.AsyncClient(
            timeout=httpx2.Timeout(None, connect=CONNECT_SECONDS), follow_redirects=False, **options
        )
    except (ValueError, OSError, ImportError, httpx2.InvalidURL) as error:
        names = ", ".join(sorted(filter(_SETTINGS.fullmatch, os.environ)))
        # A proxy's address may hold a password.
        cause = re.sub(r"//\S*@", "//", str(error)).rstrip(".")
        raise InvalidEndpoint(
            f"The proxy or certificate settings can't be used: {cause}. Correct or unset: {names}."
        ) from None
