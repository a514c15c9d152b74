"""The worker through the proxy, with replies to COMMIT lost on both sides of it."""

import json
import sys
import unittest
from pathlib import Path

import psycopg
from psycopg.rows import dict_row

from harness.environment import HarnessError, open_environment, output_of, process_env, url
from keys import Keyed, keyed

HERE = Path(__file__).resolve().parent
ORDERS = 40


def deliver(port: int, orders: list[tuple[str, int]]) -> list[dict[str, object]]:
    lines = "".join(json.dumps({"order": order, "amount": n}) + "\n" for order, n in orders)
    replies = output_of(sys.executable, HERE / "worker.py", input=lines, env=process_env(port))
    return [json.loads(reply) for reply in replies.splitlines()]


class WorkerTest(unittest.TestCase):
    def setUp(self) -> None:
        self.env = self.enterContext(open_environment(HERE / "../../target/clients/example-logs"))
        self.server = self.enterContext(self.env.server())
        self.env.install_ledger(self.server.port)
        self.server.sql("CREATE TABLE payment (order_id text, amount int)")

    def test_each_order_is_paid_once_through_faults_on_both_links(self) -> None:
        orders = [(f"commande n° {n}", n) for n in range(ORDERS)]
        faults = ("--rate=0.3", "--fault=cut-before,cut-after")
        with (
            self.env.service("relay", [self.server.port], *faults) as behind,
            self.env.service("proxy", [behind.port]) as proxy,
            self.env.service("relay", [proxy.port], *faults, "--seed=2") as before,
        ):
            replies = deliver(before.port, orders + orders)
            for relay in (before, behind):
                self.assertGreater(relay.stop()["faults"], ORDERS / 10)

        self.assertEqual([(reply["order"], reply["paid"]) for reply in replies], orders + orders)
        self.assertTrue(all(reply["replayed"] for reply in replies[ORDERS:]))
        paid = self.server.sql("SELECT count(*), count(DISTINCT order_id) FROM payment")
        self.assertEqual(paid, f"{ORDERS} {ORDERS}")

    def test_the_rust_side_sees_the_key_and_another_amount_is_refused(self) -> None:
        deliver(self.server.port, [("a-1", 5)])

        look_up = ("key", "a-1", "--key-scope=orders", "--json")
        found = output_of(self.env.pgretry, *look_up, env=process_env(self.server.port))
        self.assertEqual(json.loads(json.loads(found)["result"]), {"paid": 5})
        with self.assertRaisesRegex(HarnessError, "KeyMismatchError"):
            deliver(self.server.port, [("a-1", 6)])
        self.assertEqual(self.server.sql("SELECT sum(amount) FROM payment"), "5")

    def test_a_call_inside_a_transaction_is_refused(self) -> None:
        with psycopg.connect(url(self.server.port)) as connection:
            connection.execute("SELECT 1")
            with self.assertRaisesRegex(ValueError, "inside a transaction"):
                keyed(connection, "k", dict)

    def test_the_connections_own_kind_of_row_does_not_matter(self) -> None:
        with psycopg.connect(url(self.server.port), row_factory=dict_row) as connection:
            answers = [keyed(connection, "k", lambda: 5) for _ in range(2)]
        self.assertEqual(answers, [Keyed(5, replayed=False), Keyed(5, replayed=True)])
