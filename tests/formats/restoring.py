"""Putting a released journal where its runs can go on: in a copy of its project, on either store."""

import asyncio
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from jalon.testing import Engine

HERE = Path(__file__).parent

on_both_stores = pytest.mark.parametrize("store", ["sqlite", "postgres"])
on_postgres_in_chaos = pytest.mark.parametrize("store", ["sqlite", pytest.param("postgres", marks=pytest.mark.chaos)])


def restore(name, folder, url=None):
    """Gives the journal's address. With a `url` it is migrated there, and the file is removed so that none reads it."""
    ignored = shutil.ignore_patterns("journal.sql", "__pycache__")
    shutil.copytree(HERE / name, folder, ignore=ignored, dirs_exist_ok=True)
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
