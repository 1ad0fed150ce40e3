"""WebSocket on /v1/responses: one JSON event a frame, in both directions."""

import asyncio
from contextlib import suppress

from fastapi import APIRouter, Response, WebSocket, WebSocketDisconnect
from starlette.status import WS_1008_POLICY_VIOLATION
from starlette.websockets import WebSocketState

from raysponse.api.transport.http import encode, json_reply, service_of, tenant_of
from raysponse.api.websocket.connection import Connection, refusal
from raysponse.core.errors import ApiError
from raysponse.core.limits import MAX_SOCKET_BYTES, MIB
from raysponse.core.wire import JsonDict

LINGER_S = 60.0  # Longer than Ray's proxy waits for the answer to a ping.

router = APIRouter()


@router.get("/v1/responses", include_in_schema=False)
async def require_upgrade() -> Response:
    """Where a proxy strips the upgrade, this status sends Codex to HTTP at once."""
    error = ApiError("GET /v1/responses needs a WebSocket upgrade. Over HTTP, use POST.", code="upgrade_required")
    return json_reply({"error": error.wire()}, 426, {"upgrade": "websocket"})


@router.websocket("/v1/responses")
async def converse(socket: WebSocket) -> None:
    sender = Sender(socket)
    await socket.accept()
    try:
        async with asyncio.TaskGroup() as tasks:
            connection = Connection(service_of(socket), tenant_of(socket), sender.send, tasks)
            while True:
                message = await socket.receive()
                if message["type"] != "websocket.receive":
                    raise WebSocketDisconnect  # It cancels the group's tasks, which frees their places in the batch.
                if sender.is_spent:
                    break
                await connection.receive(message.get("text") or message.get("bytes") or "")
            tasks.create_task(_close_when_idle(socket, connection, sender))
            await _discard_until_closed(socket)
    except* (WebSocketDisconnect, TimeoutError):
        pass


class Sender:
    """Sends events in order, and counts their bytes.

    Ray queues what a client hasn't read and doesn't say how much that is. So all that a connection is ever sent is
    limited instead, and a client that reaches the limit connects again.
    """

    def __init__(self, socket: WebSocket) -> None:
        self._socket = socket
        self._in_order = asyncio.Lock()
        self._sent_bytes = 0

    @property
    def is_spent(self) -> bool:
        return self._sent_bytes > MAX_SOCKET_BYTES

    async def send(self, events: list[JsonDict]) -> None:
        async with self._in_order:
            with suppress(WebSocketDisconnect):  # The reader learns of it too, and ends everything.
                for event in events:
                    if self._socket.application_state == WebSocketState.CONNECTED:
                        frame = encode(event)
                        self._sent_bytes += len(frame)
                        await self._socket.send_text(frame.decode())


async def _close_when_idle(socket: WebSocket, connection: Connection, sender: Sender) -> None:
    await connection.finish_running()
    message = f"This connection has been sent its limit of {MAX_SOCKET_BYTES // MIB} MiB. Open a new one."
    await sender.send([refusal(ApiError(message, code="websocket_connection_limit_reached"), None)])
    await socket.close(WS_1008_POLICY_VIOLATION)
    await asyncio.sleep(LINGER_S)
    raise TimeoutError


async def _discard_until_closed(socket: WebSocket) -> None:
    """Frames that nobody takes would pile up in Ray's proxy."""
    while (await socket.receive())["type"] == "websocket.receive":
        pass
    raise WebSocketDisconnect
