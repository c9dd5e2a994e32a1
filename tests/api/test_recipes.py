"""Each recipe runs from the page's own blocks: its commands as they are typed, and its promises on a test's clock."""

import asyncio
import csv
import importlib.util
import re
import shlex
import sys
from datetime import timedelta
from pathlib import Path

import pytest
from support.liveness import wait_for

import jalon
from jalon.testing import Engine, crash_sweep

PAGE = (Path(__file__).resolve().parents[2] / "docs/recipes.md").read_text()
# The blocks of each section by their language, under the name of the section's file.
RECIPES = {
    blocks["python"].split()[1]: blocks
    for blocks in (dict(re.findall(r"```(\w+)\n(.*?)```", section, re.DOTALL)) for section in PAGE.split("\n## ")[1:])
}


def type_in(project, file, line):
    """Run a line of a recipe, and hold it to the exit code or the result that its comment gives."""
    (project.folder / file).write_text(RECIPES[file]["python"])
    program, *arguments = shlex.split(line, comments=True)
    exits, prints = re.search(r"# exits (\d)", line), re.search(r"# prints: (.*)", line)
    done = {"jalon": project.jalon, "python": project.python}[program](*arguments, code=int(exits[1]) if exits else 0)
    assert not prints or done.stdout == f"{prints[1]}\n"
    return done


def follow(project, file):
    return [type_in(project, file, line) for line in RECIPES[file]["sh"].splitlines()]


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def load(file):
        (tmp_path / file).write_text(RECIPES[file]["python"])
        spec = importlib.util.spec_from_file_location(Path(file).stem, tmp_path / file)
        monkeypatch.setitem(sys.modules, spec.name, module := importlib.util.module_from_spec(spec))
        spec.loader.exec_module(module)
        return module

    return load


def test_every_recipe_has_a_test():
    assert [file for file in RECIPES if f'"{file}"' not in Path(__file__).read_text()] == []


def test_the_charges_script_runs_twice_as_one_run(project):
    follow(project, "charge.py")
    follow(project, "charge.py")
    assert project.count("runs") == 1


@pytest.mark.parametrize(("lost", "calls"), [("request", 2), ("reply", 1)])
async def test_a_card_is_charged_once_when_the_connection_drops(load, lost, calls):
    recipe, made = load("charge.py"), []

    class Dropping(recipe.Provider):
        def charge(self, cents, reference):
            made.append(reference)
            if len(made) > 1 or lost == "reply":
                super().charge(cents, reference)
            if len(made) == 1:
                raise ConnectionError

    async with Engine(resources=(provider := Dropping())) as engine:
        assert (await engine.run(recipe.checkout(1200), wait=True)).result == "charged"
        assert (len(provider.charges), len(made)) == (1, calls)
        assert (await engine.run(recipe.checkout(99_000), wait=True)).result == "declined: over the card's limit"
        assert (len(provider.charges), len(made)) == (1, calls + 1)


async def test_a_charge_that_is_still_pending_is_left_to_a_person(load):
    recipe = load("charge.py")

    class Slow(recipe.Provider):
        def charge(self, cents, reference):
            super().charge(cents, reference)
            raise ConnectionError

        def status(self, reference):
            return "pending"

    async with Engine(resources=(provider := Slow())) as engine:
        run = await engine.run(recipe.checkout(1200))
    assert ([request.kind for request in run.requests], len(provider.charges)) == (["doubt"], 1)


async def test_a_card_is_charged_once_after_a_crash_anywhere(load):
    recipe = load("charge.py")

    def charged_once(run, provider):
        assert (run.result, len(provider.charges)) == ("charged", 1)

    await crash_sweep(recipe.checkout(1200), setup=recipe.Provider, check=charged_once, crash_recovery=False)


def test_a_failed_trip_is_undone_in_reverse_and_is_not_retried(project):
    [run] = follow(project, "trip.py")
    booked, released = ["booked flight", "booked hotel"], ["released car", "released hotel", "released flight"]
    assert run.stdout.splitlines() == booked + released and "no cars left" in run.stderr
    assert project.jalon("resume", "trip-9", code=1).stdout == ""


def test_a_trip_that_is_cancelled_during_a_booking_releases_that_part_too(project):
    source = RECIPES["trip.py"]["python"].replace('if part == "car":', 'if part == "hotel" and held():')
    project.write(f"{source}\ndef held():\n    probe.mark('held')\n    probe.block_until('go')\nmain = book_trip")
    process = project.start("--input", '{"trip": "T9"}')
    project.wait_for_effect("held")
    cancelling = project.spawn("cancel", "run")
    wait_for(lambda: project.count("entries WHERE body LIKE '%cancel_requested%'"))
    project.touch("go")
    project.finish(cancelling)
    said = re.findall(r"^(?:booked|released) \w+", project.finish(process, code=130).stderr, re.MULTILINE)
    assert said == ["booked flight", "booked hotel", "released hotel", "released flight"]


def test_the_expenses_commands_run(project):
    assert follow(project, "expense.py")[0].stdout == "To the manager: please review C4\n"


