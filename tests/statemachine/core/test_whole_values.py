"""Wherever a value goes in a run it arrives whole, on the first run as on a replay."""

import dataclasses
import itertools
import json
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

import numpy
import pydantic
import pytest
from support.values import WHOLE, Aliased, Change, Checked, Grid, Guarded, Paid, Refunded, state
from support.world import until

import jalon
from jalon.testing import Engine, Script, crash_sweep

ALL = tuple[*(annotation for annotation, _ in WHOLE.values())]
EVERYTHING = tuple(value for _, value in WHOLE.values())


async def test_every_value_arrives_whole_at_every_place(world):
    seen = []
    carrier = jalon.Machine("carrier", data=ALL, initial="holding", transitions=[("end", "holding", "over")])

    @jalon.step
    def through(values: ALL) -> ALL:
        world.mark("ran")
        seen.append(values)
        return values

    @carrier.state
    async def holding(values):
        seen.append(values)
        await jalon.approve(values)
        return "end", values

    @jalon.workflow
    async def child(values: ALL) -> ALL:
        seen.append(values)
        return values

    @jalon.workflow
    async def main(values: ALL) -> ALL:
        seen.append(values)
        for call in (through, child, carrier):
            seen.append(values := await call(values))
        return values

    await world.run(main(EVERYTHING))
    await world.approve("r1")
    seen.append((await world.resume()).result)
    assert (await world.replay()).divergence is None
    assert len(seen) > 15 and world.effects == ["ran"]
    for values in seen:
        assert dict(zip(WHOLE, map(state, values), strict=True)) == {n: state(it) for n, (_, it) in WHOLE.items()}


@pytest.mark.parametrize("as_objects", [False, True])
async def test_answers_signals_and_resolved_results_arrive_whole(world, as_objects):
    seen, kind = [], tuple[Change, Paid | Refunded, Aliased, Checked]
    aliased = Aliased.model_validate({"in": 1})
    value = Change(name="A"), Refunded("r") if as_objects else Paid("r"), aliased, Checked(key="k")
    sent = value if as_objects else [{"name": "A"}, {"reference": "r"}, {"in": 1}, {"key": "k"}]

    @jalon.step
    def lost() -> kind:
        raise jalon.OutcomeUnknown

    @jalon.workflow
    async def main():
        for wait in (lambda: jalon.ask("Which?", kind), lambda: jalon.signal("it", kind), lost):
            seen.append(await wait())
        await jalon.signal("end")

    async with world.engine() as engine:
        await engine.run(main(), id="run")
        await engine.reply("run", "r1", sent)
        await engine.signal("run", "it", sent)
        await engine.resume("run")
        await engine.resolve("run", "r2", applied=sent)
        for _ in range(2):
            await engine.resume("run")
    assert list(map(state, seen)) == [state(value)] * 8


async def test_an_object_sent_to_a_signal_of_no_type_arrives_as_json():
    @jalon.workflow
    async def main():
        return repr(await jalon.signal("it"))

    async with Engine(script=Script(signals={"it": [{"a"}]})) as engine:
        assert (await engine.run(main(), wait=True)).result == "['a']"


@pytest.mark.parametrize("place", ["step", "child", "approval", "start", "default"])
async def test_a_call_that_differs_only_in_which_fields_are_set_is_another_call(world, place):
    change = [Change()]

    @jalon.step
    def send(change: Change):
        world.mark("sent")

    @jalon.step
    def or_default(change: Change = Change()):  # noqa: B008 - it is never changed
        world.mark(change.model_fields_set)

    @jalon.workflow
    async def child(change: Change):
        pass

    calls = {"step": send, "child": child, "approval": jalon.approve, "default": or_default}

    @jalon.workflow
    async def main():
        await calls.get(place, lambda it: jalon.start(child(it)))(change[0])
        await jalon.signal("end")

    async with world.engine() as engine:
        await engine.run(main(), id="run")
        change[0] = Change(email=None)
        run = await engine.resume("run")
        assert run.reason == "diverged" and "which fields are set" in run.error
        change[0] = Change()
        assert (await engine.resume("run")).state == "waiting"


async def test_a_known_id_with_other_set_fields_is_other_input(world):
    @jalon.workflow
    async def main(change: Change):
        pass

    async with world.engine() as engine:
        for _ in range(2):
            await engine.run(main(Change()), id="run")
        with pytest.raises(jalon.InvalidInput, match="other input"):
            await engine.run(main(Change(email=None)), id="run")


