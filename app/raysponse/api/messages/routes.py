"""POST /v1/messages and /v1/messages/count_tokens."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace

from fastapi import APIRouter, Request, Response

from raysponse.api.messages.body import CountBody, MessagesBody, own_errors, own_name
from raysponse.api.messages.encoding import MessageEncoder
from raysponse.api.transport.body_limits import read_body
from raysponse.api.transport.http import EventStream, Frames, encode, ignored_header, json_reply, service_of, tenant_of
from raysponse.api.transport.protocols import Protocol, protocol_of
from raysponse.core.request.turn import Turn
from raysponse.core.wire import JsonDict
from raysponse.service.planning.rendering import Rendered
from raysponse.service.reply.reply import STREAM_START_S, Reply

SESSION_HEADERS = ("x-claude-code-session-id", "x-claude-code-agent-id")

router = APIRouter(prefix="/v1/messages")


@router.post("")
async def create_message(request: Request) -> Response:
    body = await read_body(MessagesBody, request)
    turn = await _turn_of(body, request)
    if body.max_output_tokens == 0:  # The model reads the prompt, and its one token is not shown.
        turn = replace(turn, settings=turn.settings.model_copy(update={"max_output_tokens": 1}))
    if body.stream:
        return EventStream(_stream(request, body, turn))
    with own_errors():
        async with service_of(request).open(turn) as reply:
            _, finished = await reply.result()
    message = MessageEncoder(body, reply).whole(finished.outcome)
    return json_reply(message, headers=_headers(protocol_of(request.scope), reply.plan))


@router.post("/count_tokens")
async def count_message_tokens(request: Request) -> Response:
    turn = await _turn_of(await read_body(CountBody, request), request)
    with own_errors():
        tokens, rendered = await service_of(request).count_tokens(turn)
    count = {"input_tokens": tokens}
    return json_reply(count, headers=_headers(protocol_of(request.scope), rendered))


async def _turn_of(body: CountBody, request: Request) -> Turn:
    service = service_of(request)
    tenant = tenant_of(request)
    model = service.model(body.model)
    turn = await service.off_loop(tenant, body.turn, tenant, model)  # An agent's history is long.
    # Each of a session's agents has a history of its own, and so goes to the replica that has cached it.
    session = " ".join(request.headers.get(name, "") for name in SESSION_HEADERS).strip()
    return replace(turn, cache_key=turn.cache_key or session or None)


@asynccontextmanager
async def _stream(request: Request, body: MessagesBody, turn: Turn) -> AsyncIterator[tuple[Frames, dict[str, str]]]:
    protocol = protocol_of(request.scope)
    with own_errors():
        async with service_of(request).open(turn, STREAM_START_S) as reply:
            yield _frames(reply, MessageEncoder(body, reply), protocol), _headers(protocol, reply.plan)


async def _frames(reply: Reply, encoder: MessageEncoder, protocol: Protocol) -> Frames:
    async for events in reply:
        yield b"".join(map(_frame, encoder.events(events, protocol)))


def _headers(protocol: Protocol, rendered: Rendered) -> dict[str, str]:
    return protocol.headers() | ignored_header(sorted({own_name(name) for name in rendered.ignored}))


def _frame(event: JsonDict) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (event["type"].encode(), encode(event))
