"""Copying a journal into another database, where its runs go on."""

import dataclasses
from contextlib import closing
from typing import TYPE_CHECKING, Any

from jalon.journal.copying import copy_journal
from jalon.journal.location import Location
from jalon.statemachine.audit.transactions import read
from jalon.statemachine.audit.verify import Verifier
from jalon.statemachine.core.errors import InvalidInput, Refused

if TYPE_CHECKING:
    from jalon.journal.keeper import Keeper


@dataclasses.dataclass(frozen=True)
class Migration:
    """`to` is the copy's name, with no password."""

    to: str
    runs: int

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)


def migrate(keeper: "Keeper", to: Location, now: int) -> Migration:
    """The original is only read. The copy gets all of it or nothing."""
    if not to.url:
        raise InvalidInput(f"{to} is not a URL like postgresql://user@host/database. `jalon backup` copies to a file.")
    _refuse_if_in_use(keeper)
    # What can't be checked without its key is still copied, and can be checked there.
    verifier = Verifier(head=None, reindex=False, allow_plain=True, now=now)
    for finding in verifier.verify(keeper, None).findings:
        if finding.kind != "key":
            raise Refused(f"{finding.message} Nothing was copied. Look into it with: jalon verify")
    before = _copy(keeper, to)
    if read(keeper, keeper.extent) != before:
        raise Refused(
            f"{keeper.location} was written to while it was copied, so the copy would repeat effects: don't "
            "use it. Stop what uses the journal, drop the schema `jalon` of the copy, and migrate again."
        )
    return Migration(str(to), runs=before[0])


def _copy(keeper: "Keeper", to: Location) -> tuple[int, ...]:
    """Gives the extent of what was copied. It starts again if either connection is lost before the commit."""
    extents: list[tuple[int, ...]] = []

    def attempt() -> None:
        with keeper.db.explaining_errors(), keeper.reading():
            extents.append(keeper.extent())
            copy_journal(keeper.db, copy, keeper.go_on)

    with closing(to.open()) as copy:
        copy.see_through(attempt)
    return extents[-1]


def _refuse_if_in_use(keeper: "Keeper") -> None:
    for row in keeper.at_one_instant(lambda reader: reader.owned_runs()):
        raise Refused(
            f"A process is running {row.id}, and the copy would repeat what it does next. "
            "Stop the workers, let the runs end or park, then migrate."
        )
