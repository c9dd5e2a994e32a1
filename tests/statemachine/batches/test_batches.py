import asyncio
import csv
import dataclasses
import itertools
import json
import re
import signal
import uuid
from decimal import Decimal

import pytest
from support.dead_owner import die_with_a_cancellation_in_the_inbox
from support.liveness import wait_for
from support.project import KILLED
from support.world import until

import jalon


@dataclasses.dataclass
class Refund:
    order: str
    amount: Decimal
    ask: bool = False
    token: uuid.UUID = dataclasses.field(default_factory=uuid.uuid4)


class Shop:
    """A batch of refunds, whose payments are counted in the world's file."""

    def __init__(self, world, folder):
        self.world, self.file, self.out = world, folder / "refunds.csv", folder / "out.csv"
        self.declined = set()

        @jalon.step
        async def pay(order: str, amount: Decimal) -> str:
            world.mark(f"{order} {amount}")
            if order in self.declined:
                raise ValueError(f"card {order} was declined")
            return f"paid {amount}"

        @jalon.workflow
        async def refund(refund: Refund) -> str:
            if refund.ask:
                await jalon.approve(refund)
            return await pay(refund.order, refund.amount)

        self.refund = refund

    def write(self, *rows):
        self.file.write_text("".join(f"{row}\n" for row in ("order,amount,ask", *rows)))

    async def go(self, **options):
        """A pass, and the payments that it made."""
        before = len(self.world.effects)
        async with self.world.engine() as engine:
            self.last = await engine.batch(self.refund, self.file, out=self.out, **options)
        return sorted(self.world.effects[before:])

    @property
    def counts(self):
        return {state: count for state, count in self.last.counts.items() if count}

    @property
    def results(self):
        with self.out.open(encoding="utf-8-sig", newline="") as file:
            return list(csv.DictReader(file))


@pytest.fixture
def shop(world, tmp_path):
    return Shop(world, tmp_path)


@pytest.mark.parametrize("how", ["--retry-failed", "resume"])
async def test_when_two_of_102_rows_fail_a_retry_makes_exactly_two_calls(world, shop, how):
    shop.write(*(f"A{number},5," for number in range(102)))
    shop.declined = {"A7", "A70"}
    assert len(await shop.go()) == 102
    assert (shop.last.state, shop.counts) == ("error", {"done": 100, "error": 2})
    shop.declined = set()
    assert await shop.go() == []
    if how == "resume":
        async with world.engine() as engine:
            shop.last = await engine.resume(shop.last.id)
    else:
        await shop.go(retry_failed=True)
    assert sorted(world.effects[102:]) == ["A7 5", "A70 5"]
    assert (shop.last.state, shop.counts) == ("done", {"done": 102})
    assert [(row["order"], row["result"]) for row in shop.results] == [(f"A{n}", "paid 5") for n in range(102)]


async def test_after_rows_are_inserted_reordered_edited_and_repeated_only_the_new_ones_run(shop):
    shop.write("a,1,", "b,2,", "c,3,")
    await shop.go()
    shop.write("new,9,", "c,3,", "a,1.00,no", "b,20,", "c,3,")
    assert await shop.go() == ["b 20", "new 9"]
    assert shop.counts == {"done": 5}
    assert shop.results[1]["run"] == shop.results[4]["run"]


async def test_with_a_key_a_changed_row_runs_again_only_if_it_had_failed_or_is_asked_to(world, shop):
    shop.write("done,1,", "failed,2,", "asking,3,yes")
    shop.declined = {"failed"}
    await shop.go(key="Order")
    shop.write("done,10,", "failed,20,", "asking,30,yes")
    shop.declined = set()
    assert await shop.go(key="order") == ["failed 20"]
    assert (shop.results[0]["result"], "has changed" in shop.results[0]["error"]) == ("paid 1", True)
    async with world.engine() as engine:
        assert [request.subject["amount"] for request in await engine.requests(shop.last.id)] == ["30"]
    assert await shop.go(key="order", rerun_changed=True) == ["done 10"]
    assert await shop.go(key="order", rerun_changed=True) == []
    with pytest.raises(jalon.InvalidInput, match="all would run again"):
        await shop.go()


