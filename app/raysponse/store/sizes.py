"""How large stored items are, found without loading them."""

from collections.abc import Collection
from typing import NamedTuple

from sqlalchemy import bindparam, func, select
from sqlalchemy.ext.asyncio import AsyncConnection

from raysponse.store.items import SIZE, named
from raysponse.store.schema import items, key_of, responses

_links = select(responses.c.id, responses.c.parent_id, responses.c.conversation_id)
_chain = _links.where(responses.c.id == bindparam("id")).cte(recursive=True)
_chain = _chain.union_all(_links.where(responses.c.id == _chain.c.parent_id))
_owners = select(_chain.c.id).union(select(_chain.c.conversation_id))
_total = select(func.coalesce(func.sum(SIZE), 0), func.count()).where(items.c.tenant == bindparam("tenant"))
OF_CHAIN = _total.where(items.c.owner_id.in_(_owners))
OF_CONVERSATION = _total.where(items.c.owner_id == bindparam("id"))


class Size(NamedTuple):
    bytes: int
    items: int


async def of_chain(db: AsyncConnection, tenant: str, response_id: str) -> Size:
    return Size(*(await db.execute(OF_CHAIN, {"tenant": tenant, "id": response_id})).one())


async def of_conversation(db: AsyncConnection, tenant: str, id: str) -> Size:
    return Size(*(await db.execute(OF_CONVERSATION, {"tenant": tenant, "id": id})).one())


async def of_items(db: AsyncConnection, tenant: str, ids: Collection[str]) -> dict[str, int]:
    """The bytes of each id that is known."""
    query = select(items.c.item_id, SIZE)
    by_key = {key: size for some in named(tenant, ids) for key, size in await db.execute(query.where(some))}
    return {id: by_key[key_of(id)] for id in ids if key_of(id) in by_key}
