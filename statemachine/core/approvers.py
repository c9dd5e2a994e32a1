"""Who may approve a request. Names and roles are only claimed, so this prevents slips, not lies."""

from collections.abc import Iterable

from jalon.journal.entries import Approvers, RequestAnswered
from jalon.statemachine.core.errors import Refused


def _is_same(one: str, other: str) -> bool:
    return one.strip().casefold() == other.strip().casefold()


def check(wanted: Approvers, given: RequestAnswered, earlier: Iterable[RequestAnswered]) -> None:
    if wanted.role and wanted.role not in given.claimed_roles:
        raise Refused(f"{given.id} needs the role {wanted.role!r}. If you have it, say so with --role.")
    if wanted.other_than and _is_same(given.by, wanted.other_than):
        raise Refused(f"{given.by} started this run, so someone else must approve {given.id}, with --as NAME.")
    for answer in earlier if wanted.new else ():
        if answer.verdict == "approved" and _is_same(answer.by, given.by):
            raise Refused(f"{given.by} approved {answer.id}, so someone else must approve {given.id}, with --as NAME.")


def describe(wanted: Approvers) -> str:
    conditions = (
        wanted.role and f"has the role {wanted.role}",
        wanted.other_than and f"is not {wanted.other_than}",
        wanted.new and "has approved nothing else in this run",
    )
    return f"For someone who {' and '.join(str(each) for each in conditions if each)}."
