"""What steps spend, and the bounds on it for a run, a row and a whole batch."""

import math
from decimal import Decimal

import pytest
from formats.restoring import on_both_stores, on_postgres_in_chaos
from support.world import Crash

import jalon


@jalon.step(effect="none", retries=jalon.Retry(9, wait=0))
def buy(amount: float, failures: int = 0) -> None:
    jalon.current().spend(Decimal(str(amount)))
    if jalon.current().attempt <= failures:
        raise ValueError("declined")


@jalon.workflow
async def shop(count: int, amount: float = 0.1, failures: int = 0) -> None:
    for _ in range(count):
        await buy(amount, failures)


@on_both_stores
async def test_the_cost_is_the_exact_sum_of_every_attempt_in_every_child(world):
    @jalon.workflow
    async def spree() -> None:
        await jalon.gather(shop(3), shop(1, failures=2), buy(0.1))

    run = await world.run(spree())
    assert run.cost == run.to_json()["cost"] == (await world.inspect()).cost == 0.7
    async with world.engine() as engine:
        assert (await engine.verify()).ok


async def test_max_cost_stops_the_next_attempt_and_a_higher_one_goes_on(world):
    run = await world.run(shop(2, failures=2), limits=jalon.Limits(max_cost=0.2))
    assert (run.reason, run.cost) == ("budget", 0.2)
    assert "CostBudgetExceeded: shop reached its limit max_cost=0.2" in run.error
    assert (await world.resume()).cost == 0.2
    assert (await world.resume(limits=jalon.Limits(max_cost=Decimal("0.35")))).cost == 0.4
    assert (await world.resume(limits=jalon.Limits(max_cost=1))).cost == 0.6


async def test_money_spent_before_a_crash_or_in_a_handler_that_is_retried_still_counts(world):
    @jalon.step(effect="none")
    async def fragile() -> None:
        jalon.current().spend(1)
        await jalon.current().save(None)
        raise Crash if jalon.current().attempt == 1 else ValueError

    @jalon.workflow
    async def work() -> None:
        try:
            await fragile()
        except jalon.StepFailed:
            await shop(1)
            raise

    await world.crash(work())
    async with world.engine() as engine:
        assert (await engine.run(work(), id="run")).cost == 2.1
        assert (await engine.resume("run")).cost == 3.2


async def test_a_machine_keeps_the_cost_of_the_states_that_it_has_left(world):
    machine = jalon.Machine("loop", data=int, initial="a", transitions=[("again", "a", "a")])

    @machine.state
    async def a(data: int) -> tuple[str, int]:
        jalon.log("." * 5000)
        await shop(1)
        return "again", data + 1

    assert (await world.run(machine(0), limits=jalon.Limits(max_cost=1))).cost == 1
    async with world.engine() as engine:
        assert (await engine.run(machine(0), id="run", limits=jalon.Limits(max_cost=1.5))).cost == 1.5


@pytest.mark.parametrize("amount", [-0.01, math.nan, math.inf, Decimal("NaN"), 10**400, "1", None, True])
async def test_an_amount_that_is_no_money_is_refused(world, amount):
    @jalon.step
    async def odd() -> None:
        jalon.current().spend(amount)

    @jalon.workflow
    async def work() -> None:
        await odd()

    run = await world.run(work())
    assert "What odd spends must be a finite number from 0" in run.error and run.cost == 0
    if amount is not None:
        with pytest.raises(jalon.InvalidInput, match="max_cost must be a finite number from 0"):
            jalon.Limits(max_cost=amount)


ROWS = """
    @jalon.step(limiter=jalon.Limiter("tenant", concurrency=1, by="tenant"))
    async def call(tenant: str, number: int) -> None:
        probe.mark(f"{tenant} {number}")
        jalon.current().spend(0.25)
        await probe.until("go" if tenant == "slow" else "effects")

    @jalon.workflow
    async def main(tenant: str, number: int, calls: int = 1) -> None:
        for _ in range(calls):
            await call(tenant, number)
"""
BATCH = ("batch", "flow.py:main", "rows.csv")


def write_rows(project, *rows, header="tenant,number"):
    project.write(ROWS)
    (project.folder / "rows.csv").write_text("\n".join([header, *rows]))


@on_postgres_in_chaos
def test_max_cost_bounds_a_batch_over_all_its_passes_even_pruned_rows(project):
    write_rows(project, *(f"a,{number}" for number in range(10)))
    one_at_a_time = (*BATCH, "--concurrency", "1", "--max-cost")
    stopped = project.jalon(*one_at_a_time, "1", code=1).stderr
    assert "4 done, 6 to do · 1.00 spent" in stopped and "a higher --max-cost" in stopped
    project.jalon("prune", "--older-than", "0s")
    assert (project.json(*one_at_a_time, "1", code=1)["cost"], len(project.effects)) == (1, 4)
    last = project.json(*one_at_a_time, "1.5", code=1)
    assert (last["cost"], len(project.effects)) == (1.5, 6)
    assert project.json("resume", last["id"], "--limit", "max_cost=2.5")["cost"] == 2.5
    assert len(set(project.effects)) == len(project.effects) == 10
    for bad in ("-1", "nan", "$5"):
        assert "--max-cost" in project.jalon(*BATCH, f"--max-cost={bad}", code=2).stderr


def test_rows_that_are_parked_at_a_limiter_do_not_spend_past_the_batchs_bound(project):
    write_rows(project, *(f"a,{number}" for number in range(60)))
    report = project.json(*BATCH, "--concurrency", "8", "--max-cost", "5", code=1)
    assert 5 <= report["cost"] == len(project.effects) / 4 <= 5 + 8 / 4
    assert project.json(*BATCH, "--no-wait")["counts"]["done"] == len(project.effects) == 60


def test_a_limit_bounds_each_row_and_a_higher_one_goes_on(project):
    write_rows(project, "a,1,1", "a,2,3", header="tenant,number,calls")
    for _ in range(2):
        report = project.json(*BATCH, "--limit", "max_cost=0.5", code=1)
        assert (report["counts"]["done"], report["counts"]["error"], report["cost"]) == (1, 1, 0.75)
    assert project.json(*BATCH, "--limit", "max_cost=1")["cost"] == 1


@on_postgres_in_chaos
def test_one_tenants_rows_do_not_take_every_slot_of_a_batch(project):
    write_rows(project, *(f"slow,{number}" for number in range(40)), "quick,1")
    batch = project.spawn(*BATCH, "--concurrency", "8", "--no-wait")
    project.wait_for_effect("quick 1")
    assert project.effects == ["slow 0", "quick 1"]
    project.touch("go")
    said = project.finish(batch).stderr
    assert "41 done · 10.25 spent" in said and "See what" not in said
