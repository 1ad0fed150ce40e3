"""Writes the logs of all runs that this ingress owns, in one transaction at a time."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from sqlalchemy.ext.asyncio import AsyncConnection

from raysponse.core.errors import ApiError
from raysponse.core.tasks import detach
from raysponse.service.runs.run import RunLog
from raysponse.store import runs
from raysponse.store.database import Database

ALIVE_S = 6.0  # A run lapses when its owner has been silent for this long.
HEARTBEAT_S = 0.5
PAUSE_S = 0.03  # Between transactions, so that each gathers many events and other writers get their turn.


@dataclass(frozen=True)
class OwnedRun:
    log: RunLog
    cancel: Callable[[], None]  # A client has asked for that.
    drop: Callable[[], None]  # The run is no longer ours.


class LogWriter:
    """Each transaction also renews the runs' leases, and learns which were cancelled, deleted or taken over."""

    def __init__(self, database: Database) -> None:
        self.owned: dict[str, OwnedRun] = {}
        self._database = database
        self._wanted = asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    def add(self, run: OwnedRun) -> None:
        self.owned[run.log.owner.run_id] = run
        if not self._task or self._task.done():
            self._task = detach(self._keep_writing())

    def remove(self, id: str) -> None:
        self.owned.pop(id, None)

    def wake(self) -> None:
        self._wanted.set()

    async def _keep_writing(self) -> None:
        while self.owned:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._wanted.wait(), HEARTBEAT_S)
            self._wanted.clear()
            if self.owned:
                await self._write(list(self.owned.values()))
            await asyncio.sleep(PAUSE_S)

    async def _write(self, owned: list[OwnedRun]) -> None:
        logs = [run.log for run in owned]
        # A run that is closing writes its last events itself, together with its response.
        rows = {log: [one.row for one in log.unlogged] for log in logs if log.unlogged and not log.is_closing}

        async def write(db: AsyncConnection) -> dict[str, bool]:
            ours = await runs.renew(db, [log.owner for log in logs], ALIVE_S)
            await runs.log(db, [row for log in rows if log.owner.run_id in ours for row in rows[log]])
            return ours

        for log in rows:
            log.idle.clear()
        try:
            cancel_requested = await self._database.write(write)
        except ApiError as error:  # The store has been away for too long. The runs will be resumed when it is back.
            cancel_requested = {}
            for log in logs:
                log.feed.fail(error)
        for run in owned:
            id = run.log.owner.run_id
            if id in cancel_requested:
                run.log.mark_logged(len(rows.get(run.log, ())))
                if cancel_requested[id]:
                    run.cancel()
            elif run.log in rows or not run.log.is_closing:
                run.drop()
            run.log.idle.set()
