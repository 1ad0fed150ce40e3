"""What a database's errors mean: whether they pass, and whether the disk is full."""

import errno
import sqlite3

import asyncpg  # type: ignore[import-untyped]
from sqlalchemy import exc

SQLITE_LOCKED = (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED, sqlite3.SQLITE_PROTOCOL)
SQLITE_NO_ROOM = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_SHMSIZE)
# https://www.postgresql.org/docs/current/errcodes-appendix.html
POSTGRES_TRANSIENT = (
    "08",  # The connection failed.
    "25006",  # The server is a standby, as during a failover.
    "25P03",  # This process stalled within a transaction, which the server then ended.
    "40001",  # A conflict with another transaction.
    "40P01",  # A deadlock.
    "53300",  # Too many connections.
    "55P03",  # A lock was not free in time.
    "57P",  # The server is stopping, has crashed, or is starting.
)
POSTGRES_DISK_FULL = "53100"
DISK_FULL = "The store's disk is full. Free some space, or delete responses and conversations."


def is_transient(error: BaseException) -> bool:
    """Whether the same work may succeed a little later."""
    if is_disk_full(error):
        return False
    if isinstance(error, exc.DBAPIError) and error.connection_invalidated:
        return True
    cause = _driver_error(error)
    if isinstance(cause, OSError | exc.TimeoutError | asyncpg.TargetServerAttributeNotMatched):
        return True
    if getattr(cause, "sqlite_errorcode", 0) & 0xFF in SQLITE_LOCKED:  # The low byte is the primary code.
        return True
    return str(getattr(cause, "sqlstate", "")).startswith(POSTGRES_TRANSIENT)


def is_disk_full(error: BaseException) -> bool:
    cause = _driver_error(error)
    if isinstance(cause, OSError):
        return cause.errno in (errno.ENOSPC, errno.EDQUOT)
    if getattr(cause, "sqlite_errorcode", None) in SQLITE_NO_ROOM:
        return True
    return getattr(cause, "sqlstate", None) == POSTGRES_DISK_FULL


def describe(error: BaseException) -> str:
    """The cause, for an operator. It may quote a value, so it is only for work that holds no request."""
    if is_disk_full(error):
        return "its disk is full"
    cause = _driver_error(error)
    return str(cause).rstrip(".") or type(cause).__name__


def _driver_error(error: BaseException) -> BaseException:
    if isinstance(error, exc.StatementError) and error.orig:
        return error.orig
    return error
