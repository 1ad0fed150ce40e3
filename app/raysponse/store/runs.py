"""Runs: replies that outlive their request. One ingress owns each and logs its events, and any other can read them."""

import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from sqlalchemy import delete, func, insert, or_, select, tuple_, update
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.ext.asyncio import AsyncConnection

from raysponse.core.errors import ApiError
from raysponse.core.wire import JsonDict
from raysponse.store.database import mark_as_deleting
from raysponse.store.schema import events, runs

FIRST_EPOCH = 1
RUNS_PER_QUERY = 200  # SQLite limits the depth of a condition.
ABANDONED_AFTER_S = 86_400  # Its app is then taken to be gone, and any other ends the run.


@dataclass(frozen=True)
class Idempotency:
    key: str
    request_digest: str


@dataclass(frozen=True)
class StoredRequest:
    """A run's request, and what an ingress needs to resume it."""

    sealed: str
    app_name: str
    model: str
    key_id: str


class Owner(NamedTuple):
    run_id: str
    epoch: int


class LoggedEvent(NamedTuple):
    run_id: str
    number: int
    body: Any
    journal: Any = None


@dataclass(frozen=True)
class Progress:
    tenant: str
    is_over: bool
    failure: JsonDict | None
    new_events: list[Any]


@dataclass(frozen=True)
class TakenRun:
    owner: Owner
    tenant: str
    app_name: str | None
    request: str | None
    cancel_requested: bool
    events: list[LoggedEvent]


async def begin(
    db: AsyncConnection, tenant: str, id: str, request: StoredRequest, alive_s: float, claim: Idempotency | None
) -> bool:
    """False if another run has the idempotency key."""
    row = {
        "id": id,
        "tenant": tenant,
        "created_at": int(time.time()),
        "idempotency_key": claim.key if claim else None,
        "request_digest": claim.request_digest if claim else None,
        "alive_until": time.time() + alive_s,
        "cancel_requested": False,
        "app_name": request.app_name,
        "epoch": FIRST_EPOCH,
        "request": request.sealed,
        "model": request.model,
        "key_id": request.key_id,
    }
    dialect = sqlite if db.dialect.name == "sqlite" else postgresql
    inserted = await db.execute(dialect.insert(runs).on_conflict_do_nothing(), row)
    return bool(inserted.rowcount)


async def claimed(db: AsyncConnection, tenant: str, key: str) -> tuple[str, str] | None:
    """The run that has this idempotency key, and its request's digest."""
    query = select(runs.c.id, runs.c.request_digest).where(runs.c.tenant == tenant, runs.c.idempotency_key == key)
    row = (await db.execute(query)).first()
    return (row.id, row.request_digest) if row else None


async def renew(db: AsyncConnection, owners: Sequence[Owner], alive_s: float) -> dict[str, bool]:
    """For each run that is still theirs, whether it is to be cancelled. Until the commit, none can be taken over."""
    are_theirs = tuple_(runs.c.id, runs.c.epoch).in_(owners) & runs.c.alive_until.is_not(None)
    statement = update(runs).where(are_theirs).values(alive_until=time.time() + alive_s)
    rows = await db.execute(statement.returning(runs.c.id, runs.c.cancel_requested))
    return {row.id: row.cancel_requested for row in rows}


async def log(db: AsyncConnection, new: Sequence[LoggedEvent]) -> None:
    if new:
        await db.execute(insert(events), [event._asdict() for event in new])


async def finish(db: AsyncConnection, owner: Owner, last: Sequence[LoggedEvent], error: ApiError | None) -> bool:
    """False if the run is no longer this owner's."""
    ended: JsonDict = {"alive_until": None, "request": None}
    if error:
        ended["failure"] = {"status": error.status, "should_retry": error.should_retry}
        if error.should_retry:
            ended["idempotency_key"] = None
    is_theirs = (runs.c.id == owner.run_id) & (runs.c.epoch == owner.epoch) & runs.c.alive_until.is_not(None)
    changed = await db.execute(update(runs).where(is_theirs).values(ended))
    if changed.rowcount:
        await log(db, last)
    return bool(changed.rowcount)


