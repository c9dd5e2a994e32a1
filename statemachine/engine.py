"""The public engine: the core's, with what is built on it."""

from jalon.statemachine.core import engine as core


class Engine(core.Engine):
    __doc__ = core.Engine.__doc__
