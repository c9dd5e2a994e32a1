"""Accepting what others send to a run. Each is checked, timed and stored in one transaction."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Final, NamedTuple

from msgspec import Raw

from jalon.common.accounts import system_user
from jalon.common.wording import utc_time
from jalon.journal.errors import Unstorable
from jalon.journal.format import entries as e
from jalon.journal.format.chain import chain_of
from jalon.journal.format.entries import SignalAwaited
from jalon.journal.rows import RequestRow, RunRow
from jalon.journal.store.reader import Reader
from jalon.journal.store.store import Store
from jalon.journal.values.canonical import plain, to_json
from jalon.journal.values.codec import JSON, notes_to_send
from jalon.statemachine.core.engine.lookup import require_run
from jalon.statemachine.core.engine.schemas import schema_problem
from jalon.statemachine.core.errors import InvalidInput, Refused
from jalon.statemachine.core.state.history import fold
from jalon.statemachine.core.text import excerpt, storable_text
from jalon.statemachine.core.views.run import Request, is_answerable

KIND_OF: Final[dict[e.Verdict, e.RequestKind]] = {
    "approved": "approval",
    "denied": "approval",
    "replied": "question",
    "applied": "doubt",
    "retry": "doubt",
    "fail": "doubt",
}
_HOW_TO_ANSWER: Final = {
    "approval": "an approval: answer it with `jalon approve`",
    "question": "a question: answer it with `jalon reply`",
    "doubt": "a doubt: answer it with `jalon resolve`",
}
_RANGE: Final = re.compile(r"r([0-9]{1,9})(?:-r?([0-9]{1,9}))?")
_MAX_RANGE: Final = 100_000
_RUNS_REMEMBERED: Final = 10_000

Schemas = defaultdict[str, set[bytes]]


class TypedText(str):
    """A reply from a keyboard: read as JSON if the question wants other than text and it then fits."""


class OwnResult(NamedTuple):
    """What a step really returned, as a crash sweep saw it. It need not fit the schema that people are held to."""

    value: object


def expand(references: Sequence[str]) -> list[str]:
    """Request ids from ids and ranges, such as `r1` and `r4-r9`."""
    ids: list[str] = []
    for reference in (part for text in references for part in text.split(",") if part):
        match = _RANGE.fullmatch(reference.strip().lower())
        first, last = (int(match[1]), int(match[2] or match[1])) if match else (1, 0)
        if not 0 <= last - first < _MAX_RANGE:
            raise Refused(f"{reference!r} is not a request. Name each one, as in r1, or a range, as in r4-r9.")
        ids += [f"r{number}" for number in range(first, last + 1)]
    if not ids:
        raise Refused("Name the requests to answer, as in r1, or a range, as in r4-r9.")
    return list(dict.fromkeys(ids))


def encode(value: object) -> Raw:
    try:
        if not isinstance(value, Raw):
            return Raw(to_json(plain(value), sort_keys=False))
        # Valid JSON may still be unreadable, as 1e999 is.
        plain(JSON.load(value))
        return value
    except Unstorable as error:
        raise InvalidInput(f"That value can't be stored: {error}.") from None


def answer(
    store: Store,
    now: int,
    addressed: Mapping[str, Sequence[str]],
    verdict: e.Verdict,
    value: object = None,
    *,
    by: str | None,
    comment: str | None,
    roles: Sequence[str] = (),
    verified: bool = False,
) -> dict[str, list[str]]:
    """Answer all of each run's requests or, if one refuses, none. Gives those that lacked this answer."""
    user = system_user()
    name = storable_text(by or user, 200)
    comment = comment and storable_text(comment, 65536)
    claimed = tuple(storable_text(role.strip(), 200) for role in ([roles] if isinstance(roles, str) else roles))
    accepted = []
    is_own = isinstance(value, OwnResult)
    notes, has_schema = notes_to_send(value := value.value if isinstance(value, OwnResult) else value)
    fit = _fit if has_schema and not is_own else lambda value, _: encode(value)
    for run_id, request_ids in addressed.items():
        row = require_run(store, run_id)
        answers: list[e.RequestAnswered] = []
        chain_of(row.id, row.key_id)
        try:
            for request_id in dict.fromkeys(request_ids):
                request = _require_request(store, row, request_id, KIND_OF[verdict])
                data = fit(value, request.opened) if verdict in ("replied", "applied") else e.NULL
                if _is_new(request, verdict, data, now):
                    digest = request.opened.digest
                    given = e.RequestAnswered(
                        request_id, digest, verdict, name, user, data, comment, claimed, notes, verified, at=now
                    )
                    if request.opened.approvers and verdict == "approved":
                        _check_approver(request.opened.approvers, given, _answers_so_far(store, row, answers))
                    answers.append(given)
        except Refused as refusal:
            raise refusal if len(addressed) == 1 else Refused(f"Nothing was answered. In {run_id}: {refusal}") from None
        accepted.append((row, answers))
    for row, answers in accepted:
        store.post(row, answers)
    return {row.id: [given.id for given in answers] for row, answers in accepted}


def _answers_so_far(store: Store, row: RunRow, unposted: list[e.RequestAnswered]) -> Iterator[e.RequestAnswered]:
    yield from unposted
    for request in itertools.takewhile(bool, (store.request(row.id, f"r{n}") for n in itertools.count(1))):
        if request and request.answer:
            yield request.answer


