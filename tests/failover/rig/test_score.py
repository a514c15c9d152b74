"""The judging of clients, on made-up records."""

import json
import unittest
import xml.etree.ElementTree as ET
from dataclasses import asdict

from rig.record import ClientRecord, Kind, Request, Route, Told, Trial
from rig.score import score, seconds_added, wrong_outcome
from rig.timeline import ERRORS, STUCK, WAITING, timeline, troubles

OUTAGE_END = 10


def paid(start: float, end: float) -> Request:
    return Request(1, start, end, Told.SUCCESS, rows=1)


def failed(start: float, end: float) -> Request:
    return Request(1, start, end, Told.FAILURE, "08006")


def client(*requests: Request, route: Route = Route.PROXY, stuck: bool = False) -> ClientRecord:
    return ClientRecord(route, Kind.TRANSACTION, stuck, list(requests))


def trial(*clients: ClientRecord) -> Trial:
    return Trial("freeze", "cluster", 0, 8, 0, OUTAGE_END, list(clients))


class Outcomes(unittest.TestCase):
    def test_each_answer_with_each_number_of_rows(self) -> None:
        wrong = {
            (told, rows)
            for told in Told
            for rows in (0, 1, 2)
            if wrong_outcome(Kind.AUTOCOMMIT, Request(1, 0, 1, told, rows=rows))
        }
        twice = {(told, 2) for told in Told}
        self.assertEqual(wrong, {(Told.SUCCESS, 0), (Told.FAILURE, 1), *twice})

    def test_half_a_transaction(self) -> None:
        request = Request(1, 0, 1, Told.UNKNOWN, rows=1, is_partial=True)
        self.assertEqual(wrong_outcome(Kind.TRANSACTION, request), "stored in part")

    def test_a_read_stores_nothing(self) -> None:
        self.assertIsNone(wrong_outcome(Kind.READ, Request(1, 0, 1, Told.SUCCESS)))

    def test_only_pgretry_is_held_to_the_promise(self) -> None:
        lost = Request(1, 0, 11, Told.SUCCESS)
        for route in Route:
            for bad in (client(lost, route=route), client(route=route, stuck=True)):
                self.assertEqual(score(route, [trial(bad)]).breaks_the_promise, route.is_pgretry)
        self.assertFalse(score(Route.PROXY, [trial(client(failed(0, 1)))]).breaks_the_promise)


class Times(unittest.TestCase):
    def test_seconds_added(self) -> None:
        for requests, added in (
            ([paid(-1, 0), paid(0.3, 12)], 2),
            ([failed(0, 9), failed(10.5, 11), paid(12, 13)], 3),
            ([paid(9, 9.9), paid(10.25, 10.5)], 0.25),
            ([paid(-1, 0), failed(0, 11)], None),
        ):
            self.assertEqual(seconds_added(client(*requests), OUTAGE_END), added)

    def test_the_median_is_of_the_slowest_client_of_each_run(self) -> None:
        runs = [trial(client(paid(0, 10.5)), client(paid(0, end))) for end in (11, 19, 12)]
        result = score(Route.PROXY, runs)
        self.assertEqual((result.median_added, result.worst_added), (2, 9))


class Output(unittest.TestCase):
    def test_spans(self) -> None:
        record = client(
            failed(0, 2), failed(2.3, 2.4), paid(3, 3.1), Request(1, 4, 9, Told.NOTHING)
        )
        spans = [(0, 2, WAITING), (2, 3, ERRORS), (4, float("inf"), STUCK)]
        self.assertEqual(troubles(record), spans)

    def test_a_saved_trial_is_drawn(self) -> None:
        run = trial(*(client(paid(0, 12), route=route) for route in Route))
        self.assertEqual(Trial.from_json(json.loads(json.dumps(asdict(run)))), run)
        words = list(ET.fromstring(timeline([[run]])).itertext())
        self.assertEqual(words.count("+2.0 s"), len(Route))
