"""The blocking client."""

import asyncio
import gc
import inspect
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from formats.restoring import on_both_stores
from support.liveness import wait_for

import jalon


@jalon.step
async def pay(amount: int) -> int:
    jalon.current().resources.mark(f"pay {amount}")
    jalon.current().emit(f"paying {amount}")
    return amount


@jalon.step
async def unsure() -> int:
    raise jalon.OutcomeUnknown("no reply")


@jalon.workflow
async def quick(amount: int) -> int:
    return await pay(amount)


@jalon.workflow
async def fussy() -> list[int]:
    try:
        await jalon.approve("go on")
        return [await jalon.ask("How many?", int), await unsure(), await pay(await jalon.signal("amount", int))]
    except jalon.Cancelled:
        await pay(0)
        raise


async def beside_a_server(world, use):
    async with world.engine(resources=world, serve=[quick, fussy]):
        with jalon.Client(world.db) as client:
            return await asyncio.to_thread(use, client)


def client_threads():
    return [thread for thread in threading.enumerate() if thread.name == "jalon-client"]


@on_both_stores
async def test_it_takes_a_run_through_each_kind_of_wait(world):
    def use(client):
        assert client.start("fussy", id="run", tags={"customer": "c1"}).state == "pending"
        wait_for(client.requests)
        assert client.stop("run").reason == "stopped"
        with pytest.raises(jalon.Refused, match="stopped"):
            client.result("run")
        asyncio.run(world.resume())
        assert client.approve("run", "r1") == ["r1"]
        wait_for(client.requests)
        client.reply("run", "r2", 2)
        wait_for(client.requests)
        client.resolve("run", "r3", applied=3)
        assert [client.signal("run", "amount", 4, key="event-1") for _ in "12"] == [True, False]
        assert client.result("run", timeout=30) == client.inspect("run").result == [2, 3, 4]
        assert [run.id for run in client.runs(tags={"customer": "c1"})] == ["run"]
        assert [(chunk["offset"], chunk["value"]) for chunk in client.stream("run")] == [(1, "paying 4")]
        assert list(client.stream("run", after=1)) == []
        for call in (client.inspect, client.result, lambda id: list(client.stream(id))):
            with pytest.raises(jalon.UnknownRun):
                call("other")

    await beside_a_server(world, use)
    assert world.effects == ["pay 4"]


@on_both_stores
async def test_threads_share_one(world):
    def use(client):
        with ThreadPoolExecutor(8) as pool:
            return list(pool.map(lambda n: client.result(client.start("quick", {"amount": n}).id), range(24)))

    assert await beside_a_server(world, use) == list(range(24))
    assert len(world.effects) == 24


async def test_it_runs_no_clean_up_even_of_a_run_whose_code_it_has(world):
    await world.run(fussy())
    with jalon.Client(world.db) as client:
        assert client.cancel("run").is_ready and world.effects == []
    async with world.engine(resources=world) as engine:
        assert (await engine.resume_all())["run"].reason == "cancelled"
    assert world.effects == ["pay 0"]


@on_both_stores
def test_a_child_process_connects_again_and_leaves_its_parents_connection_whole(project):
    project.write("""
        client = jalon.Client()
        client.start("order", id="before")
        children = []
        for number in range(3):
            if not (pid := os.fork()):
                inherited = [os.path.realpath(f"/proc/self/fd/{it}") for it in os.listdir("/proc/self/fd")]
                assert not [it for it in inherited if it.endswith("journal.db")]
                client.start("order", id=f"child {number}")
                raise SystemExit
            children.append(pid)
        assert [os.waitpid(pid, 0)[1] for pid in children] == [0, 0, 0]
        client.start("order", id="after")
    """)
    project.python("flow.py")
    assert sorted(run["id"] for run in project.json("workflows")) == [
        "after",
        "before",
        *(f"child {number}" for number in range(3)),
    ]


OUTLIVING = """
    import subprocess, sys

    def fork():
        if not (pid := os.fork()):
            probe.block_until("closed")
            try:
                print(jalon.Client().start("order", id="child").id, flush=True)
            except jalon.JournalError as error:
                print(error, flush=True)
            os._exit(0)
        return pid

    async def fork_with_an_engine():
        async with jalon.Engine() as engine:
            await engine.start("order", id="parent")
            return fork()

    if sys.argv[1] == "engine":
        pid = asyncio.run(fork_with_an_engine())
    else:
        with jalon.Client() as client:
            client.start("order", id="parent")
            pid = fork()
    # It makes a new write-ahead log.
    with jalon.Client() as other:
        other.start("order", id="other")
        (probe.HERE / "closed").touch()
        os.waitpid(pid, 0)
        other.start("order", id="later")
"""


@pytest.mark.parametrize(("holder", "says"), [("client", "child\n"), ("engine", "Open the engine after the fork")])
def test_a_child_whose_parent_has_closed_the_journal_loses_no_start(project, holder, says):
    project.write(OUTLIVING)
    assert says in project.python("flow.py", holder).stdout
    ids = {run["id"] for run in project.json("workflows")}
    assert ids == {"parent", "other", "later", *["child"] * (holder == "client")}


def test_closing_it_ends_the_calls_of_other_threads_and_refuses_more(world):
    with ThreadPoolExecutor(1) as pool:
        with jalon.Client(world.db) as client:
            client.start("quick", {"amount": 1}, id="run")
            with pytest.raises(TimeoutError, match="serves quick"):
                client.result("run", timeout=0.01)
            waiting = pool.submit(client.result, "run")
            wait_for(lambda: client._session._calls)
        with pytest.raises(jalon.JournalError, match="closed"):
            waiting.result(30)
    with pytest.raises(jalon.InvalidInput, match="has been closed"):
        client.runs()


def test_one_that_is_dropped_leaves_no_thread(world):
    before = set(client_threads())
    client = jalon.Client(world.db)
    client.runs()
    [thread] = set(client_threads()) - before
    del client
    gc.collect()
    wait_for(lambda: not thread.is_alive())


def test_a_journal_that_cannot_be_opened_is_tried_again_at_the_next_call(world):
    world.db.write_text("not a journal, but long enough to be taken for one at first sight")
    with jalon.Client(world.db) as client:
        with pytest.raises(jalon.JournalError, match="not a Jalon journal"):
            client.runs()
        world.db.unlink()
        assert client.runs() == []


@pytest.mark.parametrize("name", ["start", "result", "signal", "approve", "reply", "resolve", "cancel", "runs"])
def test_its_methods_take_what_the_engines_do(name):
    assert inspect.signature(getattr(jalon.Client, name)) == inspect.signature(getattr(jalon.Engine, name))
