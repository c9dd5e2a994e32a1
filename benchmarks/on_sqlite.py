"""The floor: one durable SQLite commit for each step, and nothing else."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import harness


def sequence(db: Path, size: int) -> harness.Measures:
    with closing(sqlite3.connect(db, isolation_level=None)) as connection:
        connection.execute("PRAGMA journal_mode = WAL")
        connection.execute("PRAGMA synchronous = FULL")
        connection.execute("CREATE TABLE results (body TEXT)")
        body = json.dumps(harness.result(0))
        started = harness.now()
        for _ in range(size):
            connection.execute("INSERT INTO results VALUES (?)", (body,))
        return harness.since(started)


if __name__ == "__main__":
    harness.main(globals())
