"""The shop's saga under `jalon.testing`, with the provider called in this process."""

from contextlib import closing

import httpx2
import pytest
import sqlalchemy as sa
from service.shops import REFUNDED, SHIPPED, UNTOUCHED, effects

from jalon import testing
from jalon.integrations.sqlalchemy import metadata


class Outside:
    """The shop's database and the provider's ledger."""

    def __init__(self, example, folder):
        self._example, self._stock = example, example.database.stock
        self.db = sa.create_engine(f"sqlite:///{folder}/shop.db")
        sa.event.listen(self.db, "connect", lambda connection, _: connection.execute("PRAGMA synchronous = OFF"))
        example.database.metadata.create_all(self.db)
        metadata.create_all(self.db)
        self.ledger = example.provider.open_ledger(":memory:")
        # No card in these tests makes it send a webhook.
        self.provider = httpx2.ASGITransport(example.provider.make_app(self.ledger, "", ""))

    def reset(self, transport=None):
        with self.db.begin() as connection:
            # Each trial's steps have the same keys, so `jalon_steps` is emptied too.
            for table in (*self._example.database.metadata.sorted_tables, *metadata.sorted_tables):
                connection.execute(table.delete())
            connection.execute(self._stock.insert().values(item="tea", price_cents=100, available=10))
        self.ledger.executescript("DELETE FROM charges; DELETE FROM closed")
        provider = httpx2.AsyncClient(transport=transport or self.provider, base_url="http://127.0.0.1")
        return self._example.orders.Resources(self.db, provider)

    def checkout(self, card="silent"):
        orders = self._example.orders
        return orders.checkout(orders.Order(id="order-1", customer="c1", item="tea", quantity=2, card=card))

    @property
    def effects(self):
        charges = self.ledger.execute("SELECT cents, refunded FROM charges").fetchall()
        with self.db.connect() as connection:
            available = connection.scalar(sa.select(self._stock.c.available))
            shipped = connection.scalars(sa.text("SELECT quantity FROM shipments")).all()
        return effects([cents for cents, _ in charges], sum(it for _, it in charges), 10 - available, shipped)


@pytest.fixture
def outside(example, tmp_path):
    made = Outside(example, tmp_path)
    with closing(made.ledger):
        yield made
    made.db.dispose()


@pytest.mark.chaos
@pytest.mark.parametrize(
    ("card", "payments", "result", "expected"),
    [
        ("silent", [100, 100], "shipped", SHIPPED),
        ("expired", [], "declined", UNTOUCHED),
        ("silent", [100], "refunded", REFUNDED),
    ],
    ids=["paid", "declined", "unpaid"],
)
async def test_a_crash_at_any_point_leaves_the_same_effects(outside, card, payments, result, expected):
    def check(run, resources):
        assert (run.result, run.status["stage"], outside.effects) == (result, result, expected)

    report = await testing.crash_sweep(
        outside.checkout(card),
        script=testing.Script(signals={"payment": payments}),
        setup=outside.reset,
        check=check,
        # Second crashes take most of the time, and the longest path has each kind of step.
        crash_recovery=result == "refunded",
    )
    assert any("at the end of charge" in point for point in report.points) and not report.uncompared


@pytest.mark.parametrize("is_received", [False, True])
async def test_a_charge_whose_answer_is_lost_is_made_once(outside, is_received):
    losses = [httpx2.ReadTimeout("no answer")]

    async def lossy(request):
        if losses and not is_received:
            raise losses.pop()
        response = await outside.provider.handle_async_request(request)
        if losses:
            raise losses.pop()
        return response

    script = testing.Script(signals={"payment": [200]})
    async with testing.Engine(script=script, resources=outside.reset(httpx2.MockTransport(lossy))) as engine:
        assert (await engine.run(outside.checkout(), wait=True)).result == "shipped"
    assert not losses and outside.effects == SHIPPED


async def test_a_provider_that_stays_out_of_reach_releases_the_stock(outside):
    def refuse(request):
        raise httpx2.ConnectError("refused")

    async with testing.Engine(resources=outside.reset(httpx2.MockTransport(refuse))) as engine:
        assert (await engine.run(outside.checkout(), wait=True)).result == "not charged"
    assert outside.effects == UNTOUCHED
