"""The graph of dependencies between transactions, and its cycles under Adya's names."""

from collections import defaultdict, deque
from collections.abc import Iterator, Set
from dataclasses import dataclass
from enum import StrEnum

from list_append.history import Anomaly


class Dependency(StrEnum):
    WW = "ww"
    WR = "wr"
    RW = "rw"
    REALTIME = "realtime"


WW, WR, RW, REALTIME = Dependency.WW, Dependency.WR, Dependency.RW, Dependency.REALTIME

Step = tuple[Dependency, int]
"""An edge, and the transaction that it leads to."""


@dataclass(frozen=True)
class Shape:
    """A cycle with one edge of the kind `first`, whose other edges are among `others`."""

    name: str
    first: Dependency
    others: Set[Dependency]
    allows_adjacent_rw: bool = False

    def in_realtime(self) -> "Shape":
        others = {*self.others, REALTIME}
        return Shape(f"{self.name}-realtime", self.first, others, self.allows_adjacent_rw)


# The gravest first. Snapshot isolation permits just the cycles with two adjacent rw edges.
SNAPSHOT_FORBIDS = (
    Shape("G0", WW, {WW}),
    Shape("G1c", WR, {WW, WR}),
    Shape("G-single", RW, {WW, WR}),
    Shape("G-nonadjacent", RW, {WW, WR, RW}),
)
G2 = Shape("G2", RW, {WW, WR, RW}, allows_adjacent_rw=True)


class Graph:
    def __init__(self) -> None:
        self.steps: defaultdict[int, set[Step]] = defaultdict(set)

    def add(self, earlier: int, dependency: Dependency, later: int) -> None:
        if earlier != later:
            self.steps[earlier].add((dependency, later))

    def anomalies(self, *, forbids_g2: bool) -> Iterator[Anomaly]:
        """The gravest cycle of each strongly connected component."""
        shapes = [*SNAPSHOT_FORBIDS, *([G2] if forbids_g2 else [])]
        shapes += [shape.in_realtime() for shape in shapes]
        for component in self.components():
            for shape in shapes:
                if cycle := self.cycle(component, shape):
                    path = "".join(f" -{dependency}-> T{to}" for dependency, to in cycle)
                    yield Anomaly(shape.name, f"T{cycle[-1][1]}{path}")
                    break

    def components(self) -> Iterator[set[int]]:
        """Those of more than one transaction, by Kosaraju's algorithm."""
        sources = defaultdict(list)
        for node, steps in self.steps.items():
            for _, to in steps:
                sources[to].append(node)
        placed: set[int] = set()
        for root in reversed(self.finishing_order()):
            component, stack = set(), [root]
            while stack:
                if (node := stack.pop()) not in placed:
                    placed.add(node)
                    component.add(node)
                    stack += sources[node]
            if len(component) > 1:
                yield component

    def finishing_order(self) -> list[int]:
        order: list[int] = []
        seen: set[int] = set()
        stack = [(node, False) for node in self.steps]
        while stack:
            node, is_finished = stack.pop()
            if is_finished:
                order.append(node)
            elif node not in seen:
                seen.add(node)
                stack.append((node, True))
                stack += [(to, False) for _, to in self.steps.get(node, ())]
        return order

    def cycle(self, component: set[int], shape: Shape) -> list[Step] | None:
        for start in sorted(component):
            firsts = [(d, to) for d, to in self.steps[start] if d is shape.first]
            if cycle := self.way_back(start, sorted(firsts), component, shape):
                return cycle
        return None

    def way_back(
        self, start: int, firsts: list[Step], component: set[int], shape: Shape
    ) -> list[Step] | None:
        """A breadth-first search over edges, since the last edge limits the next."""

        def may_follow(last: Dependency, following: Dependency) -> bool:
            return shape.allows_adjacent_rw or not (last is RW and following is RW)

        paths = deque([step] for step in firsts if step[1] in component)
        seen = set(firsts)
        while paths:
            path = paths.popleft()
            last, node = path[-1]
            if node == start and may_follow(last, shape.first):
                return path
            for step in sorted(self.steps[node] - seen):
                dependency, to = step
                if to in component and dependency in shape.others and may_follow(last, dependency):
                    seen.add(step)
                    paths.append([*path, step])
        return None
