"""Batches and their lines. One ingress owns a batch at a time, and only its owner may write a line's answer."""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, bindparam, delete, func, insert, select, update
from sqlalchemy.ext.asyncio import AsyncConnection

from raysponse.core.errors import ApiError, not_found
from raysponse.core.paging import Page, PageQuery
from raysponse.core.wire import JsonDict
from raysponse.store.database import mark_as_deleting
from raysponse.store.retrieval.paging import page_rows
from raysponse.store.schema import batch_lines, batches, runs

MAX_UNFINISHED = 1000  # Of one tenant.
ACTIVE = ("validating", "in_progress")
ENDED = ("completed", "failed", "expired", "cancelled")
TIMED = ("in_progress", "finalizing", "cancelling", *ENDED)


@dataclass
class Batch:
    """A row of the table, with the values that a new one has."""

    id: str
    tenant: str
    app_name: str
    endpoint: str
    input_file_id: str
    metadata: JsonDict | None
    output_lifetime_s: int | None
    created_at: int
    expires_at: int
    status: str = "validating"
    status_times: dict[str, int] = field(default_factory=dict)
    model: str | None = None
    counts: dict[str, int] = field(default_factory=dict)
    errors: list[JsonDict] | None = None
    output_file_id: str | None = None
    error_file_id: str | None = None
    epoch: int = 0
    alive_until: float | None = 0

    def move_to(self, status: str) -> None:
        self.status = status
        self.status_times[status] = int(time.time())

    def count(self, more: Counter[str]) -> None:
        self.counts = dict(Counter(self.counts) + more)

    def wire(self) -> JsonDict:
        counts = Counter(self.counts)
        return {
            "id": self.id,
            "object": "batch",
            "endpoint": self.endpoint,
            "model": self.model,
            "input_file_id": self.input_file_id,
            "completion_window": "24h",
            "status": self.status,
            "errors": self.errors and {"object": "list", "data": self.errors},
            "output_file_id": self.output_file_id,
            "error_file_id": self.error_file_id,
            "created_at": self.created_at,
            "expires_at": self.expires_at,
            **{f"{status}_at": self.status_times.get(status) for status in TIMED},
            "request_counts": {name: counts[name] for name in ("total", "completed", "failed")},
            "usage": {
                "input_tokens": counts["input_tokens"],
                "input_tokens_details": {"cached_tokens": counts["cached_tokens"]},
                "output_tokens": counts["output_tokens"],
                "output_tokens_details": {"reasoning_tokens": counts["reasoning_tokens"]},
                "total_tokens": counts["input_tokens"] + counts["output_tokens"],
            },
            "metadata": self.metadata,
        }


class Line(NamedTuple):
    number: int  # In the input file.
    custom_id: str
    body: bytes


class Answer(NamedTuple):
    number: int
    text: bytes  # Its line in the output or the error file.
    counts: Counter[str]  # What it adds to its batch's.


class Disowned(ApiError):
    def __init__(self) -> None:
        super().__init__("The batch has another owner, or has been erased.", status=409)


async def create(db: AsyncConnection, batch: Batch) -> None:
    unfinished = select(func.count()).where(batches.c.tenant == batch.tenant, batches.c.alive_until.is_not(None))
    if (await db.scalar(unfinished) or 0) >= MAX_UNFINISHED:
        message = f"{MAX_UNFINISHED} of your batches are unfinished. Wait for one, or cancel one."
        raise ApiError(message, code="rate_limit_exceeded", status=429)
    await db.execute(insert(batches).values(vars(batch)))


async def get(db: AsyncConnection, tenant: str, id: str, *, lock: bool = False) -> Batch:
    query = select(batches).where(batches.c.id == id, batches.c.tenant == tenant)
    row = (await db.execute(query.with_for_update() if lock else query)).first()
    if not row:
        raise not_found("batch", id)
    return Batch(**row._asdict())


async def page(db: AsyncConnection, tenant: str, wanted: PageQuery) -> Page:
    rows, has_more = await page_rows(db, select(batches).where(batches.c.tenant == tenant), batches.c.id, wanted)
    return Page([Batch(**row._asdict()).wire() for row in rows], has_more)


async def request_cancel(db: AsyncConnection, tenant: str, id: str) -> Batch:
    batch = await get(db, tenant, id, lock=True)
    if batch.status in ACTIVE:
        batch.move_to("cancelling")
        await save(db, batch)
    elif batch.status not in ("cancelling", "cancelled"):
        raise ApiError(f"The batch is {batch.status}, so it can't be cancelled.", "batch_id", "conflict", 409)
    return batch


