"""Connections and transactions, alike for SQLite and PostgreSQL."""

import asyncio
import random
import time
import uuid
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

from sqlalchemy import URL, delete, event, func, select
from sqlalchemy.dialects import postgresql
from sqlalchemy.exc import DBAPIError
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncEngine, create_async_engine

from raysponse.core.errors import ApiError, unavailable
from raysponse.core.logs import log_failure, logger
from raysponse.core.tasks import detach
from raysponse.store.failures import DISK_FULL, is_disk_full, is_transient
from raysponse.store.schema import commits, upgrades
from raysponse.store.sqlite_file import SqliteFile
from raysponse.store.url import create_postgres_engine
from raysponse.store.url import parse_url as parse_url

OUTAGE_S = 75.0
FIRST_PAUSE_S = 0.02
LONGEST_PAUSE_S = 1.0
SQLITE_BUSY_S = 0.5  # Short, since a checkpoint that waits for readers holds up writers. We retry beyond it.
POSTGRES_STATEMENT_S = 30
POSTGRES_IDLE_S = 10  # Within a transaction. A frozen or vanished ingress then loses its locks.
POSTGRES_LOCK_S = 5
HEALTH_S = 2
REWRITE_BYTES = 32 << 20  # Writes wait for a rewrite, so a larger store gets none.
REWRITE_SHARE = 0.01  # Of the time.
COMMITS_KEPT_S = 900  # Far longer than a write is retried.

# The timeouts are the transaction's own, since a pooler shares sessions and refuses unknown startup parameters.
RECORD_COMMIT = (
    postgresql.insert(commits)
    .on_conflict_do_nothing()
    .returning(
        func.set_config("idle_in_transaction_session_timeout", f"{POSTGRES_IDLE_S}s", True),
        func.set_config("lock_timeout", f"{POSTGRES_LOCK_S}s", True),
    )
)

P = ParamSpec("P")
T = TypeVar("T")
Work = Callable[Concatenate[AsyncConnection, P], Awaitable[T]]


@dataclass(frozen=True)
class App:
    """A Serve application on one Ray cluster, as the writer of rows. Several may share a store."""

    name: str = "default"
    cluster_id: str = ""  # New at each start of Ray.
    installation_id: str = ""  # Kept in the head node's data folder, so it outlives a restart.

    @property
    def id(self) -> str:
        return uuid.uuid5(uuid.NAMESPACE_OID, f"{self.cluster_id}/{self.name}").hex


def app_id_of(db: AsyncConnection) -> str:
    """The id of the app that this connection writes for."""
    assert db.sync_connection
    return str(db.sync_connection.get_execution_options()["app_id"])


def mark_as_deleting(db: AsyncConnection) -> None:
    """Say that this transaction deletes users' text. It is then erased from the disk, also from a full one."""
    db.info["is_deleting"] = True


@dataclass
class _Write(Generic[T]):
    """A transaction, and what its attempts so far have shown."""

    work: Callable[[AsyncConnection], Awaitable[T]]
    id: str
    is_deleting: bool = False
    may_be_committed: bool = False
    result: Any = None


