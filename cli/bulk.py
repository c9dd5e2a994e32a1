"""Answering at once a list that was saved from `requests --json`."""

from typing import Any, NoReturn

import msgspec
import typer

from jalon.cli import inputs, recovering
from jalon.cli.context import context, with_engine
from jalon.cli.foreground import Manner
from jalon.cli.terminal import note
from jalon.journal.format.entries import Verdict
from jalon.journal.journal import journal_exists
from jalon.statemachine.core.engine.inbox import KIND_OF
from jalon.statemachine.core.errors import InvalidInput, UnknownRun
from jalon.statemachine.core.views.run import Request
from jalon.statemachine.engine import Engine


def _read(file: str) -> list[Request]:
    try:
        return msgspec.json.decode(inputs.read_json(f"@{file}", "--from"), type=list[Request])
    except msgspec.ValidationError as error:
        raise InvalidInput(
            f"{file} is not a list of requests: {error}. Save one from `jalon requests --json`."
        ) from None


def answer_listed(file: str, verdict: Verdict, value: object, done: str, *, resume: bool, **signed: Any) -> NoReturn:
    listed = _read(file)
    requests = [request for request in listed if request.kind == KIND_OF[verdict]]
    if requests and not journal_exists(context.journal):
        raise UnknownRun(f"The journal {context.journal} doesn't exist. Name the one that {file} came from with --db.")

    async def work(engine: Engine) -> tuple[dict[str, list[str]], list[str]]:
        answered = await engine.answer_all(requests, verdict, value, **signed)
        return answered, await engine.resumable(list(answered))

    answered, ready = with_engine(work) if requests else ({}, [])
    new = sum(map(len, answered.values()))
    note(f"{done} {new:,}" + (f"; {len(requests) - new:,} had that answer already." if new < len(requests) else "."))
    if others := len(listed) - len(requests):
        note(f"{others:,} of another kind were left open.")
    if ready and resume:
        recovering.resume_all(ready, Manner(stays=False))
    if ready:
        note(f"With no worker, go on with: {context.command('resume', '--all', '--no-wait')}")
    elif new:
        note("They go on if a process is running them. If they were stopped, resume them, or run the batch again.")
    raise typer.Exit
