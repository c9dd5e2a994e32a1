import asyncio
import dataclasses
import json
import sqlite3
from contextlib import closing

import pytest
from support.model_server import CUT_OFF_ARGUMENTS, HTML_PAGE, NO_CHOICES, Held, call, error, reply
from support.team import KEY, launch, use
from support.world import until

import jalon


async def test_a_sub_agent_sees_only_its_task_and_returns_only_its_summary(world, team):
    team.write("JALON.md", "House rules.")
    team.write("notes.txt", "private reading")
    team.agent("Main", "Start reader, then perhaps spare.", model="sonnet")
    team.agent("reader", tools="Read", model="haiku", omitMd=True)
    team.agent("spare")
    team.agent("unnamed")
    team.permissions(allow=["Agent", "Read"])
    team.script = {
        "Main": [reply(launch("reader", "Read the notes.")), "All done."],
        "reader": [use("Read", file_path="notes.txt"), "A summary."],
    }
    run = await world.run(team.call("A secret plan."))
    assert run.result == "All done."
    parent, child = team.requests("Main")[-1], team.requests("reader")[-1]
    assert (parent.body["model"], child.body["model"]) == ("big-sonnet", "small-haiku")
    assert child.tool_names == ["Read"] and {"Agent", "RequestIntervention", "Bash"} <= set(parent.tool_names)
    assert child.messages[1] == {"role": "user", "content": "Read the notes."}
    assert "secret plan" not in str(child.body) and "House rules" not in str(child.body)
    assert "House rules" in str(parent.body) and "private reading" not in str(parent.body)
    assert team.results("Main") == ["A summary."]
    assert [(a.name, a.state, a.tokens) for a in run.agents] == [("reader", "done", 30), ("spare", "pending", 0)]
    assert (run.tokens, run.to_json()["model"], run.agents[0].to_json()["model"]) == (60, "big-sonnet", "small-haiku")
    assert {event.agent for event in await world.logs("reader")} == {"reader"}


async def test_sub_agents_run_side_by_side_and_a_failed_one_is_reported_to_its_parent(world, team):
    for name in ("good", "bad", "slow"):
        team.agent(name, timeout="1h" if name == "slow" else "1d")
    team.permissions(allow=["Agent"])
    held = {"good": Held("Fine."), "bad": Held(error(400, "no thanks")), "slow": Held("Never.")}
    team.script = {name: [answer] for name, answer in held.items()}
    team.script["Main"] = [reply(*map(launch, ["good", "bad", "slow", "absent"])), "Partly."]
    running = asyncio.create_task(world.run(team.call()))
    await until(lambda: all(answer.reached.is_set() for answer in held.values()))
    held["good"].release()
    held["bad"].release()
    world.clock.advance("2h")
    run = await running
    good, bad, slow, absent = team.results("Main")
    assert good == "Fine." and "no thanks" in bad and "time-out" in slow and "Available: bad, good, slow" in absent
    assert (run.state, {agent.name: agent.reason for agent in run.agents}) == (
        "done",
        {"good": None, "bad": "failed", "slow": "timeout"},
    )


async def test_an_agent_out_of_steps_gets_one_last_call_with_no_tools(world, team):
    team.agent("Main", effort="low")
    team.permissions(allow=["Glob"])
    team.script = {"Main": [use("Glob", pattern="*")] * 10 + ["What I have."]}
    assert (await world.run(team.call())).result == "What I have."
    assert [bool(request.tool_names) for request in team.requests("Main")] == [True] * 10 + [False]


async def test_only_a_sub_agent_that_names_them_may_delegate_or_ask_a_person(world, team):
    team.agent("lead", tools="Agent, RequestIntervention")
    team.agent("leaf")
    team.permissions(allow=["Agent"])
    team.script = {
        "Main": [reply(launch("lead")), "End."],
        "lead": [reply(launch("leaf"), call("RequestIntervention", {"question": "Ship?", "who": "ops"})), "Led."],
        "leaf": [reply(launch("lead"), call("RequestIntervention", {"question": "Me?"})), "Leaf."],
    }
    [question] = (await world.run(team.call())).requests
    assert (question.kind, question.subject) == ("question", "For ops: Ship?")
    await world.reply(question.id, "Yes.")
    assert (await world.resume()).result == "End."
    assert team.results("lead") == ["Leaf.", "Yes."]
    assert all("You have no tool" in result for result in team.results("leaf"))


