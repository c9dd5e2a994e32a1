"""The shop's web service. Each of its processes answers requests and runs orders.

    uvicorn shop.service:app --workers 2
    jalon worker --app shop.service:open_engine    # runs orders, with no web server

It reads JALON_DB, SHOP_DATABASE_URL, SHOP_PROVIDER_URL and SHOP_WEBHOOK_SECRET. It has no sign-in: in a real shop the
customer comes from the session, and sees only their own orders.
"""

import hmac
import logging
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Annotated, Any

import httpx2
from fastapi import Depends, FastAPI, Header, HTTPException, Request
from fastapi.responses import FileResponse, JSONResponse
from pydantic import BaseModel

import jalon

from . import database
from .orders import Order, Resources, checkout

log = logging.getLogger(__name__)


@asynccontextmanager
async def open_engine() -> AsyncIterator[jalon.Engine]:
    db = database.connect()
    try:
        # The engine is entered last and so left first: the steps in flight still have their clients while it drains.
        async with (
            httpx2.AsyncClient(base_url=os.environ["SHOP_PROVIDER_URL"], timeout=30, trust_env=False) as provider,
            jalon.Engine(resources=Resources(db, provider), serve=[checkout]) as engine,
        ):
            yield engine
    finally:
        db.dispose()


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[dict[str, Any]]:
    async with open_engine() as engine:
        yield {"engine": engine, "webhook_secret": os.environ["SHOP_WEBHOOK_SECRET"].encode()}


async def engine_of(request: Request) -> jalon.Engine:
    engine: jalon.Engine = request.state.engine
    return engine


Engine = Annotated[jalon.Engine, Depends(engine_of)]
app = FastAPI(title="Shop", lifespan=lifespan)


@app.exception_handler(jalon.UnknownRun)
@app.exception_handler(jalon.RunPruned)
async def no_such_order(request: Request, error: Exception) -> JSONResponse:
    # Not the error's own text, which names the journal.
    return JSONResponse({"detail": "There is no such order."}, 404)


@app.exception_handler(jalon.InvalidInput)
async def bad_input(request: Request, error: Exception) -> JSONResponse:
    return JSONResponse({"detail": str(error)}, 422)


def describe(id: str, state: str, tags: dict[str, str], status: dict[str, Any]) -> dict[str, Any]:
    """What a customer may see. A run's error is for the staff, who have `jalon ui`."""
    is_over = state == "done" or status.get("stage") == "cancelled"
    stage = "delayed" if state == "error" and not is_over else status.get("stage", "received")
    return status | {"id": id, "customer": tags["customer"], "stage": stage, "is_over": is_over}


@app.get("/", include_in_schema=False)
async def page() -> FileResponse:
    return FileResponse(Path(__file__).with_name("page.html"))


@app.post("/orders", status_code=202)
async def place_order(order: Order, engine: Engine) -> dict[str, Any]:
    """The order is on disk when this answers. Any process that serves `checkout` may run it."""
    run = await engine.start(checkout(order), id=order.id, tags={"customer": order.customer})
    return describe(run.id, run.state, run.tags, run.status)


@app.get("/orders")
async def list_orders(customer: str, engine: Engine, before: str | None = None) -> list[dict[str, Any]]:
    """Newest first. `before` is the id of the last order on the previous page."""
    runs = await engine.runs(workflow="checkout", tags={"customer": customer}, limit=20, before=before)
    return [describe(run.id, run.state, run.tags, run.status) for run in runs]


@app.get("/orders/{id}")
async def show_order(id: str, engine: Engine) -> dict[str, Any]:
    run = await engine.inspect(id)
    if run.workflow != "checkout":
        raise jalon.UnknownRun(id)
    return describe(run.id, run.state, run.tags, run.status)


class Payment(BaseModel):
    event: str
    order: str
    cents: int


async def check_signature(request: Request, signature: Annotated[str, Header()] = "") -> None:
    expected = hmac.new(request.state.webhook_secret, await request.body(), "sha256").hexdigest()
    if not hmac.compare_digest(signature.encode(), expected.encode()):
        raise HTTPException(401, "The signature is wrong.")


@app.post("/webhooks/payments", dependencies=[Depends(check_signature)])
async def receive_payment(payment: Payment, engine: Engine) -> dict[str, bool]:
    try:
        # The provider may deliver an event many times. With its id as the key, the order gets it once.
        return {"counted": await engine.signal(payment.order, "payment", payment.cents, key=payment.event)}
    except jalon.Refused:
        # An error would only make the provider send it again.
        log.warning("Payment %s came after %s had ended", payment.event, payment.order)
        return {"counted": False}
