"""Helpers for tests of the dashboard."""

import asyncio
import html
import re
from concurrent.futures import ThreadPoolExecutor

import jalon


def words(response):
    """A page's text, with single spaces."""
    assert response.status_code == 200, response.text
    text = re.sub(r'<span class="whole">([^<]*)</span>', r"\1", response.text)
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", text)).split())


def places(response):
    return re.findall(r'data-place="([^"]+)"', response.text)


def link(response, text):
    """The address of the first link with these words."""
    return html.unescape(re.search(rf'href="([^"]+)"[^>]*>{re.escape(text)}<', response.text)[1])


def on_engine(project, work):
    """In a thread, since Playwright has an event loop running in this one."""

    async def main():
        async with jalon.Engine(project.db) as engine:
            return await work(engine)

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, main()).result()
