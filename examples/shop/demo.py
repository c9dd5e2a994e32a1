"""Serve the shop and a fake payment provider on 127.0.0.1, from a temporary folder, until Ctrl-C.

python examples/shop/demo.py [PORT]
"""

import argparse
import os
import secrets
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

import httpx2
import uvicorn

EXAMPLES = Path(__file__).resolve().parent.parent
HOST = "127.0.0.1"


def available_port(wanted: int) -> int:
    try:
        with socket.create_server((HOST, wanted)) as listener:
            return int(listener.getsockname()[1])
    except (OSError, OverflowError) as error:
        sys.exit(f"Can't listen on port {wanted}: {error}. Choose another, as in: make demo-service PORT=8001")


def start_provider(ledger: Path, webhook_url: str, secret: str) -> str:
    """In a thread, which gets no Ctrl-C, so that it still answers while the shop drains."""
    from shop import provider

    listener = socket.create_server((HOST, 0))
    app = provider.make_app(provider.open_ledger(str(ledger)), webhook_url, secret)
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning"))
    threading.Thread(target=server.run, args=[[listener]], daemon=True).start()
    return f"http://{HOST}:{listener.getsockname()[1]}"


def wait_until_serving(shop: subprocess.Popen[bytes], address: str) -> None:
    while shop.poll() is None:
        with suppress(httpx2.TransportError):
            httpx2.get(address, trust_env=False)
            return
        time.sleep(0.05)
    sys.exit("The shop did not start.")


def serve(folder: Path, port: int) -> None:
    address, secret, journal = f"http://{HOST}:{port}", secrets.token_hex(16), str(folder / "journal.db")
    os.environ.update(
        JALON_DB=journal,
        SHOP_DATABASE_URL=f"sqlite:///{folder}/shop.db",
        SHOP_PROVIDER_URL=start_provider(folder / "ledger.db", f"{address}/webhooks/payments", secret),
        SHOP_WEBHOOK_SECRET=secret,
        SHOP_PAYMENT_TIMEOUT="15s",
    )
    subprocess.run([sys.executable, "-m", "shop.database"], cwd=EXAMPLES, check=True)
    options = ["--host", HOST, "--port", str(port), "--workers", "2", "--no-access-log"]
    with subprocess.Popen([sys.executable, "-m", "uvicorn", "shop.service:app", *options], cwd=EXAMPLES) as shop:
        try:
            wait_until_serving(shop, address)
            print(f"\nThe shop is at {address}")
            print("Place an order. Then kill -9 a server process named above, and the order still goes on.")
            print(f"To see the runs: jalon workflows --all --db {shlex.quote(journal)}")
            print("Ctrl-C stops the shop and deletes its files.", flush=True)
            sys.exit(shop.wait())
        finally:
            shop.terminate()
            shop.wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("port", type=int, nargs="?", default=8000, help="default: 8000; 0 takes any free port")
    port = available_port(parser.parse_args().port)
    sys.path[0] = str(EXAMPLES)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="jalon-shop-") as folder, suppress(KeyboardInterrupt):
        serve(Path(folder), port)


if __name__ == "__main__":
    main()
