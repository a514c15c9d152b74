"""The audit must notice each kind of wrong outcome."""

import unittest

from harness.audit import CONFLICT, PAID, UNKNOWN, Answer, wrong_outcomes


class AuditTest(unittest.TestCase):
    def test_only_an_answer_that_fits_the_rows_is_right(self) -> None:
        right = {(PAID, 1), (CONFLICT, 0), (UNKNOWN, 0), (UNKNOWN, 1)}
        for outcome in (PAID, CONFLICT, UNKNOWN, "26000", "none"):
            for rows in range(3):
                with self.subTest(outcome=outcome, rows=rows):
                    wrong = list(wrong_outcomes({1: Answer("credit", outcome)}, {1: ["7"] * rows}))
                    self.assertEqual(len(wrong), 0 if (outcome, rows) in right else 1)

    def test_a_receipt_must_be_the_one_in_the_row(self) -> None:
        told = {1: Answer("fee", PAID, "7")}
        self.assertFalse(list(wrong_outcomes(told, {1: ["7"]})))
        self.assertTrue(list(wrong_outcomes(told, {1: ["8"]})))

    def test_a_row_that_nobody_ordered_is_wrong(self) -> None:
        self.assertTrue(list(wrong_outcomes({}, {1: ["7"]})))
