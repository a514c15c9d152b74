"""Compares the keys that an application was told with the rows of its orders and their lines."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from harness.audit import CONFLICT, UNKNOWN, Answer

PLACED = "placed"

Request = Mapping[int, int]
"""The orders of one transaction: the number of lines for each reference."""


class Order(NamedTuple):
    reference: int
    key: str


class Line(NamedTuple):
    """A line repeats its order's reference, which shows whose it is whatever `order` says."""

    reference: int
    item: int
    key: str
    order: str


def wrong_orders(
    told: Sequence[tuple[Request, Answer]],
    orders: Sequence[Order],
    lines: Sequence[Line],
    *,
    told_of_lines: bool = True,
) -> Iterator[str]:
    """Describes each wrong outcome."""
    order_keys: dict[int, list[str]] = defaultdict(list)
    for order in orders:
        order_keys[order.reference].append(order.key)
    lines_of: dict[int, list[Line]] = defaultdict(list)
    for line in sorted(lines):
        lines_of[line.reference].append(line)
        if line.order not in order_keys[line.reference]:
            yield f"a line of order {line.reference} points at the key {line.order}"

    for request, answer in told:
        stored = [(order_keys.pop(order, []), lines_of.pop(order, [])) for order in request]
        if fault := fault_in(request, answer, stored, told_of_lines):
            yield f"orders {list(request)} {fault}; told: {answer.outcome} {answer.detail}"
    for reference in order_keys:
        yield f"order {reference} was never asked for"


def fault_in(
    request: Request,
    answer: Answer,
    stored: Sequence[tuple[list[str], list[Line]]],
    told_of_lines: bool,
) -> str | None:
    if answer.outcome not in (PLACED, CONFLICT, UNKNOWN):
        return "failed with an error that these faults must not cause"
    if not any(keys or lines for keys, lines in stored):
        return "are missing" if answer.outcome == PLACED else None
    if answer.outcome == CONFLICT:
        return "were stored"
    for items, (keys, lines) in zip(request.values(), stored, strict=True):
        if len(keys) != 1 or [line.item for line in lines] != list(range(items)):
            return f"have one with {len(keys)} rows, and {len(lines)} lines for {items} items"
    actual = " ".join(
        ",".join([*keys, *(line.key for line in lines if told_of_lines)]) for keys, lines in stored
    )
    if answer.outcome == PLACED and answer.detail != actual:
        return f"have the keys {actual}"
    return None
