"""The dashboard in a real Chromium."""

from typing import Literal

import pytest
from playwright.sync_api import expect
from support.pages import on_engine

import jalon


def test_a_paused_run_is_approved_by_keyboard_and_seen_to_finish(project, ui, page):
    project.write("""
        @jalon.step
        def pay(amount: int) -> str:
            probe.mark("paid")
            return f"paid {amount}"

        @jalon.workflow
        async def main() -> str:
            await jalon.approve({"refund": 120, "note": "<script>document.title = 'taken'</script>"})
            return await pay(120)
    """)
    project.run(code=3)
    client = ui(token="")
    page.goto(client.link)
    assert "token" not in page.url and page.evaluate("document.cookie") == ""
    expect(page.locator(".request")).to_contain_text("<script>document.title = 'taken'</script>")
    page.get_by_label("Answer as").fill("ada")
    page.get_by_role("heading", name="Inbox").click()
    for key in ("j", "Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("h1")).to_contain_text("waiting for an answer")
    page.wait_for_load_state()
    page.keyboard.press("j")
    page.keyboard.press("Tab")
    page.keyboard.type("looks right\n")
    for key in ("Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("h1")).to_contain_text("done")
    expect(page.locator("#result")).to_contain_text("paid 120")
    assert project.effects == ["paid"]
    assert "r1 answered by ada: approved (looks right)" in client.get("/api/runs/run/events").text

    slider = page.get_by_role("slider")
    slider.press("Home")
    expect(page.locator("h1")).to_contain_text("pending")
    for _ in range(3):
        page.keyboard.press("ArrowRight")
    expect(page.locator("#scrubber")).to_contain_text("r1 opened")
    expect(page.locator(".request")).to_contain_text("refund")
    expect(page.get_by_role("button", name="Approve")).to_have_count(0)
    page.keyboard.press("End")
    expect(page.locator("h1")).to_contain_text("done")


@jalon.step
async def doubtful() -> int:
    raise jalon.OutcomeUnknown("no reply")


@jalon.workflow
async def asks(kind: str) -> object:
    if kind == "choice":
        return await jalon.ask("Where?", type=Literal["it's here", "there"])
    return await (doubtful() if kind == "doubt" else jalon.ask("Why?") if kind == "text" else jalon.approve(kind))


GATED = """module shop
strategy Main
    gives Approval
    do
        human.approve
            with context as "Release the funds?"
            with role as "r&d/é"
            into approval
        give approval
"""


@pytest.mark.chaos
def test_the_inbox_stays_still_while_requests_come_and_go(project, ui, page):
    async def ask(engine):
        for id, kind in {"gone": "Mine?", "..": "text", "c": "choice", "d": "doubt", "e": "Stale?"}.items():
            await engine.run(asks(kind), id=id)

    async def meddle(engine):
        await engine.approve("gone", "r1")
        await engine.run(jalon.program(project.folder / "gated.tb", "Main"), id="new")

    async def results(engine):
        return [(await engine.resume(id)).result for id in ("..", "c", "d")]

    (project.folder / "gated.tb").write_text(GATED)
    on_engine(project, ask)
    client = ui()
    page.clock.install()
    page.goto(client.link)
    page.get_by_label("Token").fill("wrong")
    page.keyboard.press("Enter")
    expect(page.get_by_text("That is not this server's token.")).to_be_visible()
    page.get_by_label("Token").fill(client.token)
    page.keyboard.press("Enter")
    page.get_by_label("Then resume the run").uncheck()
    cards, reply = page.locator(".request"), page.get_by_placeholder("Your answer")
    reply.fill("half typed")
    place = reply.bounding_box()

    held, warning = [], page.locator("#offline")
    page.route(client.link, lambda route: held.append(route), times=1)
    with page.expect_request(client.link):
        page.clock.run_for(1000)
    page.clock.run_for(30_000)
    expect(warning).to_be_visible()
    held[0].fulfill(status=503, body='<header id="top"></header><main id="main"><p>The disk is gone.</p></main>')
    expect(warning).to_contain_text("The disk is gone.")

    on_engine(project, meddle)
    page.clock.run_for(1000)
    expect(cards.nth(5)).to_contain_text("Release the funds?")
    expect(cards.first.get_by_role("button", name="Approve")).to_be_disabled()
    expect(warning).to_be_hidden()
    expect(reply).to_be_focused()
    assert reply.bounding_box() == place

    page.get_by_role("button", name="Reply").click()
    page.get_by_role("button", name="it's here").click()
    page.get_by_role("button", name="Yes, it took effect").click()
    expect(cards.nth(3)).to_contain_text("Fill this in.")
    page.get_by_label("Its result").fill("12345678901234567891")
    page.get_by_role("button", name="Yes, it took effect").click()
    # These three, and the one that was answered elsewhere.
    expect(page.locator(".answered")).to_have_count(4)
    assert on_engine(project, results) == ["half typed", "it's here", 12345678901234567891]

    def with_another_digest(route):
        route.continue_(post_data=route.request.post_data.replace('"digest":"', '"digest":"0'))

    page.route("**/api/answers", with_another_digest, times=1)
    cards.nth(4).get_by_role("button", name="Approve").click()
    expect(cards.nth(4)).to_contain_text("is not what was shown")

    cards.nth(5).get_by_role("button", name="Approve").click()
    expect(cards.nth(5)).to_contain_text("tick the box")
    page.keyboard.press("Space")
    cards.nth(5).get_by_role("button", name="Approve").click()
    expect(cards.nth(5)).to_contain_text("Approved by dashboard (only claimed, as r&d/é)")

    page.set_viewport_size({"width": 360, "height": 700})
    for path in ("", "runs/e", "batches", "schedules", "runs"):
        page.goto(client.link + path)
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth"), path
    page.keyboard.type("/gon")
    expect(page.locator("tbody tr")).to_have_count(1)

    page.goto(client.link + "runs/e")
    page.get_by_role("button", name="Stop").click()
    expect(page.locator("h1")).to_contain_text("stopped")
    page.get_by_role("button", name="Cancel…").click()
    page.get_by_label("Run its clean-up steps").uncheck()
    page.get_by_role("button", name="Cancel the run").click()
    expect(page.locator("h1")).to_contain_text("cancelled")
