"""Each anomaly in its smallest history, and generated histories that have none."""

import random
import unittest
from collections import defaultdict

from list_append.checker import check
from list_append.history import Append, Level, Lists, Operation, Outcome, Read, Transaction

X, Y, Z, W = range(4)


def transaction(
    *operations: Operation, outcome: Outcome = Outcome.COMMITTED, at: float | None = None
) -> Transaction:
    """All overlap in time, except those that are given one."""
    start, end = (0.0, 100.0) if at is None else (at, at + 0.5)
    return Transaction(0, operations, start, end, outcome)


def names(final: Lists, *history: Transaction, level: Level = Level.SERIALIZABLE) -> set[str]:
    for number, each in enumerate(history):
        each.id = number
    return {anomaly.name for anomaly in check(history, final, level)}


class Cycles(unittest.TestCase):
    def test_g0(self) -> None:
        history = transaction(Append(X, 1), Append(Y, 2)), transaction(Append(X, 3), Append(Y, 4))
        self.assertEqual(names({X: [1, 3], Y: [4, 2]}, *history), {"G0"})
        self.assertEqual(names({X: [1, 3], Y: [2, 4]}, *history), set())

    def test_g1c(self) -> None:
        history = transaction(Append(X, 1), Read(Y, [2])), transaction(Append(Y, 2), Read(X, [1]))
        self.assertEqual(names({X: [1], Y: [2]}, *history), {"G1c"})

    def test_read_skew_is_forbidden_at_both_levels(self) -> None:
        history = transaction(Read(X, []), Read(Y, [2])), transaction(Append(X, 1), Append(Y, 2))
        for level in (Level.SERIALIZABLE, Level.REPEATABLE_READ):
            self.assertEqual(names({X: [1], Y: [2]}, *history, level=level), {"G-single"})

    def test_lost_update(self) -> None:
        history = transaction(Read(X, []), Append(X, 1)), transaction(Read(X, []), Append(X, 2))
        self.assertEqual(names({X: [1, 2]}, *history, level=Level.REPEATABLE_READ), {"G-single"})

    def test_write_skew_is_forbidden_only_at_serializable(self) -> None:
        history = transaction(Read(X, []), Append(Y, 1)), transaction(Read(Y, []), Append(X, 2))
        self.assertEqual(names({X: [2], Y: [1]}, *history), {"G2"})
        self.assertEqual(names({X: [2], Y: [1]}, *history, level=Level.REPEATABLE_READ), set())

    def test_long_fork(self) -> None:
        writers = transaction(Append(X, 1)), transaction(Append(Y, 2))
        readers = transaction(Read(X, [1]), Read(Y, [])), transaction(Read(X, []), Read(Y, [2]))
        found = names({X: [1], Y: [2]}, *writers, *readers, level=Level.REPEATABLE_READ)
        self.assertEqual(found, {"G-nonadjacent"})

    def test_stale_read(self) -> None:
        write, between = transaction(Append(X, 1), at=1), transaction(Read(Z, []), at=2)
        late, overlapping = transaction(Read(X, []), at=3), transaction(Read(X, []), at=1.2)
        self.assertEqual(names({X: [1]}, write, between, late), {"G-single-realtime"})
        self.assertEqual(names({X: [1]}, write, between, overlapping), set())

    def test_stale_read_after_overlapping_transactions(self) -> None:
        write, beside = transaction(Append(X, 1), at=1), transaction(Read(Z, []), at=1.2)
        late = transaction(Read(X, []), at=3)
        self.assertEqual(names({X: [1]}, write, beside, late), {"G-single-realtime"})

    def test_one_cycle_does_not_hide_the_next(self) -> None:
        writes = transaction(Append(X, 1), Append(Y, 2)), transaction(Append(X, 3), Append(Y, 4))
        skew = (
            transaction(Read(X, [1, 3]), Read(Z, []), Append(W, 5)),
            transaction(Read(W, []), Append(Z, 6)),
        )
        final = {X: [1, 3], Y: [4, 2], Z: [6], W: [5]}
        self.assertEqual(names(final, *writes, *skew), {"G0", "G2"})

    def test_appends_against_the_clock(self) -> None:
        history = transaction(Append(X, 1), at=1), transaction(Append(X, 2), at=2)
        self.assertEqual(names({X: [2, 1]}, *history), {"G0-realtime"})


