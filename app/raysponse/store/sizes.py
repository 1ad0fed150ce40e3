"""How large stored items are, found without loading them."""

from collections.abc import Collection

from sqlalchemy import bindparam, func, select
from sqlalchemy.ext.asyncio import AsyncConnection

from raysponse.store.items import having_id
from raysponse.store.schema import items, responses

SIZE = func.length(items.c.body)

_links = select(responses.c.id, responses.c.parent_id, responses.c.conversation_id)
_chain = _links.where(responses.c.id == bindparam("id")).cte(recursive=True)
_chain = _chain.union_all(_links.where(responses.c.id == _chain.c.parent_id))
_owners = select(_chain.c.id).union(select(_chain.c.conversation_id))
_total = select(func.coalesce(func.sum(SIZE), 0)).where(items.c.tenant == bindparam("tenant"))
OF_CHAIN = _total.where(items.c.owner_id.in_(_owners))
OF_CONVERSATION = _total.where(items.c.owner_id == bindparam("id"))


async def of_chain(db: AsyncConnection, tenant: str, response_id: str) -> int:
    return int(await db.scalar(OF_CHAIN, {"tenant": tenant, "id": response_id}) or 0)


async def of_conversation(db: AsyncConnection, tenant: str, id: str) -> int:
    return int(await db.scalar(OF_CONVERSATION, {"tenant": tenant, "id": id}) or 0)


async def of_items(db: AsyncConnection, tenant: str, ids: Collection[str]) -> dict[str, int]:
    """For each id that is known, the size of its largest copy."""
    query = select(items.c.item_id, func.max(SIZE)).where(items.c.tenant == tenant).group_by(items.c.item_id)
    return {id: size for some in having_id(ids) for id, size in await db.execute(query.where(some))}
