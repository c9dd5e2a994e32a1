"""The shop's page in a real Chromium."""
# ruff: noqa: F401, F811 - pytest finds the imported fixtures by name

import pytest
from playwright.sync_api import expect
from service.shops import SHIPPED, Shop
from support.browser import chromium, new_page, page
from support.liveness import wait_for

pytestmark = pytest.mark.chaos
MARKUP = "<img src=x onerror=\"document.title = 'taken'\">"


@pytest.fixture(scope="module")
def running(example, tmp_path_factory):
    with Shop(example, tmp_path_factory.mktemp("shop")) as shop:
        shop.start()
        yield shop


def test_an_order_placed_with_the_form_is_followed_to_its_end(running, page):
    page.goto(str(running.http.base_url))
    page.get_by_label("Card").select_option("pays in two parts")
    page.get_by_role("button", name="Place the order").click()
    expect(page.get_by_role("status")).to_have_text("shipped")
    expect(page.get_by_role("listitem")).to_have_text(["2 \N{MULTIPLICATION SIGN} tea: shipped"])
    assert running.ledger("SELECT cents FROM charges") == [(900,)]


def test_the_page_follows_each_stage_and_outlasts_a_lost_connection(running, page):
    hold = running.hold("followed", "before")
    running.place("followed", customer="c2")
    wait_for(lambda: hold.is_reached)
    page.goto(f"{running.http.base_url}/?order=order-followed")
    expect(page.get_by_role("status")).to_have_text("charging")
    hold.release()
    running.pay("followed", 50)
    expect(page.get_by_role("status")).to_have_text("awaiting payment")
    expect(page.get_by_role("progressbar")).to_have_attribute("value", "0.25")
    page.context.set_offline(True)
    expect(page.get_by_role("alert")).to_contain_text("not answering")
    running.pay("followed", 150, event="second")
    page.context.set_offline(False)
    expect(page.get_by_role("status")).to_have_text("shipped")
    expect(page.locator("#problem")).to_be_empty()
    assert running.effects("followed") == SHIPPED


def test_what_a_user_wrote_stays_text(running, page):
    running.place("markup", customer=f"{MARKUP}&#", card=MARKUP)
    page.goto(f"{running.http.base_url}/?order=order-markup")
    expect(page.locator("#reason")).to_have_text(f"The card {MARKUP} was declined.")
    expect(page.locator("#title")).to_contain_text(f"for {MARKUP}&#")
    expect(page.get_by_role("listitem")).to_have_count(1)
    assert page.locator("img").count() == 0 and page.title() == "Shop"
    page.goto(f"{running.http.base_url}/?order=order-unknown")
    expect(page.get_by_role("alert")).to_have_text("There is no such order.")
