import asyncio
import subprocess
import sys
from datetime import timedelta

import pytest

import jalon
from jalon.statemachine.testing import engine as kit
from jalon.testing import Engine, Script


@jalon.workflow
async def remind(times: int) -> list[int]:
    days = []
    for _ in range(times):
        await jalon.sleep("1d")
        days.append((await jalon.now()).day)
    return days


@jalon.workflow
async def review() -> list[str]:
    verdicts = []
    while "approved" not in verdicts:
        try:
            await jalon.approve("draft", timeout="1h")
            verdicts.append("approved")
        except (jalon.Rejected, jalon.Expired) as refusal:
            verdicts.append(type(refusal).__name__)
    return verdicts


async def test_the_clock_moves_only_when_advanced_and_stops_at_each_deadline():
    async with Engine() as engine:
        began, run = engine.now, await engine.run(remind(3))
        await engine.advance("71h")
        assert (await engine.inspect(run.id)).state == "waiting"
        await engine.advance("2h")
        assert (await engine.inspect(run.id)).result == [2, 3, 4]
        assert engine.now - began == timedelta(hours=73)
    assert not engine.location.path.parent.exists()


async def test_waiting_for_a_run_skips_its_timers_and_never_hangs():
    @jalon.workflow
    async def gated():
        await jalon.approve("refund")

    async with Engine() as engine:
        pending = await engine.start(remind(1))
        assert (await engine.run(remind(2), wait=True)).result == [2, 3]
        assert (await engine.inspect(pending.id)).state == "pending"
        with pytest.raises(jalon.Refused, match="waiting for the approval 'refund' for ever"):
            await engine.run(gated(), wait=True)


async def test_a_second_engine_on_a_journal_starts_at_the_time_of_its_last_entry(tmp_path):
    async with Engine(tmp_path / "journal.db") as engine:
        await engine.run(remind(2), id="run")
        await engine.advance("1d")
    async with Engine(tmp_path / "journal.db") as engine:
        await engine.advance("1d")
        assert (await engine.inspect("run")).result == [2, 3]


async def test_a_list_answers_in_order_and_none_lets_a_request_expire():
    async with Engine(script=Script(approve=[False, None, True])) as engine:
        run = await engine.run(review())
        assert [request.id for request in run.requests] == ["r2"]
        await engine.advance()
        assert (await engine.inspect(run.id)).result == ["Rejected", "Expired", "approved"]


@pytest.mark.parametrize("order", [("r1", "r2"), ("r2", "r1")])
async def test_a_race_goes_to_the_first_answer_though_the_clock_stands_still(order):
    @jalon.workflow
    async def main() -> tuple[int, str]:
        return await jalon.race(jalon.ask("one?"), jalon.ask("two?"))

    async with Engine() as engine:
        run = await engine.run(main())
        for request in order:
            await engine.reply(run.id, request, request)
        assert (await engine.resume(run.id)).result[1] == order[0]


async def test_questions_signals_and_doubts_are_scripted():
    @jalon.step
    def send() -> str:
        raise jalon.OutcomeUnknown

    @jalon.workflow
    async def main():
        return [await jalon.ask("abc", int), await jalon.signal("paid"), await jalon.signal("paid"), await send()]

    script = Script(reply=lambda asked: len(asked.subject), signals={"paid": [1, None]}, resolve=[{"applied": "sent"}])
    async with Engine(script=script) as engine:
        assert (await engine.run(main())).result == [3, 1, None, "sent"]


async def test_a_step_that_hangs_times_out_and_its_retry_waits_for_the_clock():
    @jalon.step(effect="none", timeout="5ms", retries=jalon.Retry(1, wait="1h"))
    async def fetch() -> int:
        if jalon.current().attempt == 1:
            await asyncio.Event().wait()
        return jalon.current().attempt

    @jalon.workflow
    async def main() -> int:
        return await fetch()

    async with Engine() as engine:
        run = await engine.run(main())
        assert run.state == "waiting"
        await engine.advance("1h")
        assert (await engine.inspect(run.id)).result == 2


async def test_a_run_that_never_ends_is_named_and_not_followed_for_ever(monkeypatch):
    monkeypatch.setattr(kit, "MAX_ROUNDS", 5)
    async with Engine(script=Script(approve=False)) as engine:
        await engine.run(remind(10))
        with pytest.raises(jalon.Refused, match="still sets new ones"):
            await engine.advance()
        with pytest.raises(jalon.Refused, match="still asks for more"):
            await engine.run(review())


async def test_a_script_that_does_not_fit_says_what_would():
    with pytest.raises(jalon.InvalidInput, match=r"write reply=\['Ada'\]"):
        Script(reply="Ada")
    with pytest.raises(jalon.InvalidInput, match="list the values of each name"):
        Script(signals={"paid": 120})
    with pytest.raises(jalon.InvalidInput, match=r"is a jalon\.testing\.Script"):
        Engine(script={"approve": True})
    async with Engine(script=Script(approve=["no"])) as engine:
        with pytest.raises(jalon.InvalidInput, match="Give True or False"):
            await engine.run(review())


def test_the_kit_needs_no_test_framework():
    code = "import jalon.testing, sys; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-P", "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"pytest", "hypothesis"} & set(loaded.split())


async def test_a_script_is_whoever_an_approval_asks_for():
    @jalon.workflow
    async def release() -> list[str]:
        first = await jalon.approve("pay", role="finance", distinct_from="initiator")
        second = await jalon.approve("pay", role="finance", distinct_from="initiator_and_previous")
        return [first.by, second.by]

    async with Engine(script=Script(approve=True)) as engine:
        assert (await engine.run(release())).result == ["script", "script r2"]
