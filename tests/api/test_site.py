"""The manual builds as a site that needs no other host, and its API reference has every public name."""

import ast
import html
import inspect
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

import jalon.testing

ROOT = Path(__file__).resolve().parents[2]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", folder]
    built = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert built.returncode == 0, built.stderr
    return folder


def methods_of(cls):
    return [name for name in dir(cls) if not name.startswith("_")]


def public_names():
    for module in (jalon, jalon.testing):
        yield from (f"{module.__name__}.{name}" for name in module.__all__)
    yield from (f"jalon.Engine.{name}" for name in methods_of(jalon.Engine))
    # Read and not imported, since the agent frameworks take seconds to load.
    for file in ROOT.glob("integrations/[!_]*.py"):
        names = ast.literal_eval(re.search(r"^__all__ = (\[.*?\])", file.read_text(), re.MULTILINE | re.DOTALL)[1])
        yield from (f"jalon.integrations.{file.stem}.{name}" for name in names)


def check_the_search_index(site):
    entries = json.loads((site / "search/search_index.json").read_text())["docs"]
    texts = {entry["location"]: entry["text"] for entry in entries}
    assert [name for name in public_names() if f"api.html#{name}" not in texts] == []

    # The signature is in a `pre`, and the rest is the docstring.
    described = {place: re.sub(r"<pre>.*?</pre>", "", text, flags=re.DOTALL).strip() for place, text in texts.items()}
    assert [place for place, text in described.items() if place.startswith("api.html#jalon.") and not text] == []
    assert "front end" not in " ".join(text for place, text in texts.items() if place.startswith("api.html")).lower()

    for name in methods_of(jalon.Client):
        assert f"api.html#jalon.Client.{name}" in texts or f"<code>{name}</code>" in texts["api.html#other-methods"]
        assert inspect.getdoc(getattr(jalon.Client, name))


def check_a_page(page):
    text = page.read_text()
    assert re.findall(r'<(?:script|link|img)\b[^>]*(?:src|href)="(?:https?:)?//[^"]*', text) == [], page.name
    assert 'class="mermaid"' not in text, f"{page.name} would load Mermaid from a CDN"
    for cell in re.findall(r"<td\b.*?</td>", text, re.DOTALL):
        assert "\\|" not in cell, rf"In a table of {page.stem}.md, write <code>a\|b</code> instead of backticks"
    if page.stem not in ("api", "404"):
        for anchor, title in re.findall(r'<h\d id="(.*?)">(.*?)<a class="headerlink"', text):
            words = html.unescape(re.sub(r"<.*?>", "", title)).lower()
            assert anchor == re.sub(r"[^\w -]", "", words).replace(" ", "-"), f"GitHub has another anchor: {page.name}"


# One test, since each worker of pytest-xdist would build the site again.
def test_the_site_finds_every_public_name_with_its_docstring_and_needs_no_other_host(site):
    check_the_search_index(site)
    for page in site.glob("*.html"):
        check_a_page(page)
    assert list(site.rglob("*.py*")) == []
