"""What one WebSocket runs and remembers. Lanes run side by side, and each answers its requests in order."""

import asyncio
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, replace

from raysponse.api.websocket.client_events import CreateEvent, Envelope, Lane, SteerEvent, read_event
from raysponse.api.websocket.steering import Exchange, Steer, in_lane, steer_failed
from raysponse.core.errors import ApiError, server_error
from raysponse.core.limits import MAX_OPEN_SOCKET_BYTES, MAX_REMEMBERED_BYTES, MIB
from raysponse.core.logs import log_failure
from raysponse.core.request.turn import Turn
from raysponse.core.wire import JsonDict, read
from raysponse.service.reply.reply import STREAM_START_S
from raysponse.service.service import Service
from raysponse.service.state.persistence import check_history, stored_size

MAX_OPEN_REQUESTS = 32
MAX_REMEMBERED = 64  # More than can run at once, so there is always an ended one to forget.

Send = Callable[[list[JsonDict]], Awaitable[None]]


@dataclass
class OpenRequest:
    lane: str | None
    frame_bytes: int
    is_running: bool = False


class Connection:
    def __init__(self, service: Service, tenant: str, send: Send, tasks: asyncio.TaskGroup) -> None:
        self._service = service
        self._tenant = tenant
        self._send = send
        self._tasks = tasks
        self._requests: dict[asyncio.Task[None], OpenRequest] = {}  # Oldest first.
        self._exchanges: OrderedDict[str, Exchange] = OrderedDict()
        self._warming: asyncio.Task[None] | None = None

    async def receive(self, frame: str | bytes) -> None:
        """It waits for no model, so the socket is always read."""
        lane = None
        try:
            event = await self._service.off_loop(self._tenant, read_event, frame)
            lane = read(Lane, event).stream_id
            if read(Envelope, event).type == "response.steer":
                await self._send(self._steer(event))
            else:
                self._enqueue(event, OpenRequest(lane, len(frame)))
        except Exception as error:
            await self._send([refusal(_explained(error), lane)])

    async def finish_running(self) -> None:
        """Drops the requests that wait, and returns when the others have been answered."""
        for task, request in self._requests.items():
            if not request.is_running:
                task.cancel()
        if self._requests:
            await asyncio.wait(self._requests)

    def _steer(self, event: JsonDict) -> list[JsonDict]:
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

    def _enqueue(self, event: JsonDict, request: OpenRequest) -> None:
        open_bytes = sum(one.frame_bytes for one in self._requests.values())
        if len(self._requests) >= MAX_OPEN_REQUESTS or open_bytes + request.frame_bytes > MAX_OPEN_SOCKET_BYTES:
            limit = f"{MAX_OPEN_REQUESTS} open requests, in {MAX_OPEN_SOCKET_BYTES // MIB} MiB"
            raise ApiError(f"A connection may have {limit}.", code="too_many_open_requests", status=429)
        ahead = [task for task, earlier in self._requests.items() if earlier.lane == request.lane]
        task = self._tasks.create_task(self._create(event, request, ahead))
        self._requests[task] = request
        task.add_done_callback(self._requests.pop)

    async def _create(self, event: JsonDict, request: OpenRequest, ahead: list[asyncio.Task[None]]) -> None:
        if ahead:
            await asyncio.wait(ahead)
        request.is_running = True
        try:
            body = await self._service.off_loop(self._tenant, read, CreateEvent, event)
            turn = body.turn(self._tenant)
            if not body.generate:
                turn = replace(turn, only_warms_up=True)
            successor = await self._answer(turn, request)
        except Exception as error:
            self._forget_unstored(event.get("previous_response_id"))
            await self._send([refusal(_explained(error), request.lane)])
            return
        with suppress(ApiError):  # The client made no request for a successor, and has its steers back.
            while successor:
                successor = await self._answer(successor, request, is_successor=True)

    async def _answer(self, turn: Turn, request: OpenRequest, *, is_successor: bool = False) -> Turn | None:
        """Returns the successor that steering asks for."""
        parent = self._exchanges.get(turn.previous_response_id or "")
        history = None
        # A stored response comes from the store, which knows whether it has been deleted.
        if parent and (is_successor or not parent.turn.store):
            self._exchanges.move_to_end(parent.id)
            history = parent.history
        steers = parent.take_steers() if parent and parent.lane == request.lane else []
        turn = replace(turn, items=[*(item for steer in steers for item in steer.items), *turn.items])
        try:
            if parent and history is not None:
                check_history(parent.input_size, "previous_response_id")
            async with self._service.open(turn, STREAM_START_S, history) as reply:
                input_size = await self._service.off_loop(self._tenant, stored_size, reply.loaded.all_items)
                exchange = Exchange(reply, request.lane, input_size, request.frame_bytes)
                async for events in reply:
                    steers = []  # `response.created` commits them.
                    forgotten = self._remember(exchange)
                    encoded = exchange.encode(events)
                    if exchange.has_failed:
                        self._forget_unstored(turn.previous_response_id)
                    await self._send(forgotten + encoded)
        except Exception as error:
            explained = _explained(error)
            if parent:
                await self._send(parent.give_back(steers, explained.message))
            raise explained from None
        if turn.only_warms_up and not turn.awaits_warm_up:
            if self._warming:
                self._warming.cancel()
            self._warming = self._tasks.create_task(reply.warm_cache())
        return exchange.successor()

    def _remember(self, exchange: Exchange) -> list[JsonDict]:
        """Returns the events that give back the steers of responses that are forgotten to make room."""
        self._exchanges[exchange.id] = exchange
        self._exchanges.move_to_end(exchange.id)
        events = []
        total_bytes = sum(one.held_bytes for one in self._exchanges.values())
        for oldest in list(self._exchanges.values()):
            if len(self._exchanges) <= MAX_REMEMBERED and total_bytes <= MAX_REMEMBERED_BYTES:
                break
            if not oldest.is_running:
                del self._exchanges[oldest.id]
                total_bytes -= oldest.held_bytes
                why = "The response waited too long, and the connection forgot it."
                events += oldest.give_back(oldest.take_steers(), why)
        return events

    def _forget_unstored(self, id: object) -> None:
        """A continuation that fails takes its parent with it, so that the client starts over from its own history."""
        parent = self._exchanges.get(id) if isinstance(id, str) else None
        if parent and not (parent.turn.store or parent.is_running or parent.steers):
            del self._exchanges[parent.id]


def refusal(error: ApiError, lane: str | None) -> JsonDict:
    return in_lane({"type": "error", "status": error.status, "error": error.wire()}, lane)


def _explained(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    log_failure("A WebSocket request failed", error)
    return server_error()
