"""A run while this ingress owns it: the log of its events, and its journal."""

import asyncio
import copy
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy.ext.asyncio import AsyncConnection

from raysponse.core.errors import ApiError, server_error
from raysponse.core.wire import JsonDict
from raysponse.service.output.encoding import ResponseEncoder
from raysponse.service.output.events import Event, Finished, KeepAlive
from raysponse.service.runs.feed import Feed, seal
from raysponse.service.runs.packing import Packer
from raysponse.service.state.journal import Journal, Write
from raysponse.store import runs
from raysponse.store.database import Database
from raysponse.store.encryption import Cipher
from raysponse.store.runs import LoggedEvent, Owner


@dataclass(frozen=True)
class Unlogged:
    """An event on its way to the store, and its row."""

    event: JsonDict
    row: LoggedEvent


class RunLog(Journal):
    """Each batch of events is logged together with the journal entries that led to it.

    So the journal never lags behind what a client has seen. A later owner replays it, and drops as many of the reply's
    events as were logged.
    """

    is_durable = True

    def __init__(self, owner: Owner, feed: Feed, cipher: Cipher, wake_writer: Callable[[], None]) -> None:
        self.owner = owner
        self.feed = feed
        self.is_private = False  # The response is not stored, so its log is encrypted.
        self.is_closing = False
        self.failure: ApiError | None = None  # Why the reply could not be replayed.
        self.unlogged: list[Unlogged] = []
        self.idle = asyncio.Event()  # Set unless some of its events are being written.
        self.idle.set()
        self._cipher = cipher
        self._wake_writer = wake_writer
        self._encoder = ResponseEncoder()
        self._packer = Packer()
        self._recorded: deque[tuple[str, Any]] = deque()
        self._new_entries: list[tuple[str, Any]] = []
        self._event_count = 0  # Of the reply's own events, less keep-alives.
        self._replayed_count = 0

    def resume(self, events: Sequence[JsonDict], journals: Sequence[JsonDict]) -> None:
        self.feed.publish(map(self._packer.unpack, events))
        self._recorded += (entry for journal in journals for entry in journal["entries"])
        self._replayed_count = journals[-1]["event_count"]
        self._encoder.next_number = len(events)

    @property
    def next_kind(self) -> str | None:
        return self._recorded[0][0] if self._recorded else None

    def replay(self, kind: str) -> Any:
        return self._recorded.popleft()[1] if self.next_kind == kind else None

    def record(self, kind: str, value: Any) -> None:
        self._new_entries.append((kind, value))

    def append(self, events: Sequence[Event]) -> None:
        encoded = []
        for event in events:
            is_replayed = self._event_count < self._replayed_count
            if self.is_closing or (is_replayed and isinstance(event, KeepAlive)):
                continue
            self._event_count += not isinstance(event, KeepAlive)
            if is_replayed:
                self._encoder.skip(event)
            else:
                encoded += self._encoder.encode([event])
        if not encoded:
            return
        journal = {"entries": self._new_entries, "event_count": self._event_count}
        self._new_entries = []
        self.unlogged += [self.row_for(event) for event in encoded[:-1]]
        self.unlogged.append(self.row_for(encoded[-1], journal))
        if self.feed.streams:  # Others wait for the next heartbeat.
            self._wake_writer()

    def row_for(self, event: JsonDict, journal: JsonDict | None = None) -> Unlogged:
        body = self._kept(self._packer.pack(event))
        row = LoggedEvent(self.owner.run_id, event["sequence_number"], body, journal and self._kept(journal))
        return Unlogged(event, row)

    def mark_logged(self, count: int, *, is_over: bool = False) -> None:
        logged = self.unlogged[:count]
        del self.unlogged[:count]
        if logged:
            self.feed.publish((one.event for one in logged), is_over=is_over)

    async def flush(self) -> None:
        while self.unlogged:
            self._wake_writer()
            await self.feed.changed()

    async def commit(self, database: Database, finished: Finished, write: Write | None) -> None:
        self.is_closing = True
        if self.is_replaying or self._event_count < self._replayed_count:  # The reply holds less than its log.
            self.failure = finished.outcome.error or server_error("The response could not be resumed.")
            raise self.failure
        await self.idle.wait()
        last = [self.row_for(event) for event in copy.copy(self._encoder).encode([finished])]
        error = finished.outcome.error

        async def finish(db: AsyncConnection) -> None:
            rows = [one.row for one in [*self.unlogged, *last]]
            if not await runs.finish(db, self.owner, rows, error):
                raise ApiError("Another server has taken this response over.", status=409)
            if write:
                await write(db)

        try:
            await database.write(finish)
        except ApiError as failure:
            if failure.status == 503:  # The store has been away for too long. The run will be resumed when it is back.
                self.feed.fail(failure)
            raise
        self.unlogged += last
        self.feed.failure = error
        self.mark_logged(len(self.unlogged), is_over=True)

    def _kept(self, value: JsonDict) -> JsonDict | str:
        return seal(value, self._cipher, self.feed.tenant) if self.is_private else value
