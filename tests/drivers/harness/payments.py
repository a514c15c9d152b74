"""Judges each driver, and prints the table. `./dev clients` prepares the programs first."""

import argparse
import subprocess
import sys

from harness.audit import PAID, UNKNOWN
from harness.client_runner import print_errors
from harness.environment import BUILT, PROGRAMS, Environment, HarnessError, open_environment
from harness.scenario import Failover, ScenarioResult, through_proxy, without_proxy
from harness.table import table

PYTHON = [sys.executable, f"{PROGRAMS}/python/pay.py"]
NODE = ["node", f"{PROGRAMS}/javascript/pay.js"]
JAVA = ["java", "-XX:TieredStopAtLevel=1", f"@{BUILT}/java/arguments", "Pay"]
DRIVERS = {
    "java": {"pgjdbc": JAVA},
    "python": {"psycopg": [*PYTHON, "psycopg"], "asyncpg": [*PYTHON, "asyncpg"]},
    "go": {"pgx": [f"{BUILT}/pay-go", "pgx"], "lib/pq": [f"{BUILT}/pay-go", "pq"]},
    "javascript": {"node-postgres": [*NODE, "pg"], "postgres.js": [*NODE, "postgres"]},
    "ruby": {"ruby-pg": ["ruby", f"{PROGRAMS}/ruby/pay.rb"]},
    "php": {"PDO": ["php", f"{PROGRAMS}/php/pay.php"]},
}
HEAD = (
    "Driver",
    "Version",
    "Payments",
    "Link faults",
    "Commits caught in a failover",
    "Faults seen by the application",
    "Of those, unknown",
    "Wrong outcomes",
)


def run_scenarios(
    env: Environment, command: list[str], options: argparse.Namespace
) -> list[ScenarioResult]:
    if options.without_proxy:
        return [without_proxy(env, command, options.payments, options.seed)]
    payments = options.payments // 2
    flags = ["--replay-locks"] if options.replay_locks else []
    return [
        through_proxy(env, command, payments, options.seed + 10 * index, failover, flags)
        for index, failover in enumerate(Failover)
    ]


def judge(driver: str, results: list[ScenarioResult]) -> tuple[list[object], list[str]]:
    """Gives the driver's row of the table, and the reasons to fail it."""
    answers = [answer for result in results for answer in result.answers]
    errors = [answer for answer in answers if answer.outcome != PAID]
    print_errors(errors)
    faults = sum(result.link_faults for result in results)
    wrong = [outcome for result in results for outcome in result.wrong]
    row: list[object] = [
        driver,
        results[0].version,
        len(answers),
        faults,
        sum(result.commits_in_failover for result in results),
        len(errors),
        sum(error.outcome == UNKNOWN for error in errors),
        len(wrong),
    ]
    # A proxy that failed every payment would never be wrong.
    if len(errors) > faults / 2:
        wrong.append(f"{len(errors)} of {faults} faults reached the application")
    return row, wrong


def main() -> int:
    parser = argparse.ArgumentParser(prog="./dev clients")
    parser.add_argument("languages", nargs="+", choices=DRIVERS)
    parser.add_argument("--payments", type=int, default=400)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--replay-locks", action="store_true")
    parser.add_argument("--without-proxy", action="store_true")
    options = parser.parse_args()

    rows, failures = [], []
    with open_environment(BUILT / "logs") as env:
        for language in options.languages:
            for driver, command in DRIVERS[language].items():
                print(f"{driver} is paying", file=sys.stderr)
                try:
                    row, wrong = judge(driver, run_scenarios(env, command, options))
                    rows.append(row)
                except (HarnessError, subprocess.TimeoutExpired, BrokenPipeError) as error:
                    wrong = [str(error)]
                failures += [f"{driver}: {reason}" for reason in wrong]
    print(table(HEAD, rows))
    if failures:
        print(*failures, f"The logs are in {env.logs}.", sep="\n", file=sys.stderr)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
