"""What a turn loads from the store, and what it saves there."""

from functools import partial

from sqlalchemy.ext.asyncio import AsyncConnection

from raysponse.core.errors import ApiError
from raysponse.core.limits import MAX_HISTORY_BYTES, MAX_REFERENCED_BYTES, check_bytes
from raysponse.core.request.items import Item, Reference
from raysponse.core.request.turn import LoadedTurn, Turn
from raysponse.core.wire import JsonDict
from raysponse.service.state.stored_items import from_stored, to_stored
from raysponse.store import conversations, responses, sizes
from raysponse.store import items as stored
from raysponse.store.database import Database


async def load_history(database: Database, turn: Turn) -> tuple[list[Item], int | None]:
    """The items before a turn and, in a conversation, the position at which they end."""
    if turn.conversation_id:
        history, end = await database.read(_conversation_items, turn.tenant, turn.conversation_id)
        return from_stored(history), end
    if turn.previous_response_id:
        return from_stored(await database.read(_chain_items, turn.tenant, turn.previous_response_id)), None
    return [], None


async def dereference(database: Database, tenant: str, items: list[Item]) -> list[Item]:
    """The items, with each reference replaced by the stored item that it names."""
    ids = [item.id for item in items if isinstance(item, Reference)]
    if not ids:
        return items
    found = await database.read(_referenced_items, tenant, ids)
    by_id = dict(zip(found, from_stored(list(found.values())), strict=True))
    return [by_id[item.id] if isinstance(item, Reference) else item for item in items]


class TurnWriter:
    """One turn's writes. Each method is a part of the caller's transaction."""

    def __init__(self, loaded: LoadedTurn) -> None:
        self._loaded = loaded
        self._turn = loaded.turn
        self.input = to_stored(loaded.items)

    @property
    def has_work(self) -> bool:
        return self._turn.store or bool(self._turn.conversation_id)

    async def create(self, db: AsyncConnection, response: JsonDict) -> None:
        turn = self._turn
        if turn.store:
            history = partial(to_stored, self._loaded.history)
            links = turn.previous_response_id, turn.conversation_id, self._loaded.conversation_end
            await responses.create(db, responses.Origin(turn.tenant, self.input, history, *links), response)

    async def finish(self, db: AsyncConnection, response: JsonDict, *, is_created: bool) -> None:
        turn = self._turn
        if not is_created:
            await self.create(db, response)
        elif turn.store:
            await responses.complete(db, turn.tenant, response)
        if turn.conversation_id and response["status"] in ("completed", "incomplete"):
            items = self.input + response["output"]
            await conversations.append(db, turn.tenant, turn.conversation_id, items, response["id"])


async def _conversation_items(db: AsyncConnection, tenant: str, id: str) -> tuple[list[JsonDict], int]:
    check_bytes(await sizes.of_conversation(db, tenant, id), MAX_HISTORY_BYTES, "conversation", "Its items are")
    return await conversations.history(db, tenant, id)


async def _chain_items(db: AsyncConnection, tenant: str, id: str) -> list[JsonDict]:
    check_bytes(await sizes.of_chain(db, tenant, id), MAX_HISTORY_BYTES, "previous_response_id", "Its history is")
    try:
        return await responses.history(db, tenant, id)
    except ApiError as error:
        if error.status != 404:
            raise
        raise ApiError(error.message, "previous_response_id", "previous_response_not_found") from None


async def _referenced_items(db: AsyncConnection, tenant: str, ids: list[str]) -> dict[str, JsonDict]:
    size_of = await sizes.of_items(db, tenant, set(ids))
    total = sum(size_of.get(id, 0) for id in ids)
    check_bytes(total, MAX_REFERENCED_BYTES, "input", "Its item references stand for")
    found = await stored.find(db, tenant, set(ids))
    missing = set(ids) - found.keys()
    if missing:
        raise ApiError(f"There is no stored item {min(missing)[:200]!r}.", "input", "not_found", 404)
    return found
