"""The example shop under real servers, with a payment provider whose answers a test can hold back."""

import hmac
import itertools
import json
import os
import re
import shutil
import signal
import socket
import sqlite3
import subprocess
import sys
import threading
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import httpx2
import sqlalchemy as sa
import uvicorn
from starlette.requests import Request
from support.liveness import free_port, is_alive, wait_for
from support.project import JALON
from support.world import until

import jalon

EXAMPLES = Path(__file__).parents[2] / "examples"
SECRET = "a-secret-for-tests"


class Servers(ExitStack):
    """Each process leads a group, so that its workers end with it."""

    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        self._numbers = itertools.count()

    def spawn(self, *command, cwd, env):
        log = self.folder / f"process-{next(self._numbers)}.log"
        with log.open("w") as file:
            streams = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file}
            process = subprocess.Popen(
                list(map(str, command)), cwd=cwd, env=os.environ | env, start_new_session=True, **streams
            )
        process.log = log.read_text
        self.callback(_end_group, process)
        return process


def _end_group(process):
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    # Pytest shows this if the test has failed.
    print(process.log())


def wait_for_log(process, text, times=1):
    wait_for(lambda: process.poll() is not None or process.log().count(text) >= times)
    assert process.log().count(text) >= times, process.log()


def workers_of(server):
    started = map(int, re.findall(r"Started server process \[(\d+)\]", server.log()))
    return [pid for pid in started if is_alive(pid)]


def kill_workers(server):
    """Return once uvicorn has replaced both."""
    workers, started = workers_of(server), server.log().count("startup complete")
    assert len(workers) == 2
    for pid in workers:
        os.kill(pid, signal.SIGKILL)
    wait_for_log(server, "startup complete", started + 2)


class Hold:
    """Keeps an order's first charge request, "before" or "after" the provider has acted on it."""

    def __init__(self, moment):
        self.moment = moment
        self.is_reached = self.is_released = self.is_over = False

    async def wait_at(self, moment):
        if moment == self.moment:
            self.is_reached = True
            await until(lambda: self.is_released, 100)

    def release(self):
        self.is_released = True
        wait_for(lambda: self.is_over)


