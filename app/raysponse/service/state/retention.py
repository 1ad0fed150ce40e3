"""The store's housekeeping. Every ingress replica does it, and none gets in another's way.

Several apps may share a store, so a row expires only under the retention of the app that wrote it. Where the store
can't tell whose a row is, the row stays.
"""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from itertools import pairwise
from typing import Literal, NamedTuple

from sqlalchemy.ext.asyncio import AsyncConnection

from raysponse.core.errors import ApiError
from raysponse.core.logs import log_failure
from raysponse.store import apps, conversations, responses, runs
from raysponse.store.apps import AppRecord, Audience, Writers
from raysponse.store.database import Database

DAY_S = 86_400
REPORT_PERIOD_S = 5
SETTLING_S = 20  # By this long after an app's start, every other running app has reported.
SWEEP_PERIOD_S = 15
BATCH = 100  # Replies wait for a transaction on SQLite, so each stays short.

Scope = Literal["app", "store"]


async def keep_house(
    database: Database,
    audience: Audience,
    retention_days: float | None,
    scope: Scope,
    others_may_start: Callable[[], Awaitable[bool]],
) -> None:
    """Runs until it is cancelled. `others_may_start` says whether an app may be on its way to this store."""
    sweeper = Sweeper(database, audience, retention_days, scope)

    async def report() -> None:
        await database.write(apps.report)

    async def expire() -> None:
        await sweeper.sweep(bool(retention_days) and await others_may_start())

    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(_repeat(report, REPORT_PERIOD_S))
        tasks.create_task(_repeat(database.tidy, REPORT_PERIOD_S))
        tasks.create_task(_repeat(expire, SWEEP_PERIOD_S))


class Lifetime(NamedTuple):
    """After how many days this app may delete a writer's rows."""

    of_any: float
    of_own: float  # Of those that this app could have written itself.


class Sweeper:
    """Deletes what has expired.

    A writer that only seems to be this app may be another, as two default apps on one machine are alike. If it wrote
    for other models or tenants, only its responses for this app's expire. Its conversations name no model, and stay.
    """

    def __init__(self, database: Database, audience: Audience, retention_days: float | None, scope: Scope) -> None:
        self._database = database
        self._audience = audience
        self._retention_days = retention_days
        self._scope = scope
        # These spare reading the same bodies in every sweep. The writers that they are about have stopped.
        self._wrote_for_others: dict[str | None, bool] = {}
        self._sifted_until: dict[str | None, float] = {}

    async def sweep(self, others_may_start: bool = False) -> None:
        database = self._database
        while await database.write(runs.expire, time.time() - DAY_S, BATCH):
            pass
        if not self._retention_days:
            return
        lifetimes: dict[str | None, float] = {}
        for writer, lifetime in (await self._lifetimes(self._retention_days, others_may_start)).items():
            lifetimes[writer] = lifetime.of_own
            if lifetime.of_own < lifetime.of_any and await self._is_mixed(writer):
                lifetimes[writer] = lifetime.of_any
                await self._expire_own_responses(writer, time.time() - lifetime.of_own * DAY_S)
        for days in set(lifetimes.values()) - {math.inf}:
            writers = [writer for writer, longest in lifetimes.items() if longest <= days]
            for expire in (_expire_responses, conversations.expire):
                while await database.write(expire, writers, time.time() - days * DAY_S, BATCH):
                    pass

    async def _is_mixed(self, writer: str | None) -> bool:
        if writer not in self._wrote_for_others:
            self._wrote_for_others[writer] = await self._database.read(apps.wrote_for_others, writer, self._audience)
        return self._wrote_for_others[writer]

    async def _expire_own_responses(self, writer: str | None, before: float) -> None:
        period = (self._sifted_until.get(writer, 0), before)
        ids = await self._database.read(apps.responses_for, writer, self._audience, period)
        for start in range(0, len(ids), BATCH):
            await self._database.write(_remove_responses, ids[start : start + BATCH])
        if not ids:  # Otherwise some may have been locked, and are left for the next sweep.
            self._sifted_until[writer] = before

    async def _lifetimes(self, days: float, others_may_start: bool) -> dict[str | None, Lifetime]:
        database = self._database
        records = await database.read(apps.every)
        lifetimes: dict[str | None, Lifetime] = {database.app.id: Lifetime(days, days)}
        if self._scope == "store":
            return lifetimes | dict.fromkeys([None, *(record.id for record in records)], Lifetime(days, days))
        own = next((record for record in records if record.id == database.app.id), None)
        if not own or own.seen_at - own.started_at < SETTLING_S:
            return lifetimes

        starts = _starts_of(own, records)
        for record in records:
            agreed = max(days, record.retention_days or math.inf)
            if record.name != own.name:
                lifetimes[record.id] = Lifetime(math.inf, math.inf)
            elif record != own:  # If it may be another app, both must agree.
                lifetimes[record.id] = Lifetime(agreed, days if record in starts else agreed)
        if not others_may_start and not await database.read(apps.has_older_writer):
            # Any of them may have written the rows that name no app, and so may an app that has not been upgraded.
            lifetimes[None] = Lifetime(math.inf, max(lifetime.of_own for lifetime in lifetimes.values()))
        return lifetimes


def _starts_of(own: AppRecord, records: list[AppRecord]) -> list[AppRecord]:
    """The starts that seem to be this app's: those of its name and data folder, unless two of them ran at once."""
    alike = [record for record in records if (record.name, record.installation_id) == (own.name, own.installation_id)]
    if any(earlier.seen_at > later.started_at for earlier, later in pairwise(alike)):
        return [own]
    return alike


async def _expire_responses(db: AsyncConnection, writers: Writers, before: float, limit: int) -> int:
    return await _remove(db, await responses.written_before(db, writers, before, limit))


async def _remove_responses(db: AsyncConnection, ids: list[str]) -> int:
    return await _remove(db, await responses.lock_existing(db, ids))


async def _remove(db: AsyncConnection, expired: list[tuple[str, str]]) -> int:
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
