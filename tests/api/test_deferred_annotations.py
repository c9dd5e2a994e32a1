"""From Python 3.14 an annotation may name a class that is defined further down, with no quotes."""

import sys

HEAD = "" if sys.version_info >= (3, 14) else "from __future__ import annotations\n"
FLOW = """
import dataclasses
import sqlalchemy
import jalon
from jalon.integrations.sqlalchemy import transaction

def customer_of(order: Order) -> str:
    return order.customer

@jalon.step(limiter=jalon.Limiter("bank", concurrency=1, by=customer_of))
def pay(order: Order) -> Receipt:
    return Receipt(order)

@pay.reconcile
def paid(order: Order) -> Receipt:
    raise jalon.NotApplied

@transaction(sqlalchemy.create_engine("sqlite:///shop.db"))
def keep(connection, receipt: Receipt) -> Receipt:
    return receipt

class Shop:
    @jalon.step
    def ship(self, receipt: Receipt) -> list[Receipt]:
        return [receipt]

shop = Shop()

@jalon.workflow
async def main(order: Order) -> str:
    return (await shop.ship(await keep(await pay(order))))[0].order.customer

@dataclasses.dataclass
class Receipt:
    order: Order

@dataclasses.dataclass
class Order:
    customer: str
"""


def test_steps_and_workflows_may_name_classes_that_come_later(project):
    (project.folder / "flow.py").write_text(HEAD + FLOW)
    assert project.json("run", "flow.py:main", "--input", '{"order": {"customer": "c1"}}')["result"] == "c1"
