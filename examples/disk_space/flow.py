"""A check to run on a schedule: a disk that is nearly full fails its run."""

import shutil

import jalon


@jalon.step(effect="none")
def percent_used(path: str) -> int:
    usage = shutil.disk_usage(path)
    return round(100 * usage.used / usage.total)


@jalon.workflow
async def check(path: str, most: int = 100) -> str:
    used = await percent_used(path)
    if used > most:
        raise RuntimeError(f"The disk of {path} is {used}% full.")
    return f"{used}% used"
