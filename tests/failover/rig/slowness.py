"""Controls in which the server is slow but alive, so that the proxy must leave the work alone."""

import signal
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import count

import psycopg

from harness.connections import cut
from harness.environment import MAX_WAIT, HarnessError, wait_until
from rig.cluster import Roles, commits_held
from rig.credentials import PASSWORD
from rig.node import send_signal
from rig.sandbox import NODES, Sandbox
from rig.services import Proxy

SCHEMA = "CREATE TABLE work (control text, id int, filler text, PRIMARY KEY (control, id));"
WRITE = "INSERT INTO work VALUES (%s, %s)"

HOLD = 45
"""Seconds. After 60, `wal_sender_timeout` would end the wait for a standby."""
COPIED_ROWS = 32_000
"""Of 1 kB each, which is more than the sockets on the way can hold."""

PORTS = count(6600)


class ControlFailedError(Exception):
    """The proxy did not behave as the control requires."""


class Subject:
    """One session, through a proxy of its own."""

    def __init__(self, sandbox: Sandbox, roles: Roles, name: str) -> None:
        self.roles, self.name = roles, name
        self.proxy = Proxy(sandbox, name, next(PORTS), list(NODES.values()))
        url = f"{self.proxy.url}&application_name={name}"
        self.db = psycopg.connect(url, password=PASSWORD, autocommit=True)
        self.write(0)
        [(self.pid,)] = roles.primary.rows(
            f"SELECT pid FROM pg_stat_activity WHERE application_name = '{name}'"
            " ORDER BY backend_start LIMIT 1"
        )

    def write(self, row: int) -> None:
        self.db.execute(WRITE, [self.name, row])

    def backend(self) -> list[tuple[object, ...]]:
        """What its first backend waits for, and in which statement."""
        query = f"SELECT wait_event, query_start FROM pg_stat_activity WHERE pid = {self.pid}"
        return self.roles.primary.rows(query)

    @contextmanager
    def working(self, work: Callable[[], object]) -> Iterator[Future[object]]:
        with ThreadPoolExecutor(1) as pool:
            future = pool.submit(work)
            try:
                yield future
                future.result(MAX_WAIT)
            except BaseException:
                cut(self.db)
                raise

    def keep_waiting(self, work: Future[object], event: str, seconds: float) -> None:
        def is_waiting() -> bool:
            return work.done() or [row[0] for row in self.backend()] == [event]

        wait_until(f"the backend waited for {event}", is_waiting, pause=0.1)
        before = self.backend()
        time.sleep(seconds)
        if work.done():
            raise ControlFailedError(f"it ended early, with {work.exception() or 'success'}")
        if self.backend() != before:
            raise ControlFailedError("its statement was ended on the server")

    def check_left_alone(self, rows: int) -> None:
        self.db.execute("SELECT")
        if not self.backend():
            raise ControlFailedError("the session was moved to another backend")
        query = f"SELECT count(*) FROM work WHERE control = '{self.name}' AND id > 0"
        if (stored := self.roles.primary.rows(query)[0][0]) != rows:
            raise ControlFailedError(f"{stored} rows are stored, of {rows}")
        self.db.close()
        summary = self.proxy.service.stop()
        if any(summary[name] for name in ("hidden", "shown", "unknown")):
            raise ControlFailedError(f"the proxy saw a fault: {summary}")


def long_statement(subject: Subject, seconds: int) -> str:
    slow = "INSERT INTO work SELECT %s, 1 FROM pg_sleep(%s)"
    with subject.working(lambda: subject.db.execute(slow, [subject.name, seconds])) as work:
        work.result(seconds + 2 * MAX_WAIT)
    subject.check_left_alone(rows=1)
    return f"left alone for {seconds} s"


def copy_behind_lock(subject: Subject) -> str:
    def load() -> None:
        with subject.db.cursor().copy("COPY work FROM STDIN") as copy:
            for row in range(1, COPIED_ROWS + 1):
                copy.write_row([subject.name, row, "x" * 1000])

    with subject.roles.primary.connect() as holder:
        holder.execute("BEGIN")
        holder.execute(WRITE, [subject.name, 1])
        with subject.working(load) as work:
            subject.keep_waiting(work, "transactionid", HOLD)
            holder.execute("ROLLBACK")
    subject.check_left_alone(COPIED_ROWS)
    return f"left alone for {HOLD} s"


def commit_behind_standby(subject: Subject) -> str:
    with ExitStack() as hold:
        hold.enter_context(commits_held(subject.roles))
        with subject.working(lambda: subject.write(1)) as work:
            subject.keep_waiting(work, "SyncRep", HOLD)
            hold.close()
    subject.check_left_alone(rows=1)
    return f"left alone for {HOLD} s"


def overload(subject: Subject) -> str:
    """PostgreSQL gets the CPU for 30 ms in every 4 s."""
    primary, deadline = subject.roles.primary, time.monotonic() + HOLD
    waits: list[float] = []

    def write_until_deadline() -> None:
        while (start := time.monotonic()) < deadline:
            subject.write(len(waits) + 1)
            waits.append(time.monotonic() - start)
            time.sleep(0.2)

    with subject.working(write_until_deadline):
        while time.monotonic() < deadline:
            pids = primary.postgres_pids()
            send_signal(pids, signal.SIGSTOP)
            time.sleep(3.97)
            send_signal(pids, signal.SIGCONT)
            time.sleep(0.03)
    if max(waits) < 1:
        raise HarnessError("no write was slow")
    subject.check_left_alone(len(waits))
    return f"left alone for {len(waits)} writes, of up to {max(waits):.1f} s"


def overload_without_logins(subject: Subject) -> str:
    """The server also turns every new connection away, with 53300."""
    subject.roles.primary.rows("ALTER ROLE app CONNECTION LIMIT 0")
    try:
        return overload(subject)
    finally:
        subject.roles.primary.rows("ALTER ROLE app CONNECTION LIMIT -1")
