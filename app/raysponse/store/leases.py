"""Leases on conversations. A turn holds one from loading its history to saving its items, so turns never interleave.

A lease's holder is the id of the turn's response.
"""

import math
import time

from sqlalchemy import select, update
from sqlalchemy.ext.asyncio import AsyncConnection

from raysponse.core.errors import not_found
from raysponse.store.schema import conversations, runs

RELEASED = 0.0


async def expiry(db: AsyncConnection, tenant: str, id: str, *, lock: bool = False) -> float:
    """When the lease runs out. That of an unfinished run never does, since another ingress will go on with it."""
    query = select(conversations.c.holder, conversations.c.held_until)
    query = query.where(conversations.c.id == id, conversations.c.tenant == tenant)
    row = (await db.execute(query.with_for_update() if lock else query)).first()
    if not row:
        raise not_found("conversation", id)
    unfinished_run = select(runs.c.id).where(runs.c.id == row.holder, runs.c.alive_until.is_not(None))
    return math.inf if await db.scalar(unfinished_run) else float(row.held_until)


async def acquire(
    db: AsyncConnection, tenant: str, id: str, holder: str, seconds: float, lapsed: float
) -> float | None:
    """Takes a lease that was released, or whose expiry is still `lapsed`. Otherwise returns its expiry."""
    until = await expiry(db, tenant, id, lock=True)
    if until not in (RELEASED, lapsed):
        return until
    taken = {"holder": holder, "held_until": time.time() + seconds}
    await db.execute(update(conversations).where(conversations.c.id == id).values(taken))
    return None


async def renew(db: AsyncConnection, id: str, holder: str, seconds: float) -> None:
    await _set_expiry(db, id, holder, time.time() + seconds)


async def release(db: AsyncConnection, id: str, holder: str) -> None:
    await _set_expiry(db, id, holder, RELEASED)


async def _set_expiry(db: AsyncConnection, id: str, holder: str, until: float) -> None:
    """A turn that has lost its lease never gets it back, since its history is out of date."""
    is_held = (conversations.c.id == id) & (conversations.c.holder == holder)
    await db.execute(update(conversations).where(is_held).values(held_until=until))
