"""A stand-in for a paid API. It allows 20 requests in any second, and 3 at once for each tenant."""

import json
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, NamedTuple

RATE = 20
AT_ONCE = 3
PRICE = 0.002


class Served(NamedTuple):
    at: float
    tenant: str
    text: str


class Api(ThreadingHTTPServer):
    """It listens on 127.0.0.1 inside `with`. A request takes `seconds`."""

    request_queue_size = 128

    def __init__(self, seconds: float = 0.03) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.seconds = seconds
        self.served: list[Served] = []
        # Why each request that broke a limit was refused.
        self.refusals: list[str] = []
        # Set it to have the next request refused for this many seconds. `busy_at` then says when that was.
        self.busy_seconds = 0
        self.busy_at: float | None = None
        self._in_flight: Counter[str] = Counter()
        self._lock = threading.Lock()

    def __enter__(self) -> "Api":
        threading.Thread(target=self.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()

    def handle_error(self, *_: Any) -> None:
        """A client may be killed in the middle of a request."""

    def admit(self, tenant: str, text: str) -> int:
        """Return 0, or the seconds for which the client should wait."""
        with self._lock:
            now = time.monotonic()
            if wait := self.busy_seconds:
                self.busy_seconds, self.busy_at = 0, now
                return wait
            if len(self.served) >= RATE and now - self.served[-RATE].at < 1:
                self.refusals.append(f"{RATE + 1} requests in {now - self.served[-RATE].at:.3f} s")
            elif self._in_flight[tenant] >= AT_ONCE:
                self.refusals.append(f"{AT_ONCE + 1} requests at once for {tenant}")
            else:
                self.served.append(Served(now, tenant, text))
                self._in_flight[tenant] += 1
                return 0
            return 1

    def finish(self, tenant: str) -> None:
        with self._lock:
            self._in_flight[tenant] -= 1


class _Handler(BaseHTTPRequestHandler):
    server: Api

    def do_POST(self) -> None:
        asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if wait := self.server.admit(asked["tenant"], asked["text"]):
            self._reply(429, {}, {"Retry-After": str(wait)})
            return
        time.sleep(self.server.seconds)
        self.server.finish(asked["tenant"])
        self._reply(200, {"summary": asked["text"].upper(), "price": PRICE}, {})

    def _reply(self, status: int, body: object, headers: dict[str, str]) -> None:
        data = json.dumps(body).encode()
        self.send_response(status)
        for name, value in {**headers, "Content-Length": str(len(data))}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_: Any) -> None: ...
