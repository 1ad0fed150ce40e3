"""Vector stores and their batches of files.

A transaction that changes a store's entries locks the store's row first, and a file's row before that.
"""

import time
from collections.abc import Sequence
from typing import Any

from sqlalchemy import ColumnElement, Row, delete, func, insert, select, update
from sqlalchemy.ext.asyncio import AsyncConnection

from raysponse.core.errors import ApiError, not_found
from raysponse.core.paging import Page, PageQuery
from raysponse.core.wire import JsonDict
from raysponse.store.database import mark_as_deleting
from raysponse.store.retrieval.paging import page_rows
from raysponse.store.schema import vector_store_batches as batches
from raysponse.store.schema import vector_store_files as entries
from raysponse.store.schema import vector_stores as stores

DAY_S = 86_400
STATUSES = ("in_progress", "completed", "failed", "cancelled")

StoreRow = Row[Any]


async def create(db: AsyncConnection, tenant: str, id: str, embedder: str, fields: JsonDict) -> None:
    now = int(time.time())
    row = {"id": id, "tenant": tenant, "created_at": now, "last_active_at": now, "embedder": embedder, "version": 0}
    await db.execute(insert(stores).values(row | fields))


async def find(db: AsyncConnection, tenant: str, id: str, *, lock: bool = False) -> StoreRow:
    query = select(stores).where(stores.c.id == id, stores.c.tenant == tenant)
    row = (await db.execute(query.with_for_update() if lock else query)).first()
    if not row:
        raise not_found("vector store", id)
    return row


async def find_unexpired(db: AsyncConnection, tenant: str, id: str, *, lock: bool = False) -> StoreRow:
    row = await find(db, tenant, id, lock=lock)
    if _is_expired(row):
        raise ApiError(f"The vector store {id!r} has expired.", code="vector_store_expired")
    return row


async def get(db: AsyncConnection, tenant: str, id: str) -> JsonDict:
    (store,) = await _wire(db, [await find(db, tenant, id)])
    return store


async def page(db: AsyncConnection, tenant: str, wanted: PageQuery, before: str | None) -> Page:
    rows, has_more = await page_rows(db, select(stores).where(stores.c.tenant == tenant), stores.c.id, wanted, before)
    return Page(await _wire(db, rows), has_more)


async def change(db: AsyncConnection, tenant: str, id: str, fields: JsonDict) -> JsonDict:
    await find_unexpired(db, tenant, id, lock=True)
    await db.execute(update(stores).where(stores.c.id == id).values(fields | {"last_active_at": int(time.time())}))
    return await get(db, tenant, id)


async def note_activity(db: AsyncConnection, id: str) -> None:
    await db.execute(update(stores).where(stores.c.id == id).values(last_active_at=int(time.time())))


async def note_change(db: AsyncConnection, is_changed: ColumnElement[bool]) -> None:
    """Tells every ingress that its index of these stores is out of date. It also locks them."""
    await db.execute(update(stores).where(is_changed).values(version=stores.c.version + 1))


async def remove(db: AsyncConnection, id: str) -> None:
    """Its entries are the caller's to remove."""
    mark_as_deleting(db)
    await db.execute(delete(batches).where(batches.c.store_id == id))
    await db.execute(delete(stores).where(stores.c.id == id))


async def expired_with_files(db: AsyncConnection) -> list[str]:
    has_files = select(entries.c.id).where(entries.c.store_id == stores.c.id, entries.c.status.in_(STATUSES)).exists()
    is_expired = stores.c.last_active_at + stores.c.lifetime_days * DAY_S <= int(time.time())
    return list(await db.scalars(select(stores.c.id).where(is_expired, has_files)))


async def create_batch(db: AsyncConnection, store_id: str, id: str) -> None:
    await db.execute(insert(batches).values(id=id, store_id=store_id, created_at=int(time.time()), is_cancelled=False))


async def get_batch(db: AsyncConnection, tenant: str, store_id: str, id: str) -> JsonDict:
    await find(db, tenant, store_id)
    row = (await db.execute(select(batches).where(batches.c.id == id, batches.c.store_id == store_id))).first()
    if not row:
        raise not_found("file batch", id)
    by_status = select(entries.c.status, func.count()).where(entries.c.batch_id == id).group_by(entries.c.status)
    counts = _file_counts(dict((await db.execute(by_status)).tuples().all()))
    if row.is_cancelled:
        status = "cancelled"
    elif counts["in_progress"]:
        status = "in_progress"
    else:
        status = "failed" if counts["failed"] and not counts["completed"] else "completed"
    head = {"id": id, "object": "vector_store.files_batch", "created_at": row.created_at, "vector_store_id": store_id}
    return head | {"status": status, "file_counts": counts}


async def cancel_batch(db: AsyncConnection, tenant: str, store_id: str, id: str) -> JsonDict:
    """Files that are done stay in the store, and a batch that is done stays so."""
    await find(db, tenant, store_id, lock=True)
    if (await get_batch(db, tenant, store_id, id))["status"] == "in_progress":
        is_waiting = (entries.c.batch_id == id) & (entries.c.status == "in_progress")
        await db.execute(update(entries).where(is_waiting).values(status="cancelled", due_at=time.time()))
        await db.execute(update(batches).where(batches.c.id == id).values(is_cancelled=True))
    return await get_batch(db, tenant, store_id, id)


def _expires_at(row: StoreRow) -> int | None:
    return int(row.last_active_at + row.lifetime_days * DAY_S) if row.lifetime_days else None


def _is_expired(row: StoreRow) -> bool:
    expires_at = _expires_at(row)
    return expires_at is not None and expires_at <= time.time()


def _file_counts(by_status: dict[str, int]) -> dict[str, int]:
    counts = {status: by_status.get(status, 0) for status in STATUSES}
    return counts | {"total": sum(counts.values())}


async def _wire(db: AsyncConnection, rows: Sequence[StoreRow]) -> list[JsonDict]:
    counts: dict[str, dict[str, int]] = {row.id: {} for row in rows}
    usage = dict.fromkeys(counts, 0)
    group = (entries.c.store_id, entries.c.status)
    totals = select(*group, func.count(), func.sum(entries.c.usage_bytes)).where(entries.c.store_id.in_(counts))
    for id, status, count, size in await db.execute(totals.group_by(*group)):
        counts[id][status] = count
        usage[id] += int(size)
    return [_wire_one(row, _file_counts(counts[row.id]), usage[row.id]) for row in rows]


def _wire_one(row: StoreRow, counts: dict[str, int], usage_bytes: int) -> JsonDict:
    status = "in_progress" if counts["in_progress"] else "completed"
    return {
        "id": row.id,
        "object": "vector_store",
        "created_at": row.created_at,
        "name": row.name or "",
        "description": row.description,
        "metadata": row.metadata,
        "status": "expired" if _is_expired(row) else status,
        "usage_bytes": usage_bytes,
        "file_counts": counts,
        "last_active_at": row.last_active_at,
        "expires_after": {"anchor": "last_active_at", "days": row.lifetime_days} if row.lifetime_days else None,
        "expires_at": _expires_at(row),
        "embedding_model": row.embedder,
    }
