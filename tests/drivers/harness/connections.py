"""Helpers for the harness's own psycopg clients."""

import socket
from contextlib import suppress

import psycopg


def describe(error: psycopg.Error) -> str:
    message = str(error).partition("\n")[0]
    return f"{error.sqlstate or 'none'} {message}"


def cut(db: psycopg.Connection | None) -> None:
    """Ends a connection that another thread may be waiting on, which `close` cannot do safely."""
    if db is None:
        return
    with (
        suppress(psycopg.Error, OSError),
        socket.fromfd(db.fileno(), socket.AF_INET, socket.SOCK_STREAM) as duplicate,
    ):
        duplicate.shutdown(socket.SHUT_RDWR)
