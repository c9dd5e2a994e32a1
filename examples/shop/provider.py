"""A fake payment provider, with a ledger of its own. The shop reaches it only over HTTP.

The card `good` pays in two parts, `silent` is charged and never pays, and any other is declined. Each webhook is
delivered twice, as a real provider's may be.
"""

import asyncio
import hmac
import json
import sqlite3
from contextlib import suppress
from typing import Any

import httpx2
from fastapi import BackgroundTasks, FastAPI, HTTPException
from pydantic import BaseModel

SCHEMA = """
    CREATE TABLE charges (id INTEGER PRIMARY KEY, reference TEXT, order_id TEXT, cents INTEGER, refunded DEFAULT 0);
    CREATE TABLE closed (reference TEXT PRIMARY KEY);
"""
PAUSE_SECONDS = 0.5


class Charge(BaseModel):
    reference: str
    order: str
    card: str
    cents: int


def open_ledger(path: str) -> sqlite3.Connection:
    ledger = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
    ledger.executescript(SCHEMA)
    return ledger


def make_app(ledger: sqlite3.Connection, webhook_url: str, secret: str) -> FastAPI:
    """The routes never await, so each sees and changes the ledger with no other in between."""
    app = FastAPI(title="Payment provider")

    @app.post("/charges")
    async def create_charge(charge: Charge, later: BackgroundTasks) -> dict[str, Any]:
        if ledger.execute("SELECT 1 FROM closed WHERE reference = ?", [charge.reference]).fetchone():
            raise HTTPException(409, "That reference has been closed.")
        if charge.card not in ("good", "silent"):
            raise HTTPException(402, f"The card {charge.card} was declined.")
        row = [charge.reference, charge.order, charge.cents]
        id = ledger.execute("INSERT INTO charges (reference, order_id, cents) VALUES (?, ?, ?)", row).lastrowid
        if charge.card == "good":
            for part, cents in enumerate([charge.cents // 2, charge.cents - charge.cents // 2]):
                later.add_task(deliver, {"event": f"payment-{id}-{part}", "order": charge.order, "cents": cents})
        return {"id": id}

    @app.post("/references/{reference}/close")
    async def close_reference(reference: str) -> dict[str, Any]:
        """Give the charge with this reference, if there is one. None is made with it from now on."""
        ledger.execute("INSERT OR IGNORE INTO closed VALUES (?)", [reference])
        found = ledger.execute("SELECT id FROM charges WHERE reference = ?", [reference]).fetchone()
        return {"charge": found and found[0]}

    @app.post("/charges/{id}/refund")
    async def refund(id: int) -> None:
        if not ledger.execute("UPDATE charges SET refunded = 1 WHERE id = ?", [id]).rowcount:
            raise HTTPException(404, "There is no such charge.")

    async def deliver(event: dict[str, Any]) -> None:
        body, delivered = json.dumps(event).encode(), 0
        signature = hmac.new(secret.encode(), body, "sha256").hexdigest()
        headers = {"Content-Type": "application/json", "Signature": signature}
        async with httpx2.AsyncClient(headers=headers, trust_env=False) as client:
            while delivered < 2:
                await asyncio.sleep(PAUSE_SECONDS)
                with suppress(httpx2.TransportError):
                    delivered += (await client.post(webhook_url, content=body)).is_success

    return app
