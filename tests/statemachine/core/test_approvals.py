import asyncio
import dataclasses
import itertools
from datetime import datetime

import pytest
from support.world import until

import jalon


@pytest.fixture
def pay(world):
    @jalon.step
    async def pay(what: str) -> str:
        world.mark(what)
        return what

    return pay


@pytest.fixture
def gated(pay):
    @jalon.workflow
    async def gated(what: str) -> str:
        approval = await jalon.approve(what)
        return await pay(f"{what} by {approval.by}")

    return gated


@pytest.mark.parametrize("order", list(itertools.permutations("abc")))
async def test_each_branch_gets_its_own_answer_and_goes_on_alone(world, gated, order):
    @jalon.workflow
    async def main() -> list[str]:
        return await jalon.parallel(gated, ["a", "b", "c"])

    ids = {request.subject: request.id for request in (await world.run(main())).requests}
    assert len(set(ids.values())) == 3
    for count, what in enumerate(order, 1):
        await world.approve(ids[what], by=what.upper())
        run = await world.resume()
        assert world.effects == [f"{done} by {done.upper()}" for done in order[:count]]
        assert {request.subject: request.id for request in run.requests} == {w: ids[w] for w in order[count:]}
    assert run.result == ["a by A", "b by B", "c by C"]


def test_an_approval_never_applies_to_changed_data(project):
    project.write("""
        @jalon.step
        def pay(amount: int): probe.mark(amount)

        @jalon.workflow
        async def main():
            amount = 1000
            await jalon.approve({"amount": amount})
            await pay(amount)
    """)
    project.run(code=3)
    project.edit("1000", "9999")
    project.jalon("approve", "run", "r1")
    report = project.resume(code=1)
    assert report["reason"] == "diverged"
    assert "1000" in report["error"] and "9999" in report["error"]
    assert project.effects == []
    project.edit("9999", "1000")
    project.resume()
    assert project.effects == ["1000"]


async def test_a_changed_default_in_the_subject_is_changed_data(world, pay):
    def version(default):
        payment = dataclasses.make_dataclass("Payment", [("to", str), ("amount", int, default)])

        @jalon.workflow
        async def main():
            await jalon.approve(payment("shop"))
            await pay(str(default))

        return main()

    await world.run(version(100))
    await world.approve("r1")
    assert (await world.run(version(9999))).reason == "diverged"
    assert world.effects == []


async def test_one_approval_sent_twice_leaves_the_next_gate_shut(world, gated):
    @jalon.workflow
    async def main():
        await gated("same")
        await gated("same")

    await world.run(main())
    assert await world.approve("r1", by="first") == ["r1"]
    before = await world.resume()
    assert await world.approve("r1", by="second") == []
    assert (await world.inspect()).head == before.head
    assert [request.id for request in (await world.resume()).requests] == ["r2"]
    assert world.effects == ["same by first"]


def test_of_eight_processes_that_answer_and_eight_that_resume_one_answer_wins(project):
    project.write("""
        @jalon.step
        def record(what: str): probe.mark(what)

        @jalon.workflow
        async def main():
            try:
                await jalon.approve("pay")
            except jalon.Rejected:
                return await record("denied")
            await record("approved")
    """)
    project.run(code=3)
    answers, resumes = [], []
    for number in range(8):
        answers.append(project.spawn("approve", "run", "r1", *["--deny"] * (number % 2)))
        resumes.append(project.spawn("resume", "run", "--no-wait"))
    told = [project.finish(process, None) for process in answers]
    assert {project.finish(process, None).returncode for process in resumes} <= {0, 1, 3}
    project.resume()
    [winner] = project.effects
    assert [answer.returncode for answer in told] == ([0, 1] if winner == "approved" else [1, 0]) * 4
    assert all("already answered" in answer.stderr for answer in told if answer.returncode)


async def test_a_misaddressed_answer_is_refused_and_touches_nothing(world):
    @jalon.workflow
    async def main():
        await jalon.gather(jalon.approve("pay"), jalon.ask("How many?", int))

    before = await world.run(main())
    for give, says in [
        (lambda: world.approve("r7"), "no request r7. Its open requests: r1, r2"),
        (lambda: world.approve("all"), "Name each one"),
        (lambda: world.approve("r1-r3"), "r2 is a question"),
        (lambda: world.reply("r2", "many"), "not of type 'integer'"),
        (lambda: world.reply("r1", "yes"), "jalon approve"),
        (lambda: world.resolve("r1", retry=True), "r1 is an approval"),
    ]:
        with pytest.raises(jalon.Refused, match=says):
            await give()
    after = await world.inspect()
    assert (after.head, after.requests) == (before.head, before.requests)


async def test_a_waiting_run_resumed_200_times_still_waits_on_the_same_request(world, gated):
    first = await world.run(gated("x"))
    async with world.engine() as engine:
        for _ in range(200):
            run = await engine.resume("run")
    assert (run.state, run.requests) == ("waiting", first.requests)
    assert world.effects == []


async def test_an_answer_given_as_the_owner_parks_is_never_lost(world, gated):
    async with world.engine() as owner, world.engine() as other:
        for number in range(60):
            run_id = f"run-{number}"
            await owner.run(gated(run_id), id=run_id)
            resuming = asyncio.create_task(owner.resume(run_id))
            await asyncio.sleep(number / 20_000)  # Sweeps the moment of the answer across the owner's stay.
            await other.approve(run_id, "r1", by="me")
            run = await resuming
            if run.state != "done":
                # The answering side then sees no owner, and says to resume, or an owner that came after it.
                assert (await other.inspect(run_id)).is_ready
                run = await other.resume(run_id)
            assert run.result == f"{run_id} by me"
    assert len(world.effects) == 60


