"""The example shop under uvicorn with two workers, with its journal and its own database in SQLite or PostgreSQL."""

import os
import re
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest
from service.shops import (
    CHARGED,
    EXAMPLES,
    REFUNDED,
    SHIPPED,
    UNTOUCHED,
    Shop,
    kill_workers,
    wait_for_log,
    workers_of,
)
from support.liveness import wait_for

chaos = pytest.mark.chaos


def postgres_for(request):
    return request.getfixturevalue("server") if request.param == "postgres" else None


@pytest.fixture(scope="module", params=["sqlite", pytest.param("postgres", marks=chaos)])
def running(request, example, tmp_path_factory):
    """Shared, since it takes seconds to start. Each test has orders and items of its own."""
    with Shop(example, tmp_path_factory.mktemp("shop"), postgres_for(request)) as shop:
        shop.start()
        yield shop


@pytest.fixture(params=["sqlite", "postgres"])
def stopped(request, example, tmp_path):
    with Shop(example, tmp_path, postgres_for(request)) as shop:
        yield shop


def test_an_order_that_is_sent_many_times_is_charged_and_shipped_once(running):
    order = running.new_order("repeated")
    with ThreadPoolExecutor(4) as threads:
        answers = list(threads.map(lambda _: running.http.post("/orders", json=order), range(8)))
    assert {answer.status_code for answer in answers} == {202}
    assert running.http.post("/orders", json=order | {"quantity": 3}).status_code == 422
    running.pay("repeated")
    assert running.result("repeated") == "shipped" and running.effects("repeated") == SHIPPED


def test_a_redelivered_webhook_counts_once(running):
    running.place("halves")
    with ThreadPoolExecutor(4) as threads:
        answers = list(threads.map(lambda _: running.pay("halves", 100).json()["counted"], range(8)))
    assert answers.count(True) == 1
    wait_for(lambda: running.show("halves").get("paid_cents"))
    running.wait_until_parked("halves")
    assert running.show("halves")["paid_cents"] == 100 and running.effects("halves") == CHARGED

    assert running.pay("halves", 100, event="second").json() == {"counted": True}
    assert running.result("halves") == "shipped"
    for event in ("second", "late"):
        assert running.pay("halves", 100, event=event).json() == {"counted": False}
    assert running.effects("halves") == SHIPPED and not running.run("halves").unread_signals


def test_a_decline_releases_the_stock_and_tells_the_customer_why(running):
    hold = running.hold("declined", "before")
    running.place("declined", card="expired")
    wait_for(lambda: hold.is_reached)
    assert running.show("declined")["stage"] == "charging" and running.effects("declined")["reserved"] == 2
    hold.release()
    assert running.result("declined") == "declined" and running.effects("declined") == UNTOUCHED
    assert running.show("declined")["reason"] == "The card expired was declined."


def test_an_order_that_is_cancelled_before_its_payment_is_refunded(running):
    running.place("unwanted")
    running.wait_until_parked("unwanted")
    running.client.cancel("order-unwanted")
    wait_for(lambda: running.show("unwanted")["is_over"])
    assert running.show("unwanted")["stage"] == "cancelled" and running.effects("unwanted") == REFUNDED


def test_orders_that_compete_for_the_stock_never_oversell_it(running):
    order = running.new_order("scarce", quantity=3)
    for number in range(6):
        running.http.post("/orders", json=order | {"id": f"order-scarce-{number}"})
        running.pay(f"scarce-{number}", 300)
    results = sorted(running.result(f"scarce-{number}") for number in range(6))
    assert results == ["out of stock"] * 3 + ["shipped"] * 3
    assert running.effects("scarce")["reserved"] == 9
    assert running.ledger("SELECT cents FROM charges WHERE order_id LIKE 'order-scarce-%'") == [(300,)] * 3


def test_a_customer_sees_their_own_orders_newest_first(running):
    for name, customer in {"older": "c2", "other": "c3", "newer": "c2"}.items():
        running.place(name, customer=customer, quantity=11)
    running.result("older")
    listed = running.http.get("/orders", params={"customer": "c2"}).json()
    assert [order["id"] for order in listed] == ["order-newer", "order-older"]
    assert listed[1]["stage"] == "out of stock" and listed[1]["is_over"]
    assert running.http.get("/orders", params={"customer": "c2", "before": "order-newer"}).json() == listed[1:]


def test_bad_requests_are_refused_and_change_nothing(running):
    order = running.place("guarded")
    running.client.start("payroll", id="order-payroll", tags={"customer": "c4"})
    assert running.pay("guarded", secret="another").status_code == 401
    assert running.pay("unknown").status_code == 404
    for name in ("unknown", "payroll"):
        assert running.http.get(f"/orders/order-{name}").json() == {"detail": "There is no such order."}
    assert running.http.get("/orders", params={"customer": "c4"}).json() == []
    for bad in ({"quantity": -1}, {"customer": "two\nlines"}, {"id": "last"}):
        assert running.http.post("/orders", json=order | {"id": "order-bad"} | bad).status_code == 422
    running.wait_until_parked("guarded")
    assert running.effects("guarded") == CHARGED


