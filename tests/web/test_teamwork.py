"""Several people in real browsers: at once, on a phone, on PostgreSQL and behind an HTTPS proxy."""

import dataclasses
import shutil
import socket
import sqlite3
import subprocess
from contextlib import closing
from datetime import date, datetime
from typing import Literal

import pytest
from formats.restoring import on_both_stores
from playwright.sync_api import expect
from support.liveness import wait_for
from support.pages import on_engine

import jalon

PHONE = {"viewport": {"width": 360, "height": 700}, "has_touch": True, "is_mobile": True}
REFUNDS = """
    @jalon.step
    def pay(customer: str) -> None:
        probe.mark(customer)

    @jalon.workflow
    async def main(customer: str = "c0") -> None:
        await jalon.approve({"customer": customer}, role="finance")
        await pay(customer)
"""


def sign_in(project, link, page, name):
    token = project.jalon("token", "add", name, "--role", "finance").stdout.strip()
    page.goto(link)
    page.get_by_label("Token").fill(token)
    page.keyboard.press("Enter")
    expect(page.locator(".account")).to_contain_text(name)
    page.wait_for_load_state()
    return page


def start_batch(project, rows):
    project.write(REFUNDS)
    (project.folder / "rows.csv").write_text("customer\n" + "".join(f"{row}\n" for row in rows))
    project.jalon("batch", "flow.py:main", "rows.csv", "--no-wait", "--concurrency=1", "-q", code=3)


def polls(page, count=2):
    for _ in range(count):
        with page.expect_response(page.url):
            pass


@on_both_stores
@pytest.mark.parametrize("late", ["Deny", pytest.param("Approve", marks=pytest.mark.chaos)])
def test_the_second_of_two_people_sees_for_good_who_answered_and_that_they_did_not(project, ui, new_page, late):
    project.write(REFUNDS)
    project.run(code=3)
    link = ui().link
    ada, bob = (sign_in(project, link, new_page(), name) for name in ("ada", "bob"))
    # Bob's click is on its way while Ada's is recorded.
    held = []
    bob.route("**/api/answers", lambda route: held.append(route))
    with bob.expect_request("**/api/answers"):
        bob.get_by_role("button", name=late).click()
    ada.get_by_role("button", name="Approve").click()
    expect(ada.locator(".own")).to_have_text("Your answer is recorded.")
    expect(bob.locator(".outcome")).to_contain_text("Approved by ada (verified, as finance)")
    held[0].continue_()
    expect(bob.locator(".own")).to_contain_text("Your answer was not recorded")
    expect(bob.locator(".outcome")).to_contain_text("The run is now done")
    polls(bob)
    expect(bob.locator(".own")).to_contain_text("Your answer was not recorded")
    expect(bob.get_by_role("button", name="Approve")).to_be_disabled()
    assert project.effects == ["c0"]


@pytest.mark.chaos
def test_one_person_finds_and_answers_many_while_another_keeps_page_two(project, ui, new_page):
    start_batch(project, [f"{'Müller' if number < 12 else 'Smith'} {number}" for number in range(45)])
    link = ui().link
    ada, bob = sign_in(project, link, new_page(**PHONE), "ada"), sign_in(project, link, new_page(), "bob")
    bob.get_by_role("link", name="Next").click()
    expect(bob.locator(".request").first).to_contain_text("Smith 20")

    ada.get_by_role("searchbox").fill("smith 44")
    expect(ada.locator(".request")).to_have_count(1)
    ada.get_by_label("Select r1").check()
    ada.get_by_role("searchbox").fill("smith 30")
    expect(ada.locator(".request")).to_contain_text("Smith 30")
    ada.get_by_label("Select r1").check()
    ada.get_by_role("link", name="Review 2 selected").click()
    ada.get_by_role("button", name="Deny (2)").click()
    expect(ada.locator(".together")).to_contain_text("2 of 2 recorded.")

    ada.goto(link + "?q=MÜLLER")
    ada.get_by_role("link", name="Review all 12").click()
    ada.get_by_label("Select r1").first.uncheck()
    assert ada.evaluate("document.documentElement.scrollWidth <= 360")
    ada.get_by_role("button", name="Approve (11)").click()
    expect(ada.get_by_text("The run is now done")).to_have_count(11)
    assert sorted(project.effects) == sorted(f"Müller {number}" for number in range(1, 12))

    polls(bob)
    expect(bob.locator(".settled")).to_have_count(1)
    expect(bob.locator(".settled")).to_contain_text("Denied by ada")
    expect(bob.locator(".request").first.get_by_role("button", name="Approve")).to_be_enabled()


@pytest.mark.chaos
def test_quick_answers_are_all_recorded_and_acted_on_though_the_page_is_left(project, ui, page):
    start_batch(project, range(15))
    link = ui().link
    sign_in(project, link, page, "ada")
    # While the journal is busy no answer returns, so the browser has most of them still to send.
    with closing(sqlite3.connect(project.db, isolation_level=None)) as busy:
        busy.execute("BEGIN IMMEDIATE")
        page.locator(".request .primary").evaluate_all("buttons => buttons.forEach((button) => button.click())")
        page.goto("about:blank")
    wait_for(lambda: len(project.effects) == 15)


@dataclasses.dataclass
class Slot:
    day: date
    at: datetime
    size: Literal["small", "large"]
    count: int
    note: str


@jalon.step
async def nothing(number: int) -> None: ...


