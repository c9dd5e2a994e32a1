"""Copying a journal into another database, where its runs go on."""

import dataclasses
from contextlib import closing
from typing import Any

from jalon.journal.journal import open_database
from jalon.journal.location import Location
from jalon.journal.maintenance.base import Maintenance
from jalon.journal.maintenance.copy import copy_journal
from jalon.statemachine.audit.verify import Verifier
from jalon.statemachine.core.errors import InvalidInput, Refused


@dataclasses.dataclass(frozen=True)
class Migration:
    """`to` is the copy's name, with no password."""

    to: str
    runs: int

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)


def migrate(maintenance: Maintenance, to: Location, now: int) -> Migration:
    """The original is only read. The copy gets all of it or nothing."""
    if not to.url:
        raise InvalidInput(f"{to} is not a URL like postgresql://user@host/database. `jalon backup` copies to a file.")
    for row in maintenance.store.at_one_instant(lambda reader: reader.owned_runs()):
        raise Refused(
            f"A process is running {row.id}, and the copy would repeat what it does next. "
            "Stop the workers, let the runs end or park, then migrate."
        )
    # What can't be checked without its key is still copied, and can be checked there.
    verifier = Verifier(head=None, reindex=False, allow_plain=True, now=now)
    for finding in verifier.verify(maintenance, None).findings:
        if finding.kind != "key":
            raise Refused(f"{finding.message} Nothing was copied. Look into it with: jalon verify")
    before = _copy(maintenance, to)
    if maintenance.read(maintenance.fingerprint) != before:
        raise Refused(
            f"{maintenance.location} was written to while it was copied, so the copy would repeat effects: don't "
            "use it. Stop what uses the journal, drop the schema `jalon` of the copy, and migrate again."
        )
    return Migration(str(to), runs=before[0])


def _copy(maintenance: Maintenance, to: Location) -> tuple[int, ...]:
    """Gives the fingerprint of what was copied. It starts again if either connection is lost before the commit."""
    fingerprints: list[tuple[int, ...]] = []

    def attempt() -> None:
        with maintenance.db.explaining_errors(), maintenance.reading():
            fingerprints.append(maintenance.fingerprint())
            copy_journal(maintenance.db, copy, maintenance.raise_if_cancelled)

    with closing(open_database(to)) as copy:
        copy.retry_transaction(attempt)
    return fingerprints[-1]
