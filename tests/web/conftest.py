from contextlib import ExitStack, asynccontextmanager

import httpx2
import pytest
from support.browser import chromium, new_page, page  # noqa: F401

from jalon.cli.web.app import make_app
from jalon.cli.web.guard import Access
from jalon.cli.web.launcher import Launcher
from jalon.cli.web.offers import Offers
from jalon.statemachine.queries import Browser

TOKEN = "a-token-for-tests"
BEARER = {"Authorization": f"Bearer {TOKEN}"}


@pytest.fixture
def site(world):
    """`async with site() as client`: the routes in this process, on the world's journal, with no socket."""

    @asynccontextmanager
    async def opened(headers=BEARER, offers=None, **access):
        async with Browser(world.db, clock=world.clock) as engine:
            app = make_app(engine, Access(TOKEN, **access), Launcher(engine, has_worker=True), offers or Offers())
            options = {"transport": httpx2.ASGITransport(app), "base_url": "http://localhost:8765", "headers": headers}
            async with httpx2.AsyncClient(**options) as client:
                client.token = TOKEN
                yield client

    return opened


@pytest.fixture
def ui(project):
    """Starts the real `jalon ui`, and gives a client that has its `process` and the `link` that it printed."""
    with ExitStack() as clients:

        def start(*arguments, token=TOKEN, **options):
            process = project.spawn("ui", "--port", 0, *arguments, env={"JALON_UI_TOKEN": token}, **options)
            link = process.stdout.readline().strip()
            assert link.startswith("http://127.0.0.1:"), process.communicate()[1]
            address, _, printed = link.partition("?token=")
            headers = {"Authorization": f"Bearer {printed or token}"}
            client = clients.enter_context(
                httpx2.Client(base_url=address, headers=headers, trust_env=False, timeout=60)
            )
            client.process, client.link, client.token = process, link, printed or token
            return client

        yield start