@pytest.mark.parametrize("ending", ["failed", "rejected"])
async def test_a_corrected_row_that_had_paid_before_it_failed_pays_again_only_if_asked_to(world, ending):
    @jalon.step
    async def pay(order: str):
        world.mark(f"paid {order}")

    @jalon.workflow
    async def refund(order: str, address: str):
        await pay(order)
        if "@" not in address:
            assert ending == "rejected"
            await jalon.approve(address)

    async def go(address, **options):
        run = await engine.batch(refund, [{"order": "a", "address": address}], key="order", name="refunds", **options)
        return run.counts["done"], world.effects

    async with world.engine() as engine:
        await go("nowhere")
        for request in await engine.requests():
            await engine.approve(request.run, request.id, deny=True)
            await engine.resume(request.run)
        assert await go("a@example.org") == (0, ["paid a"])
        assert await go("a@example.org", retry_failed=True) == (0, ["paid a"])
        assert await go("a@example.org", rerun_changed=True) == (1, ["paid a", "paid a"])


@pytest.mark.parametrize("pruned", [False, True])
async def test_a_corrected_row_that_is_held_back_does_nothing_and_holds_up_no_other(world, pruned):
    down = {"old"}

    @jalon.step
    async def act(what: str):
        assert what not in down
        world.mark(what)

    @jalon.workflow
    async def refund(order: str, address: str):
        await act(order)
        await act(address)

    async def go(*rows, **options):
        rows = [{"order": order, "address": address} for order, address in rows]
        run = await engine.batch(refund, rows, key="order", name="refunds", concurrency=1, **options)
        return run.counts["done"], run.counts["error"], world.effects

    async with world.engine() as engine:
        await go(("a", "old"))
        down.clear()
        if pruned:
            await engine.prune("0s", failed=True)
        rows = ("a", "new"), ("b", "other")
        assert await go(*rows, max_failures=1) == (1, 1, ["a", "b", "other"])
        assert await go(*rows, retry_failed=True) == (1, 1, ["a", "b", "other"])
        assert await go(*rows, rerun_changed=True) == (2, 0, ["a", "b", "other", "a", "new"])


async def test_every_row_is_checked_before_the_first_effect(world, shop):
    shop.write("a,1,", "b,lots,", "c,3,", "a,4,")
    with pytest.raises(jalon.InvalidInput, match=r"(?s)Line 3.*amount.*lots.*--skip-invalid"):
        await shop.go()
    with pytest.raises(jalon.InvalidInput, match="Line 5, column 'order': 'a' is on line 2 too"):
        await shop.go(key="order", skip_invalid=True)
    assert world.effects == []
    assert await shop.go(skip_invalid=True) == ["a 1", "a 4", "c 3"]
    assert [row["state"] for row in shop.results] == ["done", "skipped", "done", "done"]


async def test_a_waiting_row_holds_up_no_other_and_a_live_pass_takes_its_answer(world, shop):
    shop.write("a,1,yes", "b,2,yes", "c,3,")
    running = asyncio.create_task(shop.go(concurrency=1, wait=True))
    await until(lambda: world.effects == ["c 3"])
    async with world.engine() as engine:
        with pytest.raises(jalon.Refused, match="is being run"):
            await engine.batch(shop.refund, shop.file)
        first, second = await engine.requests()
        await engine.answer_all([second], "approved")
        await until(lambda: "b 2" in world.effects)
        await engine.answer_all([first], "denied")
    assert await running == ["b 2", "c 3"]
    assert shop.counts == {"done": 2, "error": 1}


async def test_a_parked_pass_is_ready_once_a_row_is_and_resume_all_runs_it(world, shop):
    shop.write("a,1,yes", "b,2,yes")
    await shop.go()
    async with world.engine() as engine:
        assert await engine.resumable() == []
        first, second = await engine.requests(shop.last.id)
        shop.write("a,999,yes", "nobody asked for this,5,")
        await engine.approve(first.run, first.id)
        assert list(await engine.resume_all()) == [shop.last.id]
        assert (world.effects, await engine.resumable()) == (["a 1"], [])
        await engine.approve(second.run, second.id)
        await engine.resume(second.run)
        assert (await engine.resume_all())[shop.last.id].state == "done"


