"""Responses. Each holds only its own items and names its parent, so a chain costs space linear in its length."""

import asyncio
from collections.abc import Callable, Collection
from dataclasses import dataclass

from sqlalchemy import ColumnElement, bindparam, delete, func, insert, literal, select, update
from sqlalchemy.ext.asyncio import AsyncConnection

from raysponse.core.errors import ApiError, not_found
from raysponse.core.paging import Page, PageQuery
from raysponse.core.wire import JsonDict
from raysponse.store import conversations, items, schema
from raysponse.store.apps import Writers, is_among
from raysponse.store.database import app_id_of, mark_as_deleting
from raysponse.store.schema import responses

# Built once, and one statement, since every reply waits for it.
# A conversation may be edited or deleted, so no chain rests on one of its turns.
PARENT = select(responses.c.id).where(
    responses.c.id == bindparam("parent"),
    responses.c.tenant == bindparam("parent_tenant"),
    responses.c.body.is_not(None),
    responses.c.conversation_id.is_(None),
)
CREATE = (
    insert(responses)
    .values(parent_id=PARENT.with_for_update(read=True).scalar_subquery())
    .returning(responses.c.parent_id)
)


@dataclass(frozen=True)
class Origin:
    """What a response was made from."""

    tenant: str
    input: list[JsonDict]
    history: Callable[[], list[JsonDict]] = list  # Saved too, where there is no parent to link to.
    parent_id: str | None = None
    conversation_id: str | None = None
    conversation_end: int | None = None


async def create(db: AsyncConnection, origin: Origin, response: JsonDict, outline: JsonDict | None = None) -> None:
    row = {
        "id": response["id"],
        "tenant": origin.tenant,
        "created_at": response["created_at"],
        "parent": origin.parent_id,
        "parent_tenant": origin.tenant,
        "conversation_id": origin.conversation_id,
        "conversation_end": origin.conversation_end,
        "body": response | {"output": []},
        "app_id": app_id_of(db),
        "prompt_outline": outline,
    }
    parent_id = await db.scalar(CREATE, row)
    history = await asyncio.to_thread(origin.history) if origin.parent_id and not parent_id else []
    parts: dict[items.Part, list[JsonDict]] = {"history": history, "input": origin.input, "output": response["output"]}
    await items.add(db, origin.tenant, response["id"], 0, ((part, item) for part in parts for item in parts[part]))


async def complete(db: AsyncConnection, tenant: str, response: JsonDict, outline: JsonDict | None = None) -> None:
    """Give a response that was created unfinished its end, unless it has been deleted since."""
    id = response["id"]
    values: JsonDict = {"body": response | {"output": []}, "prompt_outline": outline}
    changed = await db.execute(update(responses).where(_is(tenant, id)).values(values))
    if changed.rowcount:
        count = await db.scalar(select(func.count()).where(schema.items.c.owner_id == id))
        await items.add(db, tenant, id, count or 0, (("output", item) for item in response["output"]))


async def get(db: AsyncConnection, tenant: str, id: str) -> JsonDict:
    return await _body(db, tenant, id) | {"output": await items.of(db, id, schema.items.c.part == "output")}


async def prompt_outline(db: AsyncConnection, tenant: str, id: str) -> JsonDict | None:
    """None if there is no such response, and empty if it has no outline."""
    row = (await db.execute(select(responses.c.prompt_outline).where(_is(tenant, id)))).first()
    return None if row is None else row.prompt_outline or {}


async def input_page(db: AsyncConnection, tenant: str, id: str, wanted: PageQuery) -> Page:
    await _body(db, tenant, id)
    return await items.page(db, id, wanted)


async def history(db: AsyncConnection, tenant: str, id: str) -> list[str]:
    """As JSON, all the items that lead up to a response, and its own."""
    if (await _body(db, tenant, id))["status"] in ("queued", "in_progress"):
        raise ApiError(f"The response {id!r} has not finished.", "previous_response_id", "invalid_value")
    return await chain_items(db, tenant, id)


async def chain_items(db: AsyncConnection, tenant: str, id: str) -> list[str]:
    """Likewise, for a response that is known to be the tenant's. One that is unfinished ends with its input."""
    links = responses.c.id, responses.c.parent_id, responses.c.conversation_id, responses.c.conversation_end
    chain = select(*links, literal(0).label("age")).where(responses.c.id == id).cte(recursive=True)
    chain = chain.union_all(select(*links, chain.c.age + 1).where(responses.c.id == chain.c.parent_id))
    query = select(chain.c.conversation_id, chain.c.conversation_end, items.AS_JSON.label("body"))
    query = query.outerjoin_from(chain, schema.items, schema.items.c.owner_id == chain.c.id)
    result = await db.execute(query.order_by(chain.c.age.desc(), schema.items.c.position))
    first = result.fetchone()
    if not first:
        raise not_found("response", id)
    found: list[str] = []
    if first.conversation_id:
        found, _ = await conversations.history(db, tenant, first.conversation_id, first.conversation_end)
    own = [first.body, *await items.gather(result.scalars("body"))]
    return found + [text for text in own if text]


async def remove(db: AsyncConnection, tenant: str, id: str) -> None:
    """Delete a response. Its items stay for as long as a later response continues from them."""
    mark_as_deleting(db)
    deleted = await db.execute(update(responses).where(_is(tenant, id)).values(body=None, prompt_outline=None))
    if not deleted.rowcount:
        raise not_found("response", id)
    while id:
        # Locked even if it looks alive: whoever is deleting it now still sees its child, and would leave it behind.
        link = select(responses.c.parent_id, responses.c.body.is_(None).label("is_deleted")).where(responses.c.id == id)
        row = (await db.execute(link.with_for_update())).first()
        child = select(responses.c.id).where(responses.c.parent_id == id).limit(1)
        if not row or not row.is_deleted or await db.scalar(child):
            return
        await db.execute(delete(responses).where(responses.c.id == id))
        await items.clear(db, id)
        id = row.parent_id


async def lock_existing(db: AsyncConnection, ids: Collection[str]) -> list[tuple[str, str]]:
    """The tenants and ids of those that are still stored, which this transaction then has to itself."""
    query = select(responses.c.tenant, responses.c.id).where(responses.c.id.in_(ids), responses.c.body.is_not(None))
    rows = await db.execute(query.with_for_update(skip_locked=True))
    return [(tenant, id) for tenant, id in rows]


async def written_before(db: AsyncConnection, writers: Writers, before: float, limit: int) -> list[tuple[str, str]]:
    """The tenants and ids of some old responses, which this transaction then has to itself."""
    query = select(responses.c.tenant, responses.c.id).where(
        is_among(responses.c.app_id, writers), responses.c.created_at < int(before), responses.c.body.is_not(None)
    )
    rows = await db.execute(query.limit(limit).with_for_update(skip_locked=True))
    return [(tenant, id) for tenant, id in rows]


def _is(tenant: str, id: str) -> ColumnElement[bool]:
    return (responses.c.id == id) & (responses.c.tenant == tenant) & responses.c.body.is_not(None)


async def _body(db: AsyncConnection, tenant: str, id: str) -> JsonDict:
    body: JsonDict | None = await db.scalar(select(responses.c.body).where(_is(tenant, id)))
    if body is None:
        raise not_found("response", id)
    return body
