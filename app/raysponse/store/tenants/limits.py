"""Limits on requests and tokens a minute, and the token buckets that all ingresses draw from."""

import time
from collections.abc import Mapping
from typing import Literal, NamedTuple

from sqlalchemy import case, delete, select, true, update
from sqlalchemy.ext.asyncio import AsyncConnection

from raysponse.store.apps import upsert
from raysponse.store.schema import rate_buckets, rate_limits

EVERY_TENANT = "*"

Resource = Literal["requests", "tokens"]
BucketId = tuple[str, Resource]  # With its tenant.
RESOURCES: tuple[Resource, ...] = ("requests", "tokens")


class Limit(NamedTuple):
    """What a tenant may use in a minute. None is no limit."""

    requests: int | None = None
    tokens: int | None = None


class Draw(NamedTuple):
    """What an ingress has taken from a bucket since some time, as the seconds in which that much flows back."""

    since: float
    refill_s: float


async def every(db: AsyncConnection) -> dict[str, Limit]:
    return {row.tenant: Limit(row.requests, row.tokens) for row in await db.execute(select(rate_limits))}


async def put(db: AsyncConnection, tenant: str, limit: Limit | None) -> None:
    """With None, the tenant has the limit of every tenant. Its buckets are filled, since their size has changed."""
    await db.execute(delete(rate_limits).where(rate_limits.c.tenant == tenant))
    if limit:
        await db.execute(rate_limits.insert().values(tenant=tenant, **limit._asdict()))
    is_changed = true() if tenant == EVERY_TENANT else rate_buckets.c.tenant == tenant
    await db.execute(delete(rate_buckets).where(is_changed))


async def draw(db: AsyncConnection, draws: Mapping[BucketId, Draw]) -> None:
    for (tenant, resource), taken in sorted(draws.items()):  # In one order, so that two ingresses can't deadlock.
        full = upsert(db, rate_buckets).values(tenant=tenant, requests_full_at=0, tokens_full_at=0)
        await db.execute(full.on_conflict_do_nothing())
        full_at = rate_buckets.c[f"{resource}_full_at"]
        later = case((full_at > taken.since, full_at), else_=taken.since) + taken.refill_s
        await db.execute(update(rate_buckets).where(rate_buckets.c.tenant == tenant).values({full_at: later}))


async def full_times(db: AsyncConnection) -> dict[BucketId, float]:
    """When each bucket that is not full will be."""
    now = time.time()
    is_drawn = (rate_buckets.c.requests_full_at > now) | (rate_buckets.c.tokens_full_at > now)
    rows = await db.execute(select(rate_buckets).where(is_drawn))
    return {(row.tenant, resource): getattr(row, f"{resource}_full_at") for row in rows for resource in RESOURCES}