@chaos
def test_workers_killed_in_the_middle_of_charges_charge_each_order_once(running):
    holds = {moment: running.hold(moment, moment) for moment in ("before", "after")}
    for name, hold in holds.items():
        running.place(name)
        wait_for(lambda hold=hold: hold.is_reached)
    assert [running.effects(name)["charges"] for name in holds] == [[], [200]]
    kill_workers(running.server)
    for name, hold in holds.items():
        running.wait_until_parked(name)
        # The dead worker's request reaches the provider only now, after the new attempt.
        hold.release()
        running.pay(name)
        assert running.result(name) == "shipped" and running.effects(name) == SHIPPED


@chaos
def test_a_parked_order_outlives_its_workers_and_remembers_its_webhooks(running):
    running.place("parked")
    running.pay("parked", 100)
    wait_for(lambda: running.show("parked").get("paid_cents"))
    running.wait_until_parked("parked")
    kill_workers(running.server)
    assert running.pay("parked", 100).json() == {"counted": False}
    assert running.show("parked")["stage"] == "awaiting payment" and running.effects("parked") == CHARGED
    running.pay("parked", 100, event="second")
    assert running.result("parked") == "shipped" and running.effects("parked") == SHIPPED


@chaos
def test_a_deploy_drains_the_old_workers_and_runs_the_new_folders_code(stopped):
    shop, old = stopped, stopped.start("release-1")
    shop.place("parked")
    shop.wait_until_parked("parked")
    hold = shop.hold("charging", "after")
    shop.place("charging")
    wait_for(lambda: hold.is_reached)

    old.terminate()
    wait_for_log(old, "Waiting for application shutdown", 2)
    wait_for(lambda: len(workers_of(old)) == 1)
    shop.client.start("checkout", {"order": shop.new_order("queued")}, id="order-queued", tags={"customer": "c1"})
    assert shop.run("charging").is_owned
    hold.release()
    assert old.wait(30) == 0 and "Traceback" not in old.log()
    assert shop.run("charging").state == "waiting" and shop.effects("charging") == CHARGED
    assert shop.run("queued").label == "waiting for a process that serves checkout"

    shutil.rmtree(shop.deploy("release-1"))
    orders = shop.deploy("release-2") / "shop/orders.py"
    orders.write_text(orders.read_text().replace('end("shipped")', 'end("shipped by the new code")'))
    shop.start("release-2")
    for name in ("parked", "charging", "queued"):
        shop.pay(name)
        assert shop.result(name) == "shipped by the new code" and shop.effects(name) == SHIPPED
    # The drained charge was recorded, so no reconcile was needed.
    assert shop.ledger("SELECT * FROM closed") == []


@chaos
def test_a_worker_with_no_web_server_takes_over_from_a_killed_one_and_refunds_after_the_time_out(stopped):
    shop, first = stopped, stopped.start_worker()
    hold = shop.hold("unpaid", "after")
    shop.client.start("checkout", {"order": shop.new_order("unpaid")}, id="order-unpaid")
    wait_for(lambda: hold.is_reached)
    second = shop.start_worker(SHOP_PAYMENT_TIMEOUT="0.1s")
    assert shop.effects("unpaid") == CHARGED and shop.ledger("SELECT * FROM closed") == []
    first.kill()
    assert shop.result("unpaid") == "refunded" and shop.effects("unpaid") == REFUNDED
    second.terminate()
    assert second.wait(30) == 0


@chaos
def test_the_demo_ships_an_order_and_leaves_nothing_after_ctrl_c(servers, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    demo = servers.spawn(sys.executable, EXAMPLES / "shop/demo.py", 0, cwd=tmp_path, env={"TMPDIR": str(scratch)})
    wait_for_log(demo, "Ctrl-C stops")
    wait_for_log(demo, "startup complete", 2)
    with httpx2.Client(
        base_url=re.search(r"The shop is at (http://127.0.0.1:\d+)", demo.log())[1], trust_env=False
    ) as http:
        http.post("/orders", json={"id": "order-1", "customer": "c1", "item": "tea", "quantity": 2, "card": "good"})
        wait_for(lambda: http.get("/orders/order-1").json()["is_over"])
        assert http.get("/orders/order-1").json().items() >= {"stage": "shipped", "paid_cents": 900}.items()
    assert list(scratch.iterdir())
    os.killpg(demo.pid, signal.SIGINT)
    assert demo.wait(30) == 0 and "Traceback" not in demo.log()
    assert not workers_of(demo) and not list(scratch.iterdir())
