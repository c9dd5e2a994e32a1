"""What today's chat-completions servers ask of a client, as their docs describe it."""

import json

import pytest
from support.commands import in_process
from support.model_server import Response, call, error, reply
from support.team import launch, use

import jalon
from jalon.specs.text import InvalidFile
from jalon.testing import Engine

DOWN = error(503, "Back soon")
SIGNED = {"extra_content": {"google": {"thought_signature": "c2lnbg=="}}}
ASK = call("RequestIntervention", {"question": "?"})


@pytest.fixture
def here(project, monkeypatch):
    return in_process(project, monkeypatch)


def test_options_of_the_settings_the_header_and_the_command_go_into_the_requests(here, team):
    team.settings(modelOptions={"seed": 1, "top_p": 0.1, "user": "u"}, permissions={"allow": ["Agent"]})
    team.agent("Main", modelOptions={"top_p": 0.2, "reasoning_effort": "low"})
    team.agent("own", model="haiku")
    team.script = {"Main": [reply(launch("own")), "End."], "own": ["Done."]}
    here("run Main -q --model-option reasoning_effort=high --model-option user=null")
    sent = [{k: it for k, it in each.body.items() if k not in ("messages", "tools")} for each in team.server.requests]
    assert sent[0] == {"model": "big-sonnet", "seed": 1, "top_p": 0.2, "reasoning_effort": "high"}
    assert sent[1] == {"model": "small-haiku", "seed": 1, "top_p": 0.1, "user": "u"}


async def test_reasoning_and_signatures_go_back_after_a_restart_and_only_to_their_own_model(world, team):
    thought = {"reasoning_content": "Hm.", "reasoning_details": [{"type": "reasoning.encrypted", "data": "x"}]}
    team.script = {"Main": [reply(ASK | SIGNED, **thought), reply(ASK), "End."]}
    await world.run(team.call())
    await world.reply("r1", "Yes.")
    await world.resume()
    said = team.server.requests[-1].messages[2]
    assert said.items() >= thought.items() and said["tool_calls"][0].items() >= SIGNED.items()
    await world.reply("r2", "Yes.")
    await world.change_model("deepseek-v4-pro")
    run = await world.resume()
    last = team.server.requests[-1]
    assert (last.body["model"], run.to_json()["model"]) == ("deepseek-v4-pro",) * 2
    assert last.messages[2]["reasoning_content"] == "" and "c2lnbg" not in str(last.body)
    assert (await world.replay()).divergence is None


async def test_reasoning_that_the_server_no_longer_takes_is_left_out(world, team):
    stale = error(400, "Invalid `signature` in `thinking` block: the block is bound to a different conversation")
    team.in_order(Main=[reply(call("Glob", {"pattern": "*"}), thinking_blocks=[{"signature": "s"}]), stale, "End."])
    assert (await world.run(team.call(permission_mode="allow"))).result == "End."
    assert ["thinking_blocks" in each.messages[2] for each in team.server.requests[1:]] == [True, False]


async def test_a_conversation_is_compacted_before_it_goes_to_a_model_with_a_smaller_window(world, team):
    team.settings(contextWindow={"haiku": 4000})
    team.in_order(Main=[reply(ASK, text="word " * 4000), "End."], hand_over=["So far."])
    await world.run(team.call())
    await world.reply("r1", "Yes.")
    await world.change_model("haiku")
    assert (await world.resume()).result == "End." and "So far." in team.last_told("Main")


def test_a_batch_says_why_its_rows_wait_and_takes_a_new_model_for_those_that_have_begun(here, team):
    down = error(503, "Back soon", {"Retry-After": "3600"})
    team.answer_with(lambda request: down if request.body["model"] == "big-sonnet" else "End.")
    team.write("rows.csv", "n\n1\n2\n")
    command = "batch .jalon/agents/Main.md rows.csv --task {n} --no-wait --max-cost 1"
    assert here(command, code=3).stderr.count("Back soon") == 1
    assert "max_cost can't bound small-haiku" in here(f"{command} --model haiku").stderr


async def test_a_model_that_takes_tools_only_without_reasoning_is_called_so_with_a_warning(world, team):
    refusal = "Function tools with reasoning_effort are not supported for gpt-5.6. Or set reasoning_effort to 'none'."
    team.in_order(Main=[error(400, refusal), use("Glob", pattern="*"), "End."])
    run = await world.run(team.call(model="gpt-5.6", permission_mode="allow"))
    assert [each.body.get("reasoning_effort") for each in team.server.requests] == [None, "none", "none"]
    assert "openai-responses:gpt-5.6" in run.to_json()["warning"]


async def test_every_array_parameter_has_items(world, team):
    source = "import jalon\n@jalon.step\ndef tool(items: list, pair: tuple[int, str], maybe: list[list] | None): ..."
    team.write(".jalon/tools/mine.py", source)
    team.script = {"Main": ["End."]}
    await world.run(team.call())
    items, pair, maybe = team.server.requests[0].body["tools"][-2]["function"]["parameters"]["properties"].values()
    assert (items["items"], maybe["anyOf"][0]["items"]["items"]) == ({}, {})
    assert pair["items"] == {"anyOf": [{"type": "integer"}, {"type": "string"}]}


