"""The store's housekeeping. Every ingress replica does it, and none gets in another's way.

Several apps may share a store, so a row expires only under the retention of the app that wrote it. Where the store
can't tell whose a row is, the row stays.
"""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from itertools import pairwise
from typing import Literal

from sqlalchemy.ext.asyncio import AsyncConnection

from raysponse.core.errors import ApiError
from raysponse.core.logs import log_failure
from raysponse.store import apps, conversations, responses, runs
from raysponse.store.apps import AppRecord, Writers
from raysponse.store.database import Database

DAY_S = 86_400
REPORT_PERIOD_S = 5
SETTLING_S = 20  # By this long after an app's start, every other running app has reported.
SWEEP_PERIOD_S = 15
BATCH = 100  # Replies wait for a transaction on SQLite, so each stays short.

Scope = Literal["app", "store"]


async def keep_house(
    database: Database, retention_days: float | None, scope: Scope, others_may_start: Callable[[], Awaitable[bool]]
) -> None:
    """Runs until it is cancelled. `others_may_start` says whether an app may be on its way to this store."""

    async def report() -> None:
        await database.write(apps.report)

    async def expire() -> None:
        await sweep(database, retention_days, scope, bool(retention_days) and await others_may_start())

    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(_repeat(report, REPORT_PERIOD_S))
        tasks.create_task(_repeat(database.tidy, REPORT_PERIOD_S))
        tasks.create_task(_repeat(expire, SWEEP_PERIOD_S))


async def sweep(
    database: Database, retention_days: float | None, scope: Scope = "app", others_may_start: bool = False
) -> None:
    """Delete what has expired."""
    while await database.write(runs.expire, time.time() - DAY_S, BATCH):
        pass
    if not retention_days:
        return
    lifetimes = await _lifetimes(database, retention_days, scope, others_may_start)
    for days in set(lifetimes.values()) - {math.inf}:
        writers = [writer for writer, lifetime in lifetimes.items() if lifetime <= days]
        for expire in (_expire_responses, conversations.expire):
            while await database.write(expire, writers, time.time() - days * DAY_S, BATCH):
                pass


async def _lifetimes(
    database: Database, retention_days: float, scope: Scope, others_may_start: bool
) -> dict[str | None, float]:
    """For each writer, after how many days this app may delete its rows."""
    records = await database.read(apps.every)
    if scope == "store":
        return dict.fromkeys([None, database.app.id, *(record.id for record in records)], retention_days)

    lifetimes: dict[str | None, float] = {database.app.id: retention_days}
    own = next((record for record in records if record.id == database.app.id), None)
    if not own or own.seen_at - own.started_at < SETTLING_S:
        return lifetimes

    starts = _starts_of(own, records)
    for record in records:
        if record in starts:
            lifetimes[record.id] = retention_days
        elif record.name == own.name:  # It may be this app or another, so both must agree.
            lifetimes[record.id] = max(retention_days, record.retention_days or math.inf)
        else:
            lifetimes[record.id] = math.inf
    if not others_may_start and not await database.read(apps.has_older_writer):
        lifetimes[None] = max(lifetimes.values())  # Any of them may have written the rows that name no app.
    return lifetimes


def _starts_of(own: AppRecord, records: list[AppRecord]) -> list[AppRecord]:
    """The starts that are surely this app's: those of its name and data folder, unless two of them ran at once."""
    alike = [record for record in records if (record.name, record.installation_id) == (own.name, own.installation_id)]
    if any(earlier.seen_at > later.started_at for earlier, later in pairwise(alike)):
        return [own]
    return alike


async def _expire_responses(db: AsyncConnection, writers: Writers, before: float, limit: int) -> int:
    expired = await responses.written_before(db, writers, before, limit)
    for tenant, id in expired:
        await runs.remove(db, tenant, id)  # Its events repeat its text.
        await responses.remove(db, tenant, id)
    return len(expired)


async def _repeat(work: Callable[[], Awaitable[None]], period_s: float) -> None:
    while True:
        try:
            await work()
        except ApiError:
            pass  # It has been logged.
        except Exception as error:
            log_failure("The store's housekeeping failed", error)
        await asyncio.sleep(period_s)