async def test_a_models_faults_are_retried_and_never_recorded_as_an_answer(world, team):
    slow_down = error(429, "Slow down", {"Retry-After": "3600"})
    team.script = {"Main": [[slow_down, HTML_PAGE, NO_CHOICES, CUT_OFF_ARGUMENTS, "At last."]]}
    assert (await world.run(team.call())).state == "waiting"
    world.clock.advance("50m")
    assert ((await world.resume()).state, len(team.server.requests)) == ("waiting", 1)
    running = asyncio.create_task(world.resume(wait=True))
    await until(lambda: world.clock.advance("1m") or running.done())
    assert (await running).result == "At last."
    assert all(request.turn == 0 for request in team.server.requests)
    assert (await running).tokens == 30


async def test_a_failed_run_resumes_without_paying_again_and_a_missing_address_fails_no_sub_agent(
    world, team, monkeypatch
):
    team.agent("worker")
    team.permissions(allow=["Agent"])
    team.script = {"Main": [reply(launch("worker")), [error(401, f"bad key {KEY}"), "End."]]}
    team.script["worker"] = [use("Bash", command="echo ran"), "Worked."]
    await world.run(team.call())
    await world.approve("r1")
    with monkeypatch.context() as unset:
        unset.delenv("OPENAI_BASE_URL")
        assert "OPENAI_BASE_URL" in (await world.resume()).error
    assert (await world.resume()).reason == "failed"
    assert (await world.resume()).result == "End."
    assert (len(team.requests("worker")), team.results("Main")) == (2, ["Worked."])
    assert KEY.encode() not in world.db.read_bytes()


@dataclasses.dataclass
class Verdict:
    go: bool
    risks: list[str]


@pytest.mark.parametrize("misfits", [2, 3])
async def test_a_typed_answer_that_does_not_fit_goes_back_a_bounded_number_of_times(world, team, misfits):
    team.script = {"Main": [*["Looks fine.", '{"go": []}', "{}"][:misfits], '```json\n{"go": true, "risks": []}\n```']}
    judge = jalon.agent(team.main, output=Verdict)

    @jalon.workflow
    async def main() -> Verdict:
        verdict = await judge("Go?")
        assert isinstance(verdict, Verdict)
        return verdict

    run = await world.run(main())
    assert len(team.server.requests) == 3
    assert "risks" in team.server.requests[0].messages[0]["content"]
    if misfits == 3:
        assert "still doesn't fit" in run.error
        team.script["Main"][2] = team.script["Main"][3]
        run = await world.resume()
    assert run.result == Verdict(True, [])


def test_a_typed_agent_started_from_python_resumes_from_the_command_line(project, team):
    team.script = {"Main": [use("RequestIntervention", question="?"), '{"go": 3}', '{"go": true}']}
    project.write("""
        @dataclasses.dataclass
        class Verdict:
            go: bool
        jalon.run(jalon.agent(".jalon/agents/Main.md", output=Verdict)("Go?"), id="run")
    """)
    project.python("flow.py")
    project.jalon("reply", "run", "r1", "yes")
    assert project.resume(cwd="/")["result"] == {"go": True}


@pytest.mark.parametrize(
    ("limit", "calls"),
    [
        ({"max_provider_calls": 2}, 2),
        ({"max_tool_calls": 1}, 2),
        ({"max_tokens": 40}, 3),
        ({"max_agent_invocations": 0}, 4),
    ],
)
async def test_the_runs_limits_bound_an_agent(world, team, limit, calls):
    team.agent("worker")
    team.permissions(allow=["Glob", "Agent"])
    team.script = {"Main": [use("Glob", pattern="*")] * 3 + [reply(launch("worker"))]}
    run = await world.run(team.call(), limits=jalon.Limits(**limit))
    assert (run.reason, len(team.server.requests)) == ("budget", calls)


