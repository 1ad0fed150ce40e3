"""Runs: replies that outlive their request. One ingress owns each and logs its events, and any other can read them."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from sqlalchemy import ColumnElement, delete, insert, select, update
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.ext.asyncio import AsyncConnection

from raysponse.core.wire import JsonDict
from raysponse.store.schema import events, runs

State = Literal["running", "cancelling", "orphaned", "over"]


@dataclass(frozen=True)
class Idempotency:
    key: str
    request_digest: str


async def begin(db: AsyncConnection, tenant: str, id: str, alive_s: float, claim: Idempotency | None) -> bool:
    """False if another run has the idempotency key."""
    row: JsonDict = {"created_at": int(time.time()), "alive_until": time.time() + alive_s, "cancel_requested": False}
    if claim:
        row |= {"idempotency_key": claim.key, "request_digest": claim.request_digest}
    statement = (sqlite if db.dialect.name == "sqlite" else postgresql).insert(runs).values(id=id, tenant=tenant, **row)
    return bool((await db.execute(statement.on_conflict_do_nothing())).rowcount)


async def claimed(db: AsyncConnection, tenant: str, key: str) -> tuple[str, str] | None:
    """The run that has this idempotency key, and its request's digest."""
    query = select(runs.c.id, runs.c.request_digest).where(runs.c.tenant == tenant, runs.c.idempotency_key == key)
    return (row.id, row.request_digest) if (row := (await db.execute(query)).first()) else None


async def state(db: AsyncConnection, tenant: str, id: str, lock: bool = False) -> State | None:
    query = select(runs.c.alive_until, runs.c.cancel_requested).where(_is(tenant, id))
    if not (row := (await db.execute(query.with_for_update() if lock else query)).first()):
        return None
    if row.alive_until is None:
        return "over"
    if row.alive_until < time.time():
        return "orphaned"
    return "cancelling" if row.cancel_requested else "running"


async def log(db: AsyncConnection, id: str, new: Sequence[JsonDict], alive_s: float) -> None:
    if new:
        await db.execute(insert(events), [{"run_id": id, "number": one["sequence_number"], "body": one} for one in new])
    await db.execute(update(runs).where(runs.c.id == id).values(alive_until=time.time() + alive_s))


async def finish(db: AsyncConnection, id: str, last: Sequence[JsonDict]) -> None:
    await log(db, id, last, 0)
    retry = {"idempotency_key": None} if last[-1]["type"] == "response.failed" else {}  # A failure may be tried again.
    await db.execute(update(runs).where(runs.c.id == id).values(alive_until=None, **retry))


async def events_after(db: AsyncConnection, id: str, number: int) -> list[JsonDict]:
    query = select(events.c.body).where(events.c.run_id == id, events.c.number > number).order_by(events.c.number)
    return list(await db.scalars(query))


async def request_cancel(db: AsyncConnection, tenant: str, id: str) -> None:
    await db.execute(update(runs).where(_is(tenant, id)).values(cancel_requested=True))


async def orphans(db: AsyncConnection) -> list[tuple[str, str]]:
    rows = await db.execute(select(runs.c.tenant, runs.c.id).where(runs.c.alive_until < time.time()))
    return [(tenant, id) for tenant, id in rows]


async def remove(db: AsyncConnection, tenant: str, id: str) -> None:
    if (await db.execute(delete(runs).where(_is(tenant, id)))).rowcount:
        await db.execute(delete(events).where(events.c.run_id == id))


async def expire(db: AsyncConnection, before: float, limit: int) -> int:
    old = select(runs.c.tenant, runs.c.id).where(runs.c.created_at < int(before), runs.c.alive_until.is_(None))
    rows = (await db.execute(old.limit(limit))).all()
    for tenant, id in rows:
        await remove(db, tenant, id)
    return len(rows)


def _is(tenant: str, id: str) -> ColumnElement[bool]:
    return (runs.c.id == id) & (runs.c.tenant == tenant)
