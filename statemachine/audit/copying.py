"""Copying a journal: to a backup file while its runs are live, or to another database where they go on."""

import dataclasses
import errno
import os
from contextlib import closing
from pathlib import Path
from typing import Any

from jalon.common.files import PRIVATE, open_draft, sync
from jalon.journal.journal import open_database
from jalon.journal.location import Location
from jalon.journal.maintenance.base import Maintenance
from jalon.journal.maintenance.copy import copy_journal
from jalon.statemachine.audit.verify import Verifier
from jalon.statemachine.core.errors import InvalidInput, Refused


@dataclasses.dataclass(frozen=True)
class Backup:
    file: Path
    runs: int
    size_bytes: int

    def to_json(self) -> dict[str, Any]:
        return {"file": str(self.file), "runs": self.runs, "sizeBytes": self.size_bytes}


def back_up(maintenance: Maintenance, file: Path, *, replace: bool) -> Backup:
    """The copy takes its name only when it is whole and on disk."""
    try:
        if why := maintenance.why_not_copy_to(file):
            raise InvalidInput(f"Can't back up to {file}: {why}. Name another file.")
        if file.exists() and not replace:
            raise FileExistsError
        file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with open_draft(file, PRIVATE) as empty:
            runs = maintenance.copy_to(draft := Path(empty.name))
            sync(draft)
            (os.replace if replace else _name_if_free)(draft, file)
        sync(file.parent)
        return Backup(file, runs, file.stat().st_size)
    except OSError as error:
        if isinstance(error, FileExistsError) and file.exists():
            raise InvalidInput(f"{file} exists already. Name another file, or give --replace.") from None
        raise InvalidInput(f"Can't back up to {file}: {error.strerror}. Check its folder, or name another.") from None


def _name_if_free(draft: Path, file: Path) -> None:
    try:
        os.link(draft, file)
    except OSError as error:
        if error.errno not in (errno.EPERM, errno.ENOTSUP, errno.ENOSYS):
            raise
        # A file system without hard links, as on many removable disks: reserve the name first.
        file.touch(mode=PRIVATE, exist_ok=False)
        os.replace(draft, file)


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
