"""The API's routes for answers."""

from typing import Any, Final

from msgspec import UNSET, Raw, Struct, UnsetType
from starlette.requests import Request
from starlette.responses import Response

from jalon.cli.web import forms, reading
from jalon.cli.web.guard import signer_of
from jalon.cli.web.launcher import Launcher
from jalon.cli.web.rendering import as_json, in_callers_terms
from jalon.common.times import to_datetime
from jalon.journal.format.entries import Verdict
from jalon.journal.values.codec import JSON
from jalon.statemachine.browsing.answers import Address, Answer
from jalon.statemachine.core.engine.inbox import TypedText, expand
from jalon.statemachine.core.errors import InvalidInput, Refused
from jalon.statemachine.queries import Browser

_MOST_AT_ONCE: Final = 1000


class _Given(Struct, forbid_unknown_fields=True):
    approve: bool | UnsetType = UNSET
    text: str | UnsetType = UNSET
    value: Raw = reading.ABSENT
    applied: Raw = reading.ABSENT
    retry: bool = False
    fail: bool = False
    # What a page's form holds, by the names of its fields.
    form: dict[str, str] | None = None
    comment: str | None = None
    by: str | None = None
    roles: list[str] = []
    resume: bool = False

    def __post_init__(self) -> None:
        ways = (self.approve is not UNSET, self.text is not UNSET, self.value, self.applied, self.retry, self.fail)
        if sum(map(bool, ways)) + (self.form is not None) != 1:
            raise ValueError("give exactly one of `approve`, `text`, `value`, `applied`, `retry` and `fail`")

    def read(self) -> tuple[Verdict, object]:
        if self.approve is not UNSET:
            return "approved" if self.approve else "denied", None
        if self.text is not UNSET or self.value:
            return "replied", self.value if self.text is UNSET else TypedText(self.text)
        return ("applied", self.applied) if self.applied else ("retry" if self.retry else "fail", None)


class _ToOne(_Given):
    digest: str | None = None


class _Listed(Struct):
    """Other fields are let through, so that what `GET /api/requests` gave can be sent back as it is."""

    run: str
    id: str
    digest: str


class _ToMany(_Given):
    requests: list[_Listed] = []


class Answering:
    def __init__(self, engine: Browser, launcher: Launcher) -> None:
        self._engine = engine
        self._launcher = launcher

    async def _answer_in(self, request: Request, given: _Given, first: Address) -> Answer:
        verdict, value = given.read()
        if given.form is not None:
            known = await self._engine.request(first.run, first.id)
            if known is None or known.opened.kind == "approval":
                raise Refused(f"{first.id} of {first.run} is not a question or a doubt, so it has no form.")
            schema, kind = JSON.load(known.opened.schema), known.opened.kind
            verdict = "applied" if kind == "doubt" else "replied"
            value = forms.read(forms.form_of(schema, kind), schema, given.form)
        return Answer(verdict, value, given.comment, signer_of(request, given.by, given.roles))

    async def answer_one(self, request: Request) -> tuple[str, bool, dict[str, Any]]:
        """Give the run's id, whether it should be resumed, and what the reply says of the answer."""
        engine, given = self._engine, await reading.body(request, _ToOne)
        run_id, (named, *others) = await reading.run_id(request, engine), expand([reading.part(request, "request")])
        if others:
            raise InvalidInput("Answer one request at a time, as in r1.")
        address = Address(run_id, named, given.digest)
        is_new = await engine.give(address, await self._answer_in(request, given, address))
        said: dict[str, Any] = {"answered": [named] * is_new}
        if (known := await engine.request(run_id, named)) and (answer := known.answer):
            who = {"by": answer.by, "verified": answer.verified, "roles": answer.claimed_roles}
            said["answer"] = who | {"verdict": answer.verdict, "at": to_datetime(answer.at).isoformat()}
        return run_id, given.resume, said

    async def answer_many(self, request: Request) -> Response:
        """It doesn't wait for the runs to be resumed, so a page can be left as soon as it has been sent."""
        given = await reading.body(request, _ToMany)
        if not 0 < len(given.requests) <= _MOST_AT_ONCE:
            raise InvalidInput(f"`requests` lists 1 to {_MOST_AT_ONCE:,}, each with its `run`, `id` and `digest`.")
        addresses = [Address(reading.plain(it.run), reading.plain(it.id), it.digest) for it in given.requests]
        outcomes = await self._engine.give_each(addresses, await self._answer_in(request, given, addresses[0]))
        replies: list[dict[str, str]] = []
        for address, outcome in zip(addresses, outcomes, strict=True):
            reply = {"run": address.run, "id": address.id, "outcome": "answered" if outcome else "unchanged"}
            if isinstance(outcome, str):
                reply |= {"outcome": "refused", "error": in_callers_terms(outcome, request)}
            replies.append(reply)
        if given.resume:
            self._launcher.carry_on_later([reply["run"] for reply in replies if reply["outcome"] != "refused"])
        return as_json(replies)
