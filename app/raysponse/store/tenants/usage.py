"""Requests and tokens, summed by tenant, day and model."""

from collections import Counter
from collections.abc import Mapping
from datetime import date
from typing import NamedTuple

from sqlalchemy import select
from sqlalchemy.ext.asyncio import AsyncConnection

from raysponse.core.tenants import tenant_name
from raysponse.core.wire import JsonDict
from raysponse.store.apps import upsert
from raysponse.store.schema import daily_usage

COUNTS = ("requests", "input_tokens", "cached_tokens", "output_tokens", "reasoning_tokens")


class UsageKey(NamedTuple):
    tenant: str
    day: str
    model: str


async def add(db: AsyncConnection, used: Mapping[UsageKey, Counter[str]]) -> None:
    statement = upsert(db, daily_usage)
    sums = {name: daily_usage.c[name] + statement.excluded[name] for name in COUNTS}
    # In one order, so that two ingresses can't deadlock.
    rows = [key._asdict() | {name: used[key][name] for name in COUNTS} for key in sorted(used)]
    await db.execute(statement.on_conflict_do_update(index_elements=UsageKey._fields, set_=sums), rows)


async def between(db: AsyncConnection, tenant: str | None, start: date, end: date) -> list[JsonDict]:
    """One tenant's rows, or everyone's. Both days are included."""
    query = select(daily_usage).where(daily_usage.c.day.between(start.isoformat(), end.isoformat()))
    if tenant is not None:
        query = query.where(daily_usage.c.tenant == tenant)
    rows = await db.execute(query.order_by(daily_usage.c.day, daily_usage.c.tenant, daily_usage.c.model))
    return [row._asdict() | {"tenant": tenant_name(row.tenant)} for row in rows]
