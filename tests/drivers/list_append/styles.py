"""The ways in which a client can put one transaction on the wire."""

from collections.abc import Callable, Sequence
from typing import Any

from psycopg import ClientCursor, Connection, Cursor

from list_append.history import Append, Operation, Read

Style = Callable[[Connection, str, Sequence[Operation]], None]
"""Runs the operations on a table as one transaction, and fills in the reads."""


def statement(table: str, operation: Operation) -> tuple[str, list[int]]:
    if isinstance(operation, Append):
        insert = f"INSERT INTO {table} AS list VALUES (%s, ARRAY[%s::int]) ON CONFLICT (key)"
        update = "DO UPDATE SET elements = list.elements || excluded.elements"
        return f"{insert} {update}", [operation.key, operation.element]
    return f"SELECT elements FROM {table} WHERE key = %s", [operation.key]


def note_reply(operation: Operation, cursor: Cursor[Any]) -> None:
    if isinstance(operation, Read):
        operation.elements = next((elements for (elements,) in cursor.fetchall()), [])


def one_by_one(
    cursor: Cursor[Any], table: str, operations: Sequence[Operation], **options: Any
) -> None:
    cursor.execute("BEGIN")
    for operation in operations:
        note_reply(operation, cursor.execute(*statement(table, operation), **options))
    cursor.execute("COMMIT")


def simple(db: Connection, table: str, operations: Sequence[Operation]) -> None:
    one_by_one(ClientCursor(db), table, operations)


def extended(db: Connection, table: str, operations: Sequence[Operation]) -> None:
    one_by_one(db.cursor(), table, operations, prepare=False)


def prepared(db: Connection, table: str, operations: Sequence[Operation]) -> None:
    one_by_one(db.cursor(), table, operations, prepare=True, binary=True)


def savepoints(db: Connection, table: str, operations: Sequence[Operation]) -> None:
    """Each operation follows an append that is rolled back, and that nobody may see."""
    db.execute("BEGIN")
    for operation in operations:
        db.execute("SAVEPOINT undone")
        db.execute(*statement(table, Append(operation.key, -1)))
        db.execute("ROLLBACK TO undone")
        note_reply(operation, db.execute(*statement(table, operation)))
    db.execute("COMMIT")


def pipeline(db: Connection, table: str, operations: Sequence[Operation]) -> None:
    """With no BEGIN: the one Sync commits."""
    with db.pipeline():
        cursors = [db.execute(*statement(table, operation)) for operation in operations]
    for operation, cursor in zip(operations, cursors, strict=True):
        note_reply(operation, cursor)


def one_query(db: Connection, table: str, operations: Sequence[Operation]) -> None:
    """A single simple Query, from BEGIN to COMMIT."""
    cursor = ClientCursor(db)
    statements = [cursor.mogrify(*statement(table, operation)) for operation in operations]
    cursor.execute("; ".join(["BEGIN", *statements, "COMMIT"]))
    for operation in operations:
        cursor.nextset()
        note_reply(operation, cursor)


def autocommit(db: Connection, table: str, operations: Sequence[Operation]) -> None:
    [operation] = operations
    note_reply(operation, db.execute(*statement(table, operation)))


STYLES: Sequence[Style] = (simple, extended, prepared, savepoints, pipeline, one_query, autocommit)
