"""What is shown beside an agent, and in its run's JSON."""

from collections.abc import Iterable
from typing import Final

from jalon.journal.values.codec import Codec
from jalon.statemachine.core.frontend import records, remember

_FACTS: Final = Codec(dict[str, str])


class Facts:
    """A fact that is None is taken away. The `lasting` warnings stay, whatever `warning` is noted."""

    def __init__(self, lasting: Iterable[str] = ()) -> None:
        self.shown: dict[str, str] = {}
        self._noted: dict[str, str | None] = {}
        self._lasting = [" ".join(warning.split()) for warning in lasting]

    async def warn(self, *lasting: str) -> None:
        self._lasting += (it for it in lasting if it and it not in self._lasting)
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
