"""What the clients did and saw. No element is appended twice, so each names its writer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, StrEnum


class Level(StrEnum):
    SERIALIZABLE = "SERIALIZABLE"
    REPEATABLE_READ = "REPEATABLE READ"
    READ_COMMITTED = "READ COMMITTED"


class Outcome(Enum):
    COMMITTED = "committed"
    FAILED = "failed"
    UNKNOWN = "unknown"


@dataclass(frozen=True)
class Append:
    key: int
    element: int


@dataclass
class Read:
    key: int
    elements: list[int] | None = None
    """None if no reply came."""


Operation = Append | Read

Lists = Mapping[int, Sequence[int]]
"""The elements under each key."""


@dataclass
class Transaction:
    id: int
    operations: Sequence[Operation]
    start: float
    end: float
    outcome: Outcome

    @property
    def appends(self) -> list[Append]:
        return [operation for operation in self.operations if isinstance(operation, Append)]

    @property
    def reads(self) -> list[tuple[int, list[int]]]:
        reads = (operation for operation in self.operations if isinstance(operation, Read))
        return [(read.key, read.elements) for read in reads if read.elements is not None]


@dataclass(frozen=True)
class Anomaly:
    name: str
    evidence: str

    def __str__(self) -> str:
        return f"{self.name}: {self.evidence}"
