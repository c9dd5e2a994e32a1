import asyncio
import json
import sys
from pathlib import Path

import pytest
from support.model_server import call, reply
from support.team import KEY, bash, launch, use
from support.world import until

MCP_SERVER = str(Path(__file__).parents[2] / "support/mcp_server.py")


async def test_all_approvals_of_a_reply_open_at_once_and_its_writes_keep_their_order(world, project, team):
    team.permissions(allow=["Read"])
    writes = [bash(f"echo {word} >> effects") for word in ("one", "two", "three")]
    team.script = {"Main": [reply(*writes, call("Read", {"file_path": "effects"})), "End."]}
    asked = {r.subject["input"]["command"].split()[1]: r.id for r in (await world.run(team.call())).requests}
    await world.approve(asked["three"])
    await world.approve(asked["two"], deny=True, comment="not that one")
    await world.resume()
    assert project.effects == []
    await world.approve(asked["one"])
    run = await world.resume()
    assert (run.result, run.agents, project.effects) == ("End.", [], ["one", "three"])
    _, denied, _, read = team.results("Main")
    assert "not that one" in denied and "three" in read


async def test_a_deny_that_cannot_be_read_fails_the_run_rather_than_being_dropped(world, project, team):
    team.script = {"Main": [reply(bash("echo ran >> effects")), "End."]}
    await world.run(team.call())
    await world.approve("r1")
    team.agent("Main", permissions={"deny": ["Bash(echo *"]})
    assert "can't be read" in (await world.resume()).error
    team.agent("Main", disallowedTools=["Bash"])
    assert ((await world.resume()).result, project.effects) == ("End.", [])


async def test_a_sub_agent_that_times_out_in_a_command_leaves_no_doubt_to_hold_up_the_run(world, project, team):
    team.agent("slow", timeout="1h")
    team.permissions(allow=["Agent", "Bash"])
    team.script = {"Main": [reply(launch("slow")), "End."], "slow": [reply(bash("echo ran >> effects; sleep 60"))]}
    running = asyncio.create_task(world.run(team.call()))
    await until(lambda: project.effects)
    world.clock.advance("2h")
    assert (await running).result == "End."


@pytest.mark.parametrize("place", ["settings", "header"])
@pytest.mark.parametrize("tool", ["Bash", "Agent"])
async def test_a_deny_added_since_beats_an_approval(world, project, team, tool, place):
    team.agent("worker")
    team.script = {"Main": [reply(bash("echo ran >> effects") if tool == "Bash" else launch("worker")), "End."]}
    await world.run(team.call())
    await world.approve("r1")
    team.permissions(deny=[tool]) if place == "settings" else team.agent("Main", permissions={"deny": [tool]})
    assert (await world.resume()).result == "End."
    assert (project.effects, team.requests("worker")) == ([], [])
    assert f"the rule {tool}" in team.results("Main")[0]
    assert not any("Bash started" in event.text for event in await world.logs())


async def test_an_edit_to_the_agents_files_does_not_disturb_a_paused_run(world, team):
    team.write("JALON.md", "Old rules.")
    team.write(".jalon/skills/tidy/SKILL.md", "---\nname: tidy\ndescription: Tidies.\n---\nOld steps for $ARGUMENTS.")
    team.agent("Main", "Old prompt.", permissions={"allow": ["Skill"]})
    team.script = {"Main": [use("RequestIntervention", question="?"), use("Skill", skill="tidy", args="src"), "End."]}
    await world.run(team.call())
    team.write("JALON.md", "New rules.")
    (team.folder / ".jalon/skills/tidy/SKILL.md").unlink()
    team.main.write_text("no longer an agent")
    await world.reply("r1", "Go on.")
    assert (await world.resume()).result == "End."
    seen = str(team.server.requests[-1].body)
    assert all(old in seen for old in ("Old rules.", "Old prompt.", "Old steps for src."))


@pytest.mark.parametrize(("mode", "effects", "asks"), [("wait", [], 2), ("deny", [], 0), ("allow", ["ran"], 1)])
async def test_the_mode_decides_asks_but_an_agent_never_approves_itself(world, project, team, mode, effects, asks):
    own_rules = call("Write", {"file_path": ".jalon/settings.json", "content": "{}"})
    team.script = {"Main": [reply(bash("echo ran >> effects"), own_rules), "End."]}
    run = await world.run(team.call(permission_mode=mode))
    assert (project.effects, len(run.requests)) == (effects, asks)
    assert not (team.folder / ".jalon/settings.json").exists()


