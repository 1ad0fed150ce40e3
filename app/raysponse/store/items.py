"""The ordered items of a response or of a conversation."""

import re
from collections.abc import Collection, Iterable, Iterator
from typing import Literal

from sqlalchemy import ColumnElement, delete, insert, select
from sqlalchemy.ext.asyncio import AsyncConnection

from raysponse.core.errors import ApiError
from raysponse.core.paging import Page, PageQuery
from raysponse.core.wire import JsonDict
from raysponse.store.schema import items, responses

Part = Literal["history", "input", "output"]
IDS_PER_QUERY = 10_000  # Both databases limit a statement's parameters.
ENCRYPTED = re.compile(r"rs1\.(?P<key_id>[0-9a-f]{8})\.")  # How the service's cipher begins a token.


async def add(
    db: AsyncConnection, tenant: str, owner_id: str, start: int, parts: Iterable[tuple[Part, JsonDict]]
) -> None:
    rows = [
        {
            "owner_id": owner_id,
            "position": position,
            "tenant": tenant,
            "item_id": body["id"],
            "part": part,
            "body": body,
            "key_id": _key_id(body),
        }
        for position, (part, body) in enumerate(parts, start)
    ]
    if rows:
        await db.execute(insert(items), rows)


async def of(db: AsyncConnection, owner_id: str, *conditions: ColumnElement[bool]) -> list[JsonDict]:
    query = select(items.c.body).where(items.c.owner_id == owner_id, *conditions).order_by(items.c.position)
    return list(await db.scalars(query))


def having_id(ids: Collection[str]) -> Iterator[ColumnElement[bool]]:
    """Conditions that together match these ids, one for each query that it takes."""
    listed = list(ids)
    return (items.c.item_id.in_(listed[at : at + IDS_PER_QUERY]) for at in range(0, len(listed), IDS_PER_QUERY))


async def clear(db: AsyncConnection, owner_id: str) -> None:
    await db.execute(delete(items).where(items.c.owner_id == owner_id))


async def page(db: AsyncConnection, owner_id: str, wanted: PageQuery) -> Page:
    own = (items.c.owner_id == owner_id) & (items.c.part == "input")
    forwards = wanted.order == "asc"
    order = items.c.position if forwards else items.c.position.desc()
    query = select(items.c.body).where(own).order_by(order).limit(wanted.limit + 1)
    if wanted.after:
        after = await db.scalar(select(items.c.position).where(own, items.c.item_id == wanted.after).limit(1))
        if after is None:
            raise ApiError(f"after: There is no item {wanted.after[:200]!r} in this list.", "after", "invalid_value")
        query = query.where(items.c.position > after if forwards else items.c.position < after)
    found = list(await db.scalars(query))
    return Page(found[: wanted.limit], has_more=len(found) > wanted.limit)


async def find(db: AsyncConnection, tenant: str, ids: Collection[str]) -> dict[str, JsonDict]:
    deleted = select(responses.c.id).where(responses.c.id == items.c.owner_id, responses.c.body.is_(None)).exists()
    query = select(items.c.body).where(items.c.tenant == tenant, items.c.part != "history", ~deleted)
    query = query.order_by(items.c.part)  # An original output wins over its replays.
    found = {}
    for has_id in having_id(ids):
        for body in await db.scalars(query.where(has_id)):
            found[body["id"]] = body
    return found


def _key_id(item: JsonDict) -> str | None:
    token = ENCRYPTED.match(str(item.get("encrypted_content")))
    return token["key_id"] if token else None