async def test_people_and_programs_are_shown_plain_json_and_no_secret(world):
    @jalon.step
    def fetch(guarded: Guarded) -> tuple[Guarded, Change, set[str]]:
        return guarded, Change(name="A"), {"a"}

    @jalon.workflow
    async def main(guarded: Guarded) -> tuple[Guarded, Change, set[str]]:
        await jalon.approve(found := await fetch(guarded))
        return found

    [request] = (await world.run(main(Guarded(id=1, password="hunter2", token="hunter2")))).requests
    await world.approve("r1")
    run = await world.resume()
    shown = [{"id": 1, "token": "**********"}, {"name": "A", "email": None, "tags": []}, ["a"]]
    assert run.to_json()["result"] == request.subject == shown
    assert type(run.result[2]) is set
    logged = json.dumps([event.to_json() for event in await world.logs()])
    assert "hunter2" not in logged and "notes" not in logged


async def test_a_result_that_could_never_be_stored_is_refused_before_the_effect(world):
    @jalon.step
    def measure() -> list[numpy.ndarray]:
        world.mark("ran")

    @jalon.workflow
    async def child() -> numpy.ndarray:
        world.mark("ran")

    @jalon.workflow
    async def main(name: str):
        await {"step": measure, "child": child, "ask": lambda: jalon.ask("?", numpy.ndarray)}[name]()

    async with world.engine() as engine:
        for name in ("step", "child", "ask"):
            run = await engine.run(main(name))
            assert "ndarray objects can't be stored" in run.error and "jalon.register_type" in run.error
        with pytest.raises(jalon.InvalidInput, match="child was not run"):
            await engine.run(child())
    assert world.effects == []


async def test_a_machines_data_is_whole_when_it_resumes_from_a_summary(world):
    moves = [("again", "editing", "editing"), ("end", "editing", "over")]
    edits = jalon.Machine("edits", data=list[Change], initial="editing", transitions=moves)
    made = [Change(name=str(number), **({} if number % 3 else {"email": None})) for number in range(80)]

    @edits.state
    async def editing(changes):
        if (number := int(changes[0].name)) == 76:
            await jalon.approve("go on")
        return "again" if number < 78 else "end", [made[number + 1], *changes[1:]]

    await world.run(edits(made[:7]))
    logged = json.dumps([event.to_json() for event in await world.logs()])
    assert "history_summed" in logged and "note" not in logged
    await world.approve("r1")
    assert state((await world.resume()).result) == state([made[79], *made[1:7]])
    assert (await world.replay()).divergence is None


async def test_a_replay_finds_a_result_that_differs_only_in_its_class(world):
    outcome = [Paid("r")]

    @jalon.workflow
    async def main() -> Paid | Refunded:
        return outcome[0]

    async with world.engine() as engine:
        await engine.run(main(), id="run")
        outcome[0] = Refunded("r")
        assert (await engine.replay("run")).divergence


@jalon.workflow
async def fields_of(change: Change, grid: Grid | Path | None = None, size: numpy.float64 = 0) -> list[Any]:
    return [sorted(change.model_fields_set), type(grid).__name__, size * 2]


@jalon.workflow
async def incoming(row: Aliased) -> list[int]:
    return [row.incoming, row.nested, row.either]


async def test_a_schedules_runs_get_their_input_whole():
    async with Engine() as engine:
        await engine.schedules.add("job", fields_of(Change(name="A")), "every 10m")
        await engine.advance("11m")
        [run] = await engine.schedules.runs("job")
        assert (await engine.inspect(run["id"])).result[0] == ["name"]


