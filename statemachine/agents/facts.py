"""What is shown beside an agent, and in its run's JSON."""

from collections.abc import Iterable
from typing import Final

from jalon.journal.format.entries import ValueRecorded
from jalon.journal.values.codec import JSON, Codec
from jalon.statemachine.core.frontend import machine_record, records, remember

_FACTS: Final = Codec(dict[str, str])


def warnings_of_sub_agents() -> list[str]:
    """Those of all the machines under this one."""
    own = machine_record()
    values = (it for it in records.walk(own) if isinstance(it, ValueRecorded) and it.path != own.path)
    latest = {it.path: JSON.load(it.value) for it in values if it.name == records.ABOUT}
    return [line for facts in latest.values() for line in facts.get("warning", "").splitlines()]


class Facts:
    """A fact that is None is taken away. The `lasting` warnings stay, whatever `warning` is noted."""

    def __init__(self, lasting: Iterable[str] = ()) -> None:
        self.shown: dict[str, str] = {}
        self._noted: dict[str, str | None] = {}
        self._lasting = [" ".join(warning.split()) for warning in lasting]

    async def warn(self, *lasting: str) -> None:
        if new := [it for it in lasting if it and it not in self._lasting]:
            self._lasting += new
            await self.note()

    async def note(self, **facts: str | None) -> None:
        self._noted |= facts
        warnings = dict.fromkeys([*self._lasting, *(self._noted.get("warning") or "").splitlines()])
        merged = {name: text for name, text in self._noted.items() if text is not None and name != "warning"}
        merged |= {"warning": "\n".join(warnings)} if warnings else {}
        if merged != self.shown:
            # The first warnings have had their own lines in the log.
            quiet = ("result",) if self.shown else ("result", "warning")
            news = {name: text for name, text in merged.items() if self.shown.get(name) != text and name not in quiet}
            line, self.shown = ", ".join(f"{name} {text}" for name, text in news.items()), merged
            await remember(records.ABOUT, _FACTS, merged, line)