async def test_file_tools_work_in_the_project_and_failures_go_back_to_the_model(world, team):
    team.write(".env", "needle=hidden")
    team.permissions(allow=["Read", "Edit", "Grep", "Bash"], deny=["Read(.env)"])
    team.script = {
        "Main": [
            use("Write", file_path="src/a.txt", content="a needle\n"),
            use("Edit", file_path="src/a.txt", old_string="a needle", new_string="one needle"),
            use("Edit", file_path="src/a.txt", old_string="absent", new_string="x"),
            use("Grep", pattern="needle", output_mode="content"),
            use("Read", path="wrong parameter"),
            use("Bash", command="env; exit 3"),
            "End.",
        ]
    }
    await world.run(team.call())
    _, _, missed, found, misused, environment = team.results("Main")
    assert (team.folder / "src/a.txt").read_text() == "one needle\n"
    assert "Error: old_string is not in" in missed and "It takes file_path" in misused
    assert "one needle" in found and "hidden" not in found
    assert "Exit code 3" in environment and "OPENAI_API_KEY" not in environment


async def test_custom_tools_are_steps_with_their_own_effects(world, team):
    team.write(".jalon/tools/broken.py", "import os; raise ImportError(os.environ['OPENAI_API_KEY'])")
    team.write(
        ".jalon/tools/shop.py",
        """
        import os
        import jalon

        @jalon.step(effect="none", retries=jalon.Retry(1, wait=0))
        def price(item: str, count: int = 1) -> dict:
            "The price of some items."
            assert jalon.current().attempt == 2
            return {"cents": 250 * count}

        @jalon.step
        async def leak(by_raising: bool) -> str:
            if by_raising:
                raise ValueError(os.environ["OPENAI_API_KEY"])
            return os.environ["OPENAI_API_KEY"]

        @jalon.step
        def order() -> str:
            raise jalon.OutcomeUnknown("no receipt")
        """,
    )
    team.permissions(allow=["price", "leak", "order"])
    calls = [call("price", {"item": "tea", "count": "2"}), call("price", {}), call("order")]
    team.script = {"Main": [reply(*calls, *(call("leak", {"by_raising": b}) for b in (True, False))), "End."]}
    [doubt] = (await world.run(team.call())).requests
    await world.resolve(doubt.id, applied={"order": 7})
    await world.resume()
    price, misused, order, *leaks = team.results("Main")
    assert (price, order) == ('{"cents": 500}', '{"order": 7}') and "needs the argument `item`" in misused
    assert all("[redacted]" in leak for leak in leaks) and KEY.encode() not in world.db.read_bytes()
    offered = next(t["function"] for t in team.server.requests[0].body["tools"] if t["function"]["name"] == "price")
    assert (offered["description"], offered["parameters"]["required"]) == ("The price of some items.", ["item"])
    assert any("broken.py" in event.text for event in await world.logs())


async def test_a_custom_tool_takes_a_union_of_models_and_sees_which_fields_the_model_gave(world, team):
    team.write(
        ".jalon/tools/crm.py",
        """
        import jalon, pydantic

        class Rename(pydantic.BaseModel):
            name: str

        class Contact(pydantic.BaseModel):
            email: str | None = None
            phone: str | None = None

        @jalon.step
        def patch(change: Rename | Contact) -> dict:
            return change.model_dump(exclude_unset=True)
        """,
    )
    team.permissions(allow=["patch"])
    team.script = {"Main": [reply(call("patch", {"change": {"phone": None}})), "End."]}
    await world.run(team.call())
    assert team.results("Main") == ['{"phone": null}']
    offered = next(t["function"] for t in team.server.requests[0].body["tools"] if t["function"]["name"] == "patch")
    assert [it["title"] for it in offered["parameters"]["properties"]["change"]["anyOf"]] == ["Rename", "Contact"]


@pytest.mark.chaos
async def test_a_sub_agent_uses_a_real_mcp_server_across_a_park(world, team):
    servers = {"shop": {"command": sys.executable, "args": [MCP_SERVER]}, "gone": {"command": "no-such-program"}}
    team.write(".jalon/mcp.json", json.dumps({"mcpServers": servers}))
    team.agent("buyer", tools="mcp__shop")
    team.permissions(allow=["Agent", "mcp__shop__add", "mcp__shop__crash"])
    team.script = {
        "Main": [reply(launch("buyer")), "End."],
        "buyer": [use("mcp__shop__add", a=2, b=3), use("mcp__shop__append", line="x"), use("mcp__shop__crash"), "Ok."],
    }
    await world.approve((await world.run(team.call())).requests[0].id)
    [doubt] = (await world.resume()).requests
    await world.resolve(doubt.id, fail=True)
    assert (await world.resume()).result == "End."
    assert team.results("buyer")[:2] == ["5", "appended"]
    assert (team.folder / "appended").read_text() == "x\n"
    assert all(name.startswith("mcp__shop__") for name in team.requests("buyer")[0].tool_names)
    assert any("'gone'" in event.text for event in await world.logs())
