"""The commands that a task may start with: `/goal`, `/loop`, `/side` or `/btw`, and `/skill NAME`."""

import re
from typing import Final

from msgspec import Struct
from msgspec.structs import replace

from jalon.specs.intervals import take_interval

_COMMAND: Final = re.compile(r"\s*/(?:(goal|loop|side|btw)|skill(?:\s+(\S+))?)(?:\s+|$)")
_LATER_COMMAND: Final = re.compile(r"\s(?=/(?:goal|side|btw|skill)\s)")


class Order(Struct, frozen=True):
    """A task without its commands. `interval` is a loop's, if it could be read."""

    text: str
    is_goal: bool = False
    is_loop: bool = False
    is_side: bool = False
    skill: str | None = None
    interval: str | None = None

    def as_task(self) -> str:
        """What each run of a scheduled loop is given."""
        commands = ["/goal"] * self.is_goal + ["/side"] * self.is_side + [f"/skill {self.skill}"] * bool(self.skill)
        return " ".join([*commands, self.text]).strip()


def read_order(task: str) -> Order:
    """Raises ValueError for a command that lacks what it needs."""
    order = _without_commands(Order(task))
    if order.is_loop:
        interval, rest = take_interval(order.text)
        # Words that we can't read may stand before a command, as in `/loop alle 5 Minuten /side …`.
        *before, rest = _LATER_COMMAND.split(rest, 1) if interval is None else [rest]
        order = _without_commands(replace(order, text=rest, interval=interval))
        order = replace(order, text=" ".join([*before, order.text]).strip())
    if (order.is_goal or order.is_loop or order.is_side) and not (order.text.strip() or order.skill):
        raise ValueError('Say what to do after the command, as in "/goal Make the docs build pass".')
    return order


def _without_commands(order: Order) -> Order:
    start = 0
    while found := _COMMAND.match(order.text, start):
        start = found.end()
        if found[1]:
            order = replace(order, **{f"is_{found[1].replace('btw', 'side')}": True})
        elif found[2] is None or order.skill:
            raise ValueError('Name one skill, as in "/skill release-notes Draft them for 2.1".')
        else:
            order = replace(order, skill=found[2])
    return replace(order, text=order.text[start:])
