from typing import Any

import psycopg
from psycopg.pq import TransactionStatus
from psycopg.rows import tuple_row

from bullwark.outbox.callers.statement import Statement, is_async, is_blocking, not_a_connection, outside_transaction


def refuse_blocking(conn: Any) -> None:
    if not isinstance(conn, psycopg.AsyncConnection):
        raise is_blocking() if isinstance(conn, psycopg.Connection) else not_a_connection(type(conn))


async def execute(conn: Any, statement: Statement, autocommit: bool) -> list[str]:
    _require_transaction(conn, autocommit)
    cursor = await psycopg.AsyncCursor(conn, row_factory=tuple_row).execute(*statement)
    return [row[0] for row in await cursor.fetchall()]


def execute_sync(conn: Any, statement: Statement, autocommit: bool) -> list[str]:
    if not isinstance(conn, psycopg.Connection):
        raise is_async() if isinstance(conn, psycopg.AsyncConnection) else not_a_connection(type(conn))
    _require_transaction(conn, autocommit)
    cursor = psycopg.Cursor(conn, row_factory=tuple_row).execute(*statement)
    return [] if statement.params is None else [row[0] for row in cursor.fetchall()]


def _require_transaction(conn: psycopg.BaseConnection[Any], autocommit_is_meant: bool) -> None:
    if conn.autocommit and not autocommit_is_meant and conn.pgconn.transaction_status == TransactionStatus.IDLE:
        raise outside_transaction("open a transaction")