async def test_an_answered_row_goes_on_after_its_pass_is_over_and_only_the_latest_pass_resumes(world, shop):
    shop.write("a,1,", "removed,2,yes")
    shop.declined = {"a"}
    await shop.go()
    shop.write("a,1,")
    await shop.go()
    earlier = shop.last
    await shop.go()
    async with world.engine() as engine:
        assert "A later pass has taken over" in (await engine.resume(earlier.id)).error
        await engine.answer_all(await engine.requests(), "approved")
        await engine.resume_all()
    assert world.effects == ["a 1", "removed 2"]


@pytest.mark.parametrize(("asks", "pass_state"), [("", "error"), ("yes", "waiting")])
async def test_a_cancellation_left_by_a_failed_rows_dead_owner_is_carried_out(world, shop, asks, pass_state):
    shop.write("a,1,", f"b,2,{asks}")
    shop.declined = {"a"}
    await shop.go()

    async with world.engine() as engine:
        assert ((await engine.inspect(shop.last.id)).state, await engine.resumable()) == (pass_state, [])
        failed = "WHERE batch IS NOT NULL AND state = 'error'"
        (row,) = await engine._host.read(lambda reader: reader.select_runs(failed, ()))
        await die_with_a_cancellation_in_the_inbox(engine, row.id)
        assert (await engine.resume_all())[row.id].reason == "cancelled"
        assert await engine.resumable() == []
    assert world.effects.count("a 1") == 1


async def test_a_declared_machines_data_is_its_rows_result_and_a_key_is_compared_as_converted(world, shop):
    machine = jalon.Machine("count", data=dict[str, int], initial="add", transitions=[("end", "add", "over")])

    @machine.state
    async def add(data: dict[str, int]) -> tuple[str, dict[str, int]]:
        return "end", {"n": data["n"] + 1}

    @jalon.workflow
    async def number(n: int): ...

    async with world.engine() as engine:
        shop.file.write_text("n\n1000\n")
        await engine.batch(machine, shop.file, out=shop.out)
        assert json.loads(shop.results[0]["result"]) == {"n": 1001}
        runs = []
        for written in ("1000", "1000.0"):
            shop.file.write_text(f"n\n{written}\n")
            await engine.batch(number, shop.file, key="n", out=shop.out)
            runs.append(shop.results[0]["run"])
    assert runs[0] == runs[1]


async def test_max_failures_stops_starting_rows(shop):
    shop.write(*(f"A{number},5," for number in range(20)))
    shop.declined = {f"A{number}" for number in range(20)}
    assert len(await shop.go(max_failures=3, concurrency=1)) == 3
    assert (shop.last.state, shop.counts) == ("error", {"error": 3, "pending": 17})


async def test_rows_start_no_faster_than_the_rate(world, shop):
    shop.write("a,1,", "b,2,", "c,3,")
    running = asyncio.create_task(shop.go(rate="1/h"))
    await until(lambda: (world.effects and world.clock.advance("20m")) or running.done())
    async with world.engine() as engine:
        times = [(await engine.inspect(row["run"])).created_at for row in shop.results]
    assert all((later - earlier).total_seconds() > 3599 for earlier, later in itertools.pairwise(times))


async def test_the_rate_holds_from_one_pass_to_the_next_and_shows_among_the_limiters(world, shop):
    shop.write("a,1,")
    await shop.go(rate="1/h", concurrency=2, name="orders")
    shop.write("a,1,", "b,2,")
    running = asyncio.create_task(shop.go(rate="1/h", concurrency=2, name="orders"))
    async with world.engine() as engine:
        while not any(each.waiting for each in await engine.limiters()):
            assert not running.done()
        assert [(each.name, each.in_use, each.waiting) for each in await engine.limiters()] == [
            ("batch:rate:orders", 0, 1),
            ("batch:slots:orders", 2, 0),
        ]
        await until(lambda: world.clock.advance("20m") or running.done())
        first, second = [(await engine.inspect(row["run"])).created_at for row in shop.results]
        assert (second - first).total_seconds() > 3599
        assert await engine.limiters() == []


def test_no_limiter_of_a_user_can_be_taken_for_a_batchs():
    with pytest.raises(jalon.InvalidInput, match="are for batches"):
        jalon.Limiter("batch:rate:orders", rate="1/s")


async def test_a_pass_with_a_higher_rate_does_not_wait_out_the_last_ones_gap(world, shop):
    shop.write("a,1,")
    await shop.go(rate="1/h")
    shop.write("a,1,", "b,2,")
    assert await shop.go(rate="1000/s") == ["b 2"]