async def unowned(db: AsyncConnection, app_name: str) -> Sequence[Any]:
    """The oldest first. Any app may end a batch that has expired, since its own may be gone."""
    now = time.time()
    is_expired = batches.c.expires_at <= int(now)
    is_ending = is_expired | batches.c.status.not_in(ACTIVE)
    query = select(batches.c.id, batches.c.tenant, is_ending.label("is_ending"))
    query = query.where(batches.c.alive_until < now, (batches.c.app_name == app_name) | is_expired)
    return (await db.execute(query.order_by(batches.c.id))).all()


async def take(db: AsyncConnection, id: str, alive_s: float) -> Batch | None:
    """None if another ingress was quicker."""
    now = time.time()
    statement = update(batches).where(batches.c.id == id, batches.c.alive_until < now)
    statement = statement.values(epoch=batches.c.epoch + 1, alive_until=now + alive_s)
    row = (await db.execute(statement.returning(batches))).first()
    return Batch(**row._asdict()) if row else None


async def hold(db: AsyncConnection, id: str, epoch: int, alive_s: float) -> Batch:
    """Renews an owner's lease, and locks the batch for this transaction. Each of an owner's writes begins with it."""
    is_theirs = (batches.c.id == id) & (batches.c.epoch == epoch) & batches.c.alive_until.is_not(None)
    statement = update(batches).where(is_theirs).values(alive_until=time.time() + alive_s)
    row = (await db.execute(statement.returning(batches))).first()
    if not row:
        raise Disowned
    return Batch(**row._asdict())


async def save(db: AsyncConnection, batch: Batch) -> None:
    """Of a batch that this transaction has locked."""
    await db.execute(update(batches).where(batches.c.id == batch.id).values(vars(batch)))


async def add_lines(db: AsyncConnection, id: str, lines: Sequence[Line]) -> None:
    await db.execute(insert(batch_lines), [{"batch_id": id, **line._asdict()} for line in lines])


async def unanswered(db: AsyncConnection, id: str) -> list[int]:
    query = select(batch_lines.c.number).where(batch_lines.c.batch_id == id, batch_lines.c.is_failed.is_(None))
    return list(await db.scalars(query.order_by(batch_lines.c.number)))


async def line(db: AsyncConnection, id: str, number: int) -> Line:
    query = select(batch_lines.c.number, batch_lines.c.custom_id, batch_lines.c.body)
    row = (await db.execute(query.where(batch_lines.c.batch_id == id, batch_lines.c.number == number))).first()
    if not row:
        raise Disowned
    return Line(*row)


async def add_answers(db: AsyncConnection, batch: Batch, answers: Sequence[Answer]) -> None:
    """A line that has an answer keeps it, and is not counted again."""
    is_open = (batch_lines.c.batch_id == batch.id) & batch_lines.c.is_failed.is_(None)
    statement = update(batch_lines).where(is_open, batch_lines.c.number == bindparam("line"))
    for answer in answers:
        values = {"line": answer.number, "answer": answer.text, "is_failed": bool(answer.counts["failed"])}
        if (await db.execute(statement, values)).rowcount:
            batch.count(answer.counts)


async def results(db: AsyncConnection, id: str, are_failed: bool, after: int, limit: int) -> Sequence[Any]:
    """Some of the lines for the output file, or for the error file, where those with no answer go too."""
    is_chosen: ColumnElement[bool] = batch_lines.c.is_failed.is_not(False)
    query = select(batch_lines.c.number, batch_lines.c.custom_id, batch_lines.c.answer)
    query = query.where(batch_lines.c.batch_id == id, batch_lines.c.number > after)
    query = query.where(is_chosen if are_failed else ~is_chosen)
    return (await db.execute(query.order_by(batch_lines.c.number).limit(limit))).all()


async def remove_lines(db: AsyncConnection, id: str, limit: int) -> int:
    some = select(batch_lines.c.number).where(batch_lines.c.batch_id == id).limit(limit)
    removed = await db.execute(delete(batch_lines).where(batch_lines.c.batch_id == id, batch_lines.c.number.in_(some)))
    if removed.rowcount:
        mark_as_deleting(db)
    return removed.rowcount


def run_key(id: str, number: int | str) -> str:
    """The idempotency key of the run that answers a line."""
    return f"{id}:{number}"


async def cancel_runs(db: AsyncConnection, batch: Batch) -> None:
    """Those of its lines that are under way, under any owner."""
    is_of_batch = runs.c.idempotency_key.startswith(run_key(batch.id, ""), autoescape=True)
    is_running = (runs.c.tenant == batch.tenant) & runs.c.alive_until.is_not(None)
    await db.execute(update(runs).where(is_running, is_of_batch).values(cancel_requested=True))
