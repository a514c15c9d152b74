"""A long run of pgbench through link faults, server crashes and restarts of the proxy."""

import re
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from harness.environment import (
    BUILT,
    MAX_WAIT,
    Environment,
    HarnessError,
    Server,
    open_environment,
    process_env,
)

PROXIES = 4
CRASHES_EACH = 3
FAULTS = ("--fault=cut-before,cut-after,deliver-late", "--hold=50ms", "--at=any", "--rate=0.001")

# Nothing here prevents a double payment.
SCHEMA = """
CREATE TABLE account AS SELECT id, 0 AS balance FROM generate_series(1, 1000) id;
ALTER TABLE account ADD PRIMARY KEY (id);
CREATE TABLE payment (proxy int, client int, n int)
"""
DRAW = "\\set n :n + 1\n\\set account random(1, 1000)\n"
CREDIT = "UPDATE account SET balance = balance + 1 WHERE id = :account"
RECORD = "INSERT INTO payment VALUES (:proxy, :client_id, :n)"
SCRIPTS = {
    "transaction": f"{DRAW}BEGIN;\n{CREDIT};\n{RECORD};\nCOMMIT;\n",
    "autocommit": f"{DRAW}WITH credit AS ({CREDIT}) {RECORD};\n",
}
AUDIT = """
SELECT count(*), count(*) - count(DISTINCT (proxy, client, n)), (SELECT sum(balance) FROM account)
FROM payment
"""


def wait_for_payments(server: Server, count: int) -> None:
    paid, progressed = 0, time.monotonic()
    while paid < count:
        if time.monotonic() - progressed > MAX_WAIT:
            raise HarnessError(f"the payments have stopped at {paid}")
        time.sleep(0.5)
        # The server refuses the question while it recovers.
        with suppress(HarnessError):
            if (now := int(server.sql("SELECT sum(balance) FROM account"))) > paid:
                paid, progressed = now, time.monotonic()


def number_after(label: str, text: str) -> int:
    if not (found := re.search(rf"{label}:\s+(\d+)", text)):
        raise HarnessError(f"no '{label}' in: {text}")
    return int(found[1])


def run_proxy(env: Environment, server: Server, port: int, number: int, payments: int) -> int:
    """One proxy's life, which SIGTERM ends under load. Gives the payments reported as made."""
    command = [f"{env.bindir}/pgbench", "-n", "-c16", "-Mprepared", "-T86400", "-Dn=0"]
    command += [f"-Dproxy={number}", *(f"-f{env.folder / name}" for name in SCRIPTS)]
    with (
        env.service("proxy", [port]) as proxy,
        (env.logs / "pgbench.log").open("a") as log,
        subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=log, text=True, env=process_env(proxy.port)
        ) as pgbench,
    ):
        try:
            for part in range(1, CRASHES_EACH + 2):
                wait_for_payments(server, number * payments + part * payments // (CRASHES_EACH + 1))
                if part <= CRASHES_EACH:
                    server.crash()
            peak = number_after("VmHWM", Path(f"/proc/{proxy.process.pid}/status").read_text())
            summary = proxy.stop()
            report = pgbench.communicate(timeout=MAX_WAIT)[0]
        finally:
            pgbench.kill()
    told = number_after("actually processed", report)
    counts = ", ".join(f"{name} {summary[name]}" for name in ("hidden", "shown", "unknown"))
    print(f"proxy {number + 1}: told paid {told}, {counts}, peak memory {peak} kB", flush=True)
    return told


def main(payments: int) -> bool:
    with open_environment(BUILT / "soak") as env, env.server() as server:
        server.sql(SCHEMA)
        env.install_ledger(server.port)
        for name, script in SCRIPTS.items():
            (env.folder / name).write_text(script)
        with env.service("relay", [server.port], *FAULTS) as relay:
            each = payments // PROXIES
            told = sum(run_proxy(env, server, relay.port, n, each) for n in range(PROXIES))
            faults = relay.stop()["faults"]
        rows, doubled, balance = map(int, server.sql(AUDIT).split())
        crashes = server.crashes()
    print(f"link faults {faults}, crashes {crashes}")
    print(f"told paid {told}, rows {rows}, paid twice {doubled}, sum of balances {balance}")
    return told == rows == balance and not doubled and faults > 0 and crashes > 0


if __name__ == "__main__":
    sys.exit(0 if main(int(sys.argv[1])) else 1)
