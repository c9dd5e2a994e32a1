"""The workflows that run while the power is cut. Each step has an effect that must happen once."""

import asyncio

from outside import note, noted

import jalon


# Its permits are committed with no wait for the disk, between the commits that must survive.
@jalon.step(limiter=jalon.Limiter("blind", concurrency=16, rate="1000/s"))
def blind(tag: str) -> str:
    note("effects", tag)
    return tag


@jalon.step
async def checked(tag: str) -> str:
    note("effects", tag)
    await asyncio.sleep(0.003)
    return tag


@checked.reconcile
def has_acted(tag: str) -> str:
    if tag not in noted("effects"):
        raise jalon.NotApplied
    return tag


@jalon.workflow
async def order(name: str) -> str:
    await blind(f"{name}/0")
    await jalon.approve(name)
    await jalon.parallel(checked, [f"{name}/{number}" for number in (1, 2, 3)])
    await jalon.signal("go")
    await checked(f"{name}/4")
    return await blind(f"{name}/5")


@jalon.workflow
async def row(name: str) -> str:
    await checked(f"{name}/0")
    return await checked(f"{name}/1")
