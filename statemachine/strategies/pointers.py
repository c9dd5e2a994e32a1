"""The file of `--parallel-checkpoint-out`: a pointer to a run. The journal stays the only state."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Final

import msgspec

from jalon.journal.files import write_whole
from jalon.specs.hosting.files import convert, read_versioned
from jalon.specs.hosting.options import Options
from jalon.statemachine.core.approvers import describe
from jalon.statemachine.core.engine import Engine
from jalon.statemachine.core.errors import InvalidInput, Refused
from jalon.statemachine.core.requests import HOST, place_of
from jalon.statemachine.core.runs import Run, history_of

_VERSION: Final = "jalon-pointer-1"


class _Listed(msgspec.Struct):
    approval_ref: str
    digest: str


class Pointer(msgspec.Struct):
    id: str
    requests: list[_Listed] = []


def write_pointer(path: Path, run: Run[Any]) -> None:
    opened = history_of(run).requests
    requests = [each.to_json() | {"approval_ref": place_of(opened[each.id].opened)} for each in run.requests]
    pointer = {"version": _VERSION, "id": run.id, "state": run.state, "head": run.head, "requests": requests}
    first = next((each["approval_ref"] for each in requests if each["kind"] == "approval"), None)
    try:
        write_whole(path, json.dumps(pointer | {"approval_ref": first}, indent=2).encode() + b"\n")
    except OSError as error:
        raise InvalidInput(f"Can't write {path}: {error.strerror}. Go on with: jalon resume {run.id}") from None


def read_pointer(path: Path) -> Pointer:
    return convert(read_versioned(path, "version", _VERSION), Pointer, path, "the pointer")


class _Input(msgspec.Struct):
    entry: str
    options: Options


def check_options(run: Run[Any], entry: str | None, given: Options, names: Iterable[str]) -> None:
    """Refuse one that differs from the run's own, rather than pass over it."""
    created = history_of(run).created
    recorded = msgspec.json.decode(created.input, type=_Input)
    if entry and entry not in (recorded.entry, recorded.entry.rpartition("/")[2]):
        raise InvalidInput(f"Run {run.id} is a run of {recorded.entry}, not of {entry}. Check the pointer's path.")
    for name in names:
        was, now = getattr(recorded.options, name), getattr(given, name)
        is_same_file = isinstance(was, str) and Path(created.cwd, was).resolve() == Path(now).resolve()
        if was != now and not is_same_file:
            shown = msgspec.json.encode(was).decode()
            raise InvalidInput(f"Run {run.id} keeps the {name} that it began with, {shown}. Leave that flag out.")


async def decide(engine: Engine, pointer: Pointer, decisions: Mapping[str, str]) -> None:
    """Answer approvals by their places, as the host."""
    run = await engine.inspect(pointer.id)
    known = {place_of(it.opened): it.opened for it in history_of(run).requests.values() if it.opened.kind == "approval"}
    shown = {listed.approval_ref: listed.digest for listed in pointer.requests}
    waiting = {request.id for request in run.requests}
    for place, verdict in decisions.items():
        if place not in known:
            raise InvalidInput(
                f"Run {run.id} has no approval at {place}. Its own are at: {', '.join(known) or 'none'}."
            )
        if shown.get(place, (opened := known[place]).digest) != opened.digest:
            raise Refused(f"Nothing was answered: the approval at {place} is not the one that the pointer lists.")
        if verdict == "approved" and opened.approvers and opened.id in waiting:
            raise Refused(
                f"Nothing was answered: the host is nobody in particular, so it can't approve {place}. "
                f"{describe(opened.approvers)} Use: jalon approve {run.id} {opened.id} --as NAME"
            )
    for verdict in ("rejected", "approved"):
        if ids := [known[place].id for place, given in decisions.items() if given == verdict]:
            await engine.approve(run.id, *ids, deny=verdict == "rejected", by=HOST)
