"""A step's own checkpoint: `jalon.current().save` and `.saved`."""

import asyncio
import dataclasses

import pytest
from formats.restoring import on_both_stores
from support.project import KILLED
from support.world import until

import jalon
from jalon.journal.store.store import Store
from jalon.testing import SweepFailed, crash_sweep

KILLED_AFTER_SAVING = """
    @jalon.step(effect="idempotent")
    {} def render() -> str:
        step = jalon.current()
        if step.saved is None:
            probe.mark("submitted")
            {} step.save({{"job": "j1"}})
            probe.die_once()
        return step.saved["job"]

    @jalon.workflow
    async def main() -> str:
        return await render()
"""


@on_both_stores
@pytest.mark.parametrize("words", [("async", "await"), ("", "")])
def test_it_is_on_disk_when_save_returns(project, words):
    project.write(
        KILLED_AFTER_SAVING.format(*words).replace("\n     def", "\n    def").replace("  step.save(", " step.save(")
    )
    project.run(code=KILLED)
    assert (project.resume()["result"], project.effects) == ("j1", ["submitted"])


@dataclasses.dataclass
class Job:
    id: str


async def test_the_reconcile_and_a_retry_read_it_and_another_step_does_not(world):
    @jalon.step(retries=jalon.Retry(1, wait=0))
    async def submit() -> str:
        step = jalon.current()
        world.mark(f"attempt saw {step.saved}")
        await step.save(Job(f"j{step.attempt}"))
        raise OSError

    @submit.reconcile
    def look() -> str:
        if jalon.current().saved == Job("j1"):
            raise jalon.NotApplied
        return jalon.current().saved.id

    @jalon.workflow
    async def main() -> list[str]:
        return [await submit(), await submit()]

    assert (await world.run(main())).result == ["j2", "j2"]
    assert world.effects == ["attempt saw None", "attempt saw Job(id='j1')"] * 2


async def test_a_step_does_not_go_on_past_a_save_that_another_owner_kept_from_the_journal(world):
    gate = asyncio.Event()

    @jalon.step
    async def submit() -> None:
        world.mark("began")
        await gate.wait()
        await jalon.current().save(1)
        world.mark("went on")

    @jalon.workflow
    async def main() -> None:
        await submit()

    running = asyncio.create_task(world.run(main()))
    await until(lambda: world.effects)
    async with world.engine() as other:
        await other._host.transact(lambda store: Store.claim(store, store.run("run")))
        gate.set()
        with pytest.raises(jalon.JournalError, match="taken over"):
            await running
    assert world.effects == ["began"]


@pytest.mark.parametrize(
    ("value", "says"), [("x" * 300_000, "limit of 256 KiB"), (object(), "can't be stored")], ids=["large", "opaque"]
)
async def test_what_cannot_be_saved_is_refused(world, value, says):
    @jalon.step
    def submit() -> None:
        jalon.current().save(value)

    @jalon.workflow
    async def main() -> None:
        await submit()

    assert says in (await world.run(main())).error


@pytest.mark.parametrize("is_keyed", [True, False])
async def test_the_sweep_crashes_around_a_save_and_finds_a_job_that_is_submitted_twice(is_keyed):
    @jalon.step(effect="idempotent")
    def render() -> str:
        step = jalon.current()
        if step.saved is None:
            step.resources[step.key if is_keyed else len(step.resources)] = "job"
            step.save("job")
        jalon.status(job=step.saved)
        step.emit("polling")
        return step.saved

    @jalon.workflow
    async def main() -> str:
        return await render()

    sweep = crash_sweep(main(), setup=dict, check=lambda run, jobs: len(jobs) == 1, crash_recovery=False)
    if is_keyed:
        assert "after committing step_saved at /:0" in (await sweep).points
    else:
        with pytest.raises(SweepFailed, match="before committing step_saved"):
            await sweep
