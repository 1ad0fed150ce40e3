"""What a turn takes from the store, and what it leaves there."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial

from pydantic import TypeAdapter
from sqlalchemy.ext.asyncio import AsyncConnection

from raysponse.core.errors import ApiError
from raysponse.core.ids import new_id
from raysponse.core.request.items import Item, Message, Part, Reasoning, Reference, Result, Text
from raysponse.core.request.turn import Turn
from raysponse.core.wire import JsonDict
from raysponse.service.state.conversation_lease import ConversationLease
from raysponse.store import conversations, responses
from raysponse.store import items as stored
from raysponse.store.database import Database

ITEMS = TypeAdapter(list[Item])
ID_PREFIXES = {"message": "msg", "reasoning": "rs", "function_call": "fc", "function_call_output": "fco"}


def to_stored(items: Iterable[Item]) -> list[JsonDict]:
    stored: dict[str, JsonDict] = {}
    for item in items:
        id = item.id if item.id and item.id not in stored else new_id(ID_PREFIXES.get(item.type, "item"))
        stored[id] = {"status": "completed"} | item.wire() | _content(item) | {"id": id}
    return list(stored.values())


def from_stored(stored: list[JsonDict]) -> list[Item]:
    return ITEMS.validate_python(stored)


def _content(item: Item) -> JsonDict:
    def typed(parts: Iterable[Part], kind: str, **required: object) -> list[JsonDict]:
        return [required | part.wire() | ({"type": kind} if isinstance(part, Text) else {}) for part in parts]

    match item:
        case Message(role="assistant"):
            return {"content": typed(item.content, "output_text", annotations=[])}
        case Message():
            return {"content": typed(item.content, "input_text")}
        case Reasoning():
            return {"content": typed(item.content, "reasoning_text"), "summary": typed(item.summary, "summary_text")}
        case Result(output=[Text(text=text)]):
            return {"output": text}
        case Result():
            return {"output": typed(item.output, "input_text")}
    return {}


async def recall(database: Database, turn: Turn) -> Turn:
    """The turn with its history, and with the items that it only refers to."""
    turn = replace(turn, items=await dereference(database, turn.tenant, turn.items))
    if turn.history is not None:
        return turn
    if turn.conversation_id:
        history, end = await database.read(conversations.history, turn.tenant, turn.conversation_id)
        return replace(turn, history=from_stored(history), conversation_end=end)
    if not turn.previous_response_id:
        return turn
    try:
        history = await database.read(responses.history, turn.tenant, turn.previous_response_id)
    except ApiError as error:
        if error.status != 404:
            raise
        raise ApiError(error.message, "previous_response_id", "previous_response_not_found") from None
    return replace(turn, history=from_stored(history))


async def dereference(database: Database, tenant: str, items: list[Item]) -> list[Item]:
    if not (ids := {item.id for item in items if isinstance(item, Reference)}):
        return items
    found = await database.read(stored.find, tenant, ids)
    if missing := ids - found.keys():
        raise ApiError(f"There is no stored item {min(missing)[:200]!r}.", "input", "not_found", 404)
    return [from_stored([found[item.id]])[0] if isinstance(item, Reference) else item for item in items]


class TurnWriter:
    """One turn's writes. Each method is a part of the caller's transaction."""

    def __init__(self, turn: Turn, hold: ConversationLease | None) -> None:
        self._turn, self._hold, self._input = turn, hold, to_stored(turn.items)
        self._is_created = False

    async def begin(self, db: AsyncConnection, response: JsonDict) -> None:
        turn, self._is_created = self._turn, True
        if turn.store:
            history = partial(to_stored, turn.history or [])
            links = turn.previous_response_id, turn.conversation_id, turn.conversation_end
            await responses.create(db, responses.Origin(turn.tenant, self._input, history, *links), response)

    async def end(self, db: AsyncConnection, response: JsonDict) -> None:
        if self._is_created:
            await responses.complete(db, self._turn.tenant, response)
        else:
            await self.begin(db, response)
        if (hold := self._hold) and response["status"] in ("completed", "incomplete"):
            await conversations.append(db, hold.tenant, hold.id, self._input + response["output"], hold.holder)
