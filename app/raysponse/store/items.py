"""The ordered items of a response or of a conversation."""

import asyncio
import re
from collections.abc import Collection, Iterable, Iterator
from itertools import accumulate
from typing import Literal

from sqlalchemy import ColumnElement, ScalarResult, Text, delete, func, insert, select, tuple_, type_coerce
from sqlalchemy.ext.asyncio import AsyncConnection

from raysponse.core.errors import ApiError
from raysponse.core.limits import MAX_PAGE_BYTES
from raysponse.core.paging import Page, PageQuery
from raysponse.core.wire import JsonDict
from raysponse.store.schema import items, key_of, responses

Part = Literal["history", "input", "output"]
IDS_PER_QUERY = 10_000  # Both databases limit a statement's parameters.
ROWS_AT_ONCE = 1000  # The event loop does nothing else meanwhile.
SIZE = func.length(items.c.body)
AS_JSON = type_coerce(items.c.body, Text)  # For a caller that decodes it off the event loop.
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
    for at in range(0, len(rows), ROWS_AT_ONCE):
        await db.execute(insert(items), rows[at : at + ROWS_AT_ONCE])


async def of(db: AsyncConnection, owner_id: str, *conditions: ColumnElement[bool]) -> list[JsonDict]:
    query = select(items.c.body).where(items.c.owner_id == owner_id, *conditions).order_by(items.c.position)
    return list(await db.scalars(query))


async def gather(result: ScalarResult[str]) -> list[str]:
    """A result that may have very many rows."""
    found: list[str] = []
    for some in result.partitions(ROWS_AT_ONCE):
        found += some
        await asyncio.sleep(0)
    return found


async def taken_ids(db: AsyncConnection, owner_id: str, ids: Collection[str]) -> set[str]:
    query = select(items.c.item_id).where(items.c.owner_id == owner_id)
    keys = {key for has_id in _having_id(ids) for key in await db.scalars(query.where(has_id))}
    return {id for id in ids if key_of(id) in keys}


def named(tenant: str, ids: Collection[str]) -> Iterator[ColumnElement[bool]]:
    """Conditions that together match one copy of each id. An original output wins over its replays."""
    deleted = select(responses.c.id).where(responses.c.id == items.c.owner_id, responses.c.body.is_(None)).exists()
    preference = items.c.part.desc(), items.c.owner_id, items.c.position
    rank = func.row_number().over(partition_by=items.c.item_id, order_by=preference).label("rank")
    copies = select(items.c.owner_id, items.c.position, rank)
    copies = copies.where(items.c.tenant == tenant, items.c.part != "history", ~deleted)
    for has_id in _having_id(ids):
        ranked = copies.where(has_id).subquery()
        chosen = select(ranked.c.owner_id, ranked.c.position).where(ranked.c.rank == 1)
        yield tuple_(items.c.owner_id, items.c.position).in_(chosen)


async def clear(db: AsyncConnection, owner_id: str) -> None:
    await db.execute(delete(items).where(items.c.owner_id == owner_id))


async def page(db: AsyncConnection, owner_id: str, wanted: PageQuery) -> Page:
    own = (items.c.owner_id == owner_id) & (items.c.part == "input")
    forwards = wanted.order == "asc"
    order = items.c.position if forwards else items.c.position.desc()
    query = select(SIZE).where(own).order_by(order).limit(wanted.limit + 1)
    if wanted.after:
        after = await db.scalar(select(items.c.position).where(own, items.c.item_id == wanted.after).limit(1))
        if after is None:
            raise ApiError(f"after: There is no item {wanted.after[:200]!r} in this list.", "after", "invalid_value")
        query = query.where(items.c.position > after if forwards else items.c.position < after)
    sizes = list(await db.scalars(query))
    fitting = sum(total <= MAX_PAGE_BYTES for total in accumulate(sizes))
    count = min(max(fitting, 1), wanted.limit)
    found = await db.scalars(query.with_only_columns(items.c.body).limit(count))
    return Page(list(found), has_more=len(sizes) > count)


async def find(db: AsyncConnection, tenant: str, ids: Collection[str]) -> list[str]:
    """As JSON, the items that have these ids."""
    return [text for some in named(tenant, ids) for text in await db.scalars(select(AS_JSON).where(some))]


def _having_id(ids: Collection[str]) -> Iterator[ColumnElement[bool]]:
    """Conditions that together match these ids, one for each query that it takes."""
    listed = list(ids)
    return (items.c.item_id.in_(listed[at : at + IDS_PER_QUERY]) for at in range(0, len(listed), IDS_PER_QUERY))


def _key_id(item: JsonDict) -> str | None:
    token = ENCRYPTED.match(str(item.get("encrypted_content")))
    return token["key_id"] if token else None
