"""Replies that outlive their request: background ones, and those with an idempotency key."""

import asyncio
from contextlib import aclosing, suppress

from sqlalchemy.ext.asyncio import AsyncConnection

from raysponse.core.errors import ApiError, not_found, server_error
from raysponse.core.tasks import detach, keep_alive
from raysponse.core.wire import JsonDict
from raysponse.service.output.builder import Event, is_last
from raysponse.service.reply import Bursts, Reply
from raysponse.service.state.persistence import TurnWriter
from raysponse.store import responses, runs
from raysponse.store.database import Database
from raysponse.store.runs import Idempotency, State

__all__ = ["Idempotency", "Runs"]

HEARTBEAT_S, POLL_S = 0.5, 0.05


class Runs:
    alive_s = 15.0  # A run whose owner has been silent for this long has failed.

    def __init__(self, database: Database) -> None:
        self._database = database
        self._owned: set[asyncio.Task[None]] = set()

    async def claimed(self, tenant: str, claim: Idempotency) -> str | None:
        if not (found := await self._database.read(runs.claimed, tenant, claim.key)):
            return None
        if found[1] != claim.request_digest:
            message = "This Idempotency-Key was used with another request body."
            raise ApiError(message, "Idempotency-Key", "idempotency_key_reused", 422)
        return found[0]

    async def start(self, tenant: str, reply: Reply, record: TurnWriter, claim: Idempotency | None) -> str:
        """The id of this reply's run or, if another request took the key first, of that one's."""

        async def begin() -> str | None:
            bursts, is_ours = reply.events(streams=True), False
            try:
                is_ours = await self._database.write(self._begin, tenant, record, claim, await anext(bursts))
            finally:
                if not is_ours:
                    await bursts.aclose()
            if not is_ours:
                return await self.claimed(tenant, claim) if claim else None
            self._owned.add(task := detach(self._own(tenant, reply, record, bursts)))
            task.add_done_callback(self._owned.discard)
            return reply.draft.id

        if not (id := await asyncio.shield(detach(begin()))):
            raise ApiError("A request with this Idempotency-Key has just failed.", "Idempotency-Key", "conflict", 409)
        return id

    async def follow(self, tenant: str, id: str, after: int = -1) -> Bursts:
        """The first burst may be empty: it shows that the run exists. A failure after it is told in events."""
        events, is_over = await self._poll(tenant, id, after)
        response = events[0].get("response") if events else None
        yield events
        while not is_over:
            after = events[-1]["sequence_number"] if events else after
            await asyncio.sleep(POLL_S)
            try:
                events, is_over = await self._poll(tenant, id, after)
            except ApiError as error:
                events, is_over = _failure(error, after + 1, response), True
            if events:
                yield events

    async def cancel(self, tenant: str, id: str) -> None:
        """Returns when the run is over."""
        await self._database.write(runs.request_cancel, tenant, id)
        while await self.settle(tenant, id) not in ("over", None):  # noqa: ASYNC110  Its owner may be another process.
            await asyncio.sleep(POLL_S)

    async def drain(self) -> None:
        if self._owned:
            await asyncio.wait(self._owned)

    async def settle(self, tenant: str, id: str) -> State | None:
        """The run's state, after failing it if its owner has died."""
        state = await self._database.read(runs.state, tenant, id)
        return await self._database.write(_fail_orphan, tenant, id) if state == "orphaned" else state

    async def _poll(self, tenant: str, id: str, after: int) -> tuple[list[Event], bool]:
        """New events, and whether they are the last."""
        if not (state := await self.settle(tenant, id)):
            raise not_found("event log for the response", id)
        events = await self._database.read(runs.events_after, id, after)
        return events, state == "over" or bool(events and is_last(events[-1]))

    async def _own(self, tenant: str, reply: Reply, record: TurnWriter, bursts: Bursts) -> None:
        try:
            async with aclosing(keep_alive(bursts, list, HEARTBEAT_S)) as ticks:
                async for events in ticks:
                    state = await self._database.write(self._log, tenant, reply.draft.id, record, events)
                    if state == "cancelling":
                        reply.cut("cancelled")
                    elif state in ("over", None):
                        return
        except ApiError as error:
            with suppress(ApiError):  # If the store still fails, the run will be found orphaned.
                await self._database.write(_fail, tenant, reply.draft.id, error)

    async def _begin(
        self, db: AsyncConnection, tenant: str, record: TurnWriter, claim: Idempotency | None, events: list[Event]
    ) -> bool:
        response = events[-1]["response"]
        if is_ours := await runs.begin(db, tenant, response["id"], self.alive_s, claim):
            await record.begin(db, response)
            await runs.log(db, response["id"], events, self.alive_s)
        return is_ours

    async def _log(
        self, db: AsyncConnection, tenant: str, id: str, record: TurnWriter, events: list[Event]
    ) -> State | None:
        if (state := await runs.state(db, tenant, id, lock=True)) in ("over", None):
            return state
        if events and is_last(events[-1]):
            await record.end(db, events[-1]["response"])
            await runs.finish(db, id, events)
        else:
            await runs.log(db, id, events, self.alive_s)
        return state


async def _fail_orphan(db: AsyncConnection, tenant: str, id: str) -> State | None:
    if (state := await runs.state(db, tenant, id, lock=True)) != "orphaned":
        return state
    await _fail(db, tenant, id, server_error("The server that ran this response was lost."))
    return "over"


async def _fail(db: AsyncConnection, tenant: str, id: str, error: ApiError) -> None:
    if await runs.state(db, tenant, id, lock=True) in ("over", None):
        return
    events = await runs.events_after(db, id, -1)
    output = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    last = _failure(error, len(events), events[0]["response"] | {"output": output})
    await responses.complete(db, tenant, last[-1]["response"])
    await runs.finish(db, id, last)


def _failure(error: ApiError, number: int, response: JsonDict | None) -> list[Event]:
    events: list[Event] = [error.wire() | {"type": "error", "sequence_number": number}]
    if response:
        failed = response | {"status": "failed", "error": {"code": "server_error", "message": error.message}}
        events.append({"type": "response.failed", "sequence_number": number + 1, "response": failed})
    return events
