"""The store's housekeeping. Every ingress replica does it, and none gets in another's way."""

import asyncio
import time
from contextlib import suppress

from raysponse.core.errors import ApiError
from raysponse.service.background import Runs
from raysponse.store import conversations, responses, runs
from raysponse.store.database import Database

DAY_S = 86_400
PERIOD_S = 60
BATCH = 100  # Replies wait for a transaction on SQLite, so each stays short.


async def sweep(database: Database, retention_days: float | None) -> None:
    for tenant, id in await database.read(runs.orphans):
        await Runs(database).settle(tenant, id)
    lifetimes = {runs.expire: min(1, retention_days or 1)}
    if retention_days:
        lifetimes |= {responses.expire: retention_days, conversations.expire: retention_days}
    for expire, days in lifetimes.items():
        while await database.write(expire, time.time() - days * DAY_S, BATCH):
            pass


async def keep_sweeping(database: Database, retention_days: float | None) -> None:
    while True:
        with suppress(ApiError):  # It has been logged.
            await sweep(database, retention_days)
        await asyncio.sleep(PERIOD_S)
