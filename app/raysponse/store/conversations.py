"""Conversations and their items."""

import time
from collections.abc import Sequence
from typing import Any

from sqlalchemy import ColumnElement, Row, delete, insert, select, update
from sqlalchemy.ext.asyncio import AsyncConnection

from raysponse.core.errors import ApiError, not_found
from raysponse.core.ids import new_id
from raysponse.core.paging import Page, PageQuery
from raysponse.core.wire import JsonDict
from raysponse.store import items, schema
from raysponse.store.apps import Writers, is_among, upsert
from raysponse.store.database import app_id_of, mark_as_deleting
from raysponse.store.schema import conversation_writers, conversations


async def create(db: AsyncConnection, tenant: str, metadata: JsonDict, first_items: Sequence[JsonDict]) -> JsonDict:
    id = new_id("conv")
    now = int(time.time())
    row = {"created_at": now, "updated_at": now, "metadata": metadata, "next_position": 0, "held_until": 0}
    await db.execute(insert(conversations).values(id=id, tenant=tenant, app_id=app_id_of(db), **row))
    await append(db, tenant, id, first_items)
    return await get(db, tenant, id)


async def get(db: AsyncConnection, tenant: str, id: str) -> JsonDict:
    row = await _row(db, tenant, id)
    return {"id": id, "object": "conversation", "created_at": row.created_at, "metadata": row.metadata}


async def set_metadata(db: AsyncConnection, tenant: str, id: str, metadata: JsonDict) -> JsonDict:
    await db.execute(update(conversations).where(_is(tenant, id)).values(metadata=metadata))
    return await get(db, tenant, id)


async def remove(db: AsyncConnection, tenant: str, id: str) -> None:
    await _row(db, tenant, id, lock=True)
    mark_as_deleting(db)
    await db.execute(delete(conversations).where(_is(tenant, id)))
    await db.execute(delete(conversation_writers).where(conversation_writers.c.conversation_id == id))
    await items.clear(db, id)


async def append(
    db: AsyncConnection, tenant: str, id: str, new: Sequence[JsonDict], holder: str | None = None
) -> list[JsonDict]:
    """Add items. One whose id is taken gets another, or paging by id would go round in circles."""
    row = await _row(db, tenant, id, lock=True)
    if holder and row.holder != holder:
        raise ApiError("Another turn took the conversation over.", "conversation", "conversation_locked", 409)
    taken = await items.taken_ids(db, id, [item["id"] for item in new])
    added = [item | {"id": new_id("item")} if item["id"] in taken else item for item in new]
    await items.add(db, tenant, id, row.next_position, (("input", item) for item in added))
    moved = {"next_position": row.next_position + len(added), "updated_at": int(time.time())}
    await db.execute(update(conversations).where(_is(tenant, id)).values(**moved))
    if row.app_id != app_id_of(db):
        writer = upsert(db, conversation_writers).values(conversation_id=id, app_id=app_id_of(db))
        await db.execute(writer.on_conflict_do_nothing())
    return added


async def history(db: AsyncConnection, tenant: str, id: str, end: int | None = None) -> tuple[list[str], int]:
    """As JSON, its items before the position `end`, which is returned too, and is by default its end."""
    row = await _row(db, tenant, id)
    end = int(row.next_position) if end is None else end
    query = select(items.AS_JSON).where(schema.items.c.owner_id == id, schema.items.c.position < end)
    return await items.gather(await db.scalars(query.order_by(schema.items.c.position))), end


async def page(db: AsyncConnection, tenant: str, id: str, wanted: PageQuery) -> Page:
    await _row(db, tenant, id)
    return await items.page(db, id, wanted)


async def item(db: AsyncConnection, tenant: str, id: str, item_id: str) -> JsonDict:
    await _row(db, tenant, id)
    found = await items.of(db, id, schema.items.c.item_id == item_id)
    if not found:
        raise not_found("item", item_id)
    return found[0]


async def remove_item(db: AsyncConnection, tenant: str, id: str, item_id: str) -> JsonDict:
    await item(db, tenant, id, item_id)
    mark_as_deleting(db)
    await db.execute(delete(schema.items).where(schema.items.c.owner_id == id, schema.items.c.item_id == item_id))
    return await get(db, tenant, id)


async def expire(db: AsyncConnection, writers: Writers, before: float, limit: int) -> int:
    """Delete some old conversations that only these apps wrote to, and return how many."""
    other_writer = select(conversation_writers.c.app_id).where(
        conversation_writers.c.conversation_id == conversations.c.id, ~is_among(conversation_writers.c.app_id, writers)
    )
    old = select(conversations.c.tenant, conversations.c.id).where(
        is_among(conversations.c.app_id, writers), conversations.c.updated_at < int(before), ~other_writer.exists()
    )
    rows = (await db.execute(old.limit(limit).with_for_update(skip_locked=True))).all()
    for tenant, id in rows:
        await remove(db, tenant, id)
    return len(rows)


def _is(tenant: str, id: str) -> ColumnElement[bool]:
    return (conversations.c.id == id) & (conversations.c.tenant == tenant)


async def _row(db: AsyncConnection, tenant: str, id: str, *, lock: bool = False) -> Row[Any]:
    query = select(conversations).where(_is(tenant, id))
    if lock:
        query = query.with_for_update()
    row = (await db.execute(query)).first()
    if not row:
        raise not_found("conversation", id)
    return row
