"""Three nodes under Patroni, with one etcd."""

import json
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from http.client import HTTPException

import psycopg

from harness.environment import HarnessError, output_of, process_env, wait_until
from rig.credentials import PASSWORD, make_certificates, scram_verifier, server_url
from rig.node import Node, send_signal
from rig.sandbox import ETCD, FOLDER, NODES, Sandbox

STANDBYS = """
SELECT application_name FROM pg_stat_replication
WHERE state = 'streaming' ORDER BY sync_state = 'sync' DESC
"""


@dataclass(frozen=True)
class Roles:
    primary: Node
    synchronous: Node
    asynchronous: Node


class Cluster:
    """Has a database `shop` with the ledger, whose owner `app` has no special attribute."""

    def __init__(self, sandbox: Sandbox, schema: str) -> None:
        make_certificates()
        clients = f"http://{ETCD}:2379"
        urls = [f"--listen-client-urls={clients}", f"--advertise-client-urls={clients}"]
        sandbox.start("etcd", ["etcd", f"--data-dir={FOLDER}/etcd", *urls])
        self.nodes = {name: Node(sandbox, name) for name in NODES}
        for node in self.nodes.values():
            node.start()
        primary = self.wait_until_healthy().primary
        primary.rows(f"CREATE ROLE app LOGIN PASSWORD '{scram_verifier()}'", "postgres")
        primary.rows("CREATE DATABASE shop OWNER app", "postgres")
        primary.rows(f"SET ROLE app; {schema}")
        install = ["ledger", "install", f"--url={server_url(primary.address)}"]
        output_of(sandbox.pgretry, *install, env=process_env() | {"PGPASSWORD": PASSWORD})

    def roles(self) -> Roles | None:
        """None unless both standbys stream, and Patroni and the primary agree on the roles."""
        try:
            members = json.loads(self.nodes["node1"].api("/cluster"))["members"]
            named = {member["role"]: self.nodes[member["name"]] for member in members}
            if named.keys() != {"leader", "sync_standby", "replica"}:
                return None
            # An old primary streams for a moment before it is rewound.
            if len({member.get("timeline") for member in members}) > 1:
                return None
            roles = Roles(named["leader"], named["sync_standby"], named["replica"])
            standbys = [name for (name,) in roles.primary.rows(STANDBYS, "postgres")]
        except (OSError, HTTPException, HarnessError, psycopg.OperationalError):
            return None
        return roles if standbys == [roles.synchronous.name, roles.asynchronous.name] else None

    def wait_until_healthy(self) -> Roles:
        return wait_until("the cluster was healthy", self.roles, pause=0.5, limit=120)


def waiting_commits(db: psycopg.Connection) -> int:
    waiting = "SELECT FROM pg_stat_activity WHERE wait_event = 'SyncRep' AND usename = 'app'"
    return db.execute(waiting).rowcount


@contextmanager
def commits_held(roles: Roles) -> Iterator[None]:
    """Commits wait for the synchronous standby. Their WAL gets as far as its socket."""
    [(receiver,)] = roles.synchronous.rows("SELECT pid FROM pg_stat_wal_receiver")
    send_signal([receiver], signal.SIGSTOP)
    try:
        yield
    finally:
        send_signal([receiver], signal.SIGCONT)
