"""Inside one sandbox: runs every route through each fault in turn, and saves the trials."""

import json
import sys
import time
from dataclasses import asdict
from pathlib import Path

from harness.environment import HarnessError, wait_until
from rig import probe, sessions
from rig.client import Client
from rig.cluster import Cluster
from rig.credentials import loopback_url, server_url
from rig.faults import FAULTS, Target
from rig.node import Node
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

STUCK_AFTER = 20
"""Seconds from the end of the outage."""

TRIALS_FILE = "trials.json"
STORED = """
SELECT id, count(*) FILTER (WHERE part = 1), count(*) FILTER (WHERE part = 2)
FROM payment GROUP BY id
"""


class Race:
    """The proxies and the library live through all the faults. Each fault has new clients."""

    def __init__(self, sandbox: Sandbox) -> None:
        self.name = sandbox.logs.name
        self.cluster = Cluster(sandbox, sessions.SCHEMA + probe.SCHEMA)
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
        finish([client for client in clients if client.given_up_at is None])

        origin = target.struck
        start, end = round(outage.start - origin, 3), round(outage.end - origin, 3)
        records = [client.record(origin) for client in clients]
        return Trial(fault, self.name, target.commits_held, start, end, records)


def without_success(clients: list[Client], since: float, patience: float) -> list[Client]:
    """Waits for each client to have a success, and gives those that had none in time."""
    while clients := [client for client in clients if not client.has_succeeded_since(since)]:
        if time.monotonic() > since + patience:
            break
        time.sleep(0.1)
    return clients


def finish(clients: list[Client]) -> None:
    for client in without_success(clients, time.monotonic(), STUCK_AFTER):
        client.give_up()
    for client in clients:
        client.stopping.set()
    deadline = time.monotonic() + STUCK_AFTER
    for client in clients:
        if client.given_up_at is None:
            client.join(deadline - time.monotonic())
            if client.is_alive():
                client.give_up()


def count_rows(primary: Node, trials: list[Trial]) -> None:
    """For earlier trials too, since a later fault may lose a commit or let one through."""
    stored = {payment: parts for payment, *parts in primary.rows(STORED)}
    for trial in trials:
        for request in (request for client in trial.clients for request in client.requests):
            first, second = stored.get(request.id, (0, 0))
            request.rows, request.is_partial = max(first, second), first != second


def main(logs: Path, faults: list[str]) -> None:
    race = Race(Sandbox.enter(logs))
    trials = []
    for fault in faults:
        began = time.monotonic()
        trials.append(race.trial(fault))
        count_rows(race.cluster.wait_until_healthy().primary, trials)
        (logs / TRIALS_FILE).write_text(json.dumps([asdict(trial) for trial in trials]))
        took = time.monotonic() - began
        print(f"{time.strftime('%T')} {race.name}: {fault} took {took:.0f} s", file=sys.stderr)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