class Elements(unittest.TestCase):
    def test_a_failed_append_that_is_stored_or_read(self) -> None:
        failed = transaction(Append(X, 1), outcome=Outcome.FAILED)
        self.assertEqual(names({}, failed), set())
        self.assertEqual(names({X: [1]}, failed), {"G1a"})
        self.assertIn("G1a", names({}, failed, transaction(Read(X, [1]))))

    def test_intermediate_read(self) -> None:
        history = transaction(Append(X, 1), Append(X, 2)), transaction(Read(X, [1]))
        self.assertIn("G1b", names({X: [1, 2]}, *history))

    def test_duplicate_lost_and_garbage(self) -> None:
        append = transaction(Append(X, 1))
        self.assertEqual(names({X: [1, 1]}, append), {"duplicate append"})
        self.assertEqual(names({}, append), {"lost append"})
        self.assertEqual(names({X: [1, 9]}, append), {"garbage read"})

    def test_incompatible_order(self) -> None:
        history = transaction(Append(X, 1)), transaction(Append(X, 2)), transaction(Read(X, [2]))
        self.assertEqual(names({X: [1, 2]}, *history), {"incompatible order"})

    def test_a_transaction_against_itself(self) -> None:
        self.assertIn("internal", names({X: [1]}, transaction(Append(X, 1), Read(X, []))))
        self.assertIn("internal", names({X: [1]}, transaction(Read(X, [1]), Append(X, 1))))
        self.assertIn("internal", names({X: [2, 1]}, transaction(Append(X, 1), Append(X, 2))))
        changed = transaction(Read(X, []), Read(X, [1]))
        self.assertIn("internal", names({X: [1]}, transaction(Append(X, 1)), changed))


class UnknownOutcomes(unittest.TestCase):
    def setUp(self) -> None:
        operations = Append(X, 1), Read(X, [1]), Append(Y, 2), Read(Z)
        self.unknown = transaction(*operations, outcome=Outcome.UNKNOWN, at=1)

    def test_all_or_nothing(self) -> None:
        self.assertEqual(names({}, self.unknown), set())
        self.assertEqual(names({X: [1], Y: [2]}, self.unknown), set())
        self.assertEqual(names({X: [1]}, self.unknown), {"lost append"})

    def test_it_may_commit_late(self) -> None:
        later = transaction(Read(X, []), at=5)
        self.assertEqual(names({X: [1], Y: [2]}, self.unknown, later), set())

    def test_once_read_it_must_stay(self) -> None:
        self.assertIn("lost append", names({}, self.unknown, transaction(Read(X, [1]))))

    def test_it_takes_part_in_cycles(self) -> None:
        skewed = transaction(Read(X, []), Read(Y, [2]))
        self.assertEqual(names({X: [1], Y: [2]}, self.unknown, skewed), {"G-single"})


def snapshot_history(seed: int, overlap: int) -> tuple[Lists, list[Transaction]]:
    """From a model of snapshot isolation, in which the first committer wins."""
    draw = random.Random(seed)
    lists: dict[int, list[int]] = defaultdict(list)
    history: list[Transaction] = []
    running: list[tuple[Transaction, dict[int, list[int]]]] = []
    for now in range(0, 400, 2):
        snapshot = {key: list(lists[key]) for key in (X, Y, Z, W)}
        view = {key: list(elements) for key, elements in snapshot.items()}
        operations: list[Operation] = []
        for element in range(now * 3, now * 3 + 3):
            if draw.random() < 0.6:
                operations.append(Read(key := draw.randrange(4), list(view[key])))
            else:
                operations.append(Append(key := draw.randrange(4), element))
                view[key].append(element)
        running.append((Transaction(0, operations, now, 0, Outcome.FAILED), snapshot))
        if len(running) > overlap:
            ending, snapshot = running.pop(draw.randrange(len(running)))
            if all(lists[append.key] == snapshot[append.key] for append in ending.appends):
                ending.outcome = Outcome.COMMITTED
                for append in ending.appends:
                    lists[append.key].append(append.element)
            if draw.random() < 0.1:
                ending.outcome = Outcome.UNKNOWN
            ending.end = now + 1
            history.append(ending)
    return lists, history


class Generated(unittest.TestCase):
    def test_serial_histories_have_no_anomaly(self) -> None:
        for seed in range(10):
            final, history = snapshot_history(seed, overlap=0)
            self.assertEqual(names(final, *history), set(), seed)

    def test_snapshot_isolation_shows_only_write_skew(self) -> None:
        strictly: set[str] = set()
        for seed in range(10):
            final, history = snapshot_history(seed, overlap=2)
            self.assertEqual(names(final, *history, level=Level.REPEATABLE_READ), set(), seed)
            strictly |= names(final, *history)
        self.assertEqual(strictly - {"G2-realtime"}, {"G2"})
