"""The apps that write to the store, and the keys that they encrypt with."""

import time
from collections.abc import Collection
from dataclasses import dataclass

from sqlalchemy import JSON, Column, ColumnElement, Table, Text, cast, func, select, type_coerce, update
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.ext.asyncio import AsyncConnection

from raysponse.store.database import App, app_id_of
from raysponse.store.schema import api_keys, apps, conversations, encryption_keys, items, responses, upgrades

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


@dataclass(frozen=True)
class Audience:
    """The models that an app serves, and its tenants. It can have written no response for any other."""

    models: Collection[str]
    tenants: Collection[str]

    def includes(self, tenant: Column[str]) -> ColumnElement[bool]:
        """A key in the store works for every app."""
        return tenant.in_(self.tenants) | tenant.in_(select(api_keys.c.tenant))

    def covers_response(self, db: AsyncConnection) -> ColumnElement[bool]:
        """A response that is deleted has no body, and so is covered whatever its model was."""
        if db.dialect.name == "sqlite":
            model = func.json_extract(responses.c.body, "$.model", type_=Text)
        else:  # PostgreSQL reads no JSON that spells a NUL.
            body = func.replace(type_coerce(responses.c.body, Text), r"\u0000", r"\u0001")
            model = func.json_extract_path_text(cast(body, JSON), "model", type_=Text)
        return self.includes(responses.c.tenant) & (model.is_(None) | model.in_(self.models))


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


async def wrote_for_others(db: AsyncConnection, writer: str | None, audience: Audience) -> bool:
    """Whether some of this writer's rows are for another model or tenant, which shows that it was another app."""
    response = select(responses.c.id).where(is_among(responses.c.app_id, [writer]), ~audience.covers_response(db))
    conversation = select(conversations.c.id).where(
        is_among(conversations.c.app_id, [writer]), ~audience.includes(conversations.c.tenant)
    )
    return bool(await db.scalar(select(response.exists() | conversation.exists())))


async def responses_for(
    db: AsyncConnection, writer: str | None, audience: Audience, period: tuple[float, float]
) -> list[str]:
    """The ids of this writer's responses for that audience, from a period that excludes its end."""
    query = select(responses.c.id).where(
        is_among(responses.c.app_id, [writer]),
        responses.c.created_at >= int(period[0]),
        responses.c.created_at < int(period[1]),
        responses.c.body.is_not(None),
        audience.covers_response(db),
    )
    return list(await db.scalars(query))


async def needed_keys(db: AsyncConnection, app: App) -> set[str]:
    """The ids of the keys of this app's name or data folder, under which the store still holds an item."""
    earlier_names = select(apps.c.name).where(apps.c.installation_id == app.installation_id)
    is_ours = (encryption_keys.c.app_name == app.name) | encryption_keys.c.app_name.in_(earlier_names)
    is_in_use = select(items.c.key_id).where(items.c.key_id == encryption_keys.c.id).exists()
    return set(await db.scalars(select(encryption_keys.c.id).where(is_ours, is_in_use)))


async def unnamed_keys(db: AsyncConnection, audience: Audience) -> tuple[set[str], set[str]]:
    """The ids of format 1's keys, and of those among them that no app has claimed and this one may have used."""
    unnamed = select(encryption_keys.c.id).where(encryption_keys.c.app_name == "")
    claimed = select(encryption_keys.c.id).where(encryption_keys.c.app_name != "")
    is_for_others = select(responses.c.id).where(responses.c.id == items.c.owner_id, ~audience.covers_response(db))
    used = select(items.c.key_id).where(items.c.key_id.in_(unnamed), items.c.key_id.not_in(claimed))
    own_response = select(responses.c.id).where(
        responses.c.app_id.is_(None), responses.c.body.is_not(None), audience.covers_response(db)
    )
    # With no responses of its own beside them, those for others may be this app's, from before a change of model.
    if await db.scalar(select(used.exists())) and await db.scalar(select(own_response.exists())):
        used = used.where(audience.includes(items.c.tenant), ~is_for_others.exists())
    return set(await db.scalars(unnamed)), set(await db.scalars(used.distinct()))
