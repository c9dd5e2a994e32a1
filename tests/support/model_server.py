"""A scripted chat-completions server on loopback, for tests in this process or in others."""

import json
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Self

WAIT_SECONDS = 30


@dataclass(frozen=True)
class Request:
    """Header names are in lower case. `body` is None for a GET."""

    path: str
    headers: dict[str, str]
    body: Any

    @property
    def messages(self) -> list[dict[str, Any]]:
        return self.body["messages"]

    @property
    def turn(self) -> int:
        """How many replies the conversation already holds."""
        return sum(message["role"] == "assistant" for message in self.messages)

    @property
    def tool_names(self) -> list[str]:
        return [tool["function"]["name"] for tool in self.body.get("tools", [])]


@dataclass(frozen=True)
class Response:
    """A body that is not a string is sent as JSON."""

    body: Any
    status: int = 200
    headers: dict[str, str] = field(default_factory=dict)


class HangUp:
    """Close the connection without a response."""


class Held:
    """An answer that waits for `release`, or for the server to close."""

    def __init__(self, answer: "Answer") -> None:
        self.answer = answer
        self.reached = threading.Event()
        self.released = threading.Event()

    def wait_until_reached(self) -> None:
        assert self.reached.wait(WAIT_SECONDS), "no request reached the held answer"

    def release(self) -> None:
        self.released.set()


Answer = str | Response | HangUp | Held


def call(name: str, arguments: Any = None, *, id: str | None = None) -> dict[str, Any]:
    """A tool call for `reply`. A string of arguments goes out as it is, however broken."""
    written = arguments if isinstance(arguments, str) else json.dumps(arguments or {})
    return {"id": id or f"call_{name}", "type": "function", "function": {"name": name, "arguments": written}}


def reply(
    *calls: dict[str, Any],
    text: Any = None,
    finish_reason: str | None = None,
    tokens: tuple[int, int] = (10, 5),
    usage: dict[str, Any] | None = None,
    **fields: Any,
) -> Response:
    message = {"role": "assistant", "content": text, **fields} | ({"tool_calls": list(calls)} if calls else {})
    ending = finish_reason or ("tool_calls" if calls else "stop")
    return Response(
        {
            "choices": [{"index": 0, "message": message, "finish_reason": ending}],
            "usage": {"prompt_tokens": tokens[0], "completion_tokens": tokens[1], **(usage or {})},
        }
    )


def error(status: int, message: str, headers: dict[str, str] | None = None) -> Response:
    return Response({"error": {"message": message}}, status, headers or {})


RATE_LIMIT = error(429, "Too many requests", {"Retry-After": "0"})
HTML_PAGE = Response("<html><body><h1>Be right back</h1></body></html>", 200, {"Content-Type": "text/html"})
NO_CHOICES = Response({"choices": []})
CUT_OFF_ARGUMENTS = reply(call("Write", '{"file_path": "a.txt", "content": "ha'))


class ModelServer:
    """Answers from a list, in order of arrival, or from a function of the request. A string is a text reply.

    `requests` holds the completion requests, and `listings` all others.
    `models` is the names to list, or the response to give in their place. `pages` has the bodies of other paths.
    """

    def __init__(
        self,
        script: Sequence[Answer] | Callable[[Request], Answer] = (),
        *,
        models: Sequence[str] | Response = ("test-model",),
    ) -> None:
        self.requests: list[Request] = []
        self.listings: list[Request] = []
        self._script = script
        self.models = models
        self.pages: dict[str, Any] = {}
        self._arrival = threading.Condition()
        self._held: list[Held] = []
        self._http = _Server(("127.0.0.1", 0), _Handler)
        self._http.answer = self._answer
        self.url = f"http://127.0.0.1:{self._http.server_port}"

    def __enter__(self) -> Self:
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        for held in self._held:
            held.release()
        self._http.shutdown()
        self._http.server_close()

    def wait_for_requests(self, count: int) -> None:
        with self._arrival:
            arrived = self._arrival.wait_for(lambda: len(self.requests) >= count, WAIT_SECONDS)
        assert arrived, f"{len(self.requests)} requests of {count} arrived"

    def _answer(self, request: Request) -> Response | HangUp:
        if not request.path.partition("?")[0].endswith(("/completions", "/responses", "/messages", ":generateContent")):
            return self._list(request)
        with self._arrival:
            position = len(self.requests)
            self.requests.append(request)
            self._arrival.notify_all()
        try:
            answer = self._script(request) if callable(self._script) else self._script[position]
        except Exception as fault:
            # A 400, so that the test fails now and not after every retry.
            return error(400, f"The test's script has no answer to request {position + 1}: {fault!r}")
        while isinstance(answer, Held):
            self._held.append(answer)
            answer.reached.set()
            answer.released.wait()
            answer = answer.answer
        return reply(text=answer) if isinstance(answer, str) else answer

    def _list(self, request: Request) -> Response:
        self.listings.append(request)
        if request.path in self.pages:
            return Response(self.pages[request.path])
        if request.path != "/v1/models":
            return Response("Not Found", 404)
        if isinstance(self.models, Response):
            return self.models
        return Response({"object": "list", "data": [{"id": name} for name in self.models]})


class _Server(ThreadingHTTPServer):
    request_queue_size = 128
    answer: Callable[[Request], Response | HangUp]


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: _Server

    def handle(self) -> None:
        # Tests kill their clients, at times half-way through a request.
        with suppress(ConnectionError, json.JSONDecodeError):
            super().handle()

    def do_POST(self) -> None:
        self._respond(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))

    def do_GET(self) -> None:
        self._respond(None)

    def _respond(self, body: Any) -> None:
        headers = {name.lower(): value for name, value in self.headers.items()}
        response = self.server.answer(Request(self.path, headers, body))
        if isinstance(response, HangUp):
            self.close_connection = True
            return
        content = (response.body if isinstance(response.body, str) else json.dumps(response.body)).encode()
        self.send_response(response.status)
        defaults = {"Content-Type": "application/json", "Content-Length": str(len(content))}
        for name, value in (defaults | response.headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, format: str, *args: Any) -> None:
        """Silent: `requests` is the record."""
