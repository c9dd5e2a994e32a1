"""Putting a released journal where its runs can go on: in a copy of its project, on either store."""

import asyncio
import sqlite3
from contextlib import closing

import pytest
from formats.make import HERE, copy_project

from jalon.testing import Engine

# The key of the keyed runs in `v2_features`, and the token that it keeps.
AUDIT_KEY = "a key for tests"
TOKEN = "jalon_a-token-for-tests"

on_both_stores = pytest.mark.parametrize("store", ["sqlite", "postgres"])
on_postgres_in_chaos = pytest.mark.parametrize("store", ["sqlite", pytest.param("postgres", marks=pytest.mark.chaos)])


def restore(name, folder, url=None):
    """Gives the journal's address. With a `url` it is migrated there, and the file is removed so that none reads it."""
    copy_project(name, folder)
    file = folder / "journal.db"
    with closing(sqlite3.connect(file)) as connection:
        connection.executescript((HERE / name / "journal.sql").read_text())
    if url:
        asyncio.run(_migrate(file, url))
        file.unlink()
    return url or file


async def _migrate(file, url):
    async with Engine(file) as engine:
        await engine.migrate(url)