async def progress(db: AsyncConnection, known_events: Mapping[str, int]) -> dict[str, Progress]:
    """Of the runs that exist, what was logged after the given number of events."""
    found: dict[str, Progress] = {}
    ids = list(known_events)
    for start in range(0, len(ids), RUNS_PER_QUERY):
        last_number = select(func.max(events.c.number)).where(events.c.run_id == runs.c.id).scalar_subquery()
        states = select(runs.c.id, runs.c.tenant, runs.c.alive_until, runs.c.failure, last_number.label("last_number"))
        with_news = []
        for row in await db.execute(states.where(runs.c.id.in_(ids[start : start + RUNS_PER_QUERY]))):
            found[row.id] = Progress(row.tenant, row.alive_until is None, row.failure, [])
            if row.last_number is not None and row.last_number >= known_events[row.id]:
                with_news.append((events.c.run_id == row.id) & (events.c.number >= known_events[row.id]))
        if with_news:
            news = select(events.c.run_id, events.c.body).where(or_(*with_news)).order_by(events.c.number)
            for event in await db.execute(news):
                found[event.run_id].new_events.append(event.body)
    return found


async def request_cancel(db: AsyncConnection, tenant: str, id: str) -> bool:
    """False if there is nothing left to cancel."""
    is_running = (runs.c.id == id) & (runs.c.tenant == tenant) & runs.c.alive_until.is_not(None)
    changed = await db.execute(update(runs).where(is_running).values(cancel_requested=True))
    return bool(changed.rowcount)


async def lapsed(
    db: AsyncConnection, app_name: str, models: Collection[str], key_ids: Collection[str]
) -> dict[str, float]:
    """The runs whose owner has fallen silent and that are this app's to take over, each with its time of lapse."""
    now = time.time()
    can_resume = (runs.c.app_name == app_name) & runs.c.model.in_(models) & runs.c.key_id.in_(key_ids)
    is_ours = can_resume | runs.c.app_name.is_(None) | (runs.c.alive_until < now - ABANDONED_AFTER_S)
    rows = await db.execute(select(runs.c.id, runs.c.alive_until).where(runs.c.alive_until < now, is_ours))
    return {row.id: row.alive_until for row in rows}


async def take_over(db: AsyncConnection, id: str, lapsed_at: float, alive_s: float) -> TakenRun | None:
    """None if its owner has spoken since or is writing, or another ingress was quicker."""
    taken = {"epoch": func.coalesce(runs.c.epoch, FIRST_EPOCH) + 1, "alive_until": time.time() + alive_s}
    still_lapsed = select(runs.c.id).where(runs.c.id == id, runs.c.alive_until == lapsed_at)
    statement = update(runs).where(runs.c.id.in_(still_lapsed.with_for_update(skip_locked=True))).values(taken)
    row = (await db.execute(statement.returning(runs))).first()
    if not row:
        return None
    logged = await logged_events(db, id)
    return TakenRun(Owner(id, row.epoch), row.tenant, row.app_name, row.request, row.cancel_requested, logged)


async def logged_events(db: AsyncConnection, id: str) -> list[LoggedEvent]:
    rows = await db.execute(select(events).where(events.c.run_id == id).order_by(events.c.number))
    return [LoggedEvent(row.run_id, row.number, row.body, row.journal) for row in rows]


async def remove(db: AsyncConnection, tenant: str, id: str) -> bool:
    """False if there was none."""
    removed = await db.execute(delete(runs).where(runs.c.id == id, runs.c.tenant == tenant))
    if removed.rowcount:
        await _remove_events(db, [id])
    return bool(removed.rowcount)


async def expire(db: AsyncConnection, before: float, limit: int) -> int:
    old = select(runs.c.id).where(runs.c.created_at < int(before), runs.c.alive_until.is_(None))
    ids = list(await db.scalars(old.limit(limit)))
    if ids:
        await db.execute(delete(runs).where(runs.c.id.in_(ids)))
        await _remove_events(db, ids)
    return len(ids)


async def _remove_events(db: AsyncConnection, run_ids: Collection[str]) -> None:
    mark_as_deleting(db)
    await db.execute(delete(events).where(events.c.run_id.in_(run_ids)))
