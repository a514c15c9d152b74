"""Places the orders of each line of standard input in one flush of SQLAlchemy. It never retries."""

import sys

import sqlalchemy
from sqlalchemy.exc import DBAPIError
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column, relationship


class Base(DeclarativeBase):
    id: Mapped[int] = mapped_column(primary_key=True)
    reference: Mapped[int]


class Line(Base):
    __tablename__ = "lines"
    order_id: Mapped[int] = mapped_column(sqlalchemy.ForeignKey("orders.id"))
    item: Mapped[int]


class Order(Base):
    __tablename__ = "orders"
    lines: Mapped[list[Line]] = relationship()


def place(engine: sqlalchemy.Engine, numbers: list[int]) -> list[str]:
    orders = [
        Order(reference=reference, lines=[Line(reference=reference, item=i) for i in range(items)])
        for reference, items in zip(numbers[::2], numbers[1::2], strict=True)
    ]
    # Without expiry, the keys are those that the INSERTs gave, and not those of a later SELECT.
    with Session(engine, expire_on_commit=False) as session, session.begin():
        session.add_all(orders)
    return [",".join(str(row.id) for row in (order, *order.lines)) for order in orders]


engine = sqlalchemy.create_engine("postgresql+psycopg://")
engine.connect().close()
print(sqlalchemy.__version__, flush=True)
for request in sys.stdin:
    try:
        print("placed", *place(engine, [int(word) for word in request.split()]), flush=True)
    except DBAPIError as error:
        print(getattr(error.orig, "sqlstate", None) or "none", *str(error.orig).split(), flush=True)
