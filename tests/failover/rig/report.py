"""The results as text."""

from collections import Counter
from collections.abc import Iterator, Sequence

from harness.table import table
from rig.faults import FAULTS
from rig.record import Trial
from rig.score import Score

HEAD = ("Route", "Requests", "Errors", "Wrong", "Unknown (stored)", "Stuck", "Added, s", "Worst, s")


def seconds(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}"


def row(score: Score) -> Sequence[object]:
    return (
        score.route,
        score.requests,
        sum(score.errors.values()),
        len(score.wrong),
        f"{score.unknown} ({score.unknown_stored})" if score.unknown else 0,
        f"{score.stuck} of {score.clients}" if score.stuck else 0,
        seconds(score.median_added),
        seconds(score.worst_added),
    )


def report(trials: Sequence[Trial], scores: Sequence[Score]) -> Iterator[str]:
    """For the runs of one fault."""
    outages = [trial.outage_end - trial.outage_start for trial in trials]
    title = FAULTS[trials[0].fault].title
    yield f"\n{title}: runs {len(trials)}, outage {min(outages):.1f} to {max(outages):.1f} s\n"
    yield table(HEAD, [row(score) for score in scores])
    anomalies = [f"{trial.cluster}, {found}" for trial in trials for found in trial.anomalies]
    commits = sum(trial.list_commits for trial in trials)
    yield f"List-append through the proxy: commits {commits}, anomalies {len(anomalies)}"
    yield from (f"ANOMALY, {anomaly}" for anomaly in anomalies[:10])
    for score in scores:
        yield from (f"WRONG, {score.route}: {wrong}" for wrong in score.wrong)
        if score.route.is_pgretry:
            for error, count in Counter(score.errors).most_common(3):
                yield f"{score.route}: {count} of {error[:140]}"
