"""Judges each driver, and prints the table. `./dev clients` prepares the programs first."""

import argparse
import subprocess
import sys

from harness.audit import PAID, UNKNOWN
from harness.rounds import Failover, Round, through_proxy, without_proxy
from harness.stage import BUILT, CLIENTS, Stage, StageError, open_stage
from harness.table import table
from harness.tellers import print_errors

PYTHON = [sys.executable, f"{CLIENTS}/python/pay.py"]
NODE = ["node", f"{CLIENTS}/javascript/pay.js"]
JAVA = ["java", "-XX:TieredStopAtLevel=1", f"@{BUILT}/java/arguments", "Pay"]
DRIVERS = {
    "java": {"pgjdbc": JAVA},
    "python": {"psycopg": [*PYTHON, "psycopg"], "asyncpg": [*PYTHON, "asyncpg"]},
    "go": {"pgx": [f"{BUILT}/pay-go", "pgx"], "lib/pq": [f"{BUILT}/pay-go", "pq"]},
    "javascript": {"node-postgres": [*NODE, "pg"], "postgres.js": [*NODE, "postgres"]},
    "ruby": {"ruby-pg": ["ruby", f"{CLIENTS}/ruby/pay.rb"]},
    "php": {"PDO": ["php", f"{CLIENTS}/php/pay.php"]},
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


def play(stage: Stage, command: list[str], options: argparse.Namespace) -> list[Round]:
    if options.without_proxy:
        return [without_proxy(stage, command, options.payments, options.seed)]
    return [
        through_proxy(stage, command, options.payments // 2, options.seed + 10 * index, failover)
        for index, failover in enumerate(Failover)
    ]


def judge(driver: str, rounds: list[Round]) -> tuple[list[object], list[str]]:
    """Gives the driver's row of the table, and the reasons to fail it."""
    answers = [answer for played in rounds for answer in played.answers]
    errors = [answer for answer in answers if answer.outcome != PAID]
    print_errors(errors)
    faults = sum(played.link_faults for played in rounds)
    wrong = [outcome for played in rounds for outcome in played.wrong]
    row: list[object] = [
        driver,
        rounds[0].version,
        len(answers),
        faults,
        sum(played.commits_in_failover for played in rounds),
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
    parser.add_argument("--without-proxy", action="store_true")
    options = parser.parse_args()

    rows, failures = [], []
    with open_stage(BUILT / "logs") as stage:
        for language in options.languages:
            for driver, command in DRIVERS[language].items():
                print(f"{driver} is paying", file=sys.stderr)
                try:
                    row, wrong = judge(driver, play(stage, command, options))
                    rows.append(row)
                except (StageError, subprocess.TimeoutExpired, BrokenPipeError) as error:
                    wrong = [str(error)]
                failures += [f"{driver}: {reason}" for reason in wrong]
    print(table(HEAD, rows))
    if failures:
        print(*failures, f"The logs are in {stage.logs}.", sep="\n", file=sys.stderr)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
