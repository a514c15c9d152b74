"""What one fault did to every client. Times are seconds from the moment of the fault."""

from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any


class Route(StrEnum):
    PROXY = "Proxy, three hosts"
    PROXY_HAPROXY = "Proxy behind HAProxy"
    LIBRARY = "Library, three pools"
    DIRECT = "Direct, three hosts"
    HAPROXY = "HAProxy"
    PGBOUNCER = "PgBouncer and HAProxy"

    @property
    def is_pgretry(self) -> bool:
        return self in (Route.PROXY, Route.PROXY_HAPROXY, Route.LIBRARY)


class Kind(StrEnum):
    AUTOCOMMIT = "autocommit"
    TRANSACTION = "transaction"
    READ = "read"
    LOGIN = "login"


class Told(StrEnum):
    SUCCESS = "success"
    FAILURE = "failure"
    UNKNOWN = "unknown"
    NOTHING = "nothing"


@dataclass
class Request:
    id: int
    start: float
    end: float
    told: Told
    error: str = ""
    rows: int = 0
    """How often its payment is stored."""
    is_partial: bool = False


@dataclass
class ClientRecord:
    route: Route
    kind: Kind
    stuck: bool
    requests: list[Request]


@dataclass
class Trial:
    fault: str
    cluster: str
    unix_time: float
    """Of the fault, for finding it in the logs."""
    commits_held: int
    outage_start: float
    outage_end: float
    clients: list[ClientRecord]
    list_commits: int = 0
    """In the list-append histories, whose anomalies follow."""
    anomalies: list[str] = field(default_factory=list)

    @staticmethod
    def from_json(fields: dict[str, Any]) -> "Trial":
        clients = [
            ClientRecord(
                Route(client["route"]),
                Kind(client["kind"]),
                client["stuck"],
                [Request(**r | {"told": Told(r["told"])}) for r in client["requests"]],
            )
            for client in fields["clients"]
        ]
        return replace(Trial(**fields), clients=clients)
