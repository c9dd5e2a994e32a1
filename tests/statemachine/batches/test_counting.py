"""A batch is counted from its rows, whatever its pass last said."""

from collections import Counter

import pytest
from formats.restoring import on_both_stores
from support.liveness import wait_for

import jalon

CLOSED = set()


@jalon.workflow
async def bill(account: str) -> None:
    if account in CLOSED:
        raise ValueError(f"{account} is closed")


@pytest.fixture(autouse=True)
def _reopen():
    CLOSED.clear()


def some(counts):
    return {state: count for state, count in counts.items() if count}


@on_both_stores
def test_a_killed_batch_has_the_counts_of_its_rows(project):
    project.write("""
        @jalon.step(effect="idempotent")
        async def work(number: int) -> None:
            if number >= 30 and not os.path.exists("go"):
                probe.mark("stuck")
                await asyncio.Event().wait()

        @jalon.workflow
        async def main(number: int) -> None:
            await work(number)
    """)
    (project.folder / "rows.csv").write_text("number\n" + "".join(f"{n}\n" for n in range(50)))
    command = ("batch", "flow.py:main", "rows.csv", "--name", "rows", "--concurrency", 4, "-q")
    running = project.spawn(*command)
    wait_for(lambda: len(project.effects) == 4)
    running.kill()
    project.finish(running, -9)
    first = project.json("workflow", "rows")
    rows = Counter(run["state"] for run in project.json("workflows", "--all") if run["id"].startswith("row_"))
    assert some(first["counts"]) == {**rows, "pending": 16} == {"done": 30, "error": 4, "pending": 16}
    shown = project.jalon("workflow", "rows").stdout
    assert "4 failed, such as line 32: Its process ended" in shown and "--retry-failed" not in shown
    project.touch("go")
    project.jalon(*command)
    assert project.json("workflow", first["id"])["counts"]["running"] == 0
    assert "A later pass has them now" in project.jalon("workflow", first["id"]).stdout


@on_both_stores
@pytest.mark.parametrize("is_edited", [False, True])
async def test_a_row_that_is_retried_or_pruned_alone_changes_the_counts(world, tmp_path, is_edited):
    file = tmp_path / "rows.csv"
    CLOSED.update({"a", "b", "gone"})
    async with world.engine() as engine:
        if is_edited:
            file.write_text("account\ngone\nalso gone\na\n")
            await engine.batch(bill, file)
        # Rows that are the same share a run.
        file.write_text("account\na\nb\nc\n" + "a\n" * is_edited)
        run = await engine.batch(bill, file, concurrency=1)
        assert (await engine.inspect(run.id)).counts == run.counts
        CLOSED.clear()
        [a] = [row.id for row in await engine.runs(state="error") if "a is closed" in row.error]
        await engine.resume(a)
        assert some((await engine.inspect(run.id)).counts) == {"done": 2 + is_edited, "error": 1}
        await engine.prune(ids=[a])
        assert some((await engine.inspect(run.id)).counts) == {"done": 2 + is_edited, "error": 1}
