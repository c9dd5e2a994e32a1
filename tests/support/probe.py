"""Copied beside a test's workflow: effects that are counted in a file, real kills, and gates."""

import asyncio
import os
import signal
import time
from pathlib import Path

HERE = Path(__file__).parent


def mark(text):
    with open(HERE / "effects", "a") as file:
        file.write(f"{text}\n")


def die_once(tag="died"):
    if not (HERE / tag).exists():
        (HERE / tag).touch()
        os.kill(os.getpid(), signal.SIGKILL)


def exists(name):
    return (HERE / name).exists()


def block_until(name):
    # Not through `exists`, so that a report of a blocked event loop always names this function.
    while not (HERE / name).exists():
        time.sleep(0.005)


async def until(name):
    while not exists(name):
        await asyncio.sleep(0.005)
