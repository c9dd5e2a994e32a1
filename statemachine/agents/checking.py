"""A goal's `--check`: a command that must exit 0 before a round is complete."""

from typing import Final

from msgspec import Struct

from jalon.providers.processes import wait_until_gone
from jalon.providers.tools.bash import output_text, run_bash
from jalon.statemachine import connections
from jalon.statemachine.agents import prompts
from jalon.statemachine.agents.authority import Authority
from jalon.statemachine.agents.digests import shortened
from jalon.statemachine.agents.role import Role
from jalon.statemachine.core.frontend import Call, Step, current, log

TIMEOUT_SECONDS: Final = 3600
_OUTPUT_CHARACTERS: Final = 5000


class Checked(Struct, frozen=True):
    """`report` is for the agent and the verifier."""

    has_passed: bool
    report: str


def run_check(role: Role, command: str) -> Call[Checked]:
    """No rule judges it, since a person gave it. It runs the agent's work, so the sandbox does hold."""

    async def check(command: str) -> Checked:
        # A killed engine's copy may still be running.
        await wait_until_gone(connections.process_lock(current().key))
        workspace = Authority(role).workspace()
        with connections.command_lock() as lock:
            finished = await run_bash(command, workspace, TIMEOUT_SECONDS, lock)
        ending = "timed out after an hour" if finished.timed_out else f"exit code {finished.exit_code}"
        log(f"check: {ending}")
        output = workspace.result(output_text(finished.stdout, workspace.secrets)).text.strip()
        has_passed = finished.exit_code == 0 and not finished.timed_out
        text = f"{shortened(output, _OUTPUT_CHARACTERS)}\n[{ending}]"
        return Checked(has_passed, prompts.check_result(command, text, has_passed=has_passed))

    return Step(check, effect="idempotent", name="check")(command)
