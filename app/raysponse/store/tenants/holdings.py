"""All that a tenant has stored: counting it, listing it and erasing it.

Every table of the schema is in one of the lists here, which a test holds them to.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Row, Select, Table, delete, func, select, true, tuple_
from sqlalchemy.ext.asyncio import AsyncConnection

from raysponse.store import schema
from raysponse.store.database import Database, mark_as_deleting
from raysponse.store.retrieval.blobs import open_blobs

ROWS_AT_ONCE = 200  # Replies wait for a transaction on SQLite, so each stays short.

# What a client knows by an id. Each has the columns `id`, `tenant` and `created_at`.
OBJECTS = (schema.responses, schema.conversations, schema.runs, schema.files, schema.vector_stores, schema.batches)
# The tables with no `tenant` column, each with its column that holds the id of an owner, and the owner's table.
PARTS = {
    schema.events: ("run_id", schema.runs),
    schema.conversation_writers: ("conversation_id", schema.conversations),
    schema.batch_lines: ("batch_id", schema.batches),
    schema.file_blocks: ("file_id", schema.files),
    schema.vector_store_batches: ("store_id", schema.vector_stores),
    schema.vector_store_files: ("store_id", schema.vector_stores),
    schema.chunks: ("entry_id", schema.vector_store_files),
}
# In this order, each row with its parts. Batches and runs go first, since they write. Chunks may be millions, so
# they go before their owners.
ERASED = (
    schema.batches,
    schema.runs,
    schema.responses,
    schema.conversations,
    schema.items,
    schema.chunks,
    schema.vector_store_files,
    schema.vector_stores,
    schema.files,
)
# The operator's records of a tenant, which hold nothing that it sent.
RECORDS = (schema.api_keys, schema.rate_limits, schema.rate_buckets, schema.daily_usage)
SHARED = (schema.apps, schema.encryption_keys, schema.commits, schema.upgrades)


class Holding(NamedTuple):
    kind: str  # Its table's name.
    id: str
    created_at: int


async def counts(db: AsyncConnection) -> dict[str, Counter[str]]:
    """How many objects of each kind there are, for every tenant that the store knows of."""
    found: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for table in OBJECTS:
        for tenant, count in await db.execute(select(table.c.tenant, func.count()).group_by(table.c.tenant)):
            found[tenant][table.name] = count
    for table in RECORDS:
        for tenant in await db.scalars(select(table.c.tenant).distinct()):
            found.setdefault(tenant, Counter())
    return dict(found)


async def objects(db: AsyncConnection, tenant: str) -> list[Holding]:
    found = []
    for table in OBJECTS:
        query = select(table.c.id, table.c.created_at).where(table.c.tenant == tenant).order_by(table.c.created_at)
        found += [Holding(table.name, *row) for row in await db.execute(query)]
    return found


async def erase(database: Database, tenant: str) -> None:
    """Servers may run meanwhile. If it is interrupted, running it again finishes the work."""
    for table in ERASED:
        last: Sequence[Any] | None = None
        while keys := await database.read(_next_keys, table, tenant, last):
            if table is schema.files:  # Bytes go first, or nothing would point to them.
                for id, location in await database.read(_locations, [key.id for key in keys]):
                    await open_blobs(location, database).remove(id)
            await database.write(_remove, table, tuple_(*table.primary_key).in_(keys))
            last = keys[-1]
    await database.tidy()


def _belongs(table: Table, tenant: str) -> ColumnElement[bool]:
    if table not in PARTS:
        return table.c.tenant == tenant
    column, owner = PARTS[table]
    return table.c[column].in_(select(owner.c.id).where(_belongs(owner, tenant)))


async def _next_keys(db: AsyncConnection, table: Table, tenant: str, after: Sequence[Any] | None) -> Sequence[Row[Any]]:
    """It goes on from the last key, so that other tenants' rows are passed over only once."""
    is_later = tuple_(*table.primary_key) > tuple(after) if after else true()
    query: Select[Any] = select(*table.primary_key).where(_belongs(table, tenant), is_later)
    return (await db.execute(query.order_by(*table.primary_key).limit(ROWS_AT_ONCE))).all()


async def _locations(db: AsyncConnection, ids: list[str]) -> Sequence[Row[str, str]]:
    files = schema.files
    return (await db.execute(select(files.c.id, files.c.location).where(files.c.id.in_(ids)))).all()


async def _remove(db: AsyncConnection, table: Table, chosen: ColumnElement[bool]) -> None:
    mark_as_deleting(db)
    parts = {part: column for part, (column, owner) in PARTS.items() if owner is table}
    if parts:
        ids = select(table.c.id).where(chosen)
        await db.execute(ids.with_for_update())  # Whoever is adding a part finishes first.
        for part, column in parts.items():
            await _remove(db, part, part.c[column].in_(ids))
    await db.execute(delete(table).where(chosen))
