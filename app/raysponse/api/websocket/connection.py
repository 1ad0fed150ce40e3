"""What one WebSocket runs and remembers. Lanes run side by side, and each answers its requests in order."""

import asyncio
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from contextlib import aclosing, suppress
from dataclasses import replace

from raysponse.api.websocket.client_events import CreateEvent, Envelope, Lane, SteerEvent, read_event
from raysponse.api.websocket.steering import Exchange, Steer, in_lane, steer_failed
from raysponse.core.errors import ApiError, server_error
from raysponse.core.logs import log_failure
from raysponse.core.request.turn import Turn
from raysponse.core.wire import JsonDict, read
from raysponse.service.output.builder import Event
from raysponse.service.service import Service
from raysponse.service.warm_up import complete_unanswered, prepare_unanswered, warm_cache

MAX_OPEN_REQUESTS = 32
MAX_REMEMBERED = 64  # More than can run at once, so there is always an ended one to forget.


class Connection:
    def __init__(
        self, service: Service, tenant: str, send: Callable[[list[Event]], Awaitable[None]], tasks: asyncio.TaskGroup
    ) -> None:
        self._service, self._tenant, self._send, self._tasks = service, tenant, send, tasks
        self._requests: dict[asyncio.Task[None], str | None] = {}  # With their lanes, oldest first.
        self._exchanges: OrderedDict[str, Exchange] = OrderedDict()
        self._warming: asyncio.Task[None] | None = None

    async def receive(self, frame: str | bytes) -> None:
        """It waits for no model, so the socket is always read."""
        lane = None
        try:
            event = read_event(frame)
            lane = read(Lane, event).stream_id
            if read(Envelope, event).type == "response.steer":
                await self._send(self._steer(event))
            else:
                self._enqueue(event, lane)
        except Exception as error:
            await self._send([_refusal(_explained(error), lane)])

    def _steer(self, event: JsonDict) -> list[Event]:
        exchange = self._exchanges.get(str(event.get("previous_response_id")))
        try:
            steer = Steer(event, read(SteerEvent, event).items())
        except ApiError as error:
            failure = steer_failed(event, "invalid_input", error.message)
        else:
            if not exchange:
                return [steer_failed(event, "response_not_found", "This connection has no such response.")]
            try:
                return exchange.steer(steer)
            except ApiError as error:
                failure = steer_failed(event, error.code, error.message)
        return exchange.stamp([failure]) if exchange else [failure]

    def _enqueue(self, event: JsonDict, lane: str | None) -> None:
        if len(self._requests) >= MAX_OPEN_REQUESTS:
            message = f"This connection already has {MAX_OPEN_REQUESTS} open requests."
            raise ApiError(message, code="too_many_open_requests", status=429)
        ahead = [request for request, its_lane in self._requests.items() if its_lane == lane]
        request = self._tasks.create_task(self._create(event, lane, ahead))
        self._requests[request] = lane
        request.add_done_callback(self._requests.pop)

    async def _create(self, event: JsonDict, lane: str | None, ahead: list[asyncio.Task[None]]) -> None:
        if ahead:
            await asyncio.wait(ahead)
        try:
            body = await asyncio.to_thread(read, CreateEvent, event)
            turn = self._recall(body.turn(self._tenant))
            if not body.generate:
                return await self._warm_up(turn, lane)
            successor = await self._answer(turn, lane)
        except Exception as error:
            return await self._send([_refusal(_explained(error), lane)])
        with suppress(ApiError):  # The client made no request for a successor, and has its steers back.
            while successor:
                successor = await self._answer(successor, lane)

    def _recall(self, turn: Turn) -> Turn:
        """A stored response comes from the store, which knows whether it has been deleted."""
        id = turn.previous_response_id
        if not id or not (parent := self._exchanges.get(id)) or parent.turn.store:
            return turn
        self._exchanges.move_to_end(id)
        return replace(turn, history=parent.history)

    async def _answer(self, turn: Turn, lane: str | None) -> Turn | None:
        """Returns the successor that steering asks for."""
        parent = self._exchanges.get(turn.previous_response_id or "")
        steers = parent.hand_over() if parent and parent.lane == lane else []
        turn = replace(turn, items=[*(item for steer in steers for item in steer.items), *turn.items])
        try:
            plan = await self._service.prepare(turn)
            reply = self._service.reply(plan)
            exchange = Exchange(plan, lane, reply)
            async with aclosing(self._service.respond(plan, reply, streams=True)) as bursts:
                async for events in bursts:
                    steers = []  # `response.created` commits them.
                    await self._send(self._remember(reply.draft.id, exchange) + exchange.relay(events))
        except Exception as error:
            explained = _explained(error)
            if parent:
                await self._send(parent.give_back(steers, explained.message))
            raise explained from None
        return exchange.successor(reply.draft.id)

    async def _warm_up(self, turn: Turn, lane: str | None) -> None:
        plan = await prepare_unanswered(self._service, turn)
        events, exchange = await complete_unanswered(self._service, plan), Exchange(plan, lane)
        if self._warming:
            self._warming.cancel()
        self._warming = self._tasks.create_task(warm_cache(plan))
        await self._send(self._remember(events[-1]["response"]["id"], exchange) + exchange.relay(events))

    def _remember(self, id: str, exchange: Exchange) -> list[Event]:
        """Returns the events that give back the steers of a response that is forgotten to make room."""
        self._exchanges[id] = exchange
        self._exchanges.move_to_end(id)
        if len(self._exchanges) <= MAX_REMEMBERED:
            return []
        oldest = self._exchanges.pop(next(key for key, one in self._exchanges.items() if not one.is_running))
        return oldest.give_back(oldest.hand_over(), "The response waited too long, and the connection forgot it.")


def _explained(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    log_failure("A WebSocket request failed", error)
    return server_error()


def _refusal(error: ApiError, lane: str | None) -> Event:
    return in_lane({"type": "error", "status": error.status, "error": error.wire()}, lane)
