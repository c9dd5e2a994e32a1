"""Takes the answer to a request at the terminal of a foreground run, without ever holding the run up."""

import os
import re
import select
import termios
from collections.abc import Awaitable
from contextlib import suppress
from pathlib import Path
from typing import Final

from jalon.cli import display, inputs
from jalon.cli.terminal import complain, console, line, log
from jalon.journal.errors import JalonError
from jalon.specs.text import InvalidFile
from jalon.statemachine.core.engine.inbox import TypedText
from jalon.statemachine.core.state.history import History
from jalon.statemachine.core.views.run import Request
from jalon.statemachine.engine import Engine

# Linux drops the rest of a longer one.
_LONGEST_LINE: Final = 4096
_CHOICES: Final = {
    "approval": "[y]es, or [n]o and why",
    "question": "Your answer",
    "doubt": "[r]etry, [f]ail, or [a]pplied and its result as JSON",
}


def _read_lines(terminal: int) -> list[bytes]:
    """All that are there, since a paste brings several."""
    lines = []
    with suppress(OSError):
        while select.select([terminal], [], [], 0)[0] and (typed := os.read(terminal, _LONGEST_LINE)):
            lines.append(typed)
    return lines


class Prompt:
    """One request at a time. `request` is the one being asked, which another shell may still answer."""

    def __init__(self, engine: Engine, run_id: str) -> None:
        self._engine, self._run_id = engine, run_id
        # Opened anew, since stdin may have held the task.
        self._terminal: int | None = None
        with suppress(OSError):
            self._terminal = os.open(os.ttyname(2), os.O_RDONLY | os.O_NOCTTY)
        self.request: Request | None = None
        self._always: tuple[str, Path] | None = None

    def close(self) -> None:
        self._leave()
        if self._terminal is not None:
            os.close(self._terminal)
        self._terminal = None

    @property
    def is_usable(self) -> bool:
        """A background job that read its terminal would be stopped, and its run with it."""
        if self._terminal is None:
            return False
        try:
            return os.tcgetpgrp(self._terminal) == os.getpgrp()
        except OSError:
            # It is not this process's controlling terminal, so no job control applies.
            return True

    def ask(self, request: Request, history: History) -> None:
        from jalon.statemachine.agents.configuration import rule_for

        self.request, self._always = request, rule_for(history, request.id)
        asker = history.machines.get(request.path, history.root).shown_name
        log(*display.request_lines(request, asker, with_commands=False))
        if self._always:
            log(line(("    always: ", "dim"), self._always[0], (f" goes into {self._always[1]}", "dim")))
        self._show_choices()

    def _discard_typing(self) -> None:
        """What was typed for one request must not reach the next, or the shell."""
        with suppress(termios.error):
            if self._terminal is not None and self.is_usable:
                termios.tcflush(self._terminal, termios.TCIFLUSH)

    def _show_choices(self) -> None:
        assert self.request
        self._discard_typing()
        choices = "[y]es, [n]o and why, or [a]lways" if self._always else _CHOICES[self.request.kind]
        console(stderr=True).print(line((f"  {self.request.id} {choices}: ", "bold")), end="")

    async def poll(self, history: History) -> None:
        """Act on a line that has been typed, or stop asking if the request has been closed in another way."""
        assert self.request
        if (record := history.requests.get(self.request.id)) is None or not record.is_open:
            self._leave()
        elif self._terminal is not None and self.is_usable and select.select([self._terminal], [], [], 0)[0]:
            lines = _read_lines(self._terminal)
            if not lines:
                # Ctrl-D leaves all requests to other shells.
                self.close()
            elif max(map(len, lines)) >= _LONGEST_LINE:
                complain("The terminal has cut that line, so it was not sent. Break it up, or use another shell.")
                self._show_choices()
            else:
                await self._answer(self.request, b"".join(lines).decode(errors="replace").strip())

    def _leave(self) -> None:
        if self.request:
            self.request = None
            self._discard_typing()
            log(line(""))

    async def _answer(self, request: Request, typed: str) -> None:
        try:
            if (sending := self._send(request, typed)) is not None:
                await sending
                self.request = None
                self._discard_typing()
                return
        except (JalonError, InvalidFile) as error:
            complain(str(error))
        self._show_choices()

    def _send(self, request: Request, typed: str) -> Awaitable[object] | None:
        """None if what was typed is no answer."""
        engine, asked = self._engine, (self._run_id, request.id)
        if request.kind == "question":
            return engine.reply(*asked, TypedText(typed)) if typed else None
        word, rest = re.split(r"[\s,:]+|$", typed, maxsplit=1)
        match request.kind, word.lower(), rest:
            case "approval", "y" | "yes", "":
                return engine.approve(*asked)
            case "approval", "n" | "no", _:
                return engine.approve(*asked, deny=True, comment=rest or None)
            case "approval", "a" | "always", "" if self._always:
                return self._approve_always(request, *self._always)
            case "doubt", "r" | "retry", "":
                return engine.resolve(*asked, retry=True)
            case "doubt", "f" | "fail", "":
                return engine.resolve(*asked, fail=True)
            case "doubt", "a" | "applied", _:
                return engine.resolve(*asked, applied=inputs.parse_json(rest or "null", "The result"))
        return None

    async def _approve_always(self, request: Request, rule: str, file: Path) -> None:
        from jalon.statemachine.agents.configuration import add_allow_rule

        # The rule comes first, or the agent's next call could be asked for.
        add_allow_rule(rule, file)
        await self._engine.approve(self._run_id, request.id, comment=f"always: {rule}")
