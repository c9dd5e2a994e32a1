"""Whether a tool call may run, must be asked for, or is refused."""

from jalon.specs.permissions.decision import Decision, decide, hider
from jalon.specs.permissions.paths import Where
from jalon.specs.permissions.rules import Rules

__all__ = ["Decision", "Rules", "Where", "decide", "hider"]