@jalon.workflow
async def book() -> Slot:
    lines = [{"what": "A long description of a thing", "who": "Somebody Important", "amount": 120000}] * 2
    await jalon.approve({"order": {"inner": {"lines": lines, "total": "Grand total due 1 250 000,50 EUR"}}})
    return await jalon.ask("When?", type=Slot)


def test_on_a_phone_numbers_stay_whole_and_a_form_refuses_at_its_field(project, ui, new_page):
    on_engine(project, lambda engine: engine.run(book(), id="run"))
    page = sign_in(project, ui().link, new_page(**PHONE, timezone_id="Asia/Kolkata"), "ada")
    for number in page.get_by_text("120000").all() + page.get_by_text("1 250 000,50", exact=True).all():
        assert number.evaluate("it => it.getClientRects().length") == 1
    assert page.evaluate("document.documentElement.scrollWidth <= 360")
    page.get_by_label("Then resume the run").uncheck()
    page.get_by_role("button", name="Approve").click()
    expect(page.locator(".answered")).to_have_count(1)
    on_engine(project, lambda engine: engine.resume("run"))

    for label, text in {"day": "2030-06-01", "at": "2030-06-01T09:30", "count": "ten", "note": '"hello"'}.items():
        page.get_by_label(label, exact=True).fill(text)
    page.get_by_label("size").select_option("small")
    page.get_by_role("button", name="Reply").click()
    expect(page.locator('[data-field="0.4"]')).to_contain_text("The quotes would be part")
    page.get_by_label("note").fill("hello")
    page.get_by_role("button", name="Reply").click()
    expect(page.locator('[data-field="0.3"]')).to_contain_text("Give a whole number")
    expect(page.get_by_label("count")).to_be_focused()
    page.get_by_label("count").fill("10")
    page.get_by_role("button", name="Reply").click()
    expect(page.locator(".answered")).to_have_count(2)
    at = datetime.fromisoformat("2030-06-01T09:30+05:30")
    assert on_engine(project, lambda engine: engine.resume("run")).result == Slot(at.date(), at, "small", 10, "hello")


@pytest.mark.chaos
def test_a_bar_opens_its_step_a_search_jumps_to_one_and_a_limit_is_raised(project, ui, page):
    project.write("""
        @jalon.step
        def work(number: int) -> None:
            time.sleep(0.5 if number == 70 else 0)

        @jalon.workflow
        async def main() -> None:
            for number in range(200):
                await work(number)
    """)
    project.run("--limit", "max_steps=150", code=1)
    client = ui()
    sign_in(project, client.link + "runs/run", page, "ada")
    max(page.locator(".bar").all(), key=lambda bar: float(bar.get_attribute("width")[:-1])).click()
    expect(page.locator("details[open] summary")).to_contain_text('{"number":70}')
    page.get_by_role("searchbox").fill('"number 3"')
    expect(page.locator("#found a")).to_have_count(1)
    page.locator("#found a").click()
    expect(page.locator("details[open] summary")).to_contain_text('{"number":3}')
    expect(page.locator("details[open]")).to_be_in_viewport()
    page.get_by_label("Raise max_steps").fill("200")
    page.get_by_role("button", name="Resume").click()
    expect(page.locator("h1")).to_contain_text("done")


NGINX = """
daemon off; master_process off; pid {0}/pid; error_log stderr;
events {{}}
http {{
    access_log off;
    client_body_temp_path {0}; proxy_temp_path {0}; fastcgi_temp_path {0}; uwsgi_temp_path {0}; scgi_temp_path {0};
    server {{
        listen 127.0.0.1:{1} ssl;
        ssl_certificate {0}/cert.pem;
        ssl_certificate_key {0}/key.pem;
        location / {{
            proxy_pass {2};
            proxy_set_header Host $http_host;
            proxy_set_header X-Forwarded-Proto $scheme;
        }}
    }}
}}
"""


@pytest.fixture
def https(project, tmp_path):
    """Puts nginx in front of an address, as the manual says to, and gives its own."""
    if not (nginx := shutil.which("nginx") or shutil.which("/usr/sbin/nginx")):
        pytest.skip("nginx is not installed (on Debian: apt-get install nginx-light)")

    def start(address):
        made = "req -x509 -newkey rsa:2048 -nodes -subj /CN=localhost -keyout key.pem -out cert.pem"
        subprocess.run(["openssl", *made.split()], cwd=tmp_path, check=True, capture_output=True)
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        (tmp_path / "nginx.conf").write_text(NGINX.format(tmp_path, port, address.rstrip("/")))
        project.spawn("-e", "stderr", "-c", tmp_path / "nginx.conf", program=(nginx,))
        wait_for((tmp_path / "pid").exists)
        return f"https://127.0.0.1:{port}/"

    return start


@pytest.mark.chaos
def test_behind_an_https_proxy_a_full_review_is_answered_and_signing_out_holds(project, ui, new_page, https):
    start_batch(project, range(510))
    link = https(ui().link)
    page = sign_in(project, link, new_page(ignore_https_errors=True), "ada")
    assert [(it["secure"], it["httpOnly"]) for it in page.context.cookies()] == [(True, True)]
    page.get_by_role("link", name="Review the first 500").click()
    page.get_by_role("button", name="Approve (500)").click()
    expect(page.get_by_text("The run is now done")).to_have_count(500)
    assert page.url.startswith(link) and len(set(project.effects)) == len(project.effects) == 500
    page.get_by_role("button", name="Sign out").click()
    expect(page.get_by_role("heading", name="Sign in")).to_be_visible()
    assert page.context.cookies() == []