@pytest.mark.parametrize(
    ("loaded", "warning"), [({"context_length": 4096}, "only 4,096 tokens"), ({}, "doesn't say how many")]
)
async def test_ollamas_window_is_learnt_or_warned_of(world, team, loaded, warning):
    team.server.models = ["qwen3:8b"]
    team.server.pages = {"/api/version": {"version": "0.12"}, "/api/ps": {"models": [{"name": "qwen3:8b"} | loaded]}}
    team.in_order(Main=[reply(call("Glob", {"pattern": "*"}), tokens=(3900, 0)), "End."], hand_over=["So far."])
    run = await world.run(team.call(model="qwen3", permission_mode="allow"))
    assert warning in run.to_json()["warning"] and len(team.requests("hand-over")) == bool(loaded)


@pytest.mark.parametrize(
    ("name", "value"),
    [("HTTPS_PROXY", "ftp://me:hunter2@nowhere"), ("HTTP_PROXY", "127.0.0.1:99999"), ("SSL_CERT_FILE", "/no/file")],
)
def test_a_bad_proxy_or_certificate_setting_is_named_before_anything_is_recorded(here, team, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(InvalidFile, match=name) as raised:
        here("run Main")
    assert "hunter2" not in str(raised.value) and here("workflows --all --json").stdout == "[]\n"


@pytest.mark.parametrize("at_start", [False, True])
async def test_an_outage_parks_the_run_says_why_and_is_outlasted(team, at_start):
    team.in_order(Main=[DOWN] * 20 * (not at_start) + ["End."])
    listed, team.server.models = team.server.models, DOWN if at_start else team.server.models
    async with Engine() as engine:
        await engine.run(team.call(), id="run")
        await engine.advance("10m")
        run = await engine.inspect("run")
        assert run.state == "waiting" and "Back soon" in run.waiting_for[0]["why"]
        team.server.models = listed
        await engine.advance("1h")
        assert (await engine.inspect("run")).result == "End."


@pytest.mark.parametrize(("wait", "hours"), [("1h", 1), pytest.param(None, 6, marks=pytest.mark.chaos)])
async def test_it_fails_once_the_outage_has_lasted_too_long(team, wait, hours):
    team.settings(modelOutageWait=wait)
    team.script = {"Main": [DOWN]}
    async with Engine() as engine:
        await engine.run(team.call(), id="run")
        await engine.advance(f"{hours * 60 - 1}m")
        assert (await engine.inspect("run")).state == "waiting"
        await engine.advance("5m")
        assert "Back soon" in (await engine.inspect("run")).error


async def test_a_reply_that_cannot_be_used_is_not_paid_for_all_night(team):
    team.script = {"Main": [reply(text=" ")]}
    async with Engine() as engine:
        await engine.run(team.call(), id="run")
        await engine.advance("1h")
        assert ((await engine.inspect("run")).state, len(team.server.requests)) == ("error", 7)


def test_resume_and_fork_change_the_model_on_the_record_with_no_wait_for_the_old_one(here, team):
    team.in_order(Main=[error(503, "Back soon", {"Retry-After": "3600"}), "Resumed.", "Forked."])
    assert "tries model again at" in here("run Main --id run --no-wait", code=3).stderr
    assert here("resume run --model haiku --model-option seed=7 --no-wait").stdout == "Resumed.\n"
    assert "model changed to haiku by" in here("logs run").stdout
    here("export run --out bundle")
    assert "Model changed to `haiku` by" in (team.folder / "bundle/report.md").read_text()
    assert here("fork run --at 3 --yes --model other-1").stdout == "Forked.\n"
    sent = [(each.body["model"], each.body.get("seed")) for each in team.server.requests]
    assert sent == [("big-sonnet", None), ("small-haiku", 7), ("other-1", None)]


async def test_a_cost_that_the_server_reports_is_recorded_and_bounded(world, team):
    paid = reply(call("Glob", {"pattern": "*"}), usage={"cost": 0.4, "prompt_tokens_details": {"cached_tokens": 8}})
    team.script = {"Main": [paid] * 9}
    run = await world.run(team.call(permission_mode="allow"), limits=jalon.Limits(max_cost=1))
    assert (run.reason, run.cost, len(team.server.requests)) == ("budget", 1.2, 3)
    assert sum(b'"cache_read_tokens":8' in bytes(getattr(it.entry, "result", b"")) for it in await world.logs()) == 3


async def test_else_it_is_worked_out_with_cached_tokens_at_their_own_price(world, team):
    cached = {"prompt_tokens_details": {"cached_tokens": 1_000_000}}
    team.script = {"Main": [reply(text="End.", tokens=(2_000_000, 0), usage=cached)]}
    assert (await world.run(team.call(model="openai/gpt-4o-mini"))).cost == pytest.approx(0.15 + 0.075)


async def test_a_model_of_ones_own_has_no_hosted_price_and_reasoning_tokens_count(world, team):
    team.server.models = Response({"data": [{"id": "gpt-4o-mini", "owned_by": "llamacpp"}]})
    team.script = {"Main": [reply(text="End.", tokens=(10, 5), usage={"total_tokens": 115})]}
    run = await world.run(team.call())
    assert (run.unpriced, run.tokens) == (["gpt-4o-mini"], 115)


def test_an_unknown_price_is_said_and_never_shown_as_nothing(here, team):
    team.script = {"Main": [Response(reply(text="End.").body, headers={"x-litellm-response-cost": "0"})]}
    told = json.loads(here("run Main --id run --json -q --limit max_cost=1").stdout)
    assert "max_cost can't bound big-sonnet" in told["warning"] and told["unpriced"] == ["big-sonnet"]
    assert json.loads(here("workflow run --json").stdout)["cost"] is None
    assert "unknown: no price is known for big-sonnet" in here("workflow run").stdout
