"""Draws one run of each fault as SVG: a line for each client, coloured by what it met."""

import math
from collections.abc import Iterator, Sequence
from html import escape

from rig.faults import FAULTS
from rig.record import ClientRecord, Route, Told, Trial
from rig.score import score

SERVED, WAITING, ERRORS, STUCK = "#3d9970", "#f2c14e", "#d1342f", "#33363d"
OUTAGE, TEXT, FAINT = "#e6e8ec", "#1f2328", "#656d76"
LEGEND = {
    SERVED: "served",
    WAITING: "waiting",
    ERRORS: "errors",
    STUCK: "stuck",
    OUTAGE: "the cluster's own outage",
}

COLUMNS = 3
LABELS, PLOT, FIGURE, GAP = 160, 200, 56, 14
HEAD, TITLE, ROW, BAR, AXIS = 58, 22, 19, 13, 36
PANEL_WIDTH = PLOT + FIGURE + GAP
PANEL_HEIGHT = TITLE + ROW * len(Route) + AXIS

SLOW = 0.5
"""Seconds after which a request is drawn as waiting."""


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" {style}>{escape(words)}</text>'


def box(x: float, y: float, width: float, height: float, colour: str) -> str:
    size = f'width="{width:.1f}" height="{height:.2f}"'
    return f'<rect x="{x:.1f}" y="{y:.2f}" {size} fill="{colour}"/>'


def troubles(client: ClientRecord) -> list[tuple[float, float, str]]:
    """The spans in which a client was not served. One of errors lasts until the next request."""
    spans: list[tuple[float, float, str]] = []

    def add(start: float, end: float, colour: str) -> None:
        if spans and spans[-1][2] == colour and start - spans[-1][1] < SLOW:
            start = spans.pop()[0]
        spans.append((start, end, colour))

    for number, request in enumerate(client.requests, 1):
        following = client.requests[number].start if number < len(client.requests) else math.inf
        if request.told is Told.NOTHING:
            add(request.start, math.inf, STUCK)
            continue
        if request.end - request.start > SLOW:
            add(request.start, request.end, WAITING)
        if request.error:
            add(request.end, following, ERRORS)
    return spans


def typical(runs: Sequence[Trial]) -> Trial:
    """The run with the median of the proxy's added seconds. Stuck clients count as the worst."""

    def rank(trial: Trial) -> tuple[int, float]:
        result = score(Route.PROXY, [trial])
        return result.stuck, result.worst_added or 0

    return sorted(runs, key=rank)[len(runs) // 2]


def panel(trial: Trial) -> Iterator[str]:
    scores = [score(route, [trial]) for route in Route]
    recovered = trial.outage_end + max(result.worst_added or 0 for result in scores)
    recorded = max(request.end for client in trial.clients for request in client.requests)
    last = min(recorded, 1.3 * recovered + 2)
    first, step = -last / 15, next((step for step in (1, 2, 5, 10) if last < 5 * step), 20)

    def x(moment: float) -> float:
        return PLOT * (min(max(moment, first), last) - first) / (last - first)

    def span(start: float, end: float, y: float, height: float, colour: str) -> str:
        return box(x(start), y, max(x(end) - x(start), 1), height, colour)

    bottom = TITLE + ROW * len(Route)
    yield text(0, 10, FAULTS[trial.fault].title, 'font-weight="600" font-size="12"')
    yield span(trial.outage_start, trial.outage_end, TITLE - 6, bottom - TITLE + 9, OUTAGE)
    for row, result in enumerate(scores):
        top = TITLE + row * ROW
        yield box(0, top, PLOT, BAR, SERVED)
        clients = [client for client in trial.clients if client.route is result.route]
        lane = BAR / len(clients)
        for number, client in enumerate(clients):
            for start, end, colour in troubles(client):
                if end > first and start < last:
                    yield span(start, end, top + number * lane, lane, colour)
        figure = "stuck" if result.stuck else f"+{result.worst_added or 0:.1f} s"
        yield text(PLOT + FIGURE - 6, top + BAR - 2.5, figure, 'text-anchor="end"')
    for tick in range(0, math.ceil(last), step):
        yield text(x(tick), bottom + 14, f"{tick} s", f'fill="{FAINT}" text-anchor="middle"')


def timeline(runs_by_fault: Sequence[Sequence[Trial]]) -> str:
    width = LABELS + COLUMNS * PANEL_WIDTH
    height = HEAD + math.ceil(len(runs_by_fault) / COLUMNS) * PANEL_HEIGHT
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}"'
        f' height="{height}" font-family="Helvetica, Arial, sans-serif" font-size="11"'
        f' fill="{TEXT}" shape-rendering="crispEdges">',
        "<title>What clients see when a Patroni cluster fails</title>",
        box(0, 0, width, height, "#fff"),
        text(
            LABELS,
            40,
            "Each thin line is a client. The figures are the seconds added to the outage,"
            " for the slowest client.",
            f'fill="{FAINT}"',
        ),
    ]
    left = LABELS
    for colour, meaning in LEGEND.items():
        parts += [box(left, 12, 18, 11, colour), text(left + 23, 21.5, meaning)]
        left += 42 + 6 * len(meaning)
    for number, runs in enumerate(runs_by_fault):
        row, column = divmod(number, COLUMNS)
        left, top = LABELS + column * PANEL_WIDTH, HEAD + row * PANEL_HEIGHT
        parts += [f'<g transform="translate({left} {top})">', *panel(typical(runs))]
        for line, route in enumerate(Route if column == 0 else ()):
            style = 'text-anchor="end"' + (' font-weight="600"' if route.is_pgretry else "")
            parts.append(text(-8, TITLE + line * ROW + BAR - 2.5, route, style))
        parts.append("</g>")
    return "\n".join([*parts, "</svg>\n"])
