"""Inside one sandbox: runs a group of the controls, and prints a line for each."""

import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import psycopg

from harness.environment import HarnessError
from rig import probe, sessions, slowness
from rig.cluster import Cluster
from rig.credentials import PASSWORD
from rig.crowd import CROWD, crowd
from rig.node import Node
from rig.sandbox import Sandbox
from rig.services import Proxy
from rig.slowness import ControlFailedError, Subject


def judge(title: str, control: Callable[[], str]) -> bool:
    try:
        print(f"ok      {title}: {control()}", flush=True)
    except (ControlFailedError, HarnessError, psycopg.Error, TimeoutError) as error:
        print(f"FAILED  {title}: {type(error).__name__}: {error}", flush=True)
        return False
    return True


def lone_standby(sandbox: Sandbox, standby: Node) -> str:
    proxy = Proxy(sandbox, "lone-standby", 6544, [standby.address])
    start = time.monotonic()
    with psycopg.connect(proxy.url, password=PASSWORD, autocommit=True) as db:

        def read() -> None:
            if db.execute("SELECT pg_is_in_recovery()").fetchall() != [(True,)]:
                raise HarnessError("that node is no standby")

        read()
        first_read = time.monotonic()
        try:
            db.execute(sessions.PAY, [0, 0])
        except psycopg.errors.ReadOnlySqlTransaction:
            refused = time.monotonic()
        else:
            raise ControlFailedError("a write was not refused")
        read()
    return (
        f"a login and a read took {first_read - start:.2f} s,"
        f" and a write got 25006 after {refused - first_read:.2f} s"
    )


def slow_servers(sandbox: Sandbox, cluster: Cluster, statement_seconds: int) -> list[bool]:
    """The long statement runs all through the others."""
    roles = cluster.wait_until_healthy()

    def run(title: str, name: str, control: Callable[[Subject], str]) -> bool:
        return judge(title, lambda: control(Subject(sandbox, roles, name)))

    with ThreadPoolExecutor(1) as pool:
        statement = partial(slowness.long_statement, seconds=statement_seconds)
        long = pool.submit(run, "A long statement", "statement", statement)
        return [
            run("A COPY that waits for a lock", "copy", slowness.copy_behind_lock),
            run("A commit that waits for its standby", "commit", slowness.commit_behind_standby),
            run("An overloaded server", "overload", slowness.overload),
            run("The same, refusing logins", "no-logins", slowness.overload_without_logins),
            long.result(),
        ]


def routing(sandbox: Sandbox, cluster: Cluster) -> list[bool]:
    standby = cluster.wait_until_healthy().synchronous
    return [
        judge("A lone standby", lambda: lone_standby(sandbox, standby)),
        judge(f"{CROWD} clients, and the node killed", lambda: crowd(sandbox, cluster)),
    ]


def main(logs: Path, statement_seconds: int) -> bool:
    sandbox = Sandbox.enter(logs)
    cluster = Cluster(sandbox, sessions.SCHEMA + probe.SCHEMA + slowness.SCHEMA)
    if logs.name == "slowness":
        return all(slow_servers(sandbox, cluster, statement_seconds))
    return all(routing(sandbox, cluster))


if __name__ == "__main__":
    sys.exit(0 if main(Path(sys.argv[1]), int(sys.argv[2])) else 1)
