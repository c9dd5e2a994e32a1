"""Changing the model of a run that is under way."""

import os

from msgspec.structs import replace

from jalon.common.accounts import system_user
from jalon.journal.format.entries import ModelChanged
from jalon.journal.store.store import Store
from jalon.statemachine import models
from jalon.statemachine.agents.launch import checked_options
from jalon.statemachine.core.frontend import InvalidInput, Refused
from jalon.statemachine.core.runs import Host, refuse_if_owned, require_unended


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
            raise Refused(f"Run {run_id} is a batch's, and each row has its own model. Change it on a row's run.")
        store.record(row, [replace(change, at=host.now())])

    await host.transact(record)
