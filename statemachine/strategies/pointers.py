"""The file of `--parallel-checkpoint-out`: a pointer to a run. The journal stays the only state."""

import json
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Final

import msgspec

from jalon.common.files import write_whole
from jalon.specs.hosting.options import Options
from jalon.specs.language.loading import list_roots, load_program
from jalon.specs.language.reading import may_replace
from jalon.specs.text import InvalidFile, read_json_object
from jalon.statemachine.core.frontend import InvalidInput, Refused
from jalon.statemachine.core.runs import Engine, Run, describe_approvers, history_of
from jalon.statemachine.strategies.humans import HOST, place_of
from jalon.statemachine.strategies.launch import decode, roots_of

_FORMAT: Final = "jalon-pointer"
_VERSION: Final = f"{_FORMAT}-1"


class _Listed(msgspec.Struct):
    approval_ref: str
    digest: str


class Pointer(msgspec.Struct):
    id: str
    requests: list[_Listed] = []


def check_place(path: Path, advice: str = "Choose another --parallel-checkpoint-out.") -> None:
    """Refuse a path where a pointer can't go, or would destroy something else."""
    if not os.path.isdir(path.parent):
        raise InvalidInput(f"Can't write {path}: there is no folder {path.parent}. {advice}")
    if os.path.isdir(path) or not may_replace(path, _FORMAT):
        raise InvalidInput(f"{path} is not a pointer to a run, so it is kept. {advice}")


def write_pointer(path: Path, run: Run[Any]) -> None:
    advice = f"Go on with: jalon resume {run.id}"
    check_place(path, advice)
    opened = history_of(run).requests
    requests = [each.to_json() | {"approval_ref": place_of(opened[each.id].opened)} for each in run.requests]
    pointer = {"version": _VERSION, "id": run.id, "state": run.state, "head": run.head, "requests": requests}
    first = next((each["approval_ref"] for each in requests if each["kind"] == "approval"), None)
    try:
        write_whole(path, json.dumps(pointer | {"approval_ref": first}, indent=2).encode() + b"\n")
    except OSError as error:
        raise InvalidInput(f"Can't write {path}: {error.strerror}. {advice}") from None


def read_pointer(path: Path) -> Pointer:
    with suppress(InvalidFile, msgspec.ValidationError, UnicodeEncodeError):
        if (document := read_json_object(path)).get("version") == _VERSION:
            return msgspec.convert(document, Pointer)
    problem = "is not a pointer to a run" if os.path.exists(path) else "doesn't exist"
    raise InvalidFile(f"{path} {problem}. Give the file that --parallel-checkpoint-out wrote, or use `jalon resume`.")


class _Input(msgspec.Struct):
    file: str
    entry: str
    options: Options
    program: str


def _input_of(run: Run[Any]) -> _Input:
    created = history_of(run).created
    if created.target.kind != "program":
        raise InvalidInput(f"The pointer names {run.id}, which is not a program's run. Use `jalon resume`.")
    return msgspec.json.decode(created.input, type=_Input)


def _is_same_file(run: Run[Any], recorded: str, given: str) -> bool:
    was, now = (os.path.expanduser(path) for path in (recorded, given))
    return os.path.realpath(Path(history_of(run).created.cwd, was)) == os.path.realpath(now)


def _are_same_paths(run: Run[Any], recorded: object, given: object) -> bool:
    if not (isinstance(recorded, str | tuple) and isinstance(given, str | tuple)):
        return False
    was, now = list_roots(recorded), list_roots(given)
    return len(was) == len(now) and all(_is_same_file(run, *pair) for pair in zip(was, now, strict=True))


def check_program(run: Run[Any], file: str) -> None:
    """Refuse all but the run's own file, however it has changed, and another that holds the same program."""
    recorded = _input_of(run)
    if _is_same_file(run, recorded.file, file):
        return
    roots = roots_of(recorded.options, Path(history_of(run).created.cwd))
    # A copy of the sources may find its imports where the run did, or by itself.
    for source_root in (roots, None) if roots else (None,):
        with suppress(InvalidFile):
            if load_program(os.path.expanduser(file), source_root=source_root) == decode(recorded.program):
                return
    own = Path(history_of(run).created.cwd, os.path.expanduser(recorded.file))
    raise InvalidInput(f"Run {run.id} is a run of {own}, not of {file}. Check the pointer's path.")


def check_options(run: Run[Any], entry: str | None, given: Options, names: Iterable[str]) -> None:
    """Refuse one that differs from the run's own, rather than pass over it."""
    recorded = _input_of(run)
    if entry and entry not in (recorded.entry, recorded.entry.rpartition("/")[2]):
        raise InvalidInput(f"Run {run.id} is a run of {recorded.entry}, not of {entry}. Check the pointer's path.")
    for name in names:
        was, now = getattr(recorded.options, name), getattr(given, name)
        if was != now and not _are_same_paths(run, was, now):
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
                f"{describe_approvers(opened.approvers)} Use: jalon approve {run.id} {opened.id} --as NAME"
            )
    for verdict in ("rejected", "approved"):
        if ids := [known[place].id for place, given in decisions.items() if given == verdict]:
            await engine.approve(run.id, *ids, deny=verdict == "rejected", by=HOST)
