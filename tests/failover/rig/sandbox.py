"""Namespaces for one cluster. When their first process ends, the kernel removes all in them."""

import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.environment import BUILT, HarnessError, as_server, output_of, process_env

OUTPUT = BUILT.parent / "failover"
FOLDER = Path("/run/rig")
"""In memory, and seen only from inside."""
PATRONI = FOLDER / "patroni"

CLIENTS = "192.0.2.1"
ETCD = "192.0.2.2"
NODES = {"node1": "192.0.2.11", "node2": "192.0.2.12", "node3": "192.0.2.13"}


def run_inside(module: str, arguments: Sequence[str]) -> int:
    """Runs a Python module in new namespaces, which end with this thread at the latest."""
    command = ["setpriv", "--pdeathsig=KILL", "unshare", "--net", "--pid", "--ipc", "--mount"]
    # The shell stays as process 1, to reap orphans.
    command += ["--fork", "--kill-child", "--mount-proc", "bash", "-c", '"$@"; exit', "init"]
    return subprocess.call([*command, sys.executable, "-m", module, *arguments])


def as_nobody(*command: str | Path) -> list[str]:
    """For use after `ip netns exec`, which itself needs root."""
    user = as_server()
    ids = [f"--reuid={user['user']}", f"--regid={user['group']}", "--clear-groups"]
    return ["setpriv", *ids, *map(str, command)]


def write_file(name: str, text: str) -> Path:
    path = FOLDER / name
    path.write_text(text)
    return path


@dataclass(frozen=True)
class Sandbox:
    """The clients' host, with a bridge to a network namespace for each node."""

    logs: Path
    bindir: Path
    pgretry: Path

    @staticmethod
    def enter(logs: Path) -> "Sandbox":
        links = output_of("ip", "-oneline", "address").splitlines()
        if os.getppid() != 1 or links:
            raise HarnessError("this runs only in the namespaces that ./dev failover makes")
        for folder in ("/run", "/dev/shm"):
            output_of("mount", "-t", "tmpfs", "tmpfs", folder)
        PATRONI.mkdir(parents=True)
        shutil.chown(FOLDER, as_server()["user"])
        output_of("mount", "--bind", OUTPUT / "patroni", PATRONI)
        build_network()
        logs.mkdir(parents=True, exist_ok=True)
        bindir = Path(os.environ["PGRETRY_LAB_BINDIR"])
        return Sandbox(logs, bindir, Path(os.environ["PGRETRY_BINARY"]))

    def start(
        self, log: str, command: Sequence[str | Path], **options: Any
    ) -> subprocess.Popen[Any]:
        with (self.logs / f"{log}.log").open("a") as file:
            usual: dict[str, Any] = {"stdout": file, "stderr": file, "env": process_env()}
            return subprocess.Popen(command, cwd="/", **(usual | options))


def build_network() -> None:
    def ip(line: str) -> None:
        output_of("ip", *line.split())

    ip("link set lo up")
    ip("link add switch up type bridge")
    for address in (CLIENTS, ETCD):
        ip(f"address add {address}/24 dev switch")
    for name, address in NODES.items():
        ip(f"netns add {name}")
        ip(f"link add {name} up master switch type veth peer name eth0 netns {name}")
        ip(f"-netns {name} address add {address}/24 dev eth0")
        ip(f"-netns {name} link set eth0 up")
        ip(f"-netns {name} link set lo up")
