"""What the host lets the API start. Run as a module, it checks one target, in a process that may import it."""

import subprocess
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from jalon.cli import calls, programs
from jalon.journal.errors import JalonError
from jalon.specs.text import InvalidFile
from jalon.statemachine.core.engine import loading
from jalon.statemachine.core.errors import InvalidInput

if TYPE_CHECKING:
    from jalon.specs.language.compiled import Trigger
    from jalon.statemachine.strategies.launch import LoadedProgram


class Offers:
    """By the host's own words for each target. A program is no Python, so it is compiled here, once."""

    def __init__(self) -> None:
        # The flags that `jalon run` needs for each.
        self.commands: dict[str, list[str]] = {}
        self.programs: dict[str, tuple[LoadedProgram, str]] = {}
        self.triggers: list[Served] = []


class Served(NamedTuple):
    trigger: "Trigger"
    program: "LoadedProgram"


def read_offers(named: Sequence[str], flags: programs.ProgramFlags, model: str | None) -> Offers:
    """A target that can't be loaded is told now, not to the first caller."""
    offers = Offers()
    if not any(map(programs.split, named)):
        programs.refuse_flags(flags)
    for target in dict.fromkeys(named):
        if programs.split(target):
            _add_program(offers, target, flags, model)
            continue
        check = [sys.executable, "-P", "-m", __name__, target, model or ""]
        done = subprocess.run(check, stdin=subprocess.DEVNULL, capture_output=True, errors="replace")
        if done.returncode:
            raise InvalidInput(f"--serve {target}: {done.stderr.strip()}")
        offers.commands[target] = [f"--model={model}"] if model and calls.is_agent(target) else []
    return offers


def _add_program(offers: Offers, target: str, flags: programs.ProgramFlags, model: str | None) -> None:
    from jalon.statemachine.strategies.launch import find_entry

    loaded, entry = programs.open_program(target, flags, model)
    triggers = [Served(trigger, loaded) for trigger in loaded.program.triggers.values() if trigger.path]
    # Not both, or a caller could go round a trigger's limits and fixed arguments.
    if triggers and entry is None:
        offers.triggers += triggers
    else:
        offers.programs[target] = (loaded, find_entry(loaded.program, entry))


def _check(target: str, model: str) -> None:
    try:
        if calls.is_agent(target):
            calls.call_for(target, calls.Flags(model=model or None)).close()
        else:
            loading.resolve(target)
    except (JalonError, InvalidFile) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    _check(*sys.argv[1:])
