"""Streams, metrics, tags and signal keys over HTTP."""

import json

from formats.restoring import on_both_stores
from prometheus_client.parser import text_string_to_metric_families
from support.liveness import wait_for
from support.tampering import refund

import jalon


@jalon.step
async def speak() -> None:
    for word in ("one", "two\n\nevent: end", {"three": 3}):
        jalon.current().emit(word)


@jalon.step
async def doubtful() -> None:
    raise jalon.OutcomeUnknown("no reply")


@jalon.workflow
async def speaker() -> list[int]:
    await speak()
    return [await jalon.signal("paid", int) for _ in "12"]


@jalon.workflow(name='odd "name"')
async def unsure() -> None:
    await doubtful()


def events_in(text):
    return [dict(line.split(": ", 1) for line in event.splitlines()) for event in text.strip().split("\n\n")]


async def test_a_stream_is_server_sent_events_that_a_browser_can_reconnect_to(world, site):
    await world.run(speaker())
    async with site() as client:
        whole = await client.get("/api/runs/run/stream")
        *chunks, end = events_in(whole.text)
        assert whole.headers["content-type"].startswith("text/event-stream")
        assert [(chunk["id"], json.loads(chunk["data"])) for chunk in chunks] == [
            (str(offset), {"offset": offset, "path": "/", "step": "speak", "attempt": 1, "value": value})
            for offset, value in enumerate(["one", "two\n\nevent: end", {"three": 3}], 1)
        ]
        assert (end["event"], json.loads(end["data"])["state"]) == ("end", "waiting")
        assert events_in((await client.get("/api/runs/run/stream?after=1")).text) == [*chunks[1:], end]
        again = await client.get("/api/runs/run/stream?after=1", headers={"Last-Event-ID": "2"})
        assert events_in(again.text) == [chunks[2], end]
        assert (await client.get("/api/runs/run/stream", headers={"Last-Event-ID": "x"})).status_code == 400
        assert (await client.get("/api/runs/other/stream")).status_code == 404
    async with site(headers={}) as stranger:
        assert [(await stranger.get(path)).status_code for path in ("/api/runs/run/stream", "/metrics")] == [401, 401]


def test_chunks_come_from_another_process_while_its_step_runs_and_a_reader_does_not_delay_a_shutdown(project, ui):
    project.write("""
        @jalon.step
        def talk() -> None:
            jalon.current().emit("first")
            probe.block_until("never")

        @jalon.workflow
        async def main() -> None:
            await talk()
    """)
    client = ui()
    project.start()
    wait_for(lambda: client.get("/api/runs").json())
    with client.stream("GET", "/api/runs/run/stream") as response:
        lines = response.iter_lines()
        assert next(lines) == "id: 1" and '"first"' in next(lines)
        client.process.terminate()
        project.finish(client.process)


async def test_a_signal_that_is_sent_again_with_its_key_counts_once(world, site):
    await world.run(speaker())
    async with site() as client:
        for value, key, is_duplicate in ((1, "a", False), (1, "a", True), (2, "b", False)):
            sent = await client.post("/api/runs/run/signals/paid", json=value, headers={"Idempotency-Key": key})
            assert (sent.status_code, sent.json()["duplicate"]) == (200, is_duplicate)
        too_long = await client.post("/api/runs/run/signals/paid", json=3, headers={"Idempotency-Key": "k" * 257})
        assert too_long.status_code == 400
    assert (await world.resume()).result == [1, 2]


async def test_runs_are_listed_by_tag_and_workflow(world, site):
    async with world.engine() as engine:
        await engine.run(speaker(), id="a", tags={"customer": "c&1", "plan": "pro"})
        await engine.start("other", id="b", tags={"customer": "c&1"})
        await engine.start("other", id="c")
    async with site() as client:

        async def ids(**params):
            return [run["id"] for run in (await client.get("/api/runs", params=params)).json()]

        assert await ids(tag="customer=c&1") == ["b", "a"]
        assert await ids(tag=["customer=c&1", "plan=pro"]) == ["a"]
        assert await ids(workflow="other") == ["c", "b"]
        assert "NAME=VALUE" in (await client.get("/api/runs?tag=customer")).json()["error"]
        shown = (await client.get("/api/runs/a")).json()
        assert shown["waitingFor"] == [{"kind": "signal", "name": "paid", "until": None}]


@on_both_stores
async def test_metrics_count_runs_and_say_how_long_things_have_waited(world, site):
    async def measured(client):
        families = text_string_to_metric_families((await client.get("/metrics")).text)
        return {(it.name, *it.labels.values()): it.value for family in families for it in family.samples if it.value}

    async with world.engine() as engine, site() as client:
        assert await measured(client) == {}
        await engine.run(refund(120))
        world.clock.advance("1h")
        await engine.run(unsure())
        await engine.start("nobody serves it")
        world.clock.advance("1h")
        found = await measured(client)
    assert found.pop(("jalon_oldest_ready_run_age_seconds",)) // 60 == 60
    assert found.pop(("jalon_oldest_open_request_age_seconds",)) // 60 == 120
    assert found == {
        ("jalon_runs", "waiting", "refund"): 1,
        ("jalon_runs", "waiting", 'odd "name"'): 1,
        ("jalon_runs", "pending", "nobody serves it"): 1,
        ("jalon_open_requests",): 2,
        ("jalon_open_doubts",): 1,
    }


async def test_metrics_and_a_runs_page_show_who_waits_at_a_limiter(world, site):
    @jalon.workflow(limiter=jalon.Limiter("shown on the web", concurrency=1))
    async def exclusive() -> None:
        await jalon.signal("go")

    async with world.engine() as engine, site() as client:
        for run_id in "abc":
            await engine.run(exclusive(), id=run_id)
        measured, page = (await client.get("/metrics")).text, (await client.get("/runs/c")).text
    assert 'jalon_limiter_waiting{limiter="shown on the web"} 2.0' in measured
    assert 'jalon_limiter_permits_in_use{limiter="shown on the web"} 1.0' in measured
    assert 'waits for the limiter <a href="/limiters"><code>shown on the web</code>' in page
