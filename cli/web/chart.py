"""Laying a run out as a timeline: a lane for each machine, with places in percent of the width."""

import heapq
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Final, NamedTuple

from jalon.common.times import SECOND
from jalon.common.wording import duration
from jalon.statemachine.audit.spans import Mark, Span
from jalon.statemachine.audit.story import Story
from jalon.statemachine.browsing.steps import input_of
from jalon.statemachine.core.views.children import Child

_MOST_CHILDREN: Final = 40
_MOST_LANES: Final = 300
_MANY_LANES: Final = 1500
_MOST_TRACKS: Final = 4
_MOST_MARKS: Final = 100
_THINNEST: Final = 0.35
_TICK_GAP: Final = 16.0


class Bar(NamedTuple):
    x: float
    width: float
    track: int
    style: str
    name: str
    title: str
    seq: int


class Lane(NamedTuple):
    """`hidden` counts, by state, the children that have no lane."""

    machine: Child
    depth: int
    life: tuple[float, float] | None
    bars: list[Bar]
    tracks: int
    states: list[tuple[float, Mark]]
    hidden: Counter[str]
    input: str


class Pause(NamedTuple):
    """A stretch with no step at work, drawn shorter than it was."""

    x: float
    width: float
    text: str


class Scale:
    """Even, but for long pauses: beside a wait of two days, no step could be seen."""

    def __init__(self, spans: Sequence[Span], last: int, instants: Sequence[int]) -> None:
        first = self.first = spans[0].start
        work = [(span.start, _end(span, last)) for span in spans if span.kind == "step"]
        edges = {first, last, *instants, *(at for span in spans for at in (span.start, _end(span, last)))}
        gaps, reached = [], first
        for start, end in sorted([*work, *((at, at) for at in edges)]):
            if start > reached:
                gaps.append((reached, start))
            reached = max(reached, end)
        busy = max(reached - first - sum(end - start for start, end in gaps), SECOND // 20)
        long = [(start, end) for start, end in gaps if end - start > max(busy / 4, SECOND)]
        rest = max(reached - first - sum(end - start for start, end in long), 1)
        # Each gets a tenth of the rest, and together they get no more than half.
        shrunk = rest / max(10, len(long))
        self._times, self._places = [first], [0.0]
        for start, end in long:
            self._extend(start, start - self._times[-1])
            self._extend(end, min(shrunk, end - start))
        self._extend(reached, max(reached - self._times[-1], 1))
        self.pauses = [Pause(*self.stretch(start, end), duration((end - start) / SECOND)) for start, end in long]

    def _extend(self, to: int, by: float) -> None:
        self._times.append(to)
        self._places.append(self._places[-1] + by)

    def x(self, at: int) -> float:
        times, places = self._times, self._places
        if not 0 < (after := bisect_right(times, at)) < len(times):
            return 100.0 if after else 0.0
        start, left = times[after - 1], places[after - 1]
        place = left + (at - start) / (times[after] - start) * (places[after] - left)
        return int(100_000 * place / places[-1]) / 1000

    def stretch(self, start: int, end: int) -> tuple[float, float]:
        x = min(self.x(start), 100 - _THINNEST)
        return x, max(self.x(end) - x, _THINNEST)

    def ticks(self) -> list[tuple[float, str]]:
        """The time since the start. It is given to the millisecond if rounder words would repeat themselves."""
        places = list(self._tick_places())
        ticks = {duration(us / SECOND) if us else "0": x for x, us in places}
        if len(ticks) < len(places):
            ticks = {_exactly(us): x for x, us in reversed(places) if x <= 100 - _TICK_GAP}
        return sorted((x, text) for text, x in ticks.items())

    def _tick_places(self) -> Iterator[tuple[float, int]]:
        """At even distances within each stretch that is to scale."""
        latest = -_TICK_GAP
        for start, end in list(pairwise(self._times))[::2]:
            parts = max(int((self.x(end) - self.x(start)) / _TICK_GAP), 1)
            for at in (start + (end - start) * part // parts for part in range(parts)):
                if latest + _TICK_GAP - 0.1 <= (x := self.x(at)) <= 100 - _TICK_GAP / 2:
                    latest = x
                    yield x, at - self.first


def _exactly(us: int) -> str:
    minutes, seconds = divmod(us // 1000 / 1000, 60)
    hours, minutes = divmod(int(minutes), 60)
    days, hours = divmod(hours, 24)
    return f"{days} d " * bool(days) + f"{hours}:" * bool(days or hours) + f"{minutes:02}:{seconds:06.3f}"


def _end(span: Span, last: int) -> int:
    return max(last, span.start) if span.end is None else span.end


def style_of(span: Span) -> str:
    if span.kind != "step":
        return "sleep" if span.kind in ("sleep", "backoff") else "wait"
    if span.end is None:
        return "open"
    if span.has_failed:
        return "failed"
    if span.outcome != "done":
        return "cut"
    return "model" if span.is_model_call else "step"


class Chart:
    def __init__(self, story: Story, chosen: str, *, draws_many: bool) -> None:
        self._most_children, self._most_lanes = (_MANY_LANES,) * 2 if draws_many else (_MOST_CHILDREN, _MOST_LANES)
        self._story = story
        self._chosen = chosen
        self.scale = Scale(story.spans, story.last_us, [mark.at for mark in story.marks])
        self._machines = {span.path: span for span in story.spans if span.kind == "machine"}
        self.operations: defaultdict[str, list[Span]] = defaultdict(list)
        for span in story.spans:
            if span.kind != "machine":
                self.operations[span.owner.path].append(span)
        self._states: defaultdict[str, list[Mark]] = defaultdict(list)
        for mark in story.marks:
            if mark.kind == "state":
                self._states[mark.path].append(mark)
        self._children: defaultdict[str, list[Child]] = defaultdict(list)
        for child in story.run.agents:
            self._children[child.parent].append(child)
        self.lanes: list[Lane] = []
        self._add(story.run.root, 0)
        self.marks = [(self.scale.x(m.at), m) for m in story.marks if m.kind not in ("state", "park")][-_MOST_MARKS:]
        self.cursor = None if story.at is None else self.scale.x(story.last_event.entry.at)

    def _add(self, machine: Child, depth: int) -> None:
        """Where there are too many children, those that need attention come first."""
        children, last = self._children[machine.path], self._story.last_us
        ranked = sorted(children, key=lambda c: (not self._leads_to_chosen(c), c.state in ("done", "pending")))
        kept = {child.path for child in ranked[: self._most_children]}
        own = self._machines.get(machine.path)
        bars = list(self._bars(self.operations[machine.path]))
        states = {round(x := self.scale.x(mark.at)): (x, mark) for mark in self._states[machine.path]}
        life = self.scale.stretch(own.start, _end(own, last)) if own else None
        tracks = max((bar.track + 1 for bar in bars), default=1)
        # A branch around a single call has no input but that call's.
        first = next(iter(self.operations[machine.path]), None) if own and own.is_bare else own
        given = input_of(first) if first else ""
        self.lanes.append(lane := Lane(machine, depth, life, bars, tracks, list(states.values()), Counter(), given))
        for child in children:
            if child.path in kept and (len(self.lanes) < self._most_lanes or self._leads_to_chosen(child)):
                self._add(child, depth + 1)
            else:
                lane.hidden[child.state] += 1

    def _leads_to_chosen(self, machine: Child) -> bool:
        return f"{self._chosen}/".startswith(f"{machine.path}/")

    def _bars(self, spans: Sequence[Span]) -> Iterator[Bar]:
        """Those that overlap go on different tracks. Of those that would cover each other, one is drawn."""
        busy: list[tuple[int, int]] = []
        free: list[int] = []
        drawn = set()
        for span in spans:
            end = _end(span, self._story.last_us)
            while busy and busy[0][0] <= span.start:
                heapq.heappush(free, heapq.heappop(busy)[1])
            track = heapq.heappop(free) if free else len(busy)
            heapq.heappush(busy, (end, track))
            (x, width), style = self.scale.stretch(span.start, end), style_of(span)
            if (key := (x // _THINNEST, width // _THINNEST, track % _MOST_TRACKS, style)) not in drawn:
                drawn.add(key)
                outcome = " by ".join(filter(None, (span.shown_outcome or "under way", span.by)))
                title = f"{span.name}: {outcome}, {duration((end - span.start) / SECOND)}"
                yield Bar(x, round(width, 3), track % _MOST_TRACKS, style, span.name, title, span.seq)
