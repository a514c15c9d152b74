"""Pays each order on standard input once, however often it is delivered.

    echo '{"order": "a-1", "amount": 5}' | pgretry run --url "$URL" -- python worker.py

The proxy retries whatever goes wrong between itself and the server. The key covers the rest: the
link to the proxy, a proxy that restarts, and an order that arrives twice.
"""

import json
import sys
import time
from datetime import timedelta
from typing import Any

import psycopg

from keys import Keyed, keyed

ATTEMPTS = 20
PAY = "INSERT INTO payment (order_id, amount) VALUES (%s, %s)"


def pay(connection: psycopg.Connection[Any], order: str, amount: int) -> Keyed:
    def work() -> dict[str, int]:
        connection.execute(PAY, (order, amount))
        return {"paid": amount}

    request = str(amount).encode()
    return keyed(connection, order, work, scope="orders", request=request, retention=timedelta(7))


def pay_until_answered(order: str, amount: int) -> Keyed:
    """Connects as the PG* variables say."""
    attempt = 1
    while True:
        try:
            with psycopg.connect(autocommit=True) as connection:
                return pay(connection, order, amount)
        except psycopg.OperationalError:
            # A lost link, a conflict, or a key that is still held: the key makes another try safe.
            if attempt == ATTEMPTS:
                raise
            time.sleep(min(0.01 * 2**attempt, 3))
            attempt += 1


def main() -> None:
    for line in sys.stdin:
        message = json.loads(line)
        paid = pay_until_answered(message["order"], message["amount"])
        print(json.dumps({"order": message["order"], "replayed": paid.replayed} | paid.value))


if __name__ == "__main__":
    main()
