"""Finds the anomalies of a history. The lists as they end give the order of each key's appends."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise

from list_append.graph import REALTIME, RW, WR, WW, Graph
from list_append.history import Anomaly, Append, Level, Lists, Outcome, Transaction


def check(history: Sequence[Transaction], final: Lists, level: Level) -> list[Anomaly]:
    """What is forbidden at `level`, where anything below SERIALIZABLE means snapshot isolation.

    A single PostgreSQL primary keeps realtime order at both, so that is required too.
    """
    analysis = Analysis(history, final)
    return [
        *analysis.final_anomalies(),
        *analysis.read_anomalies(),
        *analysis.graph().anomalies(forbids_g2=level is Level.SERIALIZABLE),
    ]


class Analysis:
    def __init__(self, history: Sequence[Transaction], final: Lists) -> None:
        self.final = final
        self.writers = {append: t for t in history for append in t.appends}
        self.stored = {Append(key, element) for key in final for element in final[key]}
        seen = self.stored | {
            Append(key, element)
            for transaction in history
            for key, elements in transaction.reads
            for element in elements
            if self.writers.get(Append(key, element)) is not transaction
        }
        # One whose outcome is unknown has committed if anyone else has seen an append of its.
        self.committed = {
            t.id: t
            for t in history
            if t.outcome is Outcome.COMMITTED
            or (t.outcome is Outcome.UNKNOWN and not seen.isdisjoint(t.appends))
        }

    def final_anomalies(self) -> Iterator[Anomaly]:
        for key, elements in self.final.items():
            yield from self.element_anomalies(f"key {key} ends with", key, elements)
        for transaction in self.committed.values():
            for append in transaction.appends:
                if append not in self.stored:
                    yield Anomaly("lost append", f"T{transaction.id} committed {append}")
            for key in {append.key for append in transaction.appends}:
                own = [a.element for a in transaction.appends if a.key == key and a in self.stored]
                if own != [e for e in dict.fromkeys(self.final.get(key, ())) if e in own]:
                    yield Anomaly("internal", f"key {key} has T{transaction.id} out of order")

    def element_anomalies(self, seen: str, key: int, elements: Sequence[int]) -> Iterator[Anomaly]:
        for element, count in Counter(elements).items():
            writer = self.writers.get(Append(key, element))
            if count > 1:
                yield Anomaly("duplicate append", f"{seen} {element}, {count} times")
            if writer is None:
                yield Anomaly("garbage read", f"{seen} {element}, which nobody appended")
            elif writer.outcome is Outcome.FAILED:
                yield Anomaly("G1a", f"{seen} {element}, of T{writer.id}, which failed")

    def read_anomalies(self) -> Iterator[Anomaly]:
        for reader in self.committed.values():
            yield from internal_anomalies(reader)
            for key, elements in reader.reads:
                seen = f"T{reader.id} read under key {key}"
                # The elements of a prefix have been judged with the final list.
                if not self.is_prefix(key, elements):
                    yield Anomaly("incompatible order", f"{seen} {elements}")
                    yield from self.element_anomalies(seen, key, elements)
                writer = self.writers.get(Append(key, elements[-1])) if elements else None
                if writer and writer is not reader:
                    last = [append for append in writer.appends if append.key == key][-1]
                    if last.element not in elements:
                        yield Anomaly("G1b", f"{seen} only a part of T{writer.id}")

    def is_prefix(self, key: int, elements: list[int]) -> bool:
        return list(self.final.get(key, ())[: len(elements)]) == elements

    def graph(self) -> Graph:
        graph = Graph()
        versions = {key: self.committed_writers(key, self.final[key]) for key in self.final}
        for writers in versions.values():
            for earlier, later in pairwise(writers):
                graph.add(earlier, WW, later)
        for reader in self.committed.values():
            for key, elements in reader.reads:
                if self.is_prefix(key, elements):
                    writers = self.committed_writers(key, elements)
                    for writer in writers[-1:]:
                        graph.add(writer, WR, reader.id)
                    for writer in versions.get(key, [])[len(writers) :][:1]:
                        graph.add(reader.id, RW, writer)
        add_realtime_order(graph, list(self.committed.values()))
        return graph

    def committed_writers(self, key: int, elements: Sequence[int]) -> list[int]:
        writers = (self.writers.get(Append(key, element)) for element in dict.fromkeys(elements))
        return [writer.id for writer in writers if writer and writer.id in self.committed]


def internal_anomalies(transaction: Transaction) -> Iterator[Anomaly]:
    """A read shows the transaction's last read of that key, if any, and its appends since."""
    last_read: dict[int, list[int]] = {}
    appended: defaultdict[int, list[int]] = defaultdict(list)
    to_come = set(transaction.appends)
    for operation in transaction.operations:
        key = operation.key
        if isinstance(operation, Append):
            appended[key].append(operation.element)
            to_come.remove(operation)
        elif (elements := operation.elements) is not None:
            own = appended.pop(key, [])
            before = last_read.get(key, elements[: max(0, len(elements) - len(own))])
            if elements != before + own or any(Append(key, e) in to_come for e in elements):
                yield Anomaly("internal", f"T{transaction.id} read under key {key} {elements}")
            last_read[key] = elements


def add_realtime_order(graph: Graph, transactions: Sequence[Transaction]) -> None:
    """Leaves out edges that others imply. An unknown outcome may take effect at any later time."""
    events = [(t.start, False, t.id) for t in transactions]
    events += [(t.end, True, t.id) for t in transactions if t.outcome is Outcome.COMMITTED]
    latest: set[int] = set()
    predecessors: dict[int, set[int]] = {}
    for _, is_end, transaction in sorted(events):
        if is_end:
            latest = latest - predecessors[transaction] | {transaction}
        else:
            predecessors[transaction] = latest
            for earlier in latest:
                graph.add(earlier, REALTIME, transaction)
