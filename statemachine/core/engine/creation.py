"""A new run's first entry, and `jalon.start`, which makes one from inside another run."""

import logging
import os
import secrets
import time
from collections.abc import Mapping
from typing import Any, Final, NamedTuple, Self
from uuid import UUID

import msgspec
from msgspec import Raw

from jalon.common.accounts import system_user
from jalon.common.times import SECOND
from jalon.journal.errors import JournalError
from jalon.journal.format.entries import NULL, SERVED, LimitValues, RunCreated, Target
from jalon.journal.values.canonical import digest, to_json
from jalon.journal.values.codec import JSON, notes_to_send
from jalon.statemachine.core.clock import Duration, optional_microseconds, to_microseconds
from jalon.statemachine.core.engine import relocation
from jalon.statemachine.core.engine.host import current_host
from jalon.statemachine.core.engine.inbox import encode
from jalon.statemachine.core.engine.loading import source_digest, target_of
from jalon.statemachine.core.engine.owner import ClaimOptions
from jalon.statemachine.core.engine.served import Served
from jalon.statemachine.core.engine.tags import Tags, read_tags
from jalon.statemachine.core.errors import InvalidInput
from jalon.statemachine.core.operations.step import Step
from jalon.statemachine.core.operations.workflow import WorkflowCall, read_version
from jalon.statemachine.core.runtime.call import Call
from jalon.statemachine.core.runtime.context import current, current_scope
from jalon.statemachine.core.state.budgets import Limits
from jalon.statemachine.core.text import as_line

RESERVED_US: Final = 10 * SECOND
_MAX_NAME_CHARACTERS: Final = 200
_MAX_PRIORITY: Final = 10**9
_NOT_SERVED: Final = (
    "Run %s is of %s, which this engine doesn't serve, so it won't go on here after a wait. Add it to serve."
)


