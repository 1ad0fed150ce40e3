"""API keys that are kept in the store. Only their digests are, so a key is shown once, when it is made."""

import secrets
import time
from dataclasses import dataclass

from sqlalchemy import delete, func, insert, inspect, select, update
from sqlalchemy.ext.asyncio import AsyncConnection

from raysponse.core.errors import not_found
from raysponse.core.tenants import digest_of
from raysponse.store.schema import api_keys

PREFIX = "rsp-"
ENDING_CHARACTERS = 4


@dataclass(frozen=True)
class KeyRecord:
    id: str
    tenant: str
    digest: str
    ending: str
    label: str
    created_at: float
    revoked_at: float | None


def new_key() -> str:
    """It is too long to guess, so a fast digest is enough."""
    return PREFIX + secrets.token_hex(24)


async def add(db: AsyncConnection, tenant: str, key: str, label: str = "") -> KeyRecord:
    id = f"key_{secrets.token_hex(6)}"
    record = KeyRecord(id, tenant, digest_of(key), key[-ENDING_CHARACTERS:], label, time.time(), None)
    await db.execute(insert(api_keys).values(vars(record)))
    return record


async def revoke(db: AsyncConnection, id: str) -> KeyRecord:
    revoked_at = func.coalesce(api_keys.c.revoked_at, time.time())
    statement = update(api_keys).where(api_keys.c.id == id).values(revoked_at=revoked_at)
    row = (await db.execute(statement.returning(api_keys))).first()
    if not row:
        raise not_found("key", id)
    return KeyRecord(**row._asdict())


async def forget_revoked(db: AsyncConnection) -> int:
    forgotten = await db.execute(delete(api_keys).where(api_keys.c.revoked_at.is_not(None)))
    return forgotten.rowcount


async def every(db: AsyncConnection) -> list[KeyRecord]:
    rows = await db.execute(select(api_keys).order_by(api_keys.c.created_at))
    return [KeyRecord(*row) for row in rows]


async def exist(db: AsyncConnection) -> bool:
    """Whether there is any key, revoked or not. The store may be of an older format."""
    has_table = await db.run_sync(lambda connection: inspect(connection).has_table(api_keys.name))
    return has_table and bool(await db.scalar(select(select(api_keys.c.id).exists())))


async def version(db: AsyncConnection) -> tuple[object, ...]:
    """A value that changes whenever the keys do, and is cheaper to read."""
    summary = select(func.count(), func.count(api_keys.c.revoked_at), func.max(api_keys.c.created_at))
    return tuple((await db.execute(summary)).one())
