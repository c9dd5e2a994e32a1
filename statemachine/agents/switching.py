"""Changing the model of a run that is under way."""

import os
from collections.abc import Mapping
from typing import Any, Final

from msgspec.structs import replace

from jalon.common.accounts import system_user
from jalon.journal.format.entries import ModelChanged, RunWoken
from jalon.journal.queries import batches
from jalon.journal.rows import RunRow
from jalon.journal.store.store import Store
from jalon.statemachine import models
from jalon.statemachine.agents.launch import checked_options
from jalon.statemachine.core.frontend import InvalidInput, Refused
from jalon.statemachine.core.runs import Host, refuse_if_owned, require_run, require_unended

_MODEL_ARGUMENTS: Final = ("model", "model_options")


def checked_change(model: str | None, options: object) -> ModelChanged:
    if model is not None and not (isinstance(model, str) and model.strip() and model.isprintable()):
        raise InvalidInput(f"The model is a name, such as sonnet or anthropic:NAME, not {model!r:.80}.")
    change = ModelChanged(models.anchored(model, os.getcwd()), checked_options(options), system_user())
    if change.model:
        models.check_model(change.model)
    elif not change.options:
        raise InvalidInput("Give a model, options for it, or both.")
    return change


async def change_model(host: Host, run_id: str, change: ModelChanged) -> None:
    def record(store: Store) -> None:
        refuse_if_owned(row := require_unended(store, run_id))
        if store.creation(run_id).pass_of:
            raise Refused(f"Run {run_id} is a batch's. Give the batch's command again, with the new --model.")
        _record(store, row, replace(change, at=host.now()))

    await host.transact(record)


def change_model_of_rows(store: Store, batch: str, was: Mapping[str, Any], given: Mapping[str, Any], now: int) -> None:
    """For a batch that is given again with another model or options: the rows that have begun take them too."""
    model, options = (given.get(name) if given.get(name) != was.get(name) else None for name in _MODEL_ARGUMENTS)
    if model or options:
        unfinished = [row.id for row in batches.rows_of(store, batch) if row.state != "done" and not row.is_pruned]
        for row in (require_run(store, run_id) for run_id in unfinished):
            if not (row.final or row.is_owned):
                _record(store, row, ModelChanged(model, options or {}, system_user(), at=now))


def _record(store: Store, row: RunRow, change: ModelChanged) -> None:
    # It may be waiting for the old model to come back.
    is_asleep = row.state == "waiting" and (row.wake_at or 0) > change.at
    store.record(row, [change, RunWoken(at=change.at)] if is_asleep else [change])
