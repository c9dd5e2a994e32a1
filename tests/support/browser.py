"""Fixtures for a real Chromium."""

import shutil
from contextlib import ExitStack

import pytest
from playwright.sync_api import expect, sync_playwright

OFFLINE = [f"--disable-{what}" for what in ("background-networking", "component-update", "sync", "quic", "gpu")]
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def chromium():
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not installed (on Debian: apt-get install chromium)")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=[*OFFLINE, "--no-first-run"])


@pytest.fixture
def new_page(chromium):
    """Each page is another person's, with cookies of its own."""
    problems = []
    with ExitStack() as contexts:

        def opened(**options):
            page = contexts.enter_context(chromium.new_context(**options)).new_page()
            page.on("pageerror", problems.append)
            page.on("console", lambda said: "Content Security Policy" in said.text and problems.append(said.text))
            page.on(
                "request",
                lambda sent: "://127.0.0.1:" in sent.url or sent.url.startswith("data:") or problems.append(sent.url),
            )
            return page

        yield opened
    assert not problems


@pytest.fixture
def page(new_page):
    return new_page()
