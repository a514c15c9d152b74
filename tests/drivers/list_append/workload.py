"""Clients that run random transactions of reads and appends, and keep their history."""

import itertools
import logging
import math
import random
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import psycopg
from psycopg.pq import TransactionStatus

from harness.audit import UNKNOWN
from harness.connections import cut
from list_append.checker import check
from list_append.history import Anomaly, Append, Level, Lists, Operation, Outcome, Read, Transaction
from list_append.styles import STYLES, Style, autocommit

LIVE_KEYS = 6
TRANSACTIONS_PER_KEY = 10
"""After that many, the oldest key gives way to a new one, so that the lists stay short."""

RECONNECT_PAUSE = 0.1

# psycopg warns of each pipeline that an error ends.
logging.getLogger("psycopg").setLevel(logging.ERROR)


@dataclass(frozen=True)
class Plan:
    table: str
    level: Level
    clients: int = 4
    pause: float = 0
    """The most seconds between two transactions of a client."""
    delay: float = 0
    """Seconds that each append takes, so that even a few transactions a second overlap."""
    retries_blindly: bool = False
    """The usual loop, which runs a transaction again after any error."""

    @property
    def schema(self) -> str:
        slow = f", CHECK (pg_sleep({self.delay}) IS NOT NULL)" if self.delay else ""
        return f"CREATE TABLE {self.table} (key int PRIMARY KEY, elements int[] NOT NULL{slow});"


class Workload:
    def __init__(self, plan: Plan, conninfo: str, seed: int) -> None:
        self.plan, self.conninfo = plan, conninfo
        self.random = random.Random(seed)
        self.history: list[Transaction] = []
        self.styles: list[Style] = []
        self.elements = itertools.count(1)
        self.lock = threading.Lock()

    def count(self, outcome: Outcome) -> int:
        return sum(transaction.outcome is outcome for transaction in self.history)

    def begin(self) -> tuple[Style, Transaction]:
        """Its outcome is unknown until its client says otherwise."""
        with self.lock:
            number, style = len(self.history), self.random.choice(STYLES)
            operations: list[Operation] = []
            for _ in range(1 if style is autocommit else self.random.randint(2, 4)):
                key = number // TRANSACTIONS_PER_KEY + self.random.randrange(LIVE_KEYS)
                is_read = self.random.random() < 0.6
                operations.append(Read(key) if is_read else Append(key, next(self.elements)))
            transaction = Transaction(
                number, operations, time.monotonic(), math.inf, Outcome.UNKNOWN
            )
            self.history.append(transaction)
            self.styles.append(style)
        return style, transaction

    @contextmanager
    def running(self, patience: float) -> Iterator[None]:
        """At the end, cuts off a client that has no answer within `patience` seconds."""
        stopping = threading.Event()
        clients = [Client(self, stopping) for _ in range(self.plan.clients)]
        for client in clients:
            client.start()
        try:
            yield
        finally:
            stopping.set()
        deadline = time.monotonic() + patience
        for client in clients:
            client.join(deadline - time.monotonic())
            if client.crash:
                raise client.crash
            cut(client.db)

    def anomalies(self, db: psycopg.Connection, level: Level | None = None) -> list[Anomaly]:
        """`db` goes straight to the primary."""
        history = [replace(transaction) for transaction in self.history]
        final: Lists = dict(db.execute(f"SELECT key, elements FROM {self.plan.table}").fetchall())
        return check(history, final, level or self.plan.level)

    def save(self, logs: Path) -> None:
        """With Unix times, to be read beside the other logs."""
        offset = time.time() - time.monotonic()
        with (logs / f"{self.plan.table}.history").open("w") as file:
            for t, style in zip(self.history, self.styles, strict=True):
                times = f"{t.start + offset:.3f} {t.end + offset:.3f}"
                print(f"T{t.id}", times, style.__name__, t.outcome.value, *t.operations, file=file)


class Client(threading.Thread):
    def __init__(self, workload: Workload, stopping: threading.Event) -> None:
        super().__init__(daemon=True)
        self.workload, self.plan, self.stopping = workload, workload.plan, stopping
        self.db: psycopg.Connection | None = None
        self.crash: Exception | None = None

    def run(self) -> None:
        try:
            while db := self.connection():
                style, transaction = self.workload.begin()
                outcome = self.attempt(db, style, transaction)
                while self.plan.retries_blindly and outcome is not Outcome.COMMITTED:
                    if not (db := self.connection()):
                        return
                    outcome = self.attempt(db, style, transaction)
                transaction.end, transaction.outcome = time.monotonic(), outcome
                self.stopping.wait(random.uniform(0, self.plan.pause))
        except Exception as error:
            self.crash = error
        finally:
            if self.db:
                self.db.close()

    def connection(self) -> psycopg.Connection | None:
        """One with no open transaction, or None once it is time to stop."""
        level = self.plan.level.replace(" ", "\\ ")
        options = f"-c default_transaction_isolation={level}"
        while not self.stopping.is_set():
            try:
                if self.db is None or self.db.closed:
                    conninfo = self.workload.conninfo
                    self.db = psycopg.connect(conninfo, autocommit=True, options=options)
                elif self.db.info.transaction_status is TransactionStatus.IDLE:
                    return self.db
                else:
                    self.db.execute("ROLLBACK")
            except psycopg.Error:
                if self.db:
                    self.db.close()
                time.sleep(RECONNECT_PAUSE)
        return None

    def attempt(self, db: psycopg.Connection, style: Style, transaction: Transaction) -> Outcome:
        """Takes the proxy at its word: any SQLSTATE but 08007 means that nothing committed."""
        try:
            style(db, self.plan.table, transaction.operations)
        except psycopg.Error as error:
            return Outcome.UNKNOWN if error.sqlstate in (None, UNKNOWN) else Outcome.FAILED
        return Outcome.COMMITTED