def as_seen(reader: Reader, seen: Sequence[Request]) -> dict[str, list[str]]:
    """Requests' ids by run, provided that each shows in the journal what it showed when it was listed."""
    addressed: dict[str, list[str]] = {}
    for listed in seen:
        known = reader.request(require_run(reader, listed.run).id, storable_text(listed.id))
        if not known or (listed.digest, listed.subject) != (known.opened.digest, JSON.load(known.opened.subject)):
            raise Refused(f"Nothing was answered: {listed.id} of {listed.run} is not what was listed. List them again.")
        addressed.setdefault(listed.run, []).append(listed.id)
    return addressed


def _require_request(store: Store, row: RunRow, request_id: str, kind: e.RequestKind) -> RequestRow:
    request = store.request(row.id, request_id)
    if request is None:
        ids = [other.opened.id for other in store.open_requests(row.id)]
        listed = ", ".join(ids[:20]) + (", …" if len(ids) > 20 else "")
        raise Refused(f"Run {row.id} has no request {request_id}. Its open requests: {listed or 'none'}.")
    if request.opened.kind != kind:
        raise Refused(f"{request_id} is {_HOW_TO_ANSWER[request.opened.kind]}.")
    return request


def _is_new(request: RequestRow, verdict: e.Verdict, value: Raw, now: int) -> bool:
    opened, earlier = request.opened, request.answer
    if earlier:
        if earlier.verdict == verdict and to_json(JSON.load(earlier.value)) == to_json(JSON.load(value)):
            return False
        given = earlier.verdict + (f" {excerpt(earlier.value, 80)}" if earlier.value != e.NULL else "")
        raise Refused(
            f"{opened.id} was already answered by {earlier.by} at {utc_time(earlier.at)} ({given}), "
            "and a request is answered once."
        )
    if request.state == "withdrawn":
        raise Refused(f"{opened.id} was withdrawn: the run no longer waits for it.")
    if request.state == "expired" or not is_answerable(opened, now):
        raise Refused(f"{opened.id} expired at {utc_time(opened.deadline or 0)}, so it is too late to answer it.")
    return True


def _fit(value: object, opened: e.RequestOpened) -> Raw:
    schema = JSON.load(opened.schema)
    readings = [encode(str(value) if isinstance(value, TypedText) else value)]
    if isinstance(value, TypedText) and schema.get("type") != "string":
        with suppress(Unstorable, UnicodeEncodeError):
            JSON.load(value.encode())
            readings.insert(0, Raw(value.strip().encode()))
    problems = [schema_problem(JSON.load(reading), schema) for reading in readings]
    if all(problems):
        raise Refused(f"That doesn't fit {opened.id}: {problems[0]}. Its schema is {excerpt(opened.schema)}.")
    return readings[problems.index(None)]


def _is_same(one: str, other: str) -> bool:
    return one.strip().casefold() == other.strip().casefold()


def _check_approver(wanted: e.Approvers, given: e.RequestAnswered, earlier: Iterable[e.RequestAnswered]) -> None:
    if wanted.role and wanted.role not in given.claimed_roles:
        claim_it = "If you have it, say so with --role, or with roles= in Python."
        advice = f"The token of {given.by} lacks it." if given.verified else claim_it
        raise Refused(f"{given.id} needs the role {wanted.role!r}. {advice}")
    how = "" if given.verified else ", with --as NAME, or with by= in Python"
    someone_else = f"someone else must approve {given.id}{how}."
    if wanted.other_than and _is_same(given.by, wanted.other_than):
        raise Refused(f"{given.by} started this run, so {someone_else}")
    for answer in earlier if wanted.new else ():
        if answer.verdict == "approved" and _is_same(answer.by, given.by):
            raise Refused(f"{given.by} approved {answer.id}, so {someone_else}")


class SignalChecker:
    """Refuses a signal that fits none of the waits for it. It reads only new entries, on the journal's own thread."""

    def __init__(self) -> None:
        # For each run: how far it has been read, and the schemas of every wait that may have been open by then.
        self._seen: dict[str, tuple[int, Schemas]] = {}

    def check(self, reader: Reader, run_id: str, name: str, value: Raw) -> None:
        row, given = require_run(reader, run_id), JSON.load(value)
        if run_id in self._seen:
            seq, schemas = self._seen[run_id]
            entries = reader.entries(run_id, after=seq)
            self._note(run_id, row.seq, schemas, [entry for entry in entries if isinstance(entry, SignalAwaited)])
            # Then it doesn't matter which of them are still open.
            if not any(schema_problem(given, JSON.load(schema)) for schema in schemas.get(name, ())):
                return
        history = fold(reader.recent(row).entries, compact=True)
        waits = history.unmet_signal_waits()
        self._note(run_id, row.seq, defaultdict(set), waits)
        live = (wait for wait in waits if history.machines[wait.path].state in ("running", "waiting"))
        wanted = [wait.schema for wait in live if wait.name == name]
        problems = [schema_problem(given, JSON.load(schema)) for schema in wanted]
        if problems and all(problems):
            raise Refused(f"That doesn't fit the signal {name!r}: {problems[0]}. Its schema is {excerpt(wanted[0])}.")

    def _note(self, run_id: str, seq: int, schemas: Schemas, waits: list[SignalAwaited]) -> None:
        for wait in waits:
            schemas[wait.name].add(bytes(wait.schema))
        self._seen.pop(run_id, None)
        self._seen[run_id] = seq, schemas
        if len(self._seen) > _RUNS_REMEMBERED:
            del self._seen[next(iter(self._seen))]
