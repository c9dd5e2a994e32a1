"""Lets a framework's exception be recorded as itself, though it holds live objects such as an HTTP response."""

import importlib
from typing import Any, Final

import jalon

_MARK: Final = "$http"
_HTTP_PACKAGES: Final = ("httpx", "httpx2")
_PRIVATE_HEADERS: Final = ("set-cookie", "content-encoding")
_MOST_BODY_CHARACTERS: Final = 4000


def make_storable(error: Exception) -> None:
    """In a step: replace the fields that can't be stored. What retry policies read of a response is kept."""
    fields = vars(error)
    for name, value in fields.items():
        if not _is_storable(value, error):
            fields[name] = _describe(value)
    if not isinstance(error, ExceptionGroup):
        error.args = tuple(each if _is_storable(each, error) else str(each) for each in error.args)


def restore(error: Exception) -> None:
    """Give a recorded exception its request and its response again."""
    fields = vars(error)
    for name, value in fields.items():
        if isinstance(value, dict) and value.get(_MARK) in _HTTP_PACKAGES:
            http = importlib.import_module(value[_MARK])
            fields[name] = request = http.Request(value["method"], value["url"])
            if "status" in value:
                headers = [tuple(pair) for pair in value["headers"]]
                fields[name] = http.Response(value["status"], headers=headers, text=value["text"], request=request)


def _is_storable(value: object, error: Exception) -> bool:
    try:
        jalon.current().encode_result(value)
    except jalon.InvalidInput:
        # A record is read back among the classes of its exception's module.
        is_record = hasattr(value, "__dataclass_fields__") or hasattr(value, "__pydantic_fields__")
        return is_record and type(value).__module__ == type(error).__module__
    return True


def _describe(value: Any) -> dict[str, Any] | None:
    """A request's headers, query and body are left out, since they hold keys and the whole prompt."""
    package, kind = type(value).__module__.partition(".")[0], type(value).__name__
    if package not in _HTTP_PACKAGES or kind not in ("Request", "Response"):
        return None
    try:
        request = value.request if kind == "Response" else value
        url = request.url.copy_with(query=None, userinfo=b"")
        described = {_MARK: package, "method": request.method, "url": str(url)}
    except RuntimeError:
        described = {_MARK: package, "method": "GET", "url": ""}
    if kind == "Request":
        return described
    try:
        text = value.text[:_MOST_BODY_CHARACTERS]
    except RuntimeError:
        # A streamed body that nobody has read.
        text = ""
    headers = [[name, it] for name, it in value.headers.items() if name not in _PRIVATE_HEADERS]
    return described | {"status": value.status_code, "headers": headers, "text": text}
