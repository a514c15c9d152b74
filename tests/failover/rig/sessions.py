"""Makes one request, with psycopg or with the Rust library. Nothing here retries."""

import os
import queue
import subprocess
import threading
import time
from typing import Protocol

import psycopg

from harness.audit import UNKNOWN
from harness.connections import cut, describe
from harness.environment import process_env
from rig.credentials import AUTHORITY, PASSWORD
from rig.node import Node
from rig.record import Kind, Told, Trial
from rig.sandbox import NODES, Sandbox

# Nothing here prevents a double payment. The trigger lets a fault find commits under way.
SCHEMA = """
CREATE TABLE payment (id bigint NOT NULL, part int NOT NULL);
CREATE INDEX ON payment (id);
CREATE FUNCTION slow_commit() RETURNS trigger LANGUAGE plpgsql
AS 'BEGIN PERFORM pg_sleep(0.05); RETURN NULL; END';
CREATE CONSTRAINT TRIGGER slow_commit AFTER INSERT ON payment DEFERRABLE INITIALLY DEFERRED
FOR EACH ROW WHEN (NEW.part = 1) EXECUTE FUNCTION slow_commit();
"""
PAY = "INSERT INTO payment VALUES (%s, 1), (%s, 2)"
PAY_PART = "INSERT INTO payment VALUES (%s, %s)"
READ = "SELECT count(*) FROM payment WHERE id = %s"
TIME_BETWEEN_PARTS = 0.05
STORED = """
SELECT id, count(*) FILTER (WHERE part = 1), count(*) FILTER (WHERE part = 2)
FROM payment GROUP BY id
"""

REFUSED_BY_PGBOUNCER = "server login has been failing"
"""It lets a client in, and then ends the connection at the first request, which it never sent."""

Answer = tuple[Told, str]


class Session(Protocol):
    def request(self, kind: Kind, payment: int) -> Answer: ...

    def close(self) -> None:
        """May come from another thread, and then ends the request under way."""


class Psycopg:
    """Keeps its connection until that breaks or turns read-only, as a pool would."""

    def __init__(self, url: str, *, may_lose_commits: bool) -> None:
        """`may_lose_commits`: a connection that ends during a commit leaves that unknown."""
        self.url, self.may_lose_commits = url, may_lose_commits
        self.db: psycopg.Connection | None = None
        self.is_closed = self.is_committing = False

    def request(self, kind: Kind, payment: int) -> Answer:
        self.is_committing = False
        try:
            if self.db is None or self.db.closed:
                self.db = psycopg.connect(self.url, password=PASSWORD, autocommit=True)
            if self.is_closed:
                return Told.NOTHING, ""
            self.run(self.db, kind, payment)
        except psycopg.Error as error:
            was_sent = self.is_committing and REFUSED_BY_PGBOUNCER not in str(error)
            is_lost = self.may_lose_commits and was_sent and self.db and self.db.closed
            if self.db and isinstance(error, psycopg.errors.ReadOnlySqlTransaction):
                self.db.close()
            is_unknown = is_lost or error.sqlstate == UNKNOWN
            return Told.UNKNOWN if is_unknown else Told.FAILURE, describe(error)
        finally:
            if self.db and (kind is Kind.LOGIN or self.is_closed):
                self.db.close()
        return Told.SUCCESS, ""

    def run(self, db: psycopg.Connection, kind: Kind, payment: int) -> None:
        if kind is Kind.READ:
            db.execute(READ, [payment])
        elif kind is Kind.TRANSACTION:
            with db.transaction():
                db.execute(PAY_PART, [payment, 1])
                time.sleep(TIME_BETWEEN_PARTS)
                db.execute(PAY_PART, [payment, 2])
                self.is_committing = True
        else:
            self.is_committing = True
            db.execute(PAY, [payment, payment])

    def close(self) -> None:
        self.is_closed = True
        cut(self.db)


class Library:
    """The program in examples/failover. All its clients share one `Db`."""

    def __init__(self, sandbox: Sandbox) -> None:
        command = [os.environ["PGRETRY_LIBRARY_CLIENT"], str(AUTHORITY)]
        command += [f"postgres://app@{host}/shop" for host in NODES.values()]
        self.process = sandbox.start(
            "library",
            command,
            env=process_env() | {"PGPASSWORD": PASSWORD},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        self.waiting: dict[int, queue.SimpleQueue[Answer]] = {}
        threading.Thread(target=self.read_answers, daemon=True).start()

    def read_answers(self) -> None:
        assert self.process.stdout
        for line in self.process.stdout:
            payment, told, error = line.decode().rstrip("\n").split(" ", 2)
            self.waiting.pop(int(payment)).put((Told(told), error))

    def request(self, kind: Kind, payment: int) -> Answer:
        assert self.process.stdin
        answer = self.waiting[payment] = queue.SimpleQueue()
        os.write(self.process.stdin.fileno(), f"{kind} {payment}\n".encode())
        return answer.get()

    def close(self) -> None:
        """The program outlives its clients, as the proxy does."""


def count_rows(primary: Node, trials: list[Trial]) -> None:
    """For earlier trials too, since a later fault may lose a commit or let one through."""
    stored = {payment: parts for payment, *parts in primary.rows(STORED)}
    for trial in trials:
        for request in (request for client in trial.clients for request in client.requests):
            first, second = stored.get(request.id, (0, 0))
            request.rows, request.is_partial = max(first, second), first != second
