"""`./dev isolation`: histories through link faults, crashes and a failover, and their controls."""

import argparse
import sys
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack

import psycopg

from harness.environment import BUILT, MAX_WAIT, Environment, open_environment, url, wait_until
from harness.scenario import Cluster, Failover, Links, fail_over
from harness.table import table
from list_append.history import Anomaly, Level, Outcome
from list_append.workload import Plan, Workload

SERIALIZABLE = Plan("serializable", Level.SERIALIZABLE)
SNAPSHOT = Plan("snapshot", Level.REPEATABLE_READ)
READ_COMMITTED = Plan("read_committed", Level.READ_COMMITTED)
BLIND_RETRIES = Plan("blind_retries", Level.SERIALIZABLE, retries_blindly=True)

# Random transactions deadlock often, and the default wait would leave little else in a history.
SCHEMA = "ALTER ROLE postgres SET deadlock_timeout = '20ms';" + "".join(
    plan.schema for plan in (SERIALIZABLE, SNAPSHOT, READ_COMMITTED, BLIND_RETRIES)
)

HEAD = ("History", "Committed", "Failed", "Unknown", "Must show", "Anomalies", "Verdict")


class Verdicts:
    def __init__(self) -> None:
        self.rows: list[Sequence[object]] = []
        self.evidence: list[str] = []
        self.passed = True

    def add(self, name: str, workload: Workload, found: list[Anomaly], due: str | None) -> None:
        """`due` begins the name of an anomaly that a control must show."""
        names = Counter(anomaly.name for anomaly in found)
        is_right = any(name.startswith(due) for name in names) if due else not found
        self.passed &= is_right
        summary = ", ".join(f"{count} {name}" for name, count in names.most_common(3))
        counts = map(workload.count, Outcome)
        verdict = "ok" if is_right else "FAILED"
        self.rows.append((name, *counts, due or "none", summary or "none", verdict))
        if not due:
            self.evidence += [f"{name}: {anomaly}" for anomaly in found[:10]]


def commit_more(workloads: Sequence[Workload], count: int) -> None:
    goals = [workload.count(Outcome.COMMITTED) + count for workload in workloads]
    for workload, goal in zip(workloads, goals, strict=True):
        while (reached := workload.count(Outcome.COMMITTED)) < goal:
            wait_for_commit(workload, reached)


def wait_for_commit(workload: Workload, reached: int) -> None:
    what = f"another transaction on {workload.plan.table} committed"
    wait_until(what, lambda: workload.count(Outcome.COMMITTED) > reached, pause=0.1)


def run(env: Environment, stack: ExitStack, chosen: argparse.Namespace) -> bool:
    cluster = Cluster(env, stack, SCHEMA, chosen.seed)
    proxied = [
        Workload(plan, url(cluster.proxy.port), chosen.seed)
        for plan in (SERIALIZABLE, SNAPSHOT, READ_COMMITTED)
    ]
    direct_links = Links(env, stack, chosen.seed)
    blind = Workload(BLIND_RETRIES, url(direct_links.to(cluster.primary)), chosen.seed)
    each_phase = -(-chosen.transactions // (chosen.crashes + 2))
    failover = Failover.LOSES_COMMITS if chosen.seed % 2 else Failover.KEEPS_COMMITS

    with ExitStack() as clients:
        for workload in proxied:
            clients.enter_context(workload.running(MAX_WAIT))
        with blind.running(MAX_WAIT):
            for _ in range(chosen.crashes):
                commit_more(proxied, each_phase)
                cluster.primary.crash()
            commit_more([*proxied, blind], each_phase)
        in_doubt = fail_over(cluster.primary, cluster.standby, failover)
        commit_more(proxied, each_phase)
    link_faults = cluster.stop()
    direct_links.stop()

    for workload in (*proxied, blind):
        workload.save(env.logs)

    serializable, snapshot, read_committed = proxied
    verdicts = Verdicts()
    with psycopg.connect(url(cluster.standby.port)) as db:
        for name, workload, level, due in (
            ("SERIALIZABLE", serializable, None, None),
            ("REPEATABLE READ", snapshot, None, None),
            ("The same, judged as SERIALIZABLE", snapshot, Level.SERIALIZABLE, "G2"),
            ("READ COMMITTED, judged as REPEATABLE READ", read_committed, None, "G-single"),
            ("A retry loop, with no proxy", blind, None, "duplicate append"),
        ):
            verdicts.add(name, workload, workload.anomalies(db, level), due)
    print(table(HEAD, verdicts.rows), *verdicts.evidence, sep="\n")
    print(f"Link faults {link_faults}, crashes {chosen.crashes},", end=" ")
    print(f"and a failover that {failover.value}, with {in_doubt} in doubt.")
    print(f"The histories and logs are in {env.logs}.")
    return verdicts.passed


def main() -> bool:
    parser = argparse.ArgumentParser(
        "./dev isolation",
        description="Checks list-append histories through the proxy, under faults.",
        epilog="PGRETRY_BINARY names a pgretry to judge, in place of building one.",
    )
    add = parser.add_argument
    add("--transactions", type=int, default=5000, help="commits at each level, at least (5000)")
    add("--crashes", type=int, default=5, help="of the primary, before the failover (5)")
    add("--seed", type=int, default=0, help="draws other transactions and faults (0)")
    chosen = parser.parse_args()
    with open_environment(BUILT / "isolation-logs") as env, ExitStack() as stack:
        return run(env, stack, chosen)


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
