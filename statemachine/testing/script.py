"""Answers written in advance, and the giving of them to a run that waits."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Final

from jalon.journal.format import entries as e
from jalon.statemachine.core.engine.engine import Engine
from jalon.statemachine.core.errors import InvalidInput
from jalon.statemachine.core.views.run import Request, Run, history_of

Resolution = Mapping[str, Any]

_BY: Final = "script"
_RESOLUTIONS: Final = '{"applied": result}, {"retry": True} or {"fail": True}'


@dataclasses.dataclass(frozen=True, kw_only=True)
class Script:
    """The answers that people and other systems give to a run in a test.

    `approve`, `reply` and `resolve` each take a list of answers, which are used in the order of the requests, or a
    function that receives the `jalon.Request`. An answer of None, or the end of the list, leaves a request open.

    Attributes:
        approve: True or False for each approval. A single bool answers every approval.
        reply: A value for each question.
        resolve: `{"applied": result}`, `{"retry": True}` or `{"fail": True}` for each doubt.
        signals: A list of values for each signal's name. The next value is sent whenever the run waits for that signal.
    """

    approve: bool | Sequence[bool | None] | Callable[[Request], bool | None] = ()
    reply: Sequence[object] | Callable[[Request], object] = ()
    resolve: Sequence[Resolution | None] | Callable[[Request], Resolution | None] = ()
    signals: Mapping[str, Sequence[object]] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        answers = {"approve": () if isinstance(self.approve, bool) else self.approve}
        for name, given in (answers | {"reply": self.reply, "resolve": self.resolve}).items():
            if not (callable(given) or isinstance(given, list | tuple)):
                raise InvalidInput(
                    f"A script's {name} is a list of answers or a function of the request, not {given!r}. "
                    f"For one answer, write {name}=[{given!r}]."
                )
        lists = self.signals.values() if isinstance(self.signals, Mapping) else [None]
        if not all(isinstance(values, list | tuple) for values in lists):
            raise InvalidInput(
                f"A script's signals list the values of each name, as in {{'paid': [120]}}, not {self.signals!r}."
            )


class Player:
    """Gives a script's answers. A request keeps the answer first chosen for its place, whatever its id by then."""

    def __init__(self, script: Script) -> None:
        self._script = script
        self._chosen: dict[tuple[object, ...], Any] = {}
        self._used: Counter[e.RequestKind] = Counter()

    def forget_doubts(self) -> None:
        """What became of an effect depends on the crash, so each trial of a sweep resolves its own."""
        self._chosen = {place: answer for place, answer in self._chosen.items() if place[0] != "doubt"}
        self._used["doubt"] = 0

    async def answer(self, engine: Engine, run: Run[Any], truth: Callable[[Request], Resolution | None]) -> bool:
        """Answer what the script can of the open requests, leaving doubts to `truth`. False if that is none."""
        given = []
        for request in run.requests:
            answer = self._choose(run, request)
            if answer is None and request.kind == "doubt":
                answer = truth(request)
            if answer is not None:
                given += await _give(engine, request, answer, history_of(run).requests[request.id].opened.approvers)
        return bool(given)

    def _choose(self, run: Run[Any], request: Request) -> Any:
        requests = history_of(run).requests
        position = requests[request.id].opened.position
        # A question whose answer won't decode is asked again at the same place.
        here = [id for id, r in requests.items() if (r.opened.path, r.opened.position) == (request.path, position)]
        place = (request.kind, run.id, request.path, position, here.index(request.id), request.digest)
        if place not in self._chosen:
            self._chosen[place] = self._next(request)
        return self._chosen[place]

    def _next(self, request: Request) -> object:
        script = self._script
        answers: Any = {"approval": script.approve, "question": script.reply, "doubt": script.resolve}[request.kind]
        if isinstance(answers, bool):
            return answers
        if callable(answers):
            return answers(request)
        index = self._used[request.kind]
        self._used[request.kind] += 1
        return answers[index] if index < len(answers) else None

    def next_signals(self, run: Run[Any], entries: Sequence[e.Entry]) -> list[tuple[str, object]]:
        """Counted from the run's entries, so that a crash neither loses a signal nor doubles one."""
        sent = Counter(entry.name for entry in entries if isinstance(entry, e.SignalSent))
        lists = self._script.signals
        return [
            (name, lists[name][sent[name]]) for name in awaited_signals(run) if sent[name] < len(lists.get(name, ()))
        ]


def awaited_signals(run: Run[Any]) -> list[str]:
    history = history_of(run)
    waits = (wait for wait in history.unmet_signal_waits() if history.machines[wait.path].state == "waiting")
    return list(dict.fromkeys(wait.name for wait in waits))


def describe_waits(run: Run[Any]) -> str:
    requests = [f"the {request.kind} {request.subject!r:.200}" for request in run.requests]
    signals = [f"the signal {name!r}" for name in awaited_signals(run)]
    return f"waiting for {' and '.join([*requests, *signals])}"


async def _give(engine: Engine, request: Request, answer: Any, wanted: e.Approvers | None) -> list[str]:
    if request.kind == "question":
        return await engine.reply(request.run, request.id, answer, by=_BY)
    if request.kind == "approval" and isinstance(answer, bool):
        # The script stands in for everyone, so it is whoever the approval asks for.
        by, roles = f"{_BY} {request.id}" if wanted and wanted.new else _BY, [request.role] if request.role else []
        return await engine.approve(request.run, request.id, deny=not answer, by=by, roles=roles)
    if request.kind == "doubt" and isinstance(answer, Mapping) and answer.keys() <= {"applied", "retry", "fail"}:
        return await engine.resolve(request.run, request.id, **answer, by=_BY)
    fitting = "True or False" if request.kind == "approval" else _RESOLUTIONS
    raise InvalidInput(f"The script answers the {request.kind} {request.id} with {answer!r}. Give {fitting}, or None.")
