"""What the long-lived commands share: a log that can't fail, and draining at a signal."""

import asyncio
import signal
from collections.abc import Callable
from contextlib import suppress
from typing import Final

from rich.text import Text

from jalon.cli.terminal import show

DRAINING: Final = "Draining: the steps in flight may end. Ctrl-C again leaves them cut short."


def say(text: Text) -> None:
    # A log reader that has gone away is no reason to end, or to fail to.
    with suppress(OSError):
        show([text], stderr=True)


def drain_at_signal(drain: Callable[[], None]) -> None:
    """At SIGTERM or Ctrl-C. After that, Ctrl-C ends the process at once."""
    loop = asyncio.get_running_loop()

    def handle() -> None:
        loop.remove_signal_handler(signal.SIGINT)
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        drain()

    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, handle)
