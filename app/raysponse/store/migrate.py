"""Brings a store to today's format, once, however many replicas start together."""

import asyncio
import ssl
from collections.abc import Awaitable, Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import Connection, NullPool
from sqlalchemy.exc import DBAPIError
from sqlalchemy.ext.asyncio import AsyncConnection, create_async_engine

from raysponse.core.errors import StartupError, TransientStartupError
from raysponse.core.logs import logger
from raysponse.store.apps import Audience
from raysponse.store.database import Database
from raysponse.store.encryption import Cipher, check_keys
from raysponse.store.failures import DISK_FULL, describe, is_transient
from raysponse.store.schema import FORMAT_TABLE
from raysponse.store.sqlite_file import SqliteFile
from raysponse.store.url import create_postgres_engine

LOCK = 0x7261797370  # Any number, as long as every release uses the same.
LOCK_WAIT_S = 600  # Another replica may be migrating a large store.
SCRIPTS = Path(__file__).with_name("migrations")
SCRUBBED = 1  # SQLite's `user_version`, once no text that format 1 deleted is left in the file.

Check = Callable[[AsyncConnection], Awaitable[None]]


async def migrate_with_keys(
    database: Database, cipher: Cipher, lost_key_ids: Collection[str], audience: Audience
) -> None:
    """A start that lacks an encryption key is refused, and leaves the store's format as it was."""
    await migrate(database, lambda db: check_keys(db, database.app, cipher, lost_key_ids, audience))


async def migrate(database: Database, check: Check | None = None) -> None:
    """`check` sees the store in today's format. If it raises, the store stays as it was, for the earlier release."""
    with _opening(database):
        if database.file:
            await _migrate_sqlite(database, database.file, check)
        else:
            await _migrate_postgres(database, check)


async def require_todays_format(database: Database) -> None:
    """For a command that must not migrate, since servers of an earlier release may be running on the store."""
    with _opening(database):
        async with database.engine.connect() as db:
            current = await db.run_sync(_checked_format)
    if current != ScriptDirectory(str(SCRIPTS)).get_current_head():
        raise StartupError(f"No server of this release has set up the store {database.url.database}. Start one first.")


@contextmanager
def _opening(database: Database) -> Iterator[None]:
    try:
        yield
    except StartupError:
        raise
    except Exception as error:
        is_outage = not database.file and is_transient(error) and not _is_misconfigured(error)
        kind = TransientStartupError if is_outage else StartupError
        raise kind(f"The store {database.url.database} can't be opened: {describe(error)}.") from None


def _is_misconfigured(error: Exception) -> bool:
    """A certificate that is refused or can't be read is an OSError, as a server that is down is."""
    return isinstance(error, ssl.SSLCertVerificationError | PermissionError)


async def _migrate_postgres(database: Database, check: Check | None) -> None:
    # An engine of its own, since these statements may take longer than a request's.
    engine = create_postgres_engine(database.url, poolclass=NullPool)
    async with engine.begin() as db:
        await db.exec_driver_sql(f"SELECT pg_advisory_xact_lock({LOCK})")
        await db.run_sync(_upgrade)
        if check:
            await check(db)


async def _migrate_sqlite(database: Database, file: SqliteFile, check: Check | None) -> None:
    await asyncio.to_thread(file.create)
    is_disk_full = await asyncio.to_thread(file.is_disk_full)
    if is_disk_full:
        logger.error(DISK_FULL)
        await asyncio.to_thread(file.release_reserve)  # The server must start for anything to be deleted.
    await _upgrade_sqlite(database, check)
    await asyncio.to_thread(file.make_private)
    if not is_disk_full:
        await database.tidy()


async def _upgrade_sqlite(database: Database, check: Check | None) -> None:
    engine = create_async_engine(
        database.url, poolclass=NullPool, isolation_level="AUTOCOMMIT", connect_args={"timeout": LOCK_WAIT_S}
    )
    async with engine.connect() as db:
        await db.exec_driver_sql("PRAGMA secure_delete = ON")
        await db.exec_driver_sql("BEGIN IMMEDIATE")
        await db.run_sync(_upgrade)
        if check:
            await check(db)
        await db.exec_driver_sql("COMMIT")
        await _scrub(db)
        with suppress(DBAPIError):  # This one doesn't wait for a lock, but its holder comes here too.
            await db.exec_driver_sql("PRAGMA journal_mode = WAL")


async def _scrub(db: AsyncConnection) -> None:
    """Rewrite the file once, since the text that format 1 deleted may still lie in its free pages."""
    if (await db.exec_driver_sql("PRAGMA user_version")).scalar() == SCRUBBED:
        return
    try:
        await db.exec_driver_sql("PRAGMA auto_vacuum = FULL")  # Deleting then gives room back to the disk.
        await db.exec_driver_sql("VACUUM")
        await db.exec_driver_sql(f"PRAGMA user_version = {SCRUBBED}")
    except DBAPIError as error:
        logger.error("Deleted text stays in the store's file until a start can rewrite it: %s.", describe(error))


def _upgrade(connection: Connection) -> None:
    _checked_format(connection)
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(SCRIPTS).replace("%", "%%"))
    command.upgrade(config, "head")


def _checked_format(connection: Connection) -> str | None:
    """It refuses one that this release doesn't know."""
    current = MigrationContext.configure(connection, opts={"version_table": FORMAT_TABLE}).get_current_revision()
    known = {script.revision for script in ScriptDirectory(str(SCRIPTS)).walk_revisions()}
    if current and current not in known:
        raise ValueError(f"its format, {current}, is from a newer release, so upgrade Raysponse")
    return current
