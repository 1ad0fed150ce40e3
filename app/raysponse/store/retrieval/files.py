"""The records of uploaded files. Their bytes are in `blobs.py`.

A record is made before its bytes and removed after them, so no crash leaves bytes that nothing points to. One that is
unfinished or deleted is invisible, and its expiry says when to purge it.
"""

import time
from dataclasses import dataclass
from typing import Any

from sqlalchemy import ColumnElement, Row, delete, insert, select, update
from sqlalchemy.ext.asyncio import AsyncConnection

from raysponse.core.errors import not_found, unavailable
from raysponse.core.paging import Page, PageQuery
from raysponse.core.wire import JsonDict
from raysponse.store.database import mark_as_deleting
from raysponse.store.retrieval.paging import page_rows
from raysponse.store.schema import files

UNFINISHED_S = 6 * 3600


@dataclass(frozen=True)
class File:
    id: str
    filename: str
    purpose: str
    bytes: int
    location: str
    created_at: int
    expires_at: int | None

    def wire(self) -> JsonDict:
        return {
            "id": self.id,
            "object": "file",
            "bytes": self.bytes,
            "created_at": self.created_at,
            "expires_at": self.expires_at,
            "filename": self.filename,
            "purpose": self.purpose,
            "status": "processed",
        }


async def begin(db: AsyncConnection, tenant: str, id: str, location: str) -> None:
    now = int(time.time())
    row = {"id": id, "tenant": tenant, "location": location, "created_at": now, "expires_at": now + UNFINISHED_S}
    await db.execute(insert(files).values(row))


async def publish(db: AsyncConnection, file: File) -> None:
    """Makes a file whose bytes are written visible."""
    is_waiting = (files.c.id == file.id) & (files.c.expires_at > int(time.time()))
    values = {name: getattr(file, name) for name in ("filename", "purpose", "bytes", "created_at", "expires_at")}
    published = await db.execute(update(files).where(is_waiting).values(values))
    if not published.rowcount:
        raise unavailable("The file took too long to write, so it was not saved.")


async def get(db: AsyncConnection, tenant: str, id: str) -> File:
    row = (await db.execute(select(files).where(is_visible(tenant), files.c.id == id))).first()
    if not row:
        raise not_found("file", id)
    return _file(row)


async def page(db: AsyncConnection, tenant: str, wanted: PageQuery, purpose: str | None) -> Page:
    query = select(files).where(is_visible(tenant))
    if purpose:
        query = query.where(files.c.purpose == purpose)
    rows, has_more = await page_rows(db, query, files.c.id, wanted)
    return Page([_file(row).wire() for row in rows], has_more)


async def hide(db: AsyncConnection, id: str) -> None:
    """The first step of deleting. If the rest fails, housekeeping does it."""
    mark_as_deleting(db)
    await db.execute(update(files).where(files.c.id == id).values(expires_at=0, filename=None))


async def expired(db: AsyncConnection, limit: int) -> list[tuple[str, str]]:
    """The ids and locations of some files that are due to be purged."""
    query = select(files.c.id, files.c.location).where(files.c.expires_at <= int(time.time()))
    return [(id, location) for id, location in await db.execute(query.order_by(files.c.expires_at).limit(limit))]


async def postpone(db: AsyncConnection, id: str) -> None:
    """Moves a file that could not be purged to the end of the queue."""
    await db.execute(update(files).where(files.c.id == id).values(expires_at=int(time.time()) - 1))


async def remove(db: AsyncConnection, id: str) -> None:
    mark_as_deleting(db)
    await db.execute(delete(files).where(files.c.id == id))


def is_visible(tenant: str) -> ColumnElement[bool]:
    is_current = files.c.expires_at.is_(None) | (files.c.expires_at > int(time.time()))
    return (files.c.tenant == tenant) & files.c.bytes.is_not(None) & is_current


def _file(row: Row[Any]) -> File:
    return File(row.id, row.filename, row.purpose, row.bytes, row.location, row.created_at, row.expires_at)