async def test_an_unanswered_approval_goes_to_the_director_after_two_days(load, capsys):
    review = load("expense.py").review
    async with Engine() as engine:
        for id in ("approved", "denied", "ignored"):
            await engine.run(review(id, 900), id=id)
        await engine.advance("47h")
        assert {request.role for request in await engine.requests()} == {"manager"}
        await engine.advance("1h")
        assert {(request.id, request.role) for request in await engine.requests()} == {("r2", "director")}
        with pytest.raises(jalon.Refused):
            await engine.approve("approved", "r1", by="ada", roles=["manager"])
        await engine.approve("approved", "r2", by="grace", roles=["director"])
        await engine.approve("denied", "r2", by="grace", deny=True)
        results = [await engine.result(id) for id in ("approved", "denied", "ignored")]
    assert results == ["approved by grace", "denied by grace", "nobody answered"]
    assert capsys.readouterr().out.count("To the director") == 3


def test_a_deploy_is_refused_to_its_initiator_and_goes_ahead_for_another(project):
    assert "ada" in follow(project, "deploy.py")[1].stderr


async def test_the_releases_of_one_service_take_turns(load):
    release = load("deploy.py").release
    async with Engine() as engine:
        for id, service in [("first", "api"), ("second", "api"), ("other", "web")]:
            await engine.run(release(service, id), id=id, initiator="ada")
        assert {request.run for request in await engine.requests()} == {"first", "other"}
        await engine.approve("first", "r1", by="grace")
        assert (await engine.resume("first")).result == "deployed api@first"
        assert [request.subject for request in (await engine.resume("second")).requests] == [{"deploy": "api@second"}]


def test_the_invoices_commands_run(project):
    follow(project, "invoice.py")


async def test_a_webhook_counts_once_even_if_it_is_early_and_a_late_one_is_reported(load, tmp_path, capsys):
    recipe = load("invoice.py")

    def deliver(id):
        with jalon.Client(tmp_path / "invoices.db") as client:
            recipe.on_webhook(client, {"id": id, "invoice": "invoice-3", "cents": 60})

    async with Engine(tmp_path / "invoices.db") as engine:
        await engine.start(recipe.collect(100), id="invoice-3")
        for _ in range(2):
            await asyncio.to_thread(deliver, "event-1")
        assert await engine.result("invoice-3") == "overdue by 40"
        await asyncio.to_thread(deliver, "event-2")
    assert capsys.readouterr().out == "A payment came after the run had ended: event-2\n"


def test_the_polls_command_parks(project):
    follow(project, "poll.py")


async def test_polling_backs_off_and_gives_up_after_six_hours(load, tmp_path):
    wait_for_export = load("poll.py").wait_for_export
    async with Engine() as engine:
        began, run = engine.now, await engine.run(wait_for_export("export.zip"))
        await engine.advance("7m")
        (tmp_path / "export.zip").touch()
        assert await engine.result(run.id) == "ready"
        assert (engine.now - began) // timedelta(minutes=1) == 2 + 4 + 8
        began = engine.now
        assert (await engine.run(wait_for_export("never.zip"), wait=True)).result == "gave up"
        assert timedelta(hours=6) <= engine.now - began < timedelta(hours=6, minutes=30)


COUNTING = """
import time, probe

def call_api(domain, real=call_api):
    probe.mark(f"{domain} {time.time()}")
    if domain.startswith("east") and jalon.current().attempt == 1:
        raise TooManyRequests(0.6)
    return real(domain)
"""


def test_a_batch_calls_the_api_once_a_row_and_waits_as_a_429_says(project, monkeypatch):
    recipe = RECIPES["enrich.py"]
    monkeypatch.setitem(recipe, "python", recipe["python"] + COUNTING)
    for rows in (recipe["csv"], recipe["csv"] + "4,east.example\n"):
        (project.folder / "companies.csv").write_text(rows)
        follow(project, "enrich.py")
    results = csv.DictReader((project.folder / "names.csv").read_text().splitlines())
    assert [row["result"] for row in results] == ["North", "South", "West", "East"]
    domains, times = zip(*(call.split() for call in project.effects), strict=True)
    assert sorted(domain.split(".")[0] for domain in domains) == ["east", "east", "north", "south", "west"]
    assert float(times[-1]) - float(times[-2]) >= 0.6


async def test_the_nightly_job_runs_now_and_then_reports_on_each_day_before(project, load, tmp_path):
    add, run_now, worker = RECIPES["nightly.py"]["sh"].splitlines()
    type_in(project, "nightly.py", add)
    assert (project.folder / type_in(project, "nightly.py", run_now).stdout.strip()).read_text().startswith("Sales on")
    assert shlex.split(worker, comments=True) == ["jalon", "worker"]
    async with Engine() as engine:
        await engine.schedules.add("sales", load("nightly.py").nightly(), re.search(r"--cron '(.*?)'", add)[1])
        await engine.advance("2d")
    assert sorted(file.name for file in tmp_path.glob("sales-*")) == ["sales-2029-12-31.txt", "sales-2030-01-01.txt"]
