"""The apps that write to the store, and the keys that they encrypt with."""

import time
from collections.abc import Collection
from dataclasses import dataclass

from sqlalchemy import Column, ColumnElement, Table, select, update
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.ext.asyncio import AsyncConnection

from raysponse.store.database import App, app_id_of
from raysponse.store.schema import apps, conversations, encryption_keys, items, responses, upgrades

Writers = Collection[str | None]  # The ids of apps. None stands for whichever wrote format 1, whose rows name no app.


@dataclass(frozen=True)
class AppRecord:
    """What the store knows of one start of an app."""

    id: str
    name: str
    installation_id: str
    retention_days: float | None
    started_at: float
    seen_at: float


def upsert(db: AsyncConnection, table: Table) -> sqlite.Insert | postgresql.Insert:
    """An INSERT that takes an ON CONFLICT clause."""
    return sqlite.insert(table) if db.dialect.name == "sqlite" else postgresql.insert(table)


def is_among(app_id: Column[str], writers: Writers) -> ColumnElement[bool]:
    is_named = app_id.in_([id for id in writers if id is not None])
    return is_named | app_id.is_(None) if None in writers else is_named


async def register(db: AsyncConnection, app: App, retention_days: float | None, key_id: str) -> None:
    """Record a replica's start, and the key that it encrypts with. In an update, the newer retention wins."""
    now = time.time()
    current = {"retention_days": retention_days, "seen_at": now}
    row = {"id": app.id, "name": app.name, "installation_id": app.installation_id, "started_at": now} | current
    await db.execute(upsert(db, apps).values(row).on_conflict_do_update(index_elements=["id"], set_=current))
    await db.execute(upsert(db, encryption_keys).values(id=key_id, app_name=app.name).on_conflict_do_nothing())


async def report(db: AsyncConnection) -> None:
    """Record that this app is still running."""
    await db.execute(update(apps).where(apps.c.id == app_id_of(db)).values(seen_at=time.time()))


async def every(db: AsyncConnection) -> list[AppRecord]:
    rows = await db.execute(select(apps).order_by(apps.c.started_at))
    return [AppRecord(*row) for row in rows]


async def has_older_writer(db: AsyncConnection) -> bool:
    """Whether a replica that writes format 1 has used the store since it was upgraded."""
    upgraded_at = select(upgrades.c.upgraded_at).where(upgrades.c.format == "2").scalar_subquery()
    response = select(responses.c.id).where(responses.c.app_id.is_(None), responses.c.created_at > upgraded_at)
    conversation = select(conversations.c.id).where(
        conversations.c.app_id.is_(None), conversations.c.created_at > upgraded_at
    )
    return bool(await db.scalar(select(response.exists() | conversation.exists())))


async def needed_keys(db: AsyncConnection, app_name: str) -> set[str]:
    """The ids of this app's keys under which the store still holds an item."""
    is_in_use = select(items.c.key_id).where(items.c.key_id == encryption_keys.c.id).exists()
    query = select(encryption_keys.c.id).where(encryption_keys.c.app_name.in_([app_name, ""]), is_in_use)
    return set(await db.scalars(query))
