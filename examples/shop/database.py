"""The shop's own tables. To create and fill them: python -m shop.database"""

import os

import sqlalchemy as sa

metadata = sa.MetaData()
stock = sa.Table(
    "stock",
    metadata,
    sa.Column("item", sa.Text, primary_key=True),
    sa.Column("price_cents", sa.Integer, nullable=False),
    sa.Column("available", sa.Integer, nullable=False),
)
shipments = sa.Table(
    "shipments",
    metadata,
    sa.Column("order_id", sa.Text, nullable=False),
    sa.Column("item", sa.Text, nullable=False),
    sa.Column("quantity", sa.Integer, nullable=False),
)


def connect() -> sa.Engine:
    return sa.create_engine(os.environ["SHOP_DATABASE_URL"])


def create(db: sa.Engine) -> None:
    metadata.create_all(db)
    with db.begin() as connection:
        connection.execute(stock.insert().values([("tea", 450, 100), ("teapot", 3200, 3)]))


if __name__ == "__main__":
    create(connect())
