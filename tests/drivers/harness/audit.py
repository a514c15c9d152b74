"""Compares what the application was told with the rows."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

PAID = "paid"
CONFLICT = "40001"
UNKNOWN = "08007"


@dataclass(frozen=True)
class Answer:
    """What a program said about a payment: `paid` or a SQLSTATE, then a receipt or a message."""

    kind: str
    outcome: str
    detail: str = ""


def wrong_outcomes(
    answers: Mapping[int, Answer], receipts: Mapping[int, Sequence[str]]
) -> Iterator[str]:
    """Describes each wrong outcome. `receipts` has one entry for each row of each payment."""
    for payment in sorted(answers.keys() | receipts.keys()):
        rows, answer = receipts.get(payment, []), answers.get(payment)
        if answer is None:
            yield f"payment {payment} was never ordered"
        elif fault := fault_in(answer, rows):
            yield f"{answer.kind} {payment} {fault}; told: {answer.outcome} {answer.detail}"


def fault_in(answer: Answer, rows: Sequence[str]) -> str | None:
    if len(rows) > 1:
        return f"was paid {len(rows)} times"
    if answer.outcome == UNKNOWN:
        return None
    if answer.outcome == PAID:
        if not rows:
            return "was not paid"
        if answer.kind == "fee" and answer.detail != rows[0]:
            return f"has the receipt {rows[0]}"
        return None
    if rows:
        return "was paid"
    if answer.outcome != CONFLICT:
        return "failed with an error that these faults must not cause"
    return None
