"""Counts the connections that reach the nodes, while many clients of one proxy meet an outage."""

import re
import statistics
import threading
import time
from itertools import pairwise

from harness.environment import HarnessError, output_of
from rig.client import Client, finish, without_success
from rig.cluster import Cluster
from rig.faults import Target, kill_node
from rig.probe import Probe
from rig.record import Kind, Route
from rig.sandbox import CLIENTS, NODES, Sandbox
from rig.score import score
from rig.services import Proxy
from rig.sessions import Psycopg, count_rows
from rig.slowness import ControlFailedError

CROWD = 400
PAUSE = (2.0, 4.0)
PATIENCE = 60
SECONDS_AFTER = 8

RULES = f"""table ip crowd {{ chain out {{
    type filter hook output priority 0
    ip saddr {CLIENTS} tcp dport 5432 tcp flags syn counter
}}; }}\n"""


class Attempts(threading.Thread):
    """Reads the kernel's count of attempts to connect, once a second."""

    def __init__(self) -> None:
        super().__init__(daemon=True)
        output_of("nft", "--file", "-", input=RULES)
        self.samples: list[tuple[float, int]] = []

    def run(self) -> None:
        while True:
            [total] = re.findall(r"packets (\d+)", output_of("nft", "list", "table", "ip", "crowd"))
            self.samples.append((time.monotonic(), int(total)))
            time.sleep(1 - time.monotonic() % 1)

    def each_second(self, start: float, end: float) -> list[int]:
        """For the seconds that end between the two times."""
        return [b - a for (_, a), (at, b) in pairwise(self.samples) if start < at <= end]


def crowd(sandbox: Sandbox, cluster: Cluster) -> str:
    proxy = Proxy(sandbox, "crowd", 6543, list(NODES.values()))
    probe, attempts = Probe(cluster.nodes.values()), Attempts()
    attempts.start()
    sessions = (Psycopg(proxy.url, may_lose_commits=False) for _ in range(CROWD))
    clients = [Client(Route.PROXY, Kind.TRANSACTION, session, PAUSE) for session in sessions]
    for client in clients:
        client.start()
        time.sleep(0.01)
    if without_success(clients, time.monotonic(), PATIENCE):
        raise HarnessError("not all of the clients had paid before the fault")
    if attempts.samples[-1][1] < CROWD:
        raise HarnessError("their connections were not counted")

    target = Target(cluster, probe, [proxy])
    with kill_node(target) as outage:
        for client in without_success(clients, outage.end, PATIENCE):
            client.give_up()
        time.sleep(max(0, outage.end + SECONDS_AFTER - time.monotonic()))
    finish(clients, PATIENCE)
    trial = target.trial("kill-node", sandbox.logs.name, outage, clients)
    count_rows(cluster.wait_until_healthy().primary, [trial])

    result = score(Route.PROXY, [trial])
    during = attempts.each_second(target.struck, outage.end)
    after = attempts.each_second(outage.end, outage.end + SECONDS_AFTER)
    text = (
        f"connections in each second of the outage: {' '.join(map(str, during))}"
        f" (median {statistics.median(during):.0f}); after it: {' '.join(map(str, after))};"
        f" the last client was back after {result.worst_added} s;"
        f" errors {sum(result.errors.values())}, wrong {len(result.wrong)}, stuck {result.stuck}"
    )
    if result.breaks_the_promise or result.errors:
        raise ControlFailedError(f"{text}; {next(iter(result.errors), '')}")
    return text
