"""The three example programs, from the command line and under the crash sweep."""

import json
import re
import stat
import sys

import pytest
from support.programs import EXAMPLES, TOKEN, copy_examples, writes

import jalon
from jalon.cli.programs import compile_program
from jalon.specs.hosting.options import Options
from jalon.specs.language.loading import load_program
from jalon.statemachine.strategies.launch import LoadedProgram
from jalon.testing import Script, crash_sweep

COMPLAINT = {"complaint": {"customer": "c-17", "days_late": 9}}
OFFER = {"customer": "c-17", "cents": 2500}
HOST = {"manifest": "manifest.json", "secrets": "secrets.json", "resource_bindings": "resources.json"}
RULES = {"agent_decision_provider": "rules.py"}
PACKAGES = {"packages": ["mysql", "curl", "sqlite"]}


def edit(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


def postings(folder):
    file = folder / "accounts.jsonl"
    return [json.loads(line) for line in file.read_text().splitlines()] if file.exists() else []


def flags(options):
    return [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]


def prepare(folder, monkeypatch):
    copy_examples(folder)
    edit(folder / "manifest.json", '"python3"', json.dumps(sys.executable))
    monkeypatch.setenv("SHOP_TOKEN", TOKEN)
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture
def here(tmp_path, monkeypatch):
    return prepare(tmp_path, monkeypatch)


def credit(**options):
    return jalon.program("credit.tb", None, COMPLAINT, **HOST, **RULES, **options)


def test_a_credit_pauses_then_is_posted_once_and_its_secret_shows_nowhere(project, monkeypatch):
    folder = prepare(project.folder, monkeypatch)
    start = ["run", "credit.tb", *flags(HOST | RULES)]
    paused = project.jalon(*start, "--inputs-json", json.dumps(COMPLAINT), "--parallel-checkpoint-out=at.json", code=3)
    pointer = json.loads((folder / "at.json").read_text())
    assert pointer["requests"][0]["subject"] == OFFER
    assert stat.S_IMODE((folder / "at.json").stat().st_mode) == 0o600
    assert postings(folder) == []

    edit(folder / "credit.tb", "give posting", "this no longer compiles")
    decision = json.dumps({pointer["requests"][0]["approval_ref"]: "approved"})
    resume = [*start, "--parallel-resume-checkpoint=at.json", "--human-decisions-json", decision, "--output=result"]
    assert "not of headline.tb" in project.jalon("run", "headline.tb", *resume[2:], code=2).stderr
    assert "so it is kept" in project.jalon(*resume, "--parallel-checkpoint-out=manifest.json", code=2).stderr
    assert postings(folder) == []
    first, second = project.jalon(*resume), project.jalon(*resume)
    assert [json.loads(first.stdout)] == [json.loads(second.stdout)] == postings(folder)
    logs = project.jalon("logs", "last", "--json").stdout
    assert '"by": "host"' in logs
    assert TOKEN not in paused.stderr + first.stderr + logs
    assert all(TOKEN.encode() not in file.read_bytes() for file in folder.glob("journal.db*") if file.is_file())


def test_a_missing_scope_is_a_fault_of_compile_check_and_run(project, monkeypatch):
    edit(prepare(project.folder, monkeypatch) / "credit.tb", "    memory Accounts write\n", "")
    assert "OwnerMemoryScopeMissing" in project.jalon("compile", "credit.tb", "--out", "c.json", code=1).stderr
    assert project.json("check", "credit.tb", code=2)["faults"][0]["code"] == "OwnerMemoryScopeMissing"
    assert "credit.tb:" in project.jalon("run", "credit.tb", code=2).stderr
    assert not (project.folder / "c.json").exists()
    assert not project.db.exists()


def test_a_compiled_program_runs_without_its_source(project, monkeypatch):
    folder = prepare(project.folder, monkeypatch)
    project.jalon("compile", "headline.tb")
    (folder / "headline.tb").unlink()
    run = ["run", "headline.air.json", "--entry=strategy:press.headline/Publish", *flags(RULES), "--output=result"]
    assert project.jalon(*run, "--input", '{"text": "a b c d e"}').stdout == '"a b c d"\n'


def test_compiling_replaces_no_file_but_a_compiled_program(here):
    manifest = (here / "manifest.json").read_text()
    with pytest.raises(jalon.InvalidInput, match="so it is kept"):
        compile_program("credit.tb", "manifest.json")
    assert (here / "manifest.json").read_text() == manifest
    for source in ("credit.tb", "headline.tb"):
        compile_program(source, "out.json")
    assert load_program("out.json").module == "press.headline"
    with pytest.raises(jalon.InvalidInput, match="not a source"):
        compile_program("out.json")


async def test_a_rejection_posts_nothing(here, world):
    run = await world.run(credit(human_decisions={"/:2": "rejected"}))
    assert (run.reason, postings(here)) == ("rejected", [])


async def test_an_approval_does_not_stand_in_for_a_grant_that_was_withdrawn(here, world):
    await world.run(credit())
    await world.approve("r1")
    edit(here / "manifest.json", '"filesystem_write", ', "")
    assert "ToolCapabilityNotGranted" in (await world.resume()).error
    assert postings(here) == []
    edit(here / "manifest.json", '"memory_write"', '"filesystem_write", "memory_write"')
    assert [(await world.resume()).result] == postings(here)


@pytest.mark.parametrize("retry_mode", ["none", "reconcile"])
async def test_a_handler_killed_after_its_write_is_never_run_again(here, world, retry_mode):
    edit(here / "manifest.json", '"reconcile"', json.dumps(retry_mode))
    edit(here / "accounts.py", "os.fsync(file.fileno())", "os.kill(os.getpid(), 9)")
    run = await world.run(credit(human_decisions={"/:2": "approved"}))
    if retry_mode == "none":
        assert [request.kind for request in run.requests] == ["doubt"]
        with pytest.raises(jalon.Refused, match="doesn't fit"):
            await world.resolve("r2", applied={"number": 3})
        await world.resolve("r2", applied=postings(here)[0])
        run = await world.resume()
    assert [run.result] == postings(here)


@pytest.mark.parametrize(
    ("text", "limits", "edits", "ending"),
    [
        ("a b c d e f", {}, 2, "a b c d"),
        ("a b c d e f g h", {}, 3, "explicit_stop"),
        ("a b c d e f", {"max_agent_invocations": 1}, 1, "AgentInvocationBudgetExceeded"),
        ("a b c d e f g h", {"max_agent_invocations": 50, "max_provider_calls": 2}, 3, "ProviderBudgetExceeded"),
    ],
)
async def test_a_revision_ends_when_accepted_or_out_of_tries(here, world, text, limits, edits, ending):
    run = await world.run(jalon.program("headline.tb", None, {"text": text}, **RULES), limits=jalon.Limits(**limits))
    assert [agent.name for agent in run.agents].count("Editor") == edits
    assert ending in (run.error or run.result)
    if ending == "explicit_stop":
        assert run.reason == "failed"
        assert (await world.resume()).head == run.head


async def test_each_branch_has_its_own_approval_and_answer_across_restarts(here, world):
    edit(here / "rules.py", '    inputs = request["inputs"]\n', '    inputs = request["inputs"]\n    count(inputs)\n')
    with (here / "rules.py").open("a") as file:
        file.write("def count(inputs):\n    print(inputs['package'], file=open('effects', 'a'), flush=True)\n")
    run = await world.run(jalon.program("upgrade.tb", None, PACKAGES, **RULES))
    asking = {request.subject["package"]: request.id for request in run.requests}
    await world.approve(asking["sqlite"])
    run = await world.resume()
    assert [request.subject for request in run.requests][1:] == ["When should sqlite be upgraded?"]
    await world.reply("r3", "Monday")
    assert (await world.resume()).state == "waiting"
    await world.approve(asking["mysql"], deny=True)
    assert (await world.resume()).result == ["mysql: never", "curl: now", "sqlite: Monday"]
    assert sorted(world.effects) == sorted(PACKAGES["packages"])
    async with world.engine() as engine:
        shown = [event.text for event in await engine.logs("run") if event.text.startswith("reviewed")]
        assert shown == [f"reviewed {package}" for package in PACKAGES["packages"]]
        assert (await engine.replay("run")).divergence is None


@pytest.mark.chaos
async def test_the_examples_survive_a_crash_anywhere(here):
    def posted_once(run, _):
        assert postings(here) == [run.result]

    await crash_sweep(
        credit(),
        script=Script(approve=True),
        setup=lambda: (here / "accounts.jsonl").unlink(missing_ok=True),
        check=posted_once,
        compare=lambda posting: posting["offer"],
        crash_recovery=False,
    )
    await crash_sweep(jalon.program("headline.tb", None, {"text": "a b c d e f"}, **RULES), crash_recovery=False)
    script = Script(approve=True, reply=lambda request: "soon")
    await crash_sweep(jalon.program("upgrade.tb", None, PACKAGES, **RULES), script=script, crash_recovery=False)


@pytest.mark.chaos
def test_the_code_of_the_programs_page_runs(project, monkeypatch):
    folder = prepare(project.folder, monkeypatch)
    page = (EXAMPLES.parents[1] / "docs/programs.md").read_text()
    commands, flow = (re.search(rf"```{kind}\n(.*?)```", page, re.DOTALL)[1] for kind in ("sh", "python"))
    monkeypatch.delenv("SHOP_TOKEN")
    project.jalon("-c", f'PATH="{sys.prefix}/bin:$PATH"\n{commands}', program=("sh",))
    assert postings(folder)[0]["offer"] == OFFER
    (folder / "flow.py").write_text(flow)
    titles = json.dumps({"titles": ["a b", "a b c d e"]})
    assert project.json("run", "flow.py", "--input", titles)["result"] == ["a", "a b c d"]


async def test_the_programs_of_the_reference_run(shop, world):
    page = (EXAMPLES.parents[1] / "docs/language.md").read_text()
    returns, stock, tickets = re.findall(r"```tb\n(.*?)```", page, re.DOTALL)
    shop.handlers("def repay(claim):\n    return 'repaid'")
    shop.bind("Repay", writes(), grants=["external_api"])
    shop.provider("def decide(request):\n    return answer(request['inputs']['ticket']['title'].upper())")
    async with world.engine() as engine:

        async def shown(run):
            return [event.text for event in await engine.logs(run.id)]

        shop.write("t.tb", returns.replace("shop.returns", "t"))
        assert (await engine.run(shop.call({"claim": {"order": "A1", "cents": 5000}}))).result == "repaid"
        run = await engine.run(shop.call({"claim": {"order": "A2", "cents": 5001}}))
        await engine.approve(run.id, "r1", deny=True)
        assert (await engine.resume(run.id)).result == "Order A2 is not repaid."

        shop.write("t.tb", stock)
        loaded = LoadedProgram("t.tb", Options())
        hourly, on_sale = loaded.program.triggers.values()
        assert "Counting all in north" in await shown(await engine.run(loaded.call_on(hourly)))
        sale = loaded.call_on(on_sale, {"warehouse": "south", "item": {"sku": "7"}})
        assert "Counting 7 in south" in await shown(await engine.run(sale))

        shop.write("t.tb", tickets)
        run = await engine.run(shop.call({"tickets": [{"title": "a"}, {"title": "b", "urgency": "high"}]}))
        assert run.result == ["B"] and "b (needs an owner)" in await shown(run)