def test_an_owner_that_is_already_parking_carries_on_with_an_answer(project):
    project.write("""
        import subprocess, sys

        @jalon.workflow
        async def main():
            try:
                return (await jalon.approve("x")).by
            except BaseException:
                # Parking has begun, and nothing of the owner's runs until this returns.
                subprocess.run([sys.executable, "-m", "jalon.cli", "approve", "run", "r1", "--as", "late"], check=True)
                raise

        @jalon.workflow
        async def outer():
            return await jalon.gather(main(), jalon.sleep(0.05))
    """)
    assert project.json("run", "flow.py:outer", "--id", "run", "--no-wait")["result"] == ["late", None]


async def test_a_live_owner_takes_an_answer_from_another_engine(world, gated):
    async with world.engine() as engine:
        running = asyncio.create_task(engine.run(gated("x"), id="run", wait=True))
        await until(engine.requests)
        assert (await world.inspect()).state == "waiting"
        with pytest.raises(jalon.Refused, match="already has an owner"):
            await world.resume()
        await world.approve("r1", by="me")
        assert (await running).result == "x by me"


async def test_an_approval_keeps_who_when_and_why(world):
    @jalon.workflow
    async def main() -> list[tuple[str, datetime, str | None]]:
        approval = await jalon.approve("first")
        with pytest.raises(jalon.Rejected) as rejected:
            await jalon.approve("second")
        return [(given.by, given.at, given.comment) for given in (approval, rejected.value)]

    created = (await world.run(main())).created_at
    await world.approve("r1", by="ops", comment="fine")
    await world.resume()
    world.clock.advance("1h")
    await world.approve("r2", by="audit", deny=True)
    (by, at, comment), (denier, denied_at, no_comment) = (await world.resume()).result
    assert (by, comment, denier, no_comment) == ("ops", "fine", "audit", None)
    assert (at - created).total_seconds() < 3600 <= (denied_at - created).total_seconds()


async def test_a_rejection_crosses_children_ends_the_run_and_stands(world, gated):
    @jalon.workflow
    async def main():
        await jalon.gather(gated("a"), gated("b"))

    await world.run(main())
    await world.approve("r1", deny=True, comment="no")
    run = await world.resume()
    assert (run.state, run.reason, run.requests) == ("error", "rejected", [])
    assert (await world.resume()).head == run.head
    with pytest.raises(jalon.Refused, match="withdrawn"):
        await world.approve("r2")
    with pytest.raises(jalon.Refused, match="no result"):
        _ = run.result


async def test_an_answer_that_fits_the_schema_but_not_the_type_is_asked_again(world):
    @jalon.workflow
    async def main() -> bytes:
        return await jalon.ask("Which one?", type=bytes)

    await world.run(main())
    await world.reply("r1", "not base 64!")
    [again] = (await world.resume()).requests
    assert (again.id, again.subject) == ("r2", "Which one?")
    assert "r1" in again.note
    await world.reply("r2", wanted := b"\xff")
    assert (await world.resume()).result == wanted


async def test_an_approval_can_ask_for_a_role_and_for_someone_else(world):
    @jalon.workflow
    async def main() -> None:
        await jalon.approve("First?", role="finance", distinct_from="initiator")
        await jalon.approve("Second?", distinct_from="initiator_and_previous")

    assert (await world.run(main(), initiator="Ada")).requests[0].role == "finance"
    for request, refused, allowed in (
        ("r1", [{"by": "bob"}, {"by": "ada", "roles": ["finance"]}], {"by": "bob", "roles": ["finance"]}),
        ("r2", [{"by": "ada"}, {"by": "Bob"}], {"by": "eve"}),
    ):
        for who in refused:
            with pytest.raises(jalon.Refused, match=r"needs the role.* roles= |someone else must.* by= "):
                await world.approve(request, **who)
        await world.approve(request, **allowed)
        run = await world.resume()
    assert run.state == "done"


async def test_a_run_that_another_starts_has_the_same_initiator(world):
    @jalon.workflow
    async def other() -> None:
        await jalon.approve("Mine?", distinct_from="initiator")

    @jalon.workflow
    async def main() -> str:
        return await jalon.start(other())

    started = (await world.run(main(), initiator="ada")).result
    async with world.engine() as engine:
        with pytest.raises(jalon.Refused, match="ada started this run"):
            await engine.approve(started, "r1", by="ada")


async def test_an_approval_open_to_anyone_does_not_pass_once_the_code_asks_for_a_role(world):
    role = None

    @jalon.workflow
    async def main() -> None:
        await jalon.approve("Pay?", role=role)
        world.mark("paid")

    await world.run(main())
    await world.approve("r1")
    role = "finance"
    run = await world.resume()
    assert run.reason == "diverged" and "role='finance'" in run.error and not world.effects


@pytest.mark.parametrize("given", [{"role": ""}, {"role": ["a"]}, {"role": " a"}, {"distinct_from": "initator"}])
def test_a_condition_that_would_rule_nobody_out_is_refused(given):
    with pytest.raises(jalon.InvalidInput, match=next(iter(given))):
        jalon.approve("Pay?", **given)
