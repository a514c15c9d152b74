"""Judges each ORM with and without kept keys, and prints the table."""

import argparse
import subprocess
import sys
from collections.abc import Sequence
from contextlib import ExitStack, closing

from harness.audit import UNKNOWN, Answer
from harness.orders_audit import PLACED, Line, Order, wrong_orders
from harness.rounds import Cluster, Failover, Round, fail_over
from harness.shops import SHOPS, Shop
from harness.stage import BUILT, Server, Stage, StageError, open_stage
from harness.table import table
from harness.tellers import Tellers, print_errors

MOST_SEEN = 0.03
"""The share of faults that may reach an application whose keys are kept."""

HEAD = (
    "Program",
    "Version",
    "Faults seen, keys kept",
    "Faults seen, `--no-keep-keys`",
    "Transactions",
    "Commits caught in a failover",
    "Unknown",
    "Wrong outcomes",
)


def audit(server: Server, shop: Shop, answers: dict[int, Answer]) -> list[str]:
    def rows(query: str) -> list[list[str]]:
        return [row.split() for row in server.sql(query).splitlines()]

    orders = [Order(int(ref), key) for ref, key in rows("SELECT reference, id FROM orders")]
    lines = [
        Line(int(ref), int(item), key, order)
        for ref, item, key, order in rows("SELECT reference, item, id, order_id FROM lines")
    ]
    told = [(shop.request(number), answer) for number, answer in answers.items()]
    return list(wrong_orders(told, orders, lines, told_of_lines=shop.told_of_lines))


def play_round(
    stage: Stage, shop: Shop, flags: Sequence[str], faults: int, seed: int, failover: Failover
) -> Round:
    with ExitStack() as stack:
        cluster = Cluster(stage, stack, shop.schema, seed, flags)
        tellers = Tellers(shop.command, cluster.proxy.port, shop.draw, restart=False)
        stack.enter_context(closing(tellers))

        def work_through(faults: int) -> None:
            # At these rates, about one transaction in four meets a fault.
            limit = len(tellers.answers) + 100 * faults
            while cluster.links.faults_so_far() < faults:
                if len(tellers.answers) > limit:
                    raise StageError("too few faults fired")
                tellers.wait_for(10)

        work_through(faults // 2)
        in_failover = fail_over(cluster.primary, cluster.standby, failover)
        work_through(faults)
        tellers.finish()
        fired = cluster.stop()
        wrong = audit(cluster.standby, shop, tellers.answers)
        return Round(tellers.version, list(tellers.answers.values()), fired, in_failover, wrong)


class Run:
    """A round for each kind of failover, under one setting of the proxy."""

    def __init__(
        self, stage: Stage, shop: Shop, flags: Sequence[str], options: argparse.Namespace
    ) -> None:
        print(f"{shop.name} is ordering", *flags, file=sys.stderr)
        faults = -(-options.faults // len(Failover))
        self.rounds = [
            play_round(stage, shop, flags, faults, options.seed + 10 * index, failover)
            for index, failover in enumerate(Failover)
        ]
        self.errors = [a for played in self.rounds for a in played.answers if a.outcome != PLACED]
        self.faults = sum(played.link_faults for played in self.rounds)
        self.share = len(self.errors) / self.faults
        print_errors(self.errors)

    def __str__(self) -> str:
        return f"{len(self.errors)} of {self.faults} ({self.share:.1%})"


def judge(shop: Shop, kept: Run, control: Run) -> tuple[list[object], list[str]]:
    """Gives the program's row of the table, and the reasons to fail it."""
    rounds = kept.rounds + control.rounds
    wrong = [outcome for played in rounds for outcome in played.wrong]
    row: list[object] = [
        shop.name,
        rounds[0].version,
        kept,
        control,
        sum(len(played.answers) for played in rounds),
        sum(played.commits_in_failover for played in rounds),
        sum(error.outcome == UNKNOWN for error in kept.errors + control.errors),
        len(wrong),
    ]
    if kept.share > MOST_SEEN and shop.can_be_kept:
        wrong.append(f"{kept} faults reached the application")
    if control.share <= MOST_SEEN:
        wrong.append(f"only {control} faults were seen without kept keys, so they prove nothing")
    return row, wrong


def main() -> int:
    parser = argparse.ArgumentParser(prog="./dev clients")
    parser.add_argument("orms", nargs="+", choices=SHOPS)
    parser.add_argument("--faults", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if options.faults < 100:
        parser.error(f"--faults must be at least 100, or {MOST_SEEN:.0%} of them means little")

    rows, failures = [], []
    with open_stage(BUILT / "orders-logs") as stage:
        for shop in (shop for orm in options.orms for shop in SHOPS[orm]):
            try:
                kept = Run(stage, shop, shop.keeping, options)
                row, wrong = judge(shop, kept, Run(stage, shop, ["--no-keep-keys"], options))
                rows.append(row)
            except (StageError, subprocess.TimeoutExpired, BrokenPipeError) as error:
                wrong = [str(error)]
            failures += [f"{shop.name}: {reason}" for reason in wrong]
    print(table(HEAD, rows))
    if failures:
        print(*failures, f"The logs are in {stage.logs}.", sep="\n", file=sys.stderr)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
