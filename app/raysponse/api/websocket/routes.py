"""WebSocket on /v1/responses: one JSON event a frame, in both directions."""

import asyncio
from contextlib import suppress

from fastapi import APIRouter, Response, WebSocket, WebSocketDisconnect
from starlette.websockets import WebSocketState

from raysponse.api.transport.http import encode, json_reply, service_of, tenant_of
from raysponse.api.websocket.connection import Connection
from raysponse.core.errors import ApiError
from raysponse.service.output.builder import Event

router = APIRouter()


@router.get("/v1/responses", include_in_schema=False)
async def require_upgrade() -> Response:
    """Where a proxy strips the upgrade, this status sends Codex to HTTP at once."""
    error = ApiError("GET /v1/responses needs a WebSocket upgrade. Over HTTP, use POST.", code="upgrade_required")
    return json_reply({"error": error.wire()}, 426, {"upgrade": "websocket"})


@router.websocket("/v1/responses")
async def converse(socket: WebSocket) -> None:
    in_order = asyncio.Lock()

    async def send(events: list[Event]) -> None:
        async with in_order:
            with suppress(WebSocketDisconnect):  # The reader learns of it too, and ends everything.
                for event in events:
                    if socket.application_state == WebSocketState.CONNECTED:
                        await socket.send_text(encode(event).decode())

    await socket.accept()
    try:
        async with asyncio.TaskGroup() as tasks:
            connection = Connection(service_of(socket), tenant_of(socket), send, tasks)
            while (message := await socket.receive())["type"] == "websocket.receive":
                await connection.receive(message.get("text") or message.get("bytes") or "")
            raise WebSocketDisconnect  # It cancels the group's tasks, which frees their batch slots.
    except* WebSocketDisconnect:
        pass
