"""One machine of the cluster: Patroni and PostgreSQL in a network namespace."""

import json
import os
import re
import signal
from collections.abc import Iterable
from contextlib import closing, suppress
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

import psycopg

from harness.environment import HarnessError, output_of
from rig.credentials import ADMIN_PASSWORD
from rig.sandbox import ETCD, FOLDER, NODES, PATRONI, Sandbox, as_nobody, write_file

API_PORT = 8008

# The three times are the least that Patroni accepts.
CLUSTER_SETTINGS = {
    "ttl": 20,
    "loop_wait": 1,
    "retry_timeout": 3,
    "synchronous_mode": True,
    "postgresql": {
        "use_pg_rewind": True,
        "parameters": {
            "max_connections": 500,
            "shared_buffers": "16MB",
            "password_encryption": "scram-sha-256",
            "wal_retrieve_retry_interval": "500ms",
            "jit": "off",
        },
    },
}


def send_signal(pids: Iterable[int], number: signal.Signals) -> None:
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, number)


class Node:
    def __init__(self, sandbox: Sandbox, name: str) -> None:
        self.sandbox, self.name, self.address = sandbox, name, NODES[name]
        self.port = 5432
        self.inside = ["ip", "netns", "exec", name]
        self.sockets = FOLDER / f"{name}-sockets"
        output_of(*as_nobody("mkdir", self.sockets))
        # JSON is also YAML.
        self.config = write_file(f"{name}.yml", json.dumps(self.settings()))

    def settings(self) -> dict[str, Any]:
        api, server = f"{self.address}:{API_PORT}", f"{self.address}:{self.port}"
        return {
            "scope": "rig",
            "name": self.name,
            "restapi": {"listen": api, "connect_address": api},
            "etcd3": {"hosts": f"{ETCD}:2379"},
            "watchdog": {"mode": "off"},
            "bootstrap": {
                "dcs": CLUSTER_SETTINGS,
                "initdb": [{"encoding": "UTF8"}, {"locale": "C"}, {"wal-segsize": "1"}],
            },
            "postgresql": {
                "listen": server,
                "connect_address": server,
                "data_dir": f"{FOLDER}/{self.name}",
                "bin_dir": str(self.sandbox.bindir),
                "pgpass": f"{FOLDER}/{self.name}.pgpass",
                "use_unix_socket": True,
                "remove_data_directory_on_rewind_failure": True,
                "remove_data_directory_on_diverged_timelines": True,
                "basebackup": {"checkpoint": "fast"},
                "authentication": {
                    "superuser": {"username": "postgres", "password": ADMIN_PASSWORD},
                    "replication": {"username": "replicator", "password": ADMIN_PASSWORD},
                },
                "pg_hba": [
                    "local all,replication all trust",
                    "hostssl all,replication all all scram-sha-256",
                ],
                "parameters": {
                    "unix_socket_directories": str(self.sockets),
                    "ssl": "on",
                    "ssl_cert_file": f"{FOLDER}/{self.name}.crt",
                    "ssl_key_file": f"{FOLDER}/{self.name}.key",
                },
            },
        }

    def start(self) -> None:
        patroni = as_nobody(PATRONI / "bin/python", "-m", "patroni", self.config)
        environment = {"PATH": os.environ["PATH"], "HOME": str(FOLDER)}
        self.patroni = self.sandbox.start(self.name, [*self.inside, *patroni], env=environment)

    def connect(self, database: str = "shop") -> psycopg.Connection:
        """As the superuser, on a Unix socket, which no fault of the network touches."""
        return psycopg.connect(
            host=str(self.sockets),
            port=self.port,
            user="postgres",
            dbname=database,
            autocommit=True,
            connect_timeout=10,
        )

    def rows(self, query: str, database: str = "shop") -> list[tuple[Any, ...]]:
        with self.connect(database) as db:
            cursor = db.execute(query)
            return cursor.fetchall() if cursor.description else []

    def api(self, path: str, body: object = None) -> str:
        """A request to Patroni: a POST if it has a body."""
        with closing(HTTPConnection(self.address, API_PORT, timeout=60)) as http:
            if body is None:
                http.request("GET", path)
            else:
                http.request("POST", path, json.dumps(body))
            response = http.getresponse()
            text = response.read().decode()
        if response.status != 200:
            raise HarnessError(f"{self.name} answered {path} with {response.status}: {text}")
        return text

    def pids(self) -> list[int]:
        return [int(pid) for pid in output_of("ip", "netns", "pids", self.name).split()]

    def postgres_pids(self) -> list[int]:
        return [pid for pid in self.pids() if pid != self.patroni.pid]

    def freeze(self) -> None:
        """Goes round again for processes that were forked meanwhile."""
        stopped: set[int] = set()
        while new := set(self.pids()) - stopped:
            send_signal(new, signal.SIGSTOP)
            stopped |= new

    def thaw(self) -> None:
        send_signal(self.pids(), signal.SIGCONT)

    def is_frozen(self) -> bool:
        states = (Path(f"/proc/{pid}/status").read_text() for pid in self.pids())
        return all("State:\tT" in state for state in states)

    def drop_packets(self, peers: Iterable[str]) -> None:
        listed = ", ".join(peers)
        rules = f"""table ip fault {{
            chain in {{ type filter hook input priority 0; ip saddr {{ {listed} }} counter drop; }}
            chain out {{ type filter hook output priority 0; ip daddr {{ {listed} }} drop; }}
        }}\n"""
        output_of(*self.inside, "nft", "--file", "-", input=rules)

    def pass_packets(self) -> int:
        """Gives the number of incoming packets that were dropped."""
        rules = output_of(*self.inside, "nft", "list", "ruleset")
        output_of(*self.inside, "nft", "delete", "table", "ip", "fault")
        return sum(map(int, re.findall(r"packets (\d+)", rules)))
