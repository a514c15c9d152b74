"""The audit of orders must notice each kind of wrong outcome."""

import unittest

from harness.audit import CONFLICT, UNKNOWN, Answer
from harness.orders_audit import PLACED, Line, Order, wrong_orders

REQUEST = {10: 2, 11: 1}
KEYS = "1,5,6 2,7"
ORDERS = [Order(10, "1"), Order(11, "2")]
LINES = [Line(10, 0, "5", "1"), Line(10, 1, "6", "1"), Line(11, 0, "7", "2")]


def is_right(outcome: str, orders: list[Order], lines: list[Line], keys: str = KEYS) -> bool:
    return not list(wrong_orders([(REQUEST, Answer("order", outcome, keys))], orders, lines))


class OrdersAuditTest(unittest.TestCase):
    def test_only_an_answer_that_fits_the_rows_is_right(self) -> None:
        for outcome in (PLACED, CONFLICT, UNKNOWN, "23505", "none"):
            with self.subTest(outcome=outcome):
                self.assertEqual(is_right(outcome, ORDERS, LINES), outcome in (PLACED, UNKNOWN))
                self.assertEqual(is_right(outcome, [], []), outcome in (CONFLICT, UNKNOWN))

    def test_each_key_must_be_the_one_in_its_row(self) -> None:
        for keys in ("3,5,6 2,7", "2,5,6 1,7", "1,6,5 2,7", "1,5,6"):
            self.assertFalse(is_right(PLACED, ORDERS, LINES, keys), keys)

    def test_a_program_that_learns_no_keys_of_lines_is_held_to_those_of_orders(self) -> None:
        for keys, faults in (("1 2", 0), ("2 1", 1)):
            told = [(REQUEST, Answer("order", PLACED, keys))]
            self.assertEqual(len([*wrong_orders(told, ORDERS, LINES, told_of_lines=False)]), faults)

    def test_a_line_must_point_at_its_own_order(self) -> None:
        for order in ("1", "99"):
            self.assertFalse(is_right(PLACED, ORDERS, [*LINES[:2], Line(11, 0, "7", order)]))

    def test_even_an_unknown_outcome_stores_everything_once_or_nothing(self) -> None:
        self.assertFalse(is_right(UNKNOWN, [*ORDERS, Order(11, "3")], LINES))
        self.assertFalse(is_right(UNKNOWN, ORDERS, [*LINES, Line(11, 0, "8", "2")]))
        self.assertFalse(is_right(UNKNOWN, ORDERS, LINES[1:]))
        self.assertFalse(is_right(UNKNOWN, ORDERS[:1], LINES[:2]))

    def test_an_order_that_nobody_asked_for_is_wrong(self) -> None:
        self.assertFalse(is_right(PLACED, [*ORDERS, Order(12, "3")], LINES))
