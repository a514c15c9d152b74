"""The faults. Each strikes, yields until it is to be mended, and checks that it fired."""

import signal
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

from harness.environment import HarnessError, wait_until
from rig.client import Client
from rig.cluster import Cluster, Roles, commits_held, waiting_commits
from rig.node import Node, send_signal
from rig.probe import Commit, Probe
from rig.record import Trial
from rig.sandbox import CLIENTS, ETCD, NODES
from rig.services import Proxy

COMMITS_IN_DOUBT = 8
"""Under half of the clients that write, so that the rest are caught at other points."""


@dataclass(frozen=True)
class Outage:
    start: float
    end: float


class Target:
    """The cluster as a fault finds it."""

    def __init__(self, cluster: Cluster, probe: Probe, proxies: Sequence[Proxy]) -> None:
        self.cluster, self.probe, self.proxies = cluster, probe, proxies
        self.roles: Roles = cluster.wait_until_healthy()
        self.struck = time.monotonic()
        self.before = probe.last_before(self.struck)
        self.commits_held = 0

    @contextmanager
    def with_commits_in_doubt(self) -> Iterator[None]:
        with commits_held(self.roles):
            with self.roles.primary.connect() as db:
                wait_until("commits waited", lambda: waiting_commits(db) >= COMMITS_IN_DOUBT)
                self.commits_held = waiting_commits(db)
            self.struck = time.monotonic()
            yield

    def outage_until(self, what: str, counts: Callable[[Commit], bool]) -> Outage:
        first = wait_until(what, lambda: self.probe.first_after(self.struck, counts), pause=0.2)
        return Outage(self.probe.last_before(first.time).time, first.time)

    def promotion(self) -> Outage:
        return self.outage_until("another node committed", lambda c: c.node != self.before.node)

    def restart(self) -> Outage:
        old = self.before.server_start
        return self.outage_until("a new server committed", lambda c: c.server_start != old)

    def trial(self, fault: str, cluster: str, outage: Outage, clients: Sequence[Client]) -> Trial:
        start, end = round(outage.start - self.struck, 3), round(outage.end - self.struck, 3)
        records = [client.record(self.struck) for client in clients]
        unix_time = round(self.struck + time.time() - time.monotonic(), 3)
        return Trial(fault, cluster, unix_time, self.commits_held, start, end, records)


@contextmanager
def switchover(target: Target) -> Iterator[Outage]:
    primary, candidate = target.roles.primary, target.roles.synchronous
    primary.api("/switchover", {"leader": primary.name, "candidate": candidate.name})
    yield target.promotion()


@contextmanager
def kill_postgres(target: Target) -> Iterator[Outage]:
    primary = target.roles.primary
    with target.with_commits_in_doubt():
        # Stopped first, so that none has time to tell its client.
        primary.freeze()
        send_signal(primary.postgres_pids(), signal.SIGKILL)
        primary.thaw()
    yield target.restart()


@contextmanager
def kill_node(target: Target) -> Iterator[Outage]:
    primary = target.roles.primary
    with target.with_commits_in_doubt():
        primary.freeze()
        send_signal(primary.pids(), signal.SIGKILL)
    yield target.promotion()
    primary.patroni.wait()
    primary.start()


@contextmanager
def rolling_restart(target: Target) -> Iterator[Outage]:
    for standby in (target.roles.asynchronous, target.roles.synchronous):
        started = standby.rows("SELECT pg_postmaster_start_time()")
        standby.api("/restart", {})
        target.cluster.wait_until_healthy()
        if standby.rows("SELECT pg_postmaster_start_time()") == started:
            raise HarnessError(f"{standby.name} did not restart")
    target.roles.primary.api("/restart", {})
    yield target.restart()


@contextmanager
def packets_dropped(target: Target, node: Node, *others: str) -> Iterator[None]:
    """Those between `node` and the rest of the cluster, and `others` too."""
    peers = [address for address in NODES.values() if address != node.address]
    with target.with_commits_in_doubt():
        node.drop_packets([*peers, ETCD, *others])
    yield
    if not node.pass_packets():
        raise HarnessError("no packet was dropped")


@contextmanager
def lose_standby(target: Target) -> Iterator[Outage]:
    with packets_dropped(target, target.roles.synchronous, CLIENTS):
        outage = target.outage_until("a commit ended", lambda _: True)
        [(standby,)] = target.roles.primary.rows("SHOW synchronous_standby_names")
        if target.roles.synchronous.name in standby:
            raise HarnessError("a commit ended without its standby")
        yield outage


@contextmanager
def partition(target: Target) -> Iterator[Outage]:
    with packets_dropped(target, target.roles.primary):
        yield target.promotion()


@contextmanager
def freeze(target: Target) -> Iterator[Outage]:
    primary = target.roles.primary
    with target.with_commits_in_doubt():
        primary.freeze()
    yield target.promotion()
    if not primary.is_frozen():
        raise HarnessError("the primary was not frozen")
    primary.thaw()


@contextmanager
def silence(target: Target) -> Iterator[Outage]:
    with packets_dropped(target, target.roles.primary, CLIENTS):
        yield target.promotion()


@contextmanager
def kill_proxy(target: Target) -> Iterator[Outage]:
    """The outage lasts until new proxies listen, which are started at once."""
    with target.with_commits_in_doubt():
        for proxy in target.proxies:
            proxy.service.process.kill()
            if proxy.service.process.wait() != -signal.SIGKILL:
                raise HarnessError("the proxy had already ended")
    for proxy in target.proxies:
        proxy.start()
    yield Outage(target.struck, time.monotonic())


@dataclass(frozen=True)
class Fault:
    title: str
    inject: Callable[[Target], AbstractContextManager[Outage]]
    seconds: int
    """Roughly how long a trial takes, for sharing the trials among clusters."""


FAULTS = {
    "switchover": Fault("Switchover", switchover, 20),
    "kill-postgres": Fault("PostgreSQL killed", kill_postgres, 10),
    "kill-node": Fault("The node killed", kill_node, 40),
    "rolling-restart": Fault("Rolling restart", rolling_restart, 10),
    "lose-standby": Fault("Synchronous standby lost", lose_standby, 25),
    "partition": Fault("Primary cut from standbys and etcd", partition, 50),
    "freeze": Fault("Primary frozen", freeze, 50),
    "silence": Fault("Primary's packets dropped", silence, 50),
    "kill-proxy": Fault("Proxy killed", kill_proxy, 5),
}
