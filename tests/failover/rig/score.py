"""Judges what the clients of a route were told, by the rows and by the clock."""

import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from rig.record import ClientRecord, Kind, Request, Route, Told, Trial


def wrong_outcome(kind: Kind, request: Request) -> str | None:
    if request.rows > 1:
        return "stored twice"
    if request.is_partial:
        return "stored in part"
    if request.told is Told.SUCCESS and kind is not Kind.READ and not request.rows:
        return "told committed, and missing"
    if request.told is Told.FAILURE and request.rows:
        return "told failed, and stored"
    return None


def seconds_added(client: ClientRecord, outage_end: float) -> float | None:
    """From the end of the outage to the next success, less any pause after an earlier success."""
    waiting_since = None
    for request in client.requests:
        if waiting_since is None:
            waiting_since = request.start
        if request.told is Told.SUCCESS:
            if request.end > outage_end:
                return round(request.end - max(outage_end, waiting_since), 3)
            waiting_since = None
    return None


@dataclass(frozen=True)
class Score:
    """One route in all the runs of one fault."""

    fault: str
    route: Route
    clients: int
    requests: int
    errors: dict[str, int]
    wrong: list[str]
    unknown: int
    unknown_stored: int
    stuck: int
    added: list[float]
    """For each run, the seconds added for the slowest client that was not stuck."""
    median_added: float | None
    worst_added: float | None

    @property
    def breaks_the_promise(self) -> bool:
        return self.route.is_pgretry and bool(self.wrong or self.stuck)


def score(route: Route, trials: Sequence[Trial]) -> Score:
    clients, wrong, added = [], [], []
    for trial in trials:
        ours = [client for client in trial.clients if client.route is route]
        clients += ours
        for client in ours:
            for request in client.requests:
                if what := wrong_outcome(client.kind, request):
                    wrong.append(f"{trial.cluster}, {client.kind} {request.id}: {what}")
        waits = (seconds_added(client, trial.outage_end) for client in ours if not client.stuck)
        if known := [wait for wait in waits if wait is not None]:
            added.append(max(known))
    requests = [request for client in clients for request in client.requests]
    unknown = [request for request in requests if request.told is Told.UNKNOWN]
    return Score(
        fault=trials[0].fault,
        route=route,
        clients=len(clients),
        requests=len(requests),
        errors=dict(Counter(r.error for r in requests if r.error and r.end >= 0)),
        wrong=wrong,
        unknown=len(unknown),
        unknown_stored=sum(request.rows > 0 for request in unknown),
        stuck=sum(client.stuck for client in clients),
        added=added,
        median_added=statistics.median(added) if added else None,
        worst_added=max(added, default=None),
    )
