"""What stands between the clients and the cluster: the proxy, HAProxy and PgBouncer."""

import csv
import socket
from collections.abc import Sequence

from harness.environment import Service
from rig.credentials import AUTHORITY, PASSWORD, loopback_url, server_url
from rig.node import API_PORT
from rig.sandbox import FOLDER, NODES, Sandbox, as_nobody, write_file

HAPROXY = "127.0.0.1:5000"
PGBOUNCER_PORT = 6432

# The settings of the sample that comes with Patroni.
HAPROXY_SETTINGS = f"""
global
    maxconn 100
    stats socket {FOLDER}/haproxy.socket
defaults
    mode tcp
    retries 2
    timeout client 30m
    timeout connect 4s
    timeout server 30m
    timeout check 5s
listen primary
    bind {HAPROXY}
    option httpchk
    http-check expect status 200
    default-server inter 3s fall 3 rise 2 on-marked-down shutdown-sessions
"""

# PgBouncer cannot find a primary, so it stands before HAProxy. Its times are the defaults.
PGBOUNCER_SETTINGS = f"""
[databases]
shop = host={HAPROXY.replace(":", " port=")}
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {PGBOUNCER_PORT}
unix_socket_dir =
auth_type = md5
auth_file = {FOLDER}/pgbouncer.users
server_tls_sslmode = verify-full
server_tls_ca_file = {AUTHORITY}
log_connections = 0
log_disconnections = 0
"""


class Proxy:
    """`pgretry proxy`, which can start again on the same port."""

    def __init__(
        self, sandbox: Sandbox, name: str, port: int, hosts: Sequence[str], *flags: str
    ) -> None:
        self.sandbox, self.name, self.url = sandbox, name, loopback_url(port)
        self.arguments = [f"--listen={port}", f"--url={server_url(*hosts)}", *flags]
        self.start()

    def start(self) -> None:
        events = FOLDER / f"{self.name}.events"
        command = [str(self.sandbox.pgretry), "proxy", "--json", "--verbose", *self.arguments]
        with events.open("w") as file:
            self.service = Service(self.sandbox.start(self.name, command, stdout=file), events)


def start_haproxy(sandbox: Sandbox) -> None:
    servers = (f"    server {n} {host}:5432 check port {API_PORT}\n" for n, host in NODES.items())
    settings = write_file("haproxy.cfg", HAPROXY_SETTINGS + "".join(servers))
    sandbox.start("haproxy", ["haproxy", "-db", "-f", settings])


def haproxy_targets() -> list[str]:
    """The nodes that HAProxy now sends connections to."""
    with socket.socket(socket.AF_UNIX) as stats:
        if stats.connect_ex(f"{FOLDER}/haproxy.socket") != 0:
            return []
        stats.sendall(b"show stat\n")
        with stats.makefile() as lines:
            rows = [row for row in csv.DictReader(lines) if row["svname"] in NODES]
    return [row["svname"] for row in rows if row["status"].startswith("UP")]


def start_pgbouncer(sandbox: Sandbox) -> None:
    write_file("pgbouncer.users", f'"app" "{PASSWORD}"\n')
    settings = write_file("pgbouncer.ini", PGBOUNCER_SETTINGS)
    sandbox.start("pgbouncer", as_nobody("pgbouncer", settings))
