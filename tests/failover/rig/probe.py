"""Finds out when the cluster itself takes commits, by writing on each node's Unix socket."""

import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass

import psycopg

from rig.node import Node

SCHEMA = "CREATE TABLE probe ();"
PAUSE = 0.05


@dataclass(frozen=True)
class Commit:
    time: float
    node: str
    server_start: float
    """Tells one life of a node's PostgreSQL from the next."""


class Probe:
    def __init__(self, nodes: Iterable[Node]) -> None:
        self.commits: list[Commit] = []
        for node in nodes:
            threading.Thread(target=self.write_forever, args=[node], daemon=True).start()

    def write_forever(self, node: Node) -> None:
        while True:
            with suppress(psycopg.Error), node.connect() as db:
                [(start,)] = db.execute("SELECT pg_postmaster_start_time()")
                while db.execute("SELECT WHERE pg_is_in_recovery()").rowcount:
                    time.sleep(PAUSE)
                while True:
                    db.execute("INSERT INTO probe DEFAULT VALUES")
                    self.commits.append(Commit(time.monotonic(), node.name, start.timestamp()))
                    time.sleep(2 * PAUSE)
            time.sleep(PAUSE)

    def first_after(self, moment: float, counts: Callable[[Commit], bool]) -> Commit | None:
        return next((c for c in self.commits if c.time > moment and counts(c)), None)

    def last_before(self, moment: float) -> Commit:
        return next(commit for commit in reversed(self.commits) if commit.time < moment)