async def test_a_clock_that_is_set_back_does_not_stall_the_rate(world, shop):
    shop.write("a,1,", "b,2,", "c,3,")
    running = asyncio.create_task(shop.go(rate="10/s"))
    await until(lambda: world.effects)
    world.clock.set_back("1h")
    await until(running.done)
    assert shop.counts == {"done": 3}


async def test_a_pass_that_was_recorded_and_never_claimed_holds_up_no_other(world, shop):
    shop.write("a,1,")
    await shop.go(queue=True)
    never_claimed = shop.last.id
    assert await shop.go() == ["a 1"]
    async with world.engine() as engine:
        assert (await engine.resume(never_claimed)).reason == "cancelled"
    assert world.effects == ["a 1"]


@pytest.mark.parametrize("rows", ["orders.csv", "../orders.csv"], ids=["with its rows", "without them"])
def test_a_batch_whose_folder_was_renamed_is_refused_until_it_is_named(project, rows):
    (old := project.folder / "old").mkdir()
    (old / "probe.py").write_text(f"def mark(text): open({str(project.folder / 'effects')!r}, 'a').write(text + '\\n')")
    (old / rows).write_text("order\nA\n")
    project.write(
        """
        @jalon.step
        def pay(order: str): probe.mark(order)

        @jalon.workflow
        async def main(order: str): await pay(order)
        """,
        "old/flow.py",
    )

    def batch(folder, *options, code=0):
        return project.jalon("batch", "flow.py", rows, "--key", "order", *options, cwd=folder, code=code)

    batch(old)
    new = old.rename(project.folder / "new")
    name = re.search(r"add: --name (\S+)", batch(new, code=2).stderr)[1]
    project.jalon("batch", "flow.py", rows, cwd=new, code=2)
    batch(new, "--name", name)
    old.symlink_to(new)
    batch(new, code=2)
    assert project.effects == ["A"]
    batch(new, "--name", "afresh")
    assert project.effects == ["A", "A"]


async def test_a_batch_that_was_only_queued_before_its_file_moved_is_known_too(shop, tmp_path):
    shop.write("a,1,")
    await shop.go(queue=True)
    (tmp_path / "moved").mkdir()
    shop.file = shop.file.rename(tmp_path / "moved" / shop.file.name)
    with pytest.raises(jalon.InvalidInput, match="To continue that one"):
        await shop.go()


def test_an_exit_in_a_task_of_a_rows_step_fails_that_row_alone(project):
    project.write("""
        async def leave(n): return n or exit(3)

        @jalon.step
        async def work(n: int) -> int: return await asyncio.create_task(leave(n))

        @jalon.workflow
        async def main(n: int) -> int: return await work(n)
    """)
    (project.folder / "rows.csv").write_text("n\n1\n0\n2\n")
    counts = project.json("batch", "flow.py", "rows.csv", code=1)["counts"]
    assert (counts["done"], counts["error"]) == (2, 1)


async def test_another_file_of_the_same_name_is_a_new_batch_while_the_first_is_there(world, shop, tmp_path):
    shop.write("a,1,")
    await shop.go()
    (tmp_path / "june").mkdir()
    shop.file = tmp_path / "june" / shop.file.name
    shop.write("a,1,")
    assert await shop.go() == ["a 1"]


async def test_pruned_rows_are_not_paid_again(world, shop):
    shop.write("a,1,")
    await shop.go()
    world.clock.advance("2d")
    async with world.engine() as engine:
        await engine.prune("1d")
    shop.write("a,1,", "b,2,")
    with pytest.raises(jalon.InvalidInput, match="all would run again"):
        await shop.go(key="order")
    assert (await shop.go(), shop.counts) == (["b 2"], {"done": 2})


SQUARES = """
    @jalon.step
    async def write(number: int) -> int:
        probe.mark(number)
        if number >= 100:
            await probe.until("release")
        return number**2

    @write.reconcile
    def written(number: int) -> int:
        if str(number) not in open("effects").read().split():
            raise jalon.NotApplied
        return number**2

    @jalon.workflow
    async def main(number: int) -> int: return await write(number)
"""
COMMAND = ("batch", "flow.py:main", "rows.jsonl", "--concurrency", 8, "--name", "squares", "--out", "out.jsonl")


