"""Idempotency keys from Python, on the routines that `pgretry ledger install` creates.

The keys are those of the Rust library's `keyed`: either side replays what the other has stored.
"""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import psycopg
from psycopg.rows import tuple_row


class KeyMismatchError(Exception):
    """The key was used for another request. This one has not run."""


class KeyIncompleteError(Exception):
    """An earlier transaction committed the key without a result. Look at the data."""


@dataclass(frozen=True)
class Keyed:
    value: Any
    replayed: bool


def keyed(
    connection: psycopg.Connection[Any],
    key: str,
    work: Callable[[], Any],
    *,
    scope: str = "",
    request: bytes | None = None,
    retention: timedelta = timedelta(hours=24),
) -> Keyed:
    """Runs `work`, which must use `connection`, once for `key`, and stores its value as JSON.

    Call it outside any transaction. After a `psycopg.OperationalError` the work may or may not
    have committed: call again with the same key, on a new connection.
    """
    if connection.info.transaction_status != psycopg.pq.TransactionStatus.IDLE:
        raise ValueError("inside a transaction, keyed could not say that the work has committed")
    fingerprint = None if request is None else hashlib.sha256(request).hexdigest()
    # A replay commits too. That is what makes it wait until a synchronous standby has the key.
    with connection.transaction(), connection.cursor(row_factory=tuple_row) as cursor:
        claim = "SELECT state, result FROM pgretry.claim_key(%s, %s, %s)"
        [(state, result)] = cursor.execute(claim, (key, scope, fingerprint))
        if state == "mismatch":
            raise KeyMismatchError
        if state == "incomplete":
            raise KeyIncompleteError
        if state == "claimed":
            result = json.dumps(work(), allow_nan=False)
            store = "SELECT pgretry.store_result(%s, %s, %s, %s)"
            cursor.execute(store, (key, result, scope, retention))
    return Keyed(json.loads(result), replayed=state == "replayed")
