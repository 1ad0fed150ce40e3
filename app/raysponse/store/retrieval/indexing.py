"""The queue of entries that wait for their chunks. An indexer holds one under a lease, which a crash lets lapse."""

import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from sqlalchemy import ColumnElement, func, insert, select, update
from sqlalchemy.ext.asyncio import AsyncConnection

from raysponse.core.wire import JsonDict
from raysponse.store.retrieval import vector_stores
from raysponse.store.retrieval.chunks import Chunk
from raysponse.store.schema import chunks
from raysponse.store.schema import vector_store_files as entries
from raysponse.store.schema import vector_stores as stores


class LeaseLost(Exception):
    """The entry has been removed or cancelled, or another indexer has it."""


@dataclass(frozen=True)
class Lease:
    entry_id: str
    epoch: int
    tenant: str
    store_id: str
    file_id: str
    embedder: str
    chunking: JsonDict | None

    @property
    def is_held(self) -> ColumnElement[bool]:
        return (entries.c.id == self.entry_id) & (entries.c.epoch == self.epoch) & (entries.c.status == "in_progress")


async def next_due(db: AsyncConnection, embedders: Collection[str]) -> dict[str, str]:
    """Each tenant's oldest entry that waits for an indexer."""
    query = select(stores.c.tenant, func.min(entries.c.id)).join_from(
        entries, stores, stores.c.id == entries.c.store_id
    )
    query = query.where(_is_due(), stores.c.embedder.in_(embedders)).group_by(stores.c.tenant)
    return dict((await db.execute(query)).tuples().all())


async def take(db: AsyncConnection, entry_id: str, seconds: float) -> Lease | None:
    taken = update(entries).where(entries.c.id == entry_id, _is_due())
    taken = taken.values(epoch=entries.c.epoch + 1, due_at=time.time() + seconds)
    entry = (await db.execute(taken.returning(entries))).first()
    if not entry:
        return None
    store = (await db.execute(select(stores).where(stores.c.id == entry.store_id))).one()
    return Lease(entry.id, entry.epoch, store.tenant, store.id, entry.file_id, store.embedder, entry.chunking)


async def renew(db: AsyncConnection, lease: Lease, seconds: float) -> bool:
    return await _set(db, lease, due_at=time.time() + seconds)


async def settle_fingerprint(db: AsyncConnection, store_id: str, fingerprint: str) -> str | None:
    """The fingerprint of the store's embedder. The first indexer decides it."""
    is_unset = (stores.c.id == store_id) & stores.c.fingerprint.is_(None)
    await db.execute(update(stores).where(is_unset).values(fingerprint=fingerprint))
    settled: str | None = await db.scalar(select(stores.c.fingerprint).where(stores.c.id == store_id))
    return settled


async def chunk_count(db: AsyncConnection, store_id: str) -> int:
    is_counted = (entries.c.store_id == store_id) & (entries.c.status == "completed")
    return int(await db.scalar(select(func.sum(entries.c.chunk_count)).where(is_counted)) or 0)


async def add_chunks(db: AsyncConnection, lease: Lease, new: Sequence[Chunk]) -> bool:
    """No search sees them before `complete`."""
    size = sum(len(chunk.text.encode()) + len(chunk.vector) + len(chunk.terms) for chunk in new)
    first = new[0].position
    usage_bytes = entries.c.usage_bytes + size if first else size
    if not await _set(db, lease, usage_bytes=usage_bytes, chunk_count=first + len(new)):
        return False
    await db.execute(insert(chunks), [vars(chunk) | {"entry_id": lease.entry_id} for chunk in new])
    return True


async def complete(db: AsyncConnection, lease: Lease, chunking: JsonDict) -> bool:
    await vector_stores.note_change(db, stores.c.id == lease.store_id)
    return await _set(db, lease, status="completed", chunking=chunking, due_at=None)


async def fail(db: AsyncConnection, lease: Lease, code: str, message: str) -> bool:
    error = {"code": code, "message": message}
    return await _set(db, lease, status="failed", error=error, usage_bytes=0, due_at=time.time())


async def _set(db: AsyncConnection, lease: Lease, **values: object) -> bool:
    """False if the lease is lost."""
    result = await db.execute(update(entries).where(lease.is_held).values(values))
    return bool(result.rowcount)


def _is_due() -> ColumnElement[bool]:
    return (entries.c.status == "in_progress") & (entries.c.due_at <= time.time())