async def test_a_batchs_cells_fill_unions_registered_types_and_aliases(world, tmp_path):
    rows = [
        {"change": {"name": "A"}, "grid": [1], "size": "1.5", "in": 1, "deep": [2], "b": 3},
        {"change": {}, "grid": None, "size": 1, "in": 4, "deep": None, "b": None},
    ]
    (file := tmp_path / "rows.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    results = []
    async with world.engine() as engine:
        for workflow in (fields_of, incoming):
            await engine.batch(workflow, file, name=workflow.name, out=(out := tmp_path / "out.jsonl"))
            results += [json.loads(line)["result"] for line in out.read_text().splitlines()]
    assert results == [[["name"], "Grid", 3.0], [[], "NoneType", 2.0], [1, 2, 3], [4, 0, 0]]


async def test_a_crash_sweep_resolves_a_doubt_with_the_whole_result():
    @jalon.step
    def charge() -> Paid | Refunded:
        return Refunded("r")

    @jalon.workflow
    async def main() -> str:
        return type(await charge()).__name__

    await crash_sweep(main(), crash_recovery=False)


def test_loops_over_sets_go_on_under_another_hash_seed(project):
    project.write("""
        @dataclasses.dataclass
        class Team:
            members: frozenset[str]
            seen: set[str] = dataclasses.field(default_factory=set)

        @jalon.step
        def teams() -> dict[str, list[Team]]: return {"all": [Team(frozenset("abcdef"))]}

        @jalon.step
        def mail(name: str): probe.mark(name)

        @jalon.workflow
        async def child(team: Team):
            team.seen.update("uvwxyz")
            for name in [*team.members, *team.seen]: await mail(name)
            await jalon.approve("child")

        rounds = jalon.Machine("rounds", data=set[str], initial="mailing", transitions=[("end", "mailing", "over")])

        @rounds.state
        async def mailing(names):
            for name in names: await mail(name)
            await jalon.approve("machine")
            return "end", names

        @jalon.workflow
        async def main(given: set[str]):
            [team] = (await teams())["all"]
            for name in [*given, *(team.members - {"a"}), *await jalon.signal("more", set[str])]: await mail(name)
            await jalon.gather(child(Team(frozenset("ghijkl"))), rounds(set("mnopqr")))

        if __name__ == "__main__":
            async def start():
                async with jalon.Engine() as engine:
                    await engine.run(main(set("123456")), id="run")
                    await engine.signal("run", "more", list("789"))
                    await engine.resume("run")
            asyncio.run(start())
    """)
    project.python("flow.py", env={"PYTHONHASHSEED": "1"})
    project.jalon("approve", "run", "r1", "r2", "--resume", env={"PYTHONHASHSEED": "2"}, fresh=True)
    assert "".join(project.effects[:14]) == "123456bcdef789" and len(project.effects) == 32


def test_types_imported_only_for_type_checkers_are_used_as_any_others(project):
    (project.folder / "money.py").write_text("from decimal import Decimal as Amount\n")
    (project.folder / "slow.py").write_text("raise SystemExit('imported, though no annotation needs it')\n")
    (project.folder / "flow.py").write_text("""from __future__ import annotations
import dataclasses, typing, jalon
if typing.TYPE_CHECKING:
    import slow, datetime as dt
    from money import Amount
    from _typeshed import StrPath
    Amounts = list[Amount]

@dataclasses.dataclass
class Bill:
    due: dt.date

@jalon.step
def double(amounts: Amounts, path: StrPath) -> Amount:
    return 2 * sum(amounts)

@jalon.workflow
async def main(bill: Bill, amounts: Amounts) -> str:
    return repr((bill.due, await double(amounts, "a")))

@jalon.workflow
async def misspelt(bill: Bil): pass
""")
    run = project.run("--input", '{"bill": {"due": "2026-01-02"}, "amounts": ["1.10"]}')
    assert run["result"] == "(datetime.date(2026, 1, 2), Decimal('2.20'))"
    assert "'Bil' is not defined" in project.jalon("run", "flow.py:misspelt", "--input", '{"bill": 1}', code=2).stderr


@jalon.workflow
async def log_in(guarded: Guarded) -> Guarded:
    return await jalon.ask("Who else?", Guarded)


async def test_a_schedules_log_shows_no_secret_of_its_input():
    async with Engine() as engine:
        shown = await engine.schedules.add("job", log_in(Guarded(id=1, password="hunter2")), "every 10m")
        for password in ("hunter3", "hunter" * 200, "hunter" * 201):
            await engine.schedules.update("job", log_in(Guarded(id=1, password=password)))
            await engine.advance("1m")
        logged = json.dumps([event.to_json() for event in await engine.logs(shown["id"])])
    assert "state_entered" in logged and "hunter" not in logged


async def test_a_secret_in_a_typed_answer_is_not_logged(world):
    await world.run(log_in(Guarded(id=1, password="")))
    await world.reply("r1", {"id": 7654, "password": "hunter2", "token": "hunter2"})
    assert (await world.resume()).result.token.get_secret_value() == "hunter2"
    logged = json.dumps([event.to_json() for event in await world.logs()])
    assert "7654" in logged and "hunter2" not in logged


class Upload(pydantic.BaseModel):
    path: pydantic.FilePath
    name: str = "a"

    @pydantic.field_validator("name")
    @classmethod
    def shouted(cls, name):
        return name.upper()

    @pydantic.model_validator(mode="wrap")
    @classmethod
    def still_there(cls, data, handler):
        made = handler(data)
        assert made.path.exists()
        return made


class Parcel(pydantic.BaseModel):
    uploads: list[Upload]


async def test_a_model_that_was_valid_when_recorded_is_read_though_its_file_is_gone(world, tmp_path):
    (file := tmp_path / "report").touch()

    @jalon.step
    def export(parcel: Parcel) -> Parcel:
        return parcel

    @jalon.step(effect="idempotent", retries=jalon.Retry(1, wait=0))
    def send(parcel: Parcel):
        world.mark("sent")
        if file.exists():
            file.unlink()
            raise ConnectionError

    @jalon.workflow
    async def main(parcel: Parcel) -> list[str]:
        typed = await jalon.ask("Which?", Upload)
        await jalon.gather(send(exported := await export(parcel)))
        await jalon.approve(exported)
        with pytest.raises(jalon.InvalidInput, match="does not point to a file"):
            await export(exported.model_dump(mode="json"))
        return [it.name for it in (typed, *parcel.uploads, *exported.uploads)]

    await world.run(main(Parcel(uploads=[Upload(path=file, name="b")])))
    await world.reply("r1", {"path": str(file), "name": "c"})
    await world.resume()
    await world.approve("r2")
    assert (await world.resume()).result == ["C", "B", "B"]
    assert world.effects == ["sent", "sent"]


async def test_a_date_that_had_to_be_in_the_future_may_pass_while_a_run_waits(world):
    class Quote(pydantic.BaseModel):
        until: pydantic.FutureDatetime

    @jalon.step
    def quote(end: pydantic.FutureDatetime) -> Quote:
        return Quote(until=end)

    @jalon.step
    async def outlast(end: pydantic.FutureDatetime):
        await until(lambda: datetime.now() > end)
        raise jalon.OutcomeUnknown

    @jalon.workflow
    async def main(end: pydantic.FutureDatetime) -> datetime:
        offer = await quote(end)
        await outlast(end)
        with pytest.raises(jalon.InvalidInput, match="should be in the future"):
            await quote(end)
        return offer.until

    await world.run(main(end := datetime.now() + timedelta(seconds=3)))
    async with world.engine() as engine:
        await engine.resolve("run", "r1", applied=None)
    assert (await world.resume()).result == end


async def test_a_dict_that_a_validator_refused_is_refused_again_in_a_replay(world):
    @jalon.step
    def send(upload: Upload): ...

    @jalon.workflow
    async def main():
        try:
            await send({"path": "/nowhere"})
        except jalon.InvalidInput:
            await jalon.approve("Go on without it?")

    await world.run(main())
    await world.approve("r1")
    assert (await world.resume()).state == "done"


async def test_an_argument_whose_class_stamps_it_is_recorded_as_the_step_got_it(world):
    days = itertools.count()

    @dataclasses.dataclass
    class Stamped:
        at: datetime | None = None
        note: str = None

        def __post_init__(self):
            self.at = datetime(2026, 1, 1) + timedelta(next(days))

    @dataclasses.dataclass
    class Noted(Stamped):
        note: str = ""

    @jalon.step
    def make() -> tuple[Stamped, Noted]:
        return Stamped(), Noted()

    @jalon.step
    def keep(event: Noted):
        world.mark(event.at.isoformat())

    @jalon.workflow
    async def main():
        await keep((await make())[1])
        await jalon.approve("Again?")

    await world.run(main())
    await world.approve("r1")
    assert (await world.resume()).state == "done"
    assert world.effects == ["2026-01-02T00:00:00"]


@pytest.mark.parametrize(
    ("declare", "says"), [(dataclasses.dataclass, "only on its own copy"), (lambda kind: kind, "only in this process")]
)
async def test_data_that_a_step_sets_on_self_is_reported(world, caplog, declare, says):
    @declare
    class Bank:
        account: str = "default"

        @jalon.step
        def log_in(self, name: str):
            self.account, self.connection = name, object()

        @jalon.step
        def connect(self):
            self.connection = object()

    @jalon.workflow
    async def main():
        await (bank := Bank()).connect()
        await bank.log_in("savings")

    await world.run(main())
    [warning] = [event.text for event in await world.logs() if " set self." in event.text]
    assert f"log_in set self.account {says}" in warning and f"log_in set self.account {says}" in caplog.text


async def test_a_steps_set_can_be_the_items_of_a_parallel_group(world):
    @jalon.step
    def names() -> set[str]:
        return set("qwertyuiop")

    @jalon.step
    def shout(name: str) -> str:
        return name.upper()

    @jalon.workflow
    async def main() -> list[str]:
        return await jalon.parallel(shout, await names())

    assert (await world.run(main())).result == sorted("QWERTYUIOP")