class Database:
    """Runs work on the store, and retries it through an outage.

    So work may run several times, and must change nothing outside its transaction. It is committed at most once.
    """

    def __init__(self, url: URL, app: App = App(), outage_s: float = OUTAGE_S) -> None:
        self.url = url
        self.app = app
        self.outage_s = outage_s
        self.is_sqlite = url.get_backend_name() == "sqlite"
        self.file = SqliteFile(str(url.database)) if self.is_sqlite else None
        self.engine = _create_engine(url, app)
        self._sqlite_writer = asyncio.Lock()  # SQLite has one writer, and makes the others poll.
        self._has_deleted = False
        self._wal_has_deleted = False
        self._next_rewrite_at = 0.0
        self._is_down = False
        self._probe: asyncio.Task[bool] | None = None

    async def read(self, work: Work[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        async def attempt() -> T:
            async with self.engine.connect() as db:
                return await work(db, *args, **kwargs)

        def shielded() -> Awaitable[T]:
            return asyncio.shield(detach(attempt()))  # A client that leaves must not leave a connection in use.

        try:
            return await self._retry(shielded, time.monotonic() + self.outage_s)
        except ApiError:
            raise
        except Exception as error:
            raise _report(error, "read") from None

    async def write(self, work: Work[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Run work in one transaction, which is on disk when this returns. It goes on if its caller leaves."""
        write = _Write(lambda db: work(db, *args, **kwargs), uuid.uuid4().hex)
        return await asyncio.shield(detach(self._write(write)))

    async def is_reachable(self) -> bool:
        """Whether the store answers a query within two seconds. Callers that come together share one query."""
        if not self._probe or self._probe.done():
            self._probe = detach(self._answers())
        probe = self._probe
        await asyncio.wait([probe], timeout=HEALTH_S)
        return probe.done() and probe.result()

    async def tidy(self) -> None:
        """Housekeeping for every few seconds. On SQLite it erases what a delete could not erase at once."""
        if not self.file:
            await self.write(_forget_old_commits)
            return
        async with self._sqlite_writer:
            if self._has_deleted and time.monotonic() >= self._next_rewrite_at:
                await self._rewrite(self.file)
            await self._empty_wal()
        await asyncio.to_thread(self.file.fill_reserve)

    async def _answers(self) -> bool:
        try:
            async with self.engine.connect() as db:
                await db.execute(select(upgrades.c.format).limit(1))
        except Exception:
            return False
        return True

    async def _write(self, write: _Write[T]) -> T:
        deadline = time.monotonic() + self.outage_s
        try:
            if self.file:
                result = await self._write_to_sqlite(write, self.file, deadline)
                if write.is_deleting:
                    await self._erase(self.file)
                return result
            return await self._retry(partial(self._attempt_on_postgres, write), deadline)
        except ApiError:
            raise
        except Exception as error:
            if write.may_be_committed:  # A retry might do it twice.
                raise _report(error, "confirmed as saved", should_retry=False) from None
            raise _report(error, "saved") from None

    async def _write_to_sqlite(self, write: _Write[T], file: SqliteFile, deadline: float) -> T:
        attempt = partial(self._attempt_on_sqlite, write)
        async with asyncio.timeout(self.outage_s):
            await self._sqlite_writer.acquire()
        try:
            return await self._retry(attempt, deadline)
        except DBAPIError as error:
            if not (write.is_deleting and is_disk_full(error)):
                raise
            await asyncio.to_thread(file.release_reserve)
            await self._empty_wal()
            try:
                return await self._retry(attempt, deadline)
            finally:
                await self._empty_wal()
                await asyncio.to_thread(file.fill_reserve)  # Before other writes can take its room.
        finally:
            self._sqlite_writer.release()

    async def _erase(self, file: SqliteFile) -> None:
        """Follows a delete. It queues behind the writes that wait, so one checkpoint serves all their deletes."""
        self._has_deleted = True
        self._wal_has_deleted = True
        async with self._sqlite_writer:
            if self._wal_has_deleted:
                await self._empty_wal()
                await asyncio.to_thread(file.fill_reserve)

    async def _attempt_on_sqlite(self, write: _Write[T]) -> T:
        async with self.engine.begin() as db:
            await db.exec_driver_sql("BEGIN IMMEDIATE")
            info = db.info
            try:
                return await write.work(db)
            finally:
                write.is_deleting = info.pop("is_deleting", False)

    async def _attempt_on_postgres(self, write: _Write[T]) -> T:
        """The transaction records its own id, so a retry can tell whether a commit that got no answer was made.

        If that commit is still under way, the insert waits for it. `pg_xact_status` would not do: after a crash
        PostgreSQL gives the number of a transaction that never reached the disk to another.
        """
        async with self.engine.begin() as db:
            recorded = await db.execute(RECORD_COMMIT, {"id": write.id, "created_at": int(time.time())})
            if recorded.first():
                write.may_be_committed = False
                write.result = await write.work(db)
                write.may_be_committed = True
        result: T = write.result
        return result

    async def _retry(self, attempt: Callable[[], Awaitable[T]], deadline: float) -> T:
        pause_s = FIRST_PAUSE_S
        while True:
            try:
                result = await attempt()
            except Exception as error:
                if not is_transient(error) or time.monotonic() >= deadline:
                    raise
                if pause_s == LONGEST_PAUSE_S and not self._is_down:
                    self._is_down = True
                    logger.warning("The store is locked or down (%s), so work waits for it.", type(error).__name__)
            else:
                if pause_s > FIRST_PAUSE_S and self._is_down:
                    self._is_down = False
                    logger.info("The store is back.")
                return result
            await asyncio.sleep(pause_s * random.uniform(0.5, 1))
            pause_s = min(2 * pause_s, LONGEST_PAUSE_S)

    async def _rewrite(self, file: SqliteFile) -> None:
        """Rewrite a small store. `secure_delete` misses the odd copy of a row that SQLite once moved between pages."""
        if await asyncio.to_thread(file.size) > REWRITE_BYTES:
            return
        began = time.monotonic()
        with suppress(DBAPIError):  # A later `tidy` tries again.
            async with self.engine.connect() as db:
                await db.exec_driver_sql("VACUUM")
            self._has_deleted = False
        self._wal_has_deleted = False
        self._next_rewrite_at = began + (time.monotonic() - began) / REWRITE_SHARE

    async def _empty_wal(self) -> None:
        """Move the WAL's pages to the database and cut it to nothing, since it holds old versions of pages."""
        self._wal_has_deleted = False
        with suppress(DBAPIError):  # The next `tidy` tries again.
            async with self.engine.connect() as db:
                await db.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)")


def _create_engine(url: URL, app: App) -> AsyncEngine:
    options: dict[str, Any] = {"hide_parameters": True, "execution_options": {"app_id": app.id}}
    if url.get_backend_name() != "sqlite":
        return create_postgres_engine(url, POSTGRES_STATEMENT_S, pool_pre_ping=True, **options)
    engine = create_async_engine(url, connect_args={"timeout": SQLITE_BUSY_S}, **options)
    event.listen(engine.sync_engine, "connect", _set_up_sqlite)
    return engine


def _set_up_sqlite(connection: Any, _: object) -> None:
    connection.isolation_level = None  # We begin transactions ourselves.
    cursor = connection.cursor()
    cursor.execute("PRAGMA synchronous = FULL")
    cursor.execute("PRAGMA secure_delete = ON")
    cursor.close()


async def _forget_old_commits(db: AsyncConnection) -> None:
    await db.execute(delete(commits).where(commits.c.created_at < int(time.time()) - COMMITS_KEPT_S))


def _report(error: Exception, outcome: str, *, should_retry: bool = True) -> ApiError:
    """Log a failure, and return what the client is told."""
    if is_disk_full(error):
        logger.error(DISK_FULL)
        return unavailable(f"The store's disk is full, so this was not {outcome}.", should_retry=should_retry)
    log_failure("The store failed", error)
    return unavailable(f"The store failed, so this was not {outcome}.", should_retry=should_retry)
