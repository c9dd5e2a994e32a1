"""What the host lets the API start. Run as a module, it checks one target, in a process that may import it."""

import subprocess
import sys
from collections.abc import Sequence
from typing import NamedTuple

from jalon.cli import running
from jalon.journal.errors import JalonError
from jalon.specs.errors import InvalidFile
from jalon.statemachine.core import targets
from jalon.statemachine.core.errors import InvalidInput


class Offers(NamedTuple):
    targets: tuple[str, ...] = ()


def read_offers(named: Sequence[str]) -> Offers:
    """A target that can't be loaded is told now, not to the first caller."""
    for target in named:
        check = [sys.executable, "-P", "-m", __name__, target]
        done = subprocess.run(check, stdin=subprocess.DEVNULL, capture_output=True, errors="replace")
        if done.returncode:
            raise InvalidInput(f"--serve {target}: {done.stderr.strip()}")
    return Offers(tuple(named))


def _check(target: str) -> None:
    try:
        if running.is_agent(target):
            running.agent_call(target, [], None, None).close()
        else:
            targets.resolve(target)
    except (JalonError, InvalidFile) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    _check(sys.argv[1])