async def test_an_agents_timeout_ends_its_run_unless_the_runs_own_replaces_it(world, team):
    team.agent("Main", timeout="1h")
    team.script = {"Main": [use("RequestIntervention", question="?"), "End."]}
    await world.run(team.call())
    await world.reply("r1", "late")
    world.clock.advance("2h")
    assert (await world.resume()).reason == "timeout"
    assert (await world.resume(timeout="1h")).result == "End."


@pytest.mark.chaos
async def test_a_hundred_turns_of_a_kilobyte_take_under_500_kb_and_growth_is_linear(team, tmp_path):
    team.agent("Main", maxTurns=500)
    team.global_settings(ceiling={"steps": 500, "toolCalls": 500})
    team.permissions(allow=["Read"])
    team.write("page.txt", "A line.")
    sizes = []
    for turns in (100, 200):
        turn = reply(call("Read", {"file_path": "page.txt"}), text="x" * 1024)
        team.script = {"Main": [turn] * turns + ["End."]}
        async with jalon.Engine(db := tmp_path / f"{turns}.db") as engine:
            assert (await engine.run(team.call())).result == "End."
        with closing(sqlite3.connect(db)) as connection:
            connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        sizes.append(db.stat().st_size)
    assert sizes[0] < 500_000 and sizes[1] < 2.05 * sizes[0]


async def test_an_export_holds_each_conversation_as_the_model_saw_it(world, team, tmp_path):
    team.agent("worker")
    team.permissions(allow=["Agent", "Glob"], deny=["Bash"])
    mixed = reply(call("Glob", {"pattern": "*.py"}), call("Bash", {"command": "ls"}), launch("worker", "First."))
    team.script = {"Main": [mixed, reply(launch("worker", "Second.")), "End."]}
    team.script["worker"] = [use("Glob", pattern="*.py"), "Worked."]
    await world.run(team.call())
    await world.export(out := tmp_path / "bundle")
    traces = {file.name: json.loads(file.read_text()) for file in (out / "traces").iterdir()}
    assert traces.keys() == {"Main.json", "worker.json", "worker-2.json"}
    for name, agent in (("Main.json", "Main"), ("worker-2.json", "worker")):
        *kept, _ = [(m["role"], m.get("text"), m.get("tool_call_id")) for m in traces[name]["messages"]]
        sent = team.requests(agent)[-1].messages
        assert kept == [(m["role"], m.get("content") or None, m.get("tool_call_id")) for m in sent]
    assert traces["Main.json"]["usage"] == {"input_tokens": 30, "output_tokens": 15}
    assert (await jalon.Engine.verify_bundle(out)).verdict == "intact"


async def test_a_stale_key_fails_the_run_and_its_sub_agent_goes_on_where_it_stood(world, team):
    team.agent("worker")
    team.permissions(allow=["Agent", "Glob"])
    team.script = {"Main": [reply(launch("worker"), call("Glob", {"pattern": "*"})), "End."]}
    team.script["worker"] = [use("Bash", command="true"), [error(401, "bad key"), "Worked."]]
    await world.run(team.call())
    await world.approve("r1")
    team.server.models = error(401, "bad key")
    assert (await world.resume()).reason == "failed"
    assert ((await world.resume()).result, team.results("Main")[0]) == ("End.", "Worked.")
    assert len(team.requests("worker")) == 3


async def test_a_docstring_added_to_an_output_type_does_not_disturb_a_paused_run(world, team):
    team.script = {"Main": [use("RequestIntervention", question="?"), '{"go": true}']}

    def version(doc):
        output = dataclasses.make_dataclass("Verdict", [("go", bool)], namespace={"__doc__": doc})

        @jalon.workflow
        async def main() -> bool:
            return (await jalon.agent(team.main, output=output)("Go?")).go

        return main()

    await world.run(version("One."))
    await world.reply("r1", "yes")
    assert (await world.run(version("Another."))).result is True