def new_id(now: int, suffix: str | None = None) -> str:
    return time.strftime("wf_%Y%m%d_%H%M%S_", time.gmtime(now // SECOND)) + (suffix or secrets.token_hex(6))


def check_name(what: str, text: object) -> None:
    fits = isinstance(text, str) and text.isprintable() and 0 < len(text) <= _MAX_NAME_CHARACTERS
    if not fits or str(text) != str(text).strip() or str(text).startswith("-") or text == "last":
        raise InvalidInput(
            f"{text!r} can't be a run's {what}. Use up to {_MAX_NAME_CHARACTERS} printable characters, with no "
            "dash first and no space at either end; `last` is taken."
        )


def read_initiator(given: object) -> str:
    if given is not None and not (as_line(given, _MAX_NAME_CHARACTERS) or "").strip():
        raise InvalidInput(f"initiator is a person's name, of up to {_MAX_NAME_CHARACTERS} characters: {given!r:.80}")
    return (as_line(given, _MAX_NAME_CHARACTERS) or "").strip()


def inherit_initiator(created: RunCreated, parent: RunCreated) -> None:
    """A worker may be the one to record the run, under an account of its own."""
    created.initiator = "" if parent.started_for == created.user else parent.started_for


def read_limits(given: Limits | None) -> LimitValues:
    if given and not isinstance(given, Limits):
        raise InvalidInput(f"limits is a jalon.Limits, as in jalon.Limits(max_steps=100), not {given!r:.80}.")
    return given.as_dict() if given else {}


Debounce = tuple[str | int | UUID, Duration]


def read_priority(given: object) -> int:
    if not isinstance(given, int) or isinstance(given, bool) or abs(given) > _MAX_PRIORITY:
        raise InvalidInput(f"priority is a whole number within a billion of 0, such as 10 or -1, not {given!r:.80}.")
    return int(given)


class Turn(NamedTuple):
    """When a new run is to start, and before which others."""

    priority: int = 0
    delay_us: int | None = None
    debounce: str | None = None

    @classmethod
    def read(cls, priority: int, delay: Duration | None = None, debounce: Debounce | None = None) -> Self:
        key, delay_us = None, optional_microseconds(delay)
        if debounce is not None:
            is_pair = isinstance(debounce, tuple | list) and len(debounce) == 2
            if not is_pair or (key := as_line(debounce[0], _MAX_NAME_CHARACTERS)) is None:
                raise InvalidInput(
                    f"debounce is a key of up to {_MAX_NAME_CHARACTERS} characters and a duration, as in "
                    f'("page-7", "30s"), not {debounce!r:.80}.'
                )
            delay_us = max(delay_us or 0, to_microseconds(debounce[1]))
        return cls(read_priority(priority), delay_us, key)

    def apply(self, created: RunCreated) -> None:
        created.priority, created.debounce = self.priority, self.debounce
        created.starts_at = created.at + self.delay_us if self.delay_us else None


def require_workflow(call: object) -> WorkflowCall[Any]:
    if isinstance(call, Call):
        call.close()
    if not isinstance(call, WorkflowCall):
        raise InvalidInput(
            f"A run starts from a call of a workflow, as in engine.run(my_workflow(...)), not from {call!r}."
        )
    return call


def describe_run(
    call: WorkflowCall[Any],
    now: int,
    *,
    name: str | None = None,
    timeout: Duration | None = None,
    limits: Limits | None = None,
    parent: str | None = None,
    tags: Tags | None = None,
    served: Served | None = None,
) -> RunCreated:
    """A run of a workflow that is among those `served` records its name, and neither its file nor a folder."""
    if name is not None:
        check_name("name", name)
    workflow, back = call.workflow, relocation.current.back
    workflow.signature.check_result()
    stored, notes = workflow.signature.store({**call.given, **call.more_input})
    digest, notes_digest = workflow.signature.digests(stored, notes)
    target = call.target or (served and served.target_of(workflow)) or back.target(target_of(workflow))
    return RunCreated(
        call.name,
        target,
        "" if target.served_name else call.cwd or back.path(os.getcwd()),
        stored,
        digest,
        secrets.token_hex(16),
        source_digest(workflow),
        name,
        read_limits(limits),
        optional_microseconds(timeout),
        parent,
        reserved_until=now + RESERVED_US if call.is_reserved else None,
        user=system_user(),
        notes=notes,
        notes_digest=notes_digest,
        tags=read_tags(tags),
        at=now,
    )


def describe_by_name(
    workflow: str,
    arguments: Mapping[str, Any] | None,
    now: int,
    *,
    version: str | None,
    name: str | None,
    timeout: Duration | None,
    limits: Limits | None,
    tags: Tags | None,
) -> RunCreated:
    """For a process that lacks the workflow's code. The run's first owner checks its input."""
    if as_line(workflow, _MAX_NAME_CHARACTERS) is None:
        raise InvalidInput(f"{workflow!r:.80} is not a workflow's name. Give the name that it is served under.")
    if name is not None:
        check_name("name", name)
    arguments = {} if arguments is None else arguments
    if not (isinstance(arguments, Mapping) and all(isinstance(key, str) for key in arguments)):
        raise InvalidInput(f'The input is a dict of arguments by name, as in {{"order": ...}}, not {arguments!r:.80}.')
    data = encode(dict(arguments))
    notes = {key: note for key, value in arguments.items() if (note := notes_to_send(value)[0]) is not NULL}
    return RunCreated(
        workflow,
        Target(SERVED, workflow, version=None if version is None else read_version(version)),
        "",
        data,
        digest(to_json(JSON.load(data))),
        secrets.token_hex(16),
        "",
        name,
        read_limits(limits),
        optional_microseconds(timeout),
        user=system_user(),
        notes=Raw(msgspec.json.encode(notes)) if notes else NULL,
        notes_digest="",
        tags=read_tags(tags),
        is_unchecked=True,
        at=now,
    )


def start(
    call: Call[Any],
    *,
    id: str | None = None,
    name: str | None = None,
    tags: Tags | None = None,
    priority: int = 0,
    delay: Duration | None = None,
    debounce: Debounce | None = None,
) -> Call[str]:
    """In a workflow, start an independent run. Awaiting the call returns the new run's id.

    The run is started only once, however often the workflow is replayed. It has its own budgets, and can outlive this
    run. The options are those of `Engine.start`. With `delay` or `debounce`, the run is left to a worker or a serving
    engine.
    """
    other = require_workflow(call)
    other.prepare()
    tags, turn = read_tags(tags), Turn.read(priority, delay, debounce)
    if id is not None:
        check_name("id", id)

    async def start_run(workflow: str, digest: str, id: str | None) -> str:
        try:
            return await create_run()
        except JournalError as error:
            # The journal failed, and not the step, so this run ends as after any failed write, and can go on.
            current_scope().execution.report_loss(error)
            raise

    async def create_run() -> str:
        execution, host = current_scope().execution, current_host()
        # Made from what is recorded, so that a second attempt finds the run that the first one made.
        run_id = id or new_id(execution.history.created.at, current().key[:12])
        created = describe_run(other, execution.now(), name=name, parent=execution.id, tags=tags, served=host.served)
        turn.apply(created)
        inherit_initiator(created, execution.history.created)
        if created.target.served_name or created.starts_at:
            # It takes its turn like any other, in whichever process has room.
            to_remember = None if created.target.served_name else other.workflow
            lease = await host.create(run_id, created, to_remember, own=False)
            return lease.run_id if lease else run_id
        if host.served:
            logging.getLogger("jalon").warning(_NOT_SERVED, run_id, other.name, extra={"run_id": run_id})
        started = host.submit(run_id, ClaimOptions("run"), other.workflow, created=created, only_if_new=True)
        await started.wait_until_claimed()
        return run_id

    starter: Step[..., str] = Step(start_run, effect="idempotent", name="jalon.start")
    starting = starter(other.name, other.arguments.digest, id)
    starting.prepare()
    starting.arguments.notes_digest = other.arguments.notes_digest
    return starting
