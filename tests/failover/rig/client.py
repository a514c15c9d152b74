"""A thread that makes one kind of request over one route, and notes what it is told."""

import itertools
import random
import threading
import time
from dataclasses import replace

from rig.record import ClientRecord, Kind, Request, Route, Told
from rig.sessions import Session

PAUSE = (0.2, 0.4)
"""The range of seconds between an answer and the next request."""

PAYMENTS = itertools.count(1)


class Client(threading.Thread):
    def __init__(
        self, route: Route, kind: Kind, session: Session, pause: tuple[float, float] = PAUSE
    ) -> None:
        super().__init__(daemon=True)
        self.route, self.kind, self.session, self.pause = route, kind, session, pause
        self.requests: list[Request] = []
        self.stopping = threading.Event()
        self.given_up_at: float | None = None

    def run(self) -> None:
        while not self.stopping.wait(random.uniform(*self.pause)):
            now = time.monotonic()
            request = Request(next(PAYMENTS), now, now, Told.NOTHING)
            self.requests.append(request)
            answer = self.session.request(self.kind, request.id)
            if self.given_up_at is None:
                request.end = time.monotonic()
                request.told, request.error = answer
        self.session.close()

    def has_succeeded_since(self, moment: float) -> bool:
        return any(r.told is Told.SUCCESS and r.start > moment for r in self.requests)

    def give_up(self) -> None:
        """Counts it as stuck."""
        if self.given_up_at is None:
            self.given_up_at = time.monotonic()
            self.stopping.set()
            self.session.close()

    def record(self, origin: float) -> ClientRecord:
        requests = []
        for request in self.requests:
            end = (request.told is Told.NOTHING and self.given_up_at) or request.end
            start, end = round(request.start - origin, 3), round(end - origin, 3)
            requests.append(replace(request, start=start, end=end))
        return ClientRecord(self.route, self.kind, self.given_up_at is not None, requests)


def without_success(clients: list[Client], since: float, patience: float) -> list[Client]:
    """Waits for each client to have a success, and gives those that had none in time."""
    while clients := [client for client in clients if not client.has_succeeded_since(since)]:
        if time.monotonic() > since + patience:
            break
        time.sleep(0.1)
    return clients


def finish(clients: list[Client], patience: float) -> None:
    """Stops the clients after one more success each. One that has none, or hangs, is stuck."""
    clients = [client for client in clients if client.given_up_at is None]
    for client in without_success(clients, time.monotonic(), patience):
        client.give_up()
    for client in clients:
        client.stopping.set()
    deadline = time.monotonic() + patience
    for client in clients:
        if client.given_up_at is None:
            client.join(deadline - time.monotonic())
            if client.is_alive():
                client.give_up()
