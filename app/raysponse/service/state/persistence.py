"""What a turn loads from the store, and what it saves there."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import TypeVar
from weakref import WeakValueDictionary

from pydantic_core import from_json, to_json
from sqlalchemy.ext.asyncio import AsyncConnection

from raysponse.core.errors import ApiError
from raysponse.core.limits import MAX_HISTORY_BYTES, MAX_HISTORY_ITEMS, MAX_REFERENCED_BYTES, check_bytes
from raysponse.core.request.items import Item, Reference
from raysponse.core.request.turn import LoadedTurn, Turn
from raysponse.core.tasks import FairPool, detach
from raysponse.core.wire import JsonDict
from raysponse.service.state.stored_items import from_stored, to_stored
from raysponse.store import conversations, responses, sizes
from raysponse.store import items as stored
from raysponse.store.database import Database
from raysponse.store.sizes import Size

__all__ = ["ItemStore", "Size", "TurnWriter", "check_history", "stored_size"]

T = TypeVar("T")

LOADS_PER_TENANT = 3


def stored_size(items: Sequence[Item | JsonDict]) -> Size:
    return Size(sum(len(to_json(item, exclude_none=True)) for item in items), len(items))


def check_history(size: Size, param: str) -> None:
    check_bytes(size.bytes, MAX_HISTORY_BYTES, param, "Its history is")
    if size.items > MAX_HISTORY_ITEMS:
        message = f"{param}: Its history is {size.items} items, and the limit is {MAX_HISTORY_ITEMS}."
        raise ApiError(message, param, "limit_exceeded")


class ItemStore:
    """Stored items in bulk. A few bytes can ask for very many, so each tenant has a share of this work."""

    def __init__(self, database: Database, pool: FairPool) -> None:
        self._database = database
        self._pool = pool
        self._slots: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()

    async def history(self, turn: Turn) -> tuple[list[Item], int | None]:
        """The items before a turn and, in a conversation, the position at which they end."""
        if not (turn.conversation_id or turn.previous_response_id):
            return [], None

        async def load() -> tuple[list[Item], int | None]:
            texts, end = await self._database.read(_history, turn)
            return await self._pool.run(turn.tenant, _decode, texts), end

        return await self._in_share(turn.tenant, load)

    async def held_history(self, tenant: str, response_id: str, input_count: int) -> list[Item]:
        """The history of an unfinished response, which keeps it in the store whatever else is deleted."""

        async def load() -> list[Item]:
            texts = await self._database.read(responses.chain_items, tenant, response_id)
            return await self._pool.run(tenant, _decode, texts[: len(texts) - input_count])

        return await self._in_share(tenant, load)

    async def dereference(self, tenant: str, items: list[Item]) -> list[Item]:
        """The items, with each reference replaced by the stored item that it names."""
        ids = [item.id for item in items if isinstance(item, Reference)]
        if not ids:
            return items

        async def load() -> list[Item]:
            return await self._pool.run(tenant, _decode, await self._database.read(_referenced_items, tenant, ids))

        by_id = {item.id: item for item in await self._in_share(tenant, load)}
        missing = set(ids).difference(by_id)
        if missing:
            raise ApiError(f"There is no stored item {min(missing)[:200]!r}.", "input", "not_found", 404)
        return [by_id[item.id] if isinstance(item, Reference) else item for item in items]

    async def prompt_outline(self, tenant: str, response_id: str) -> JsonDict | None:
        return await self._database.read(responses.prompt_outline, tenant, response_id)

    async def as_stored(self, tenant: str, items: list[Item]) -> list[JsonDict]:
        return await self._pool.run(tenant, to_stored, await self.dereference(tenant, items))

    async def append(self, tenant: str, conversation_id: str, items: list[JsonDict]) -> list[JsonDict]:
        """The size is read before the write, which would hold others up for as long as that takes."""

        async def append() -> list[JsonDict]:
            added = await self._pool.run(tenant, stored_size, items)
            size = await self._database.read(sizes.of_conversation, tenant, conversation_id)
            check_history(Size(size.bytes + added.bytes, size.items + added.items), "conversation")
            return await self._database.write(conversations.append, tenant, conversation_id, items)

        return await self._in_share(tenant, append)

    async def _in_share(self, tenant: str, work: Callable[[], Awaitable[T]]) -> T:
        slots = self._slots.setdefault(tenant, asyncio.Semaphore(LOADS_PER_TENANT))
        await slots.acquire()

        async def hold() -> T:
            try:
                return await work()
            finally:
                slots.release()

        running = detach(hold())  # The store goes on if the caller leaves, so the slot stays taken.
        running.add_done_callback(lambda done: done.cancelled() or done.exception())  # Or asyncio would log it.
        return await asyncio.shield(running)


class TurnWriter:
    """One turn's writes. Each method is a part of the caller's transaction."""

    def __init__(self, loaded: LoadedTurn) -> None:
        self._loaded = loaded
        self._turn = loaded.turn
        self.input = to_stored(loaded.items)

    @property
    def has_work(self) -> bool:
        return self._turn.store or bool(self._turn.conversation_id)

    async def create(self, db: AsyncConnection, response: JsonDict, outline: JsonDict | None = None) -> None:
        turn = self._turn
        if turn.store:
            history = partial(to_stored, self._loaded.history)
            links = turn.previous_response_id, turn.conversation_id, self._loaded.conversation_end
            await responses.create(db, responses.Origin(turn.tenant, self.input, history, *links), response, outline)

    async def finish(
        self, db: AsyncConnection, response: JsonDict, outline: JsonDict | None, *, is_created: bool
    ) -> None:
        turn = self._turn
        if not is_created:
            await self.create(db, response, outline)
        elif turn.store:
            await responses.complete(db, turn.tenant, response, outline)
        if turn.conversation_id and response["status"] in ("completed", "incomplete"):
            items = self.input + response["output"]
            await conversations.append(db, turn.tenant, turn.conversation_id, items, response["id"])


def _decode(texts: list[str]) -> list[Item]:
    return from_stored([from_json(text) for text in texts])


async def _history(db: AsyncConnection, turn: Turn) -> tuple[list[str], int | None]:
    if turn.conversation_id:
        check_history(await sizes.of_conversation(db, turn.tenant, turn.conversation_id), "conversation")
        return await conversations.history(db, turn.tenant, turn.conversation_id)
    assert turn.previous_response_id
    check_history(await sizes.of_chain(db, turn.tenant, turn.previous_response_id), "previous_response_id")
    try:
        return await responses.history(db, turn.tenant, turn.previous_response_id), None
    except ApiError as error:
        if error.status != 404:
            raise
        raise ApiError(error.message, "previous_response_id", "previous_response_not_found") from None


async def _referenced_items(db: AsyncConnection, tenant: str, ids: list[str]) -> list[str]:
    size_of = await sizes.of_items(db, tenant, set(ids))
    total = sum(size_of.get(id, 0) for id in ids)
    check_bytes(total, MAX_REFERENCED_BYTES, "input", "Its item references stand for")
    return await stored.find(db, tenant, size_of.keys())
