"""Makes the payments on standard input with psycopg or asyncpg. It never retries."""

import asyncio
import sys
from collections.abc import Iterator

import asyncpg
import psycopg


def orders() -> Iterator[tuple[str, int, int, int]]:
    for line in sys.stdin:
        kind, payment, account, amount = line.split()
        yield kind, int(payment), int(account), int(amount)


def report(error: Exception) -> None:
    message = str(error).partition("\n")[0]
    print(getattr(error, "sqlstate", None) or "none", message, flush=True)


def pay_with_psycopg(
    db: psycopg.Connection, kind: str, payment: int, account: int, amount: int
) -> object:
    if kind == "fee":
        fee = "INSERT INTO payment (id, amount) VALUES (%s, %s) RETURNING receipt"
        return db.execute(fee, (payment, amount)).fetchall()[0][0]
    with db.transaction():
        if kind == "credit":
            db.execute("UPDATE account SET balance = balance + %s WHERE id = %s", (amount, account))
        else:
            amount = -amount
            read = "SELECT balance FROM account WHERE id = %s FOR UPDATE"
            [(balance,)] = db.execute(read, (account,))
            db.execute("UPDATE account SET balance = %s WHERE id = %s", (balance + amount, account))
        record = "INSERT INTO payment (id, account, amount) VALUES (%s, %s, %s)"
        db.execute(record, (payment, account, amount))
    return ""


def serve_with_psycopg() -> None:
    with psycopg.connect(autocommit=True) as db:
        print(psycopg.__version__, flush=True)
        for order in orders():
            try:
                print("paid", pay_with_psycopg(db, *order), flush=True)
            except psycopg.Error as error:
                report(error)


async def pay_with_asyncpg(
    pool: "asyncpg.Pool[asyncpg.Record]", kind: str, payment: int, account: int, amount: int
) -> object:
    if kind == "fee":
        fee = "INSERT INTO payment (id, amount) VALUES ($1, $2) RETURNING receipt"
        return await pool.fetchval(fee, payment, amount)
    async with pool.acquire() as db, db.transaction():
        if kind == "credit":
            credit = "UPDATE account SET balance = balance + $1 WHERE id = $2"
            await db.execute(credit, amount, account)
        else:
            amount = -amount
            read = "SELECT balance FROM account WHERE id = $1 FOR UPDATE"
            balance = await db.fetchval(read, account)
            debit = "UPDATE account SET balance = $1 WHERE id = $2"
            await db.execute(debit, balance + amount, account)
        record = "INSERT INTO payment (id, account, amount) VALUES ($1, $2, $3)"
        await db.execute(record, payment, account, amount)
    return ""


async def serve_with_asyncpg() -> None:
    async with asyncpg.create_pool(min_size=1, max_size=1) as pool:
        print(asyncpg.__version__, flush=True)
        for order in orders():
            try:
                print("paid", await pay_with_asyncpg(pool, *order), flush=True)
            except (asyncpg.PostgresError, asyncpg.InterfaceError, OSError) as error:
                report(error)


if __name__ == "__main__":
    if sys.argv[1] == "psycopg":
        serve_with_psycopg()
    else:
        asyncio.run(serve_with_asyncpg())
