"""Keeps copies of a program busy, and notes what each is told.

A program prints its driver's version. It then reads requests, and answers each with a line: its
success, or a SQLSTATE (`none` if it got none) and a message. For a payment, the request is
`KIND PAYMENT ACCOUNT AMOUNT` and the success is `paid [RECEIPT]`.
"""

import itertools
import random
import subprocess
import sys
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from harness.audit import PAID, Answer
from harness.environment import HarnessError, process_env, wait_until

ACCOUNTS = 20
CONCURRENT_CLIENTS = 4
KINDS = ("credit", "debit", "fee")

# Nothing is unique about a payment's id, so that paying twice leaves two rows.
SCHEMA = f"""
CREATE TABLE account (id int PRIMARY KEY, balance int NOT NULL);
INSERT INTO account SELECT generate_series(1, {ACCOUNTS}), 0;
CREATE TABLE payment (receipt serial PRIMARY KEY, id int NOT NULL, account int, amount int NOT NULL)
"""


Draw = Callable[[int], tuple[str, str]]
"""Gives the kind and the text of the request with this number."""


def draw_payment(payment: int) -> tuple[str, str]:
    draw = random.Random(payment)
    kind, account, amount = draw.choice(KINDS), draw.randint(1, ACCOUNTS), draw.randint(1, 99)
    return kind, f"{kind} {payment} {account} {amount}"


class ClientRunner:
    """With `restart`, a program is started again after any error, to give it a new connection."""

    def __init__(self, command: Sequence[str], port: int, draw: Draw, *, restart: bool) -> None:
        self.command, self.port, self.draw, self.restart = command, port, draw, restart
        self.version = ""
        self.answers: dict[int, Answer] = {}
        self.numbers = itertools.count(1)
        self.closing = threading.Event()
        self.processes: list[subprocess.Popen[str]] = []
        self.pool = ThreadPoolExecutor(CONCURRENT_CLIENTS)
        self.started: set[int] = set()
        self.work = [
            self.pool.submit(self.keep_busy, client) for client in range(CONCURRENT_CLIENTS)
        ]

    def keep_busy(self, client: int) -> None:
        while not self.closing.is_set():
            with subprocess.Popen(
                self.command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                env=process_env(self.port),
            ) as process:
                self.processes.append(process)
                self.version = answer_of(process)
                self.started.add(client)
                wait_until("every program had started", self.have_all_started)
                while not self.closing.is_set():
                    if self.send(process).outcome != PAID and self.restart:
                        break

    def have_all_started(self) -> bool:
        return len(self.started) == CONCURRENT_CLIENTS or self.closing.is_set()

    def send(self, process: subprocess.Popen[str]) -> Answer:
        number = next(self.numbers)
        kind, request = self.draw(number)
        print(request, file=process.stdin, flush=True)
        outcome, _, detail = answer_of(process).partition(" ")
        self.answers[number] = answer = Answer(kind, outcome, detail)
        return answer

    def wait_for(self, count: int) -> None:
        """Waits for `count` more answers."""
        goal = len(self.answers) + count
        while (answered := len(self.answers)) < goal:
            self.wait_past(answered)

    def wait_past(self, answered: int) -> None:
        def has_moved() -> bool:
            for work in self.work:
                if work.done():
                    work.result()
            return len(self.answers) > answered

        wait_until("a request was answered", has_moved)

    def finish(self) -> None:
        """Lets the open requests be answered."""
        self.closing.set()
        wait_until("the programs had ended", lambda: all(work.done() for work in self.work))
        for work in self.work:
            work.result()

    def close(self) -> None:
        self.closing.set()
        for process in self.processes:
            process.kill()
        self.pool.shutdown()


def answer_of(process: subprocess.Popen[str]) -> str:
    line = process.stdout.readline() if process.stdout else ""
    if not line:
        raise HarnessError(f"the program ended with status {process.wait()}, and gave no answer")
    return line.strip()


def print_errors(errors: Sequence[Answer]) -> None:
    for error, count in Counter(f"{e.kind}: {e.outcome} {e.detail}" for e in errors).items():
        print(f"  {count} x {error}", file=sys.stderr)
