"""A vector store's entries: its files, each as it was attached. `indexing.py` gives them their chunks.

An entry that is removed stays for a while without its contents, so that a client can page past it.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from sqlalchemy import ColumnElement, Row, func, insert, select, update
from sqlalchemy.ext.asyncio import AsyncConnection

from raysponse.core.errors import ApiError, not_found
from raysponse.core.paging import Page, PageQuery
from raysponse.core.wire import JsonDict
from raysponse.store.database import mark_as_deleting
from raysponse.store.retrieval import vector_stores
from raysponse.store.retrieval.files import is_visible
from raysponse.store.retrieval.paging import page_rows, sortable_ids
from raysponse.store.schema import files
from raysponse.store.schema import vector_store_files as entries
from raysponse.store.schema import vector_stores as stores

MAX_FILES = 100_000  # In one store.
REMOVED_S = 600
IS_PRESENT = entries.c.status != "removed"


@dataclass(frozen=True)
class NewEntry:
    file_id: str
    attributes: JsonDict | None
    chunking: JsonDict | None  # A static strategy's two fields. None leaves them to the indexer.


async def attach(
    db: AsyncConnection, tenant: str, store_id: str, new: Sequence[NewEntry], batch_id: str | None = None
) -> None:
    """A file that is there already keeps its chunks, unless it has failed or is to be chunked in another way.

    In any case it keeps its attributes, unless it is given others.
    """
    wanted = {entry.file_id: entry for entry in new}
    uploaded = select(files.c.id).where(is_visible(tenant), files.c.id.in_(wanted)).with_for_update(read=True)
    missing = wanted.keys() - set(await db.scalars(uploaded))
    if missing:
        raise not_found("file", min(missing))
    await vector_stores.find_unexpired(db, tenant, store_id, lock=True)
    in_store = IS_PRESENT & (entries.c.store_id == store_id)
    for row in (await db.execute(select(entries).where(in_store, entries.c.file_id.in_(wanted)))).all():
        entry = wanted[row.file_id]
        attributes = row.attributes if entry.attributes is None else entry.attributes
        if row.status in ("failed", "cancelled") or entry.chunking not in (None, row.chunking):
            await remove(db, entries.c.id == row.id)
            wanted[row.file_id] = replace(entry, attributes=attributes)
            continue
        del wanted[row.file_id]
        kept = {"attributes": attributes, "batch_id": batch_id or row.batch_id}
        await db.execute(update(entries).where(entries.c.id == row.id).values(kept))
    if len(wanted) + (await db.scalar(select(func.count()).where(in_store)) or 0) > MAX_FILES:
        raise ApiError(f"A vector store holds at most {MAX_FILES:,} files.", code="limit_exceeded")
    if wanted:
        now = time.time()
        shared = {"store_id": store_id, "batch_id": batch_id, "created_at": int(now), "status": "in_progress"}
        unread = {"usage_bytes": 0, "chunk_count": 0, "epoch": 0, "due_at": now}
        ids = sortable_ids("entry_", len(wanted))
        rows = [shared | unread | vars(entry) | {"id": id} for id, entry in zip(ids, wanted.values(), strict=True)]
        await db.execute(insert(entries), rows)
    await vector_stores.note_activity(db, store_id)
    await vector_stores.note_change(db, stores.c.id == store_id)


async def get(db: AsyncConnection, tenant: str, store_id: str, file_id: str) -> JsonDict:
    await vector_stores.find(db, tenant, store_id)
    row = (await db.execute(select(entries).where(IS_PRESENT, of_file_in(store_id, file_id)))).first()
    if not row:
        raise not_found("vector store file", file_id)
    return _wire(row)


async def page(
    db: AsyncConnection,
    tenant: str,
    store_id: str,
    batch_id: str | None,
    status: str | None,
    wanted: PageQuery,
    before: str | None,
) -> Page:
    await vector_stores.find(db, tenant, store_id)
    query = select(entries).where(IS_PRESENT, entries.c.store_id == store_id)
    if batch_id:
        await vector_stores.get_batch(db, tenant, store_id, batch_id)
        query = query.where(entries.c.batch_id == batch_id)
    if status:
        query = query.where(entries.c.status == status)
    wanted = wanted.model_copy(update={"after": await _cursor(db, store_id, wanted.after, "after")})
    rows, has_more = await page_rows(db, query, entries.c.id, wanted, await _cursor(db, store_id, before, "before"))
    return Page([_wire(row) for row in rows], has_more)


async def set_attributes(
    db: AsyncConnection, tenant: str, store_id: str, file_id: str, attributes: JsonDict
) -> JsonDict:
    await vector_stores.find_unexpired(db, tenant, store_id, lock=True)
    await db.execute(update(entries).where(IS_PRESENT, of_file_in(store_id, file_id)).values(attributes=attributes))
    await vector_stores.note_change(db, stores.c.id == store_id)
    return await get(db, tenant, store_id, file_id)


async def remove(db: AsyncConnection, which: ColumnElement[bool]) -> None:
    """No search finds them after this. Their chunks are left to `chunks.erase`, or else to housekeeping."""
    mark_as_deleting(db)
    await vector_stores.note_change(db, stores.c.id.in_(select(entries.c.store_id).where(IS_PRESENT, which)))
    emptied = {"status": "removed", "attributes": None, "usage_bytes": 0, "due_at": time.time() + REMOVED_S}
    await db.execute(update(entries).where(IS_PRESENT, which).values(emptied))


def of_store(store_id: str) -> ColumnElement[bool]:
    return entries.c.store_id == store_id


def of_file(file_id: str) -> ColumnElement[bool]:
    return entries.c.file_id == file_id


def of_file_in(store_id: str, file_id: str) -> ColumnElement[bool]:
    return of_store(store_id) & of_file(file_id)


async def _cursor(db: AsyncConnection, store_id: str, file_id: str | None, param: str) -> str | None:
    if not file_id:
        return None
    id: str | None = await db.scalar(select(func.max(entries.c.id)).where(of_file_in(store_id, file_id)))
    if not id:
        raise ApiError(f"{param}: There is no file {file_id[:200]!r} in this list.", param, "invalid_value")
    return id


def _wire(row: Row[Any]) -> JsonDict:
    return {
        "id": row.file_id,
        "object": "vector_store.file",
        "created_at": row.created_at,
        "vector_store_id": row.store_id,
        "status": row.status,
        "last_error": row.error,
        "usage_bytes": row.usage_bytes,
        "attributes": row.attributes or {},
        "chunking_strategy": {"type": "static", "static": row.chunking} if row.chunking else None,
    }
