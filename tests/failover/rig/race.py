"""Inside one sandbox: runs every route through each fault in turn, and saves the trials."""

import json
import random
import sys
import time
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path

from harness.environment import HarnessError, wait_until
from list_append.history import Level, Outcome
from list_append.workload import Plan, Workload
from rig import probe, sessions
from rig.client import Client, finish, without_success
from rig.cluster import Cluster
from rig.credentials import PASSWORD, loopback_url, server_url
from rig.faults import FAULTS, Target
from rig.record import Kind, Route, Trial
from rig.sandbox import NODES, Sandbox
from rig.services import (
    HAPROXY,
    PGBOUNCER_PORT,
    Proxy,
    haproxy_targets,
    start_haproxy,
    start_pgbouncer,
)

STUCK_AFTER = 25
"""Seconds from the end of the outage: more than HAProxy's delay and PgBouncer's pause together."""

LIST_PLANS = (
    Plan("serializable", Level.SERIALIZABLE, clients=3, pause=0.4, delay=0.03),
    Plan("snapshot", Level.REPEATABLE_READ, clients=3, pause=0.4, delay=0.03),
)

TRIALS_FILE = "trials.json"


class Race:
    """The proxies and the library live through all the faults. Each fault has new clients."""

    def __init__(self, sandbox: Sandbox) -> None:
        self.logs, self.name = sandbox.logs, sandbox.logs.name
        lists = "".join(plan.schema for plan in LIST_PLANS)
        self.cluster = Cluster(sandbox, sessions.SCHEMA + probe.SCHEMA + lists)
        self.probe = probe.Probe(self.cluster.nodes.values())
        start_haproxy(sandbox)
        start_pgbouncer(sandbox)
        hosts = list(NODES.values())
        self.proxies = {
            Route.PROXY: Proxy(sandbox, "proxy", 6543, hosts),
            Route.PROXY_HAPROXY: Proxy(sandbox, "proxy-haproxy", 6544, [HAPROXY]),
        }
        self.library = sessions.Library(sandbox)
        options = "&target_session_attrs=read-write&connect_timeout=2"
        self.urls = {route: proxy.url for route, proxy in self.proxies.items()} | {
            Route.DIRECT: server_url(*hosts) + options,
            Route.HAPROXY: server_url(HAPROXY) + options,
            Route.PGBOUNCER: loopback_url(PGBOUNCER_PORT),
        }
        conninfo = f"{self.urls[Route.PROXY]}&password={PASSWORD}"
        self.lists = [Workload(plan, conninfo, random.getrandbits(32)) for plan in LIST_PLANS]
        self.anomalies: set[str] = set()

    def new_clients(self, fault: str) -> list[Client]:
        pooled = [kind for kind in Kind if kind is not Kind.LOGIN]
        clients = [Client(Route.LIBRARY, kind, self.library) for kind in pooled]
        for route, url in self.urls.items():
            # A living proxy must say 08007 itself, so any other error from it counts as a failure.
            lossy = not route.is_pgretry or fault == "kill-proxy"
            for kind in Kind:
                clients.append(Client(route, kind, sessions.Psycopg(url, may_lose_commits=lossy)))
        return clients

    def trial(self, fault: str) -> Trial:
        primary = self.cluster.wait_until_healthy().primary.name
        wait_until("HAProxy had found the primary", lambda: haproxy_targets() == [primary], 0.2)
        commits_before = self.list_commits()
        with ExitStack() as stack:
            for workload in self.lists:
                stack.enter_context(workload.running(patience=2))
            trial = self.pay_through(fault)
        for workload in self.lists:
            workload.save(self.logs)
        trial.list_commits = self.list_commits() - commits_before
        trial.anomalies = self.new_anomalies()
        return trial

    def pay_through(self, fault: str) -> Trial:
        clients = self.new_clients(fault)
        for client in clients:
            client.start()
        if late := without_success(clients, time.monotonic(), patience=60):
            raise HarnessError(f"before the fault, {late[0].route} gave {late[0].requests[-1]}")

        target = Target(self.cluster, self.probe, list(self.proxies.values()))
        with FAULTS[fault].inject(target) as outage:
            for client in without_success(clients, outage.end, STUCK_AFTER):
                client.give_up()
        # The clients go on while the old primary comes back.
        self.cluster.wait_until_healthy()
        finish(clients, STUCK_AFTER)
        return target.trial(fault, self.name, outage, clients)

    def list_commits(self) -> int:
        return sum(workload.count(Outcome.COMMITTED) for workload in self.lists)

    def new_anomalies(self) -> list[str]:
        """Each history goes on through all of this cluster's faults."""
        with self.cluster.wait_until_healthy().primary.connect() as db:
            found = {f"{w.plan.level}, {a}" for w in self.lists for a in w.anomalies(db)}
        new = sorted(found - self.anomalies)
        self.anomalies |= found
        return new


def main(logs: Path, faults: list[str]) -> None:
    race = Race(Sandbox.enter(logs))
    trials = []
    for fault in faults:
        began = time.monotonic()
        trials.append(race.trial(fault))
        sessions.count_rows(race.cluster.wait_until_healthy().primary, trials)
        (logs / TRIALS_FILE).write_text(json.dumps([asdict(trial) for trial in trials]))
        took = time.monotonic() - began
        print(f"{time.strftime('%T')} {race.name}: {fault} took {took:.0f} s", file=sys.stderr)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