class Shop(Servers):
    """One journal, shop database and provider, for any number of deploys. `postgres` is a server, or None."""

    def __init__(self, example, folder, postgres=None):
        super().__init__(folder)
        self.port, self._holds = free_port(), {}
        address = f"http://127.0.0.1:{self.port}"
        journal = postgres.new_database() if postgres else str(folder / "journal.db")
        url = postgres.new_database().replace(":", "+psycopg:", 1) if postgres else f"sqlite:///{folder}/shop.db"
        self.db, self._stock = sa.create_engine(url, poolclass=sa.NullPool), example.database.stock
        example.database.create(self.db)
        ledger = self.enter_context(closing(example.provider.open_ledger(str(folder / "ledger.db"))))
        self.env = {
            "JALON_DB": journal,
            "JALON_HOME": str(folder / "home"),
            "SHOP_DATABASE_URL": url,
            "SHOP_PROVIDER_URL": self._serve(example.provider.make_app(ledger, f"{address}/webhooks/payments", SECRET)),
            "SHOP_WEBHOOK_SECRET": SECRET,
        }
        self.client = self.enter_context(jalon.Client(journal))
        # A connection for each request, so that both workers get some.
        headers = {"Connection": "close"}
        self.http = self.enter_context(httpx2.Client(base_url=address, headers=headers, trust_env=False, timeout=30))

    def _serve(self, provider):
        async def holding(scope, receive, send):
            body = await Request(scope, receive).body()
            order = json.loads(body)["order"] if scope["path"] == "/charges" else None
            hold = self._holds.pop(order, Hold(None))

            async def receive_again():
                return {"type": "http.request", "body": body}

            async def send_late(message):
                await hold.wait_at("after")
                await send(message)

            await hold.wait_at("before")
            await provider(scope, receive_again, send_late)
            hold.is_over = True

        listener = self.enter_context(socket.create_server(("127.0.0.1", 0)))
        options = {"lifespan": "off", "log_config": None, "loop": "asyncio", "timeout_graceful_shutdown": 0}
        server = uvicorn.Server(uvicorn.Config(holding, **options))
        thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
        thread.start()
        self.callback(thread.join)
        self.callback(setattr, server, "should_exit", True)
        return f"http://127.0.0.1:{listener.getsockname()[1]}"

    def hold(self, order, moment):
        self._holds[f"order-{order}"] = hold = Hold(moment)
        return hold

    def deploy(self, release="release-1"):
        if not (self.folder / release).exists():
            shutil.copytree(EXAMPLES / "shop", self.folder / release / "shop")
        return self.folder / release

    def start(self, release="release-1"):
        options = ["--port", self.port, "--workers", 2, "--no-access-log"]
        command = [sys.executable, "-m", "uvicorn", "shop.service:app", "--host", "127.0.0.1", *options]
        self.server = self.spawn(*command, cwd=self.deploy(release), env=self.env)
        wait_for_log(self.server, "startup complete", 2)
        return self.server

    def start_worker(self, **env):
        command = [JALON, "worker", "--app", "shop.service:open_engine"]
        worker = self.spawn(*command, cwd=self.deploy(), env=self.env | env)
        wait_for_log(worker, "Serving on")
        return worker

    def new_order(self, name, **changes):
        """An order for 2 of an item of its own, which has 10 in stock at 100 cents."""
        with self.db.begin() as connection:
            connection.execute(self._stock.insert().values(item=name, price_cents=100, available=10))
        return {"id": f"order-{name}", "customer": "c1", "item": name, "quantity": 2, "card": "silent"} | changes

    def place(self, name, **changes):
        self.http.post("/orders", json=(order := self.new_order(name, **changes))).raise_for_status()
        return order

    def pay(self, name, cents=200, event="first", secret=SECRET):
        body = json.dumps({"event": event, "order": f"order-{name}", "cents": cents}).encode()
        signature = hmac.new(secret.encode(), body, "sha256").hexdigest()
        headers = {"Content-Type": "application/json", "Signature": signature}
        return self.http.post("/webhooks/payments", content=body, headers=headers)

    def show(self, name):
        return self.http.get(f"/orders/order-{name}").raise_for_status().json()

    def run(self, name):
        return self.client.inspect(f"order-{name}")

    def result(self, name):
        return self.client.result(f"order-{name}", timeout=30)

    def wait_until_parked(self, name):
        wait_for(lambda: (run := self.run(name)).waiting_for and not (run.is_owned or run.is_ready))
        assert [wait["name"] for wait in self.run(name).waiting_for] == ["payment"]

    def ledger(self, sql, *values):
        with closing(sqlite3.connect(self.folder / "ledger.db")) as connection:
            return connection.execute(sql, values).fetchall()

    def effects(self, name):
        """What the order has done, by the provider's ledger and the shop's database."""
        charges = self.ledger("SELECT cents, refunded FROM charges WHERE order_id = ?", f"order-{name}")
        with self.db.connect() as connection:
            available = connection.scalar(sa.text("SELECT available FROM stock WHERE item = :it"), {"it": name})
            shipped = connection.scalars(sa.text("SELECT quantity FROM shipments WHERE item = :it"), {"it": name}).all()
        return effects([cents for cents, _ in charges], sum(it for _, it in charges), 10 - available, shipped)


def effects(charges=(), refunds=0, reserved=0, shipped=()):
    return {"charges": list(charges), "refunds": refunds, "reserved": reserved, "shipped": list(shipped)}


UNTOUCHED = effects()
CHARGED = effects(charges=[200], reserved=2)
SHIPPED = effects(charges=[200], reserved=2, shipped=[2])
REFUNDED = effects(charges=[200], refunds=1)
