"""The events of runs, for the clients that follow them.

A run's owner publishes its events as it logs them. For the runs of other ingresses, one task reads the store for all
followers together, so that the store's load doesn't grow with their number.
"""

import asyncio
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from pydantic_core import from_json, to_json

from raysponse.core.errors import ApiError, not_found
from raysponse.core.tasks import detach
from raysponse.core.wire import JsonDict
from raysponse.service.output.encoding import as_failed, encode_error
from raysponse.service.runs.packing import Packer
from raysponse.store import runs
from raysponse.store.database import Database
from raysponse.store.encryption import Cipher

WATCH_PERIOD_S = 0.1
SILENCE_S = 15.0
BATCH_EVENTS = 256
PURPOSE = "run"
OLDER_FAILURE = {"status": 424, "should_retry": False}  # An older format kept a failed run's key only after a call.


def seal(value: Any, cipher: Cipher, tenant: str) -> str:
    """How an unstored response's events are kept for a retry."""
    return cipher.seal(to_json(value).decode(), PURPOSE, tenant)


def unseal(value: Any, cipher: Cipher, tenant: str) -> Any:
    if not isinstance(value, str):
        return value
    text = cipher.open(value, PURPOSE, tenant)
    if text is None:
        raise ApiError("This response was encrypted with a key that the server no longer has.", status=410)
    return from_json(text)


def failure_events(logged: list[JsonDict], error: ApiError) -> list[JsonDict]:
    """The events that end a log whose reply can't end it itself."""
    output = [event["item"] for event in logged if event["type"] == "response.output_item.done"]
    response = as_failed(logged[0]["response"] | {"output": output}, error)
    failed = {"type": "response.failed", "sequence_number": len(logged) + 1, "response": response}
    return [encode_error(error, len(logged)), failed]


class Feed:
    """One run's events so far. It holds only events that are in the store, so no later owner can contradict them."""

    def __init__(self, tenant: str, id: str) -> None:
        self.tenant = tenant
        self.id = id
        self.events: list[JsonDict] = []
        self.is_over = False
        self.error: ApiError | None = None  # Why it can't be followed further here.
        self.failure: ApiError | None = None  # Why the run failed.
        self.is_owned = False
        self.followers = 0
        self.streams = 0  # Of the followers, those that want each event at once.
        self._packer = Packer()
        self._changed = asyncio.Event()

    def publish(self, events: Iterable[JsonDict], *, is_over: bool = False) -> None:
        for event in events:
            if event["sequence_number"] == len(self.events):  # An owner and the watcher may both bring one.
                self.events.append(self._packer.unpack(event))
        self.is_over = self.is_over or is_over
        self._changed.set()
        self._changed = asyncio.Event()

    def fail(self, error: ApiError) -> None:
        if not self.is_over:
            self.error = error
            self.publish([], is_over=True)

    async def changed(self) -> None:
        await self._changed.wait()

    async def stream(self, after: int) -> AsyncGenerator[list[JsonDict], None]:
        """A batch is empty where there is only a sign of life. It raises only before its first."""
        while not (self.events or self.is_over):
            await self._changed.wait()
        if self.error and not self.events:
            raise self.error
        position = after + 1
        while True:
            changed = self._changed
            new = self._batch(position)
            position += len(new)
            yield new
            if position < len(self.events):
                await asyncio.sleep(0)  # A long replay must not stall other streams.
                continue
            if self.is_over:
                break
            with suppress(TimeoutError):
                await asyncio.wait_for(changed.wait(), SILENCE_S)
        if self.error and self.error.status == 503:  # The run goes on elsewhere, so this event takes up no number.
            yield [encode_error(self.error, len(self.events) - 1)]
        elif self.error:
            yield failure_events(self.events, self.error)

    def _batch(self, start: int) -> list[JsonDict]:
        """It ends with an event that holds the whole response, since that may be large."""
        events = self.events[start : start + BATCH_EVENTS]
        count = next((count for count, event in enumerate(events, 1) if "response" in event), len(events))
        return events[:count]

    async def end(self) -> JsonDict:
        """The response, once it is finished, whether or not it failed."""
        while not self.is_over:
            await self._changed.wait()
        if self.error:
            raise self.error
        return dict(self.events[-1]["response"])


class Feeds:
    """The feeds that this ingress writes or that its clients follow."""

    def __init__(self, database: Database, cipher: Cipher, wake_writer: Callable[[], None]) -> None:
        self._wake_writer = wake_writer
        self._database = database
        self._cipher = cipher
        self._feeds: dict[tuple[str, str], Feed] = {}
        self._watcher: asyncio.Task[None] | None = None

    @contextmanager
    def follow(self, tenant: str, id: str, *, streams: bool = False) -> Iterator[Feed]:
        feed = self._get(tenant, id)
        feed.followers += 1
        feed.streams += streams
        if streams and feed.is_owned:
            self._wake_writer()
        self._update(feed)
        try:
            yield feed
        finally:
            feed.followers -= 1
            feed.streams -= streams
            self._update(feed)

    def own(self, tenant: str, id: str) -> Feed:
        feed = self._get(tenant, id)
        feed.is_owned = True
        return feed

    def disown(self, feed: Feed) -> None:
        feed.is_owned = False
        self._update(feed)

    def fail_all(self, error: ApiError) -> None:
        for feed in self._feeds.values():
            feed.fail(error)

    @property
    def has_followers(self) -> bool:
        return any(feed.followers for feed in self._feeds.values())

    def _get(self, tenant: str, id: str) -> Feed:
        feed = self._feeds.get((tenant, id))
        if not feed or feed.error:
            feed = Feed(tenant, id)
            self._feeds[tenant, id] = feed
        return feed

    def _update(self, feed: Feed) -> None:
        key = feed.tenant, feed.id
        if not (feed.followers or feed.is_owned):
            if self._feeds.get(key) is feed:
                del self._feeds[key]
        elif not (feed.is_owned or feed.is_over) and (not self._watcher or self._watcher.done()):
            self._watcher = detach(self._watch())

    async def _watch(self) -> None:
        while True:
            watched = [feed for feed in self._feeds.values() if not (feed.is_owned or feed.is_over)]
            if not watched:
                return
            try:
                await self._catch_up(watched)
            except ApiError as error:
                for feed in watched:
                    feed.fail(error)
            await asyncio.sleep(WATCH_PERIOD_S)

    async def _catch_up(self, feeds: list[Feed]) -> None:
        known: dict[str, int] = {}
        for feed in feeds:  # Another tenant may be asking for the same id, in vain.
            known[feed.id] = min(len(feed.events), known.get(feed.id, len(feed.events)))
        found = await self._database.read(runs.progress, known)
        for feed in feeds:
            progress = found.get(feed.id)
            try:
                if not progress or progress.tenant != feed.tenant:
                    raise not_found("event log for the response", feed.id)
                events = [unseal(body, self._cipher, feed.tenant) for body in progress.new_events]
            except ApiError as error:
                feed.fail(error)
                continue
            if events or progress.is_over:
                feed.publish(events, is_over=progress.is_over)
            if events and events[-1]["type"] == "response.failed":
                logged = feed.events[-2]
                feed.failure = ApiError(
                    logged["message"], logged["param"], logged["code"], **(progress.failure or OLDER_FAILURE)
                )
