"""Answers that come over HTTP: bound to the digest that was shown, and signed by whoever the server knows."""

from collections.abc import Sequence
from typing import NamedTuple

from jalon.journal.errors import KeyNeeded
from jalon.journal.format.entries import Verdict
from jalon.journal.store.store import Store
from jalon.statemachine.core.engine import inbox
from jalon.statemachine.core.errors import Refused, UnknownRun


class Signer(NamedTuple):
    """`is_nameless`: nobody gave a name, and `name` only says which way the request came."""

    name: str
    roles: Sequence[str] = ()
    is_verified: bool = False
    is_nameless: bool = False


class Answer(NamedTuple):
    verdict: Verdict
    value: object
    comment: str | None
    signer: Signer


class Address(NamedTuple):
    run: str
    id: str
    digest: str | None


def give(store: Store, now: int, to: Address, answer: Answer) -> bool:
    """Return False if the request had this answer already."""
    known, signer = store.request(to.run, to.id), answer.signer
    if to.digest is not None and (known is None or known.opened.digest != to.digest):
        raise Refused(f"Nothing was answered: {to.id} of {to.run} is not what was shown. Look at it again.")
    wanted = known.opened.approvers if known and answer.verdict == "approved" else None
    # Someone with no name could be the very person whom an approval rules out.
    if signer.is_nameless and wanted and (wanted.other_than or wanted.new):
        raise Refused(f'Not everyone may approve {to.id}, so give your name: under "Answer as", or as `by`.')
    roles = signer.roles if signer.is_verified or answer.verdict in ("approved", "denied") else ()
    answered = inbox.answer(
        store,
        now,
        {to.run: [to.id]},
        answer.verdict,
        answer.value,
        by=signer.name,
        comment=answer.comment,
        roles=roles,
        verified=signer.is_verified,
    )
    return bool(answered[to.run])


def give_each(store: Store, now: int, addresses: Sequence[Address], answer: Answer) -> list[bool | str]:
    """As `give`, or why not. One request that someone else has just answered doesn't hold up the rest."""
    outcomes: list[bool | str] = []
    for address in addresses:
        try:
            outcomes.append(give(store, now, address, answer))
        except (Refused, UnknownRun, KeyNeeded) as refusal:
            outcomes.append(str(refusal))
    return outcomes
