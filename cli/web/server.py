"""Listening, and ending well."""

import asyncio
import ipaddress
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Final, NamedTuple

import uvicorn

from jalon.cli.context import context
from jalon.cli.draining import DRAINING, drain_at_signal, say
from jalon.cli.terminal import line
from jalon.cli.web.app import make_app
from jalon.cli.web.guard import Access, host_name
from jalon.cli.web.launcher import Launcher
from jalon.cli.web.offers import Offers
from jalon.statemachine.core.engine.event_loop import run_loop
from jalon.statemachine.core.errors import InvalidInput
from jalon.statemachine.queries import Browser

_GRACE_SECONDS: Final = 5


class Options(NamedTuple):
    host: str
    port: int
    token: str
    prints_token: bool
    allowed_hosts: list[str]
    has_worker: bool


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Ours instead: a worker must drain, where uvicorn would raise the signal again."""
        yield


def _listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError) as error:
        why = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
        raise InvalidInput(f"Can't listen on {host}, port {port}: {why}. Choose another --port or --host.") from None
    # Inherited by each connection. Without it, a small reply waits 40 ms for its headers to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def serve(options: Options, offers: Offers) -> None:
    names = {name: host_name(name) for name in options.allowed_hosts}
    if unfit := [given for given, name in names.items() if not name]:
        raise InvalidInput(f"--allow-host takes one name, as in jalon.example.com, not {unfit[0]!r}.")
    with _listen(options.host, options.port) as listener:
        address, port = listener.getsockname()[:2]
        is_local = ipaddress.ip_address(address).is_loopback
        access = Access(options.token, {*names.values(), host_name(options.host)}, takes_any_address=not is_local)
        run_loop(_serve(options, listener, access, offers, _link(address, port)))


def _link(address: str, port: int) -> str:
    address = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address, address)
    return f"http://[{address}]:{port}/" if ":" in address else f"http://{address}:{port}/"


def _say(text: str) -> None:
    say(line(text))


async def _serve(options: Options, listener: socket.socket, access: Access, offers: Offers, link: str) -> None:
    async with Browser(context.journal) as engine:
        app = make_app(engine, access, Launcher(engine, has_worker=options.has_worker), offers)
        # No access log: the first address that a browser asks for has the token in it.
        config = uvicorn.Config(
            app,
            access_log=False,
            log_level="warning",
            lifespan="off",
            ws="none",
            server_header=False,
            timeout_graceful_shutdown=_GRACE_SECONDS,
        )
        server = _Server(config)

        def end() -> None:
            server.should_exit = True
            engine.drain()
            if options.has_worker:
                _say(DRAINING)

        drain_at_signal(end)
        _say(f"Serving {context.journal}{', with a worker' if options.has_worker else ''}. Ctrl-C ends it.")
        if access.takes_any_address:
            _say("warning: other machines can reach this, and HTTP shows them the token. Put HTTPS in front of it.")
        print(f"{link}?token={options.token}" if options.prints_token else link, flush=True)
        tasks = [asyncio.create_task(server.serve([listener]))]
        if options.has_worker:
            tasks.append(
                asyncio.create_task(engine.work(tell=lambda id, news: _say(f"{id}: {' '.join(news.split())}")))
            )
        # Neither goes on without the other: a page must not say that a worker will carry on when none will.
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        server.should_exit = True
        engine.drain()
        await asyncio.wait(tasks)
        for task in tasks:
            task.result()
