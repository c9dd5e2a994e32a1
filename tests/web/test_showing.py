"""How changes to files, plans, conversations and a run's news are shown."""

import re

import pytest
from support.model_server import call, reply
from support.pages import words
from support.team import use

import jalon
from jalon.cli.web.chart import Chart
from jalon.cli.web.plans import render_plan
from jalon.statemachine.queries import Browser


@pytest.mark.parametrize(
    ("tool", "arguments", "shown"),
    [
        ("Write", {"content": "new\n"}, "replaces a file that exists: 4 lines removed, 1 added"),
        (
            "Edit",
            {"old_string": "cat", "new_string": "dog", "replace_all": True},
            "replaces 3 occurrences: 2 lines removed, 2 added",
        ),
    ],
)
async def test_a_change_to_a_file_shows_what_it_replaces_and_how_much(
    world, site, team, project, tool, arguments, shown
):
    (project.folder / "a.txt").write_text("before\ncat cat\nbetween\ncat\n")
    team.script = {"Main": [use("Read", file_path="a.txt"), use(tool, file_path="a.txt", **arguments)]}
    team.permissions(allow=["Read"])
    await world.run(team.call("Change it."))
    async with site() as client:
        page = words(await client.get("/"))
    assert shown in page and "-cat cat" in page and "between" in page


def test_a_plan_is_rendered_with_nothing_active_and_nothing_hidden():
    plan = (
        "# Steps\n3. **Read** [docs](https://example.com/x) ![i](//example.com/y) <script>x</script> &#x202e; \u202e\n"
        "7. Run __init__.py\n\n[ref]: hidden\n\n```rm -rf\ncode\n```\n\n| a | b |\n|--:|---|\n| 1 | 2 |\n"
    )
    page = render_plan(plan)
    assert set(re.findall(r"<(\w+)", page)) <= {
        "h1",
        "ol",
        "li",
        "strong",
        "span",
        "p",
        "pre",
        "table",
        "thead",
        "tbody",
        "tr",
        "th",
        "td",
    }
    assert not re.search("href|src=|style=|\u202e", page)
    for text in (
        "<strong>Read",
        "https://example.com/x",
        "&amp;#x",
        "[ref]: hidden",
        "rm -rf",
        "__init__.py",
        'value="7"',
    ):
        assert text in page
    assert render_plan("| a |\n|---|\n| 1 | dropped |") is None


async def test_a_result_is_under_its_own_call_and_an_error_is_marked(world, site, team, project):
    (project.folder / "a.txt").write_text("the contents\n")
    calls = [call("Read", {"file_path": name}) for name in ("missing.txt", "a.txt")]
    team.script = {"Main": [reply(*calls), "Done."]}
    team.permissions(allow=["Read"])
    await world.run(team.call("Read both."))
    async with site() as client:
        _, failed, read = (await client.get("/runs/run?tab=conversations")).text.split('<div class="call">')
        assert '1 match Read {"arguments":{"file_path":"missing.txt"}} failed' in words(
            await client.get("/runs/run?q=failed")
        )
    assert "missing.txt" in failed and "tool failure" in failed and "Error from Read" in failed
    assert "the contents" in read and "failure" not in read


@jalon.step(limiter=jalon.Limiter("the crm", concurrency=3))
async def talk() -> None:
    for chunk in ("Hel", "lo <b>", {"done": 1}):
        jalon.current().emit(chunk)
    jalon.current().spend(0.25)


@jalon.workflow
async def talks() -> None:
    await talk()
    jalon.status(phase="checking")
    await jalon.signal("paid")
    for _ in range(20):
        await talk()


async def test_a_page_has_status_tags_waits_streams_cost_and_limiters(world, site):
    await world.run(talks(), tags={"customer": "c1"})
    async with site() as client:
        page, listed = words(await client.get("/runs/run")), words(await client.get("/runs?tag=customer=c1"))
        assert "the crm Rate – At once 3 In use 0" in words(await client.get("/limiters"))  # noqa: RUF001
        assert (await client.get("/api/limiters")).json()[0]["concurrency"] == 3
    for shown in ("customer=c1", "Cost 0.25", "Status phase checking", 'Hello <b>{"done":1}', "the signal paid"):
        assert shown in page
    assert "phase: checking" in listed


async def test_the_axis_never_repeats_itself_after_a_long_wait(world):
    await world.run(talks())
    world.clock.advance("2d")
    await world.signal("paid")
    await world.resume()
    async with Browser(world.db, clock=world.clock) as engine:
        texts = [text for _, text in Chart(await engine.story("run"), "", draws_many=False).scale.ticks()]
    assert len(texts) == len(set(texts)) and sum(text.startswith("2 d") for text in texts) > 1
