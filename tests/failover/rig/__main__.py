"""The options of `./dev failover`, and the sharing of its trials among clusters."""

import argparse
import json
import os
import random
import shutil
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path

from rig.faults import FAULTS
from rig.race import TRIALS_FILE
from rig.record import Route, Trial
from rig.report import report
from rig.sandbox import OUTPUT, run_inside
from rig.score import score
from rig.timeline import timeline

STAGGER = 6
"""Seconds between the starts of two clusters, which is when they use the most CPU."""


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise ValueError(text)
    return number


def fault_names(text: str) -> list[str]:
    if unknown := [name for name in text.split(",") if name not in FAULTS]:
        raise argparse.ArgumentTypeError(f"no such fault: {unknown[0]}")
    return list(dict.fromkeys(text.split(",")))


def options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "./dev failover",
        description="Races pgretry and its alternatives through the faults of a Patroni cluster.",
        epilog="PGRETRY_BINARY and PGRETRY_LIBRARY_CLIENT name programs to judge, in place of "
        "building them.",
    )
    add = parser.add_argument
    add("what", nargs="?", choices=["controls"], help="run the controls in place of the faults")
    add("--faults", type=fault_names, default=[*FAULTS], help=f"some of {','.join(FAULTS)}")
    add("--runs", type=positive, default=1, help="how often each fault strikes (1)")
    add("--jobs", type=positive, default=3, help="how many clusters run at once (3)")
    add("--json", type=Path, metavar="FILE", help="write the scores and every request")
    add("--svg", type=Path, metavar="FILE", help="draw a timeline")
    add(
        "--statement",
        type=positive,
        default=300,
        metavar="SECONDS",
        help="the length of the controls' long statement (300)",
    )
    chosen = parser.parse_args()
    for name in ("faults", "runs", "jobs", "json", "svg") if chosen.what else ("statement",):
        if getattr(chosen, name) != parser.get_default(name):
            parser.error(f"--{name} is {'not' if chosen.what else 'only'} for the controls")
    for file in filter(None, (chosen.json, chosen.svg)):
        if not file.parent.is_dir():
            parser.error(f"there is no folder {file.parent}")
    return chosen


def share(faults: list[str], runs: int, jobs: int) -> list[list[str]]:
    """Gives each cluster about the same time's work, and the faults in an order of its own."""
    shares: list[list[str]] = [[] for _ in range(min(jobs, len(faults) * runs))]
    for fault in sorted(faults, key=lambda fault: -FAULTS[fault].seconds) * runs:
        min(shares, key=lambda share: sum(FAULTS[f].seconds for f in share)).append(fault)
    return [random.Random(job).sample(share, len(share)) for job, share in enumerate(shares)]


def run_share(logs: Path, job: int, faults: list[str]) -> tuple[list[Trial], list[str]]:
    """Gives the trials, and those that broke down. After such a one, a new cluster goes on."""
    time.sleep(job * STAGGER)
    trials: list[Trial] = []
    broken: list[str] = []
    while faults:
        folder = logs / f"cluster-{job + 1}.{len(broken) + 1}"
        run_inside("rig.race", [str(folder), *faults])
        saved = folder / TRIALS_FILE
        done = json.loads(saved.read_text()) if saved.exists() else []
        trials += map(Trial.from_json, done)
        broken += [f"{fault} in {folder}" for fault in faults[len(done) :][:1]]
        faults = faults[len(done) + 1 :]
    return trials, broken


def race(logs: Path, chosen: argparse.Namespace) -> bool:
    shares = share(chosen.faults, chosen.runs, chosen.jobs)
    with ThreadPoolExecutor(len(shares)) as pool:
        results = list(pool.map(lambda job: run_share(logs, *job), enumerate(shares)))
    trials = [trial for done, _ in results for trial in done]
    broken = [trial for _, broken in results for trial in broken]

    by_fault = [[trial for trial in trials if trial.fault == fault] for fault in chosen.faults]
    by_fault = [runs for runs in by_fault if runs]
    scores = []
    for runs in by_fault:
        by_route = [score(route, runs) for route in Route]
        print(*report(runs, by_route), sep="\n")
        scores += by_route
    if chosen.svg:
        chosen.svg.write_text(timeline(by_fault))
    if chosen.json:
        saved = {"scores": [*map(asdict, scores)], "trials": [*map(asdict, trials)]}
        chosen.json.write_text(json.dumps(saved | {"broken": broken}))

    failures = [f"the rig broke down at {trial}" for trial in broken]
    failures += [
        f"{s.fault}, {s.route}: {len(s.wrong)} wrong, {s.stuck} stuck"
        for s in scores
        if s.breaks_the_promise
    ]
    failures += [f"{t.fault}, {t.cluster}: an anomaly of isolation" for t in trials if t.anomalies]
    print(f"\nThe logs are in {logs}.", *(f"FAILED: {failure}" for failure in failures), sep="\n")
    return not failures


def controls(logs: Path, statement_seconds: int) -> bool:
    def run_group(group: str) -> bool:
        return run_inside("rig.controls", [str(logs / group), str(statement_seconds)]) == 0

    with ThreadPoolExecutor() as pool:
        passed = all(list(pool.map(run_group, ("slowness", "routing"))))
    print(f"The logs are in {logs}.")
    return passed


def main() -> bool:
    # The sandboxes end with this process, so there is nothing to clean up.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    chosen = options()
    logs = OUTPUT / "logs"
    shutil.rmtree(logs, ignore_errors=True)
    logs.mkdir(parents=True)
    # Copies, so that a build during the run does not change what is judged.
    for variable in ("PGRETRY_BINARY", "PGRETRY_LIBRARY_CLIENT"):
        if program := os.environ.get(variable):
            os.environ[variable] = shutil.copy(program, str(OUTPUT))
    return controls(logs, chosen.statement) if chosen.what else race(logs, chosen)


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
