"""A run worth auditing, and ways to change a test's own journal behind the engine's back."""

import sqlite3
from contextlib import closing, contextmanager

import jalon
from jalon.journal.format.chain import Chain


@jalon.step
async def pay(amount: int, padding: int = 0) -> str:
    return f"paid {amount}" + "x" * padding


@jalon.workflow
async def payment(amount: int, padding: int = 0) -> str:
    return await pay(amount, padding)


@jalon.workflow
async def refund(amount: int) -> str:
    await jalon.approve({"refund": amount})
    return await payment(amount)


async def approved_refund(world):
    await world.run(refund(120))
    await world.approve("r1", by="ada")
    return await world.resume()


def sql(db, statement, *values):
    with closing(sqlite3.connect(db, isolation_level=None)) as connection:
        return connection.execute(statement, values).fetchall()


@contextmanager
def unguarded(db):
    """Takes the triggers off, and puts them back as they were."""
    triggers = sql(db, "SELECT name, sql FROM sqlite_master WHERE type = 'trigger'")
    with closing(sqlite3.connect(db, isolation_level=None)) as connection:
        connection.execute("PRAGMA synchronous = OFF")
        for name, _ in triggers:
            connection.execute(f"DROP TRIGGER {name}")
        yield connection
        for _, statement in triggers:
            connection.execute(statement)


def rows_of(db):
    return sql(db, "SELECT body, hash FROM entries WHERE run_id = 'run' ORDER BY seq")


def put_rows(db, rows, numbers=None):
    with unguarded(db) as connection:
        connection.execute("DELETE FROM entries WHERE run_id = 'run'")
        for seq, row in zip(numbers or range(1, len(rows) + 1), rows, strict=True):
            connection.execute("INSERT INTO entries VALUES ('run', ?, ?, ?)", (seq, *row))


def rechain(db, bodies):
    """Rewrite the run as a plain chain whose hashes all fit, with the index's head to match."""
    link, rows = Chain().first_link("run"), []
    for body in bodies:
        rows.append((body, link := Chain().next_link(link, body.encode())))
    put_rows(db, rows)
    sql(db, "UPDATE runs SET head = ?, seq = ? WHERE id = 'run'", link, len(rows))
