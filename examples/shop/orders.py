"""The order saga: reserve the stock, charge the card, wait for the money, and ship. Undo it if the payment fails."""

import os
from dataclasses import dataclass

import httpx2
import sqlalchemy as sa
from pydantic import BaseModel, Field

import jalon
from jalon.integrations.sqlalchemy import transaction

from .database import shipments, stock

PAYMENT_TIMEOUT = os.environ.get("SHOP_PAYMENT_TIMEOUT", "1h")


@dataclass
class Resources:
    """What the steps find in `jalon.current().resources`. Each process has its own, and none is recorded."""

    db: sa.Engine
    provider: httpx2.AsyncClient


class Order(BaseModel):
    # The buyer's page chooses it, so an order that is sent twice is placed once.
    id: str = Field(pattern=r"^order-[a-z0-9-]{1,64}$")
    customer: str = Field(min_length=1, max_length=100)
    item: str = Field(pattern=r"^[a-z ]{1,100}$")
    quantity: int = Field(ge=1, le=1000)
    # The provider's token for a card. Never send a card's number: the journal keeps a run's input.
    card: str = Field(max_length=100)


class OutOfStock(Exception):
    pass


class Declined(Exception):
    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason


@transaction(lambda resources: resources.db, raises=[OutOfStock])
def reserve(connection: sa.Connection, order: Order) -> int:
    """Take the items out of the stock, and return their total price in cents."""
    price_cents: int | None = connection.scalar(
        stock.update()
        .where(stock.c.item == order.item, stock.c.available >= order.quantity)
        .values(available=stock.c.available - order.quantity)
        .returning(stock.c.price_cents)
    )
    if price_cents is None:
        raise OutOfStock(order.item)
    return price_cents * order.quantity


@transaction(lambda resources: resources.db, retries=10)
def release(connection: sa.Connection, order: Order) -> None:
    connection.execute(
        stock.update().where(stock.c.item == order.item).values(available=stock.c.available + order.quantity)
    )


@transaction(lambda resources: resources.db, retries=10)
def ship(connection: sa.Connection, order: Order) -> None:
    connection.execute(shipments.insert().values(order_id=order.id, item=order.item, quantity=order.quantity))


def provider() -> httpx2.AsyncClient:
    resources: Resources = jalon.current().resources
    return resources.provider


def reference() -> str:
    """Names one attempt to charge. The reconcile of that attempt gets the same name."""
    return f"{jalon.current().key}-{jalon.current().attempt}"


@jalon.step(effect="once", raises=[Declined], retries=jalon.Retry(5, on=httpx2.HTTPError))
async def charge(order: Order, cents: int) -> int:
    """Return the charge's id. The provider charges again for each request, so this must never be repeated blindly."""
    payment = {"reference": reference(), "order": order.id, "card": order.card, "cents": cents}
    try:
        response = await provider().post("/charges", json=payment)
    except httpx2.ConnectError as error:
        raise jalon.NotApplied("The provider is out of reach, so nothing was sent") from error
    if response.status_code == 402:
        raise Declined(response.json()["detail"])
    return int(response.raise_for_status().json()["id"])


@charge.reconcile
async def find_charge(order: Order, cents: int) -> int:
    """Called after a crash or an error, before any retry. If it can't tell, the order waits for `jalon resolve`."""
    # A look-up would miss a request that is still on its way. Closing the reference makes the provider refuse that one.
    response = await provider().post(f"/references/{reference()}/close")
    if (charge_id := response.raise_for_status().json()["charge"]) is None:
        raise jalon.NotApplied
    return int(charge_id)


@jalon.step(effect="idempotent", retries=10)
async def refund(charge_id: int) -> None:
    (await provider().post(f"/charges/{charge_id}/refund")).raise_for_status()


@jalon.workflow
async def checkout(order: Order) -> str:
    jalon.status(stage="reserving", item=order.item, quantity=order.quantity)
    try:
        total_cents = await reserve(order)
    except OutOfStock:
        return end("out of stock")

    jalon.status(stage="charging", total_cents=total_cents, paid_cents=0)
    try:
        charge_id = await charge(order, total_cents)
    except Declined as declined:
        await release(order)
        return end("declined", reason=declined.reason)
    except jalon.StepFailed:
        await release(order)
        return end("not charged", reason="The payment provider could not take the payment.")

    jalon.status(stage="awaiting payment")
    paid_cents = 0
    try:
        while paid_cents < total_cents:
            paid_cents += await jalon.signal("payment", int, timeout=PAYMENT_TIMEOUT)
            jalon.status(paid_cents=paid_cents)
    except jalon.Expired:
        await refund(charge_id)
        await release(order)
        return end("refunded", reason="The payment did not arrive in time.")
    except jalon.Cancelled:
        await refund(charge_id)
        await release(order)
        end("cancelled")
        raise

    await ship(order)
    return end("shipped")


def end(stage: str, reason: str = "") -> str:
    jalon.status(stage=stage, reason=reason)
    jalon.logger.info("The order ended: %s", stage)
    return stage
