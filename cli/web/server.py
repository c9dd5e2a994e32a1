"""The HTTP server: listening on a port, and shutting down cleanly."""

import asyncio
import ipaddress
import secrets
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Final

import uvicorn

from jalon.cli.context import context
from jalon.cli.terminal import line, log
from jalon.cli.web.app import make_app
from jalon.cli.web.guard import Access, host_name
from jalon.cli.web.launcher import Launcher
from jalon.cli.web.offers import Offers
from jalon.cli.working import DRAINING, drain_at_signal
from jalon.statemachine.core.engine.event_loop import run_loop
from jalon.statemachine.core.errors import InvalidInput
from jalon.statemachine.queries import Browser

_GRACE_SECONDS: Final = 5
_EXPOSED: Final = "warning: other machines can reach this, and HTTP shows them the token. Put HTTPS in front of it."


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


def serve(
    host: str, port: int, offers: Offers, *, token: str | None, allowed_hosts: list[str], has_worker: bool
) -> None:
    """Without a `token`, a random one is made, and printed as part of the link."""
    names = {name: host_name(name) for name in allowed_hosts}
    if unfit := [given for given, name in names.items() if not name]:
        raise InvalidInput(f"--allow-host takes one name, as in jalon.example.com, not {unfit[0]!r}.")
    with _listen(host, port) as listener:
        address, port = listener.getsockname()[:2]
        is_local = ipaddress.ip_address(address).is_loopback
        hosts = {*names.values(), host_name(host)}
        access = Access(token or secrets.token_urlsafe(32), hosts, takes_any_address=not is_local)
        link = _link(address, port) + ("" if token else f"?token={access.token}")
        run_loop(_serve(listener, access, offers, link, has_worker))


def _link(address: str, port: int) -> str:
    address = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address, address)
    return f"http://[{address}]:{port}/" if ":" in address else f"http://{address}:{port}/"


async def _serve(listener: socket.socket, access: Access, offers: Offers, link: str, has_worker: bool) -> None:
    async with Browser(context.journal) as engine:
        launcher = Launcher(engine, has_worker=has_worker)
        app = make_app(engine, access, launcher, offers)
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

        def tell(run_id: str, news: str) -> None:
            launcher.hear_from_worker(run_id, news)
            log(line(f"{run_id}: {' '.join(news.split())}"))

        def end() -> None:
            server.should_exit = True
            engine.drain()
            if has_worker:
                log(line(DRAINING))

        drain_at_signal(end)
        log(line(f"Serving {context.journal}{', with a worker' if has_worker else ''}. Ctrl-C ends it."))
        if access.takes_any_address:
            log(line(_EXPOSED))
        print(link, flush=True)
        tasks = [asyncio.create_task(server.serve([listener]))]
        if has_worker:
            tasks.append(asyncio.create_task(engine.work(tell=tell)))
        # Neither goes on without the other: a page must not say that a worker will carry on when none will.
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        server.should_exit = True
        engine.drain()
        await asyncio.wait(tasks)
        for task in tasks:
            task.result()
