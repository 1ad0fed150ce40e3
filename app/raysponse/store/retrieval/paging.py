"""Lists in the order of their ids, which sort by age. A client can page past a row that it has just deleted."""

import secrets
import time
from collections.abc import Sequence
from typing import Any

from sqlalchemy import Column, Row, Select
from sqlalchemy.ext.asyncio import AsyncConnection

from raysponse.core.paging import PageQuery


def sortable_ids(prefix: str, count: int) -> list[str]:
    microseconds = time.time_ns() // 1000
    return [f"{prefix}{microseconds + number:014x}{secrets.token_hex(10)}" for number in range(count)]


def sortable_id(prefix: str) -> str:
    return sortable_ids(prefix, 1)[0]


async def page_rows(
    db: AsyncConnection, query: Select[Any], id: Column[str], wanted: PageQuery, before: str | None = None
) -> tuple[Sequence[Row[Any]], bool]:
    """A page's rows, and whether there are more. With `before` alone, it is the page that ends there."""
    is_ascending = wanted.order == "asc"
    if wanted.after:
        query = query.where(id > wanted.after if is_ascending else id < wanted.after)
    if before:
        query = query.where(id < before if is_ascending else id > before)
    is_backwards = bool(before and not wanted.after)
    order = id if is_ascending != is_backwards else id.desc()
    rows = (await db.execute(query.order_by(order).limit(wanted.limit + 1))).all()
    shown = rows[: wanted.limit]
    return shown[::-1] if is_backwards else shown, len(rows) > wanted.limit