@pytest.mark.parametrize(("ending", "code"), [(signal.SIGKILL, KILLED), (signal.SIGINT, 130), (signal.SIGTERM, 3)])
def test_a_batch_ended_halfway_goes_on_with_the_same_command_and_pays_for_nothing_twice(project, ending, code):
    project.write(SQUARES)
    (project.folder / "rows.jsonl").write_text("".join(f'{{"number": {number}}}\n' for number in range(200)))
    process = project.spawn(*COMMAND)
    wait_for(lambda: len(project.effects) == 108)
    process.send_signal(ending)
    if ending == signal.SIGINT:
        wait_for(lambda: project.count("entries WHERE body LIKE '%stop_requested%'") == 9)
    project.touch("release")
    said = project.finish(process, code).stderr
    assert len(project.effects) < 200
    assert ("rows that are left, give the same command again" in said) == (ending == signal.SIGINT)
    report = project.json(*COMMAND)
    assert (list(report), report["state"]) == (["id", "state", "counts"], "done")
    assert report["counts"] == {"pending": 0, "running": 0, "waiting": 0, "done": 200, "error": 0}
    assert sorted(map(int, project.effects)) == list(range(200))
    results = [json.loads(line)["result"] for line in (project.folder / "out.jsonl").read_text().splitlines()]
    assert results == [number**2 for number in range(200)]
    assert project.json("workflows") == []
    project.jalon("verify")


def test_people_answer_exactly_the_list_that_they_saw(project):
    project.write("""
        @jalon.workflow
        async def main(number: int):
            assert number, f"row {number} is no good"
            await jalon.approve(number)
    """)
    (project.folder / "rows.csv").write_text("Number\n1\n2\n0\n")
    shown = project.jalon("batch", "flow.py", "rows.csv", "--name", "b", "--no-wait", code=1).stderr
    assert "1 failed, such as line 4: AssertionError: row 0 is no good" in shown and "2 waiting" in shown
    seen = project.json("requests", "b")
    (project.folder / "rows.csv").write_text("Number\n1\n2\n3\n")
    project.jalon("batch", "flow.py", "rows.csv", "--name", "b", "--no-wait", code=3)
    for listed, code in (([seen[0], seen[1] | {"subject": 200}], 1), (seen, 0)):
        assert len(project.json("requests")) == 3
        (project.folder / "seen.json").write_text(json.dumps(listed))
        project.jalon("approve", "--from", "seen.json", code=code)
    worker = project.spawn("worker")
    wait_for(lambda: project.json("workflow", "b")["counts"]["done"] == 2)
    worker.terminate()
    project.finish(worker)
    assert [request["subject"] for request in project.json("requests")] == [3]


def test_an_agent_takes_a_task_that_names_columns(project, team):
    team.script = {"Main": ["=Summary."]}
    (project.folder / "pages.csv").write_text("Page URL;Zip\nexample.org/{x};00123\n")
    arguments = ("batch", team.main, "pages.csv", "--out", "out.csv", "--task")
    assert "'uri'" in project.jalon(*arguments, "Read {uri}", code=2).stderr
    project.jalon(*arguments, 'Read {page_url} in {zip} as {"a": 1}')
    assert team.server.requests[0].messages[1]["content"] == 'Read example.org/{x} in 00123 as {"a": 1}'
    assert "'=Summary." in (project.folder / "out.csv").read_text()


def test_a_detached_batchs_doubts_are_resolved_from_a_saved_list(project):
    project.write("""
        @jalon.step
        def pay(number: int):
            probe.mark(number)
            raise jalon.OutcomeUnknown

        @jalon.workflow
        async def main(number: int): await pay(number)
    """)
    (project.folder / "rows.csv").write_text("number\n1\n2\n")
    started = project.json("batch", "flow.py", "rows.csv", "--detach")
    try:
        wait_for(lambda: project.count("requests") == 2)
        (project.folder / "seen.json").write_text(project.jalon("requests", started["id"], "--json").stdout)
        project.jalon("resolve", "--from", "seen.json", "--applied", "null")
        project.jalon("logs", started["id"], "-f")
    finally:
        project.jalon("stop", started["id"])
    assert (project.json("result", started["id"])["done"], sorted(project.effects)) == (2, ["1", "2"])
    assert project.count("plans") == 0
