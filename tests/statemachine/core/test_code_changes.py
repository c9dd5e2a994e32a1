import pytest

import jalon

PAUSED = """
    @dataclasses.dataclass
    class Order:
        tags: set[str]

    @jalon.step
    def first(order: Order) -> int:
        probe.mark("first")
        return 1

    @jalon.step
    def other(order: Order) -> int:
        probe.mark("other")
        return 2

    @jalon.workflow
    async def main():
        order = Order({"a", "b", "c", "d", "e"})
        await first(order)
        await jalon.approve(order)
        return "end"
"""


def pause(project, **options):
    project.write(PAUSED)
    project.run(code=3, **options)
    project.jalon("approve", "run", "r1")


@pytest.fixture
def paused(project):
    pause(project)
    return project


def test_a_comment_and_a_later_step_change_nothing_but_are_noted(paused):
    paused.edit('    return "end"', "    # Added since.\n    return await other(order)")
    assert paused.resume()["result"] == 2
    assert paused.effects == ["first", "other"]
    assert "differs from what the run started with" in paused.jalon("workflow", "run").stdout


@pytest.mark.parametrize(
    ("old", "new", "now"),
    [
        ("await first(order)", "await other(order); await first(order)", "step other"),
        ("@jalon.step\ndef first", '@jalon.step(name="renamed")\ndef first', "step renamed"),
        ("await first(order)", "pass  # dropped", "approval"),
        ("def first(order: Order) -> int", "def first(order: Order) -> list[int]", "no longer read"),
        ("await first(order)", "return  # early", "returns"),
    ],
)
def test_a_changed_past_diverges_and_resumes_once_restored(paused, old, new, now):
    paused.edit(old, new)
    report = paused.resume(code=1)
    assert report["reason"] == "diverged"
    assert "has step first" in report["error"] and now in report["error"]
    paused.edit(new, old)
    assert paused.resume()["result"] == "end"
    assert paused.effects == ["first"]


def test_a_new_default_a_log_line_and_another_hash_seed_change_nothing(project):
    pause(project, env={"PYTHONHASHSEED": "1"})
    project.edit("tags: set[str]", "tags: set[str]\n    note: str = ''")
    project.edit("def first(order: Order)", "def first(order: Order, extra: int = 3)")
    project.edit("await first(order)", "jalon.log('new line'); await first(order, extra=3)")
    assert project.resume(env={"PYTHONHASHSEED": "2"})["result"] == "end"
    assert project.effects == ["first"]


async def test_patched_keeps_old_runs_on_the_old_path(world):
    @jalon.step
    def do(what: str):
        world.mark(what)

    def version(is_new):
        @jalon.workflow
        async def main():
            if is_new and await jalon.patched("check first"):
                await do("check")
            await do("work")
            await jalon.approve("x")

        return main()

    async with world.engine() as engine:
        await engine.run(version(False), id="old")
        await engine.run(version(True), id="new")
        for run_id in ("old", "new"):
            await engine.approve(run_id, "r1")
            assert (await engine.run(version(True), id=run_id)).state == "done"
    assert world.effects == ["work", "check", "work"]


async def test_workflow_code_cannot_catch_a_divergence_and_finished_children_change_freely(world):
    @jalon.step
    def do(what: str):
        world.mark(what)

    def version(inside, outside):
        @jalon.workflow
        async def child():
            await do(inside)

        @jalon.workflow
        async def main():
            await child()
            try:
                await do(outside)
                await jalon.signal("end")
            except BaseException:
                return "swallowed"
            finally:
                await do("finally")
            return "ended"

        return main()

    assert (await world.run(version("a", "b"))).state == "waiting"
    await world.signal("end")
    assert (await world.run(version("a", "changed"))).reason == "diverged"
    assert world.effects == ["a", "b"]
    assert (await world.run(version("changed", "b"))).result == "ended"


@pytest.mark.parametrize("is_finished", [True, False], ids=["finished", "unfinished"])
@pytest.mark.parametrize("is_branch", [True, False], ids=["branch", "awaited"])
async def test_a_child_called_with_other_arguments_diverges_and_resumes_once_restored(world, is_branch, is_finished):
    @jalon.step
    def do(what: str):
        world.mark(what)

    # No step that it has recorded shows the amount, so only its own arguments can.
    @jalon.workflow
    async def child(amount: int) -> int:
        await do("check")
        if not is_finished:
            await jalon.signal("go")
            await do(f"pay {amount}")
        return amount

    def version(amount):
        @jalon.workflow
        async def main():
            paid = (await jalon.gather(child(amount)))[0] if is_branch else await child(amount)
            if is_finished:
                await jalon.signal("go")
                await do(f"pay {amount}")
            return paid

        return main()

    assert (await world.run(version(10))).state == "waiting"
    await world.signal("go")
    changed = await world.run(version(99))
    assert (changed.reason, world.effects) == ("diverged", ["check"])
    assert "workflow child" in changed.error and "10" in changed.error and "99" in changed.error
    assert ((await world.run(version(10))).result, world.effects) == (10, ["check", "pay 10"])


def test_a_handlers_own_bug_can_be_fixed_and_the_handled_failure_stands(project):
    project.write("""
        @jalon.step
        def charge():
            probe.mark("charge")
            raise ValueError

        @jalon.workflow
        async def main():
            try:
                await charge()
            except jalon.StepFailed:
                return typo
    """)
    assert "NameError" in project.run(code=1)["error"]
    project.edit("typo", "'handled'")
    assert project.resume()["result"] == "handled"
    assert project.effects == ["charge"]


def test_a_failure_that_a_handler_only_wrapped_is_retried_after_a_fix_in_another_file(project):
    project.write("@jalon.step\ndef charge(): return 1 // 0", "steps.py")
    project.write("""
        from steps import charge

        @jalon.workflow
        async def main():
            try:
                return await charge()
            except jalon.StepFailed as error:
                raise RuntimeError(f"no payment: {error}")
    """)
    project.run(code=1)
    project.edit("1 // 0", "1000", "steps.py")
    assert project.resume()["result"] == 1000
    assert "source differs" in project.jalon("logs", "run").stdout


def test_an_unchanged_source_is_the_same_however_its_folder_was_spelled(project):
    (project.folder / "src").mkdir()
    project.write("", "src/helper.py")
    project.write("import helper\n@jalon.workflow\nasync def main(): await jalon.approve('this')", "src/work.py")
    project.write("import sys\nsys.path.insert(0, './src')\nimport work\njalon.run(work.main(), id='run')")
    project.python("flow.py")
    project.resume(code=3, env={"PYTHONPATH": str(project.folder)})
    assert "source differs" not in project.jalon("logs", "run").stdout
