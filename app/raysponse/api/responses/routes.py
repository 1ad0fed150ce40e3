"""/v1/responses: making a response, and what can be done with it later through any ingress."""

import hashlib
import json
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from dataclasses import replace

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, Field

from raysponse.api.responses.body import ResponsesBody
from raysponse.api.transport.body_limits import read_body
from raysponse.api.transport.http import (
    KEEP_ALIVE_COMMENT,
    EventStream,
    Frames,
    encode,
    ignored_header,
    json_reply,
    read_items_query,
    service_of,
    store_of,
    tenant_of,
)
from raysponse.core.errors import ApiError
from raysponse.core.paging import PageQuery
from raysponse.core.request.turn import Turn
from raysponse.core.wire import JsonDict, Wire, read
from raysponse.service.output.encoding import ResponseEncoder, encode_response
from raysponse.service.reply.reply import STREAM_START_S
from raysponse.service.service import Idempotency, Service
from raysponse.service.state.stored_items import to_stored

COMPACT_FIELDS = {"model", "input", "instructions", "previous_response_id", "tools", "seed"}

Stream = AsyncIterator[tuple[Frames, dict[str, str]]]

router = APIRouter(prefix="/v1/responses")


class RetrieveQuery(BaseModel):
    stream: bool = False
    starting_after: int = Field(-1, ge=-1, lt=2**31)


@router.post("")
async def create_response(request: Request) -> Response:
    service = service_of(request)
    body = await read_body(ResponsesBody, request)
    turn = body.turn(tenant_of(request))
    claim = _idempotency(request)
    if claim or turn.background:
        return await _create_run(service, turn, claim, body.stream)
    if body.stream:
        return EventStream(_stream_reply(service, turn))
    async with service.open(turn) as reply:
        response = encode_response(*await reply.result())
    return json_reply(response, headers=ignored_header(reply.plan.ignored))


@router.post("/input_tokens")
async def count_input_tokens(request: Request) -> Response:
    tokens, rendered = await service_of(request).count_tokens(await _read_turn(request))
    count = {"object": "response.input_tokens", "input_tokens": tokens}
    return json_reply(count, headers=ignored_header(rendered.ignored))


@router.post("/explain")
async def explain_response(request: Request) -> Response:
    plan = await service_of(request).explain(await _read_turn(request))
    explanation = {
        "prompt": plan.prompt.text,
        "input_tokens": None if plan.prompt.media else len(plan.prompt.tokens),
        "profile": plan.resolved.profile,
        "ignored": plan.ignored,
        "settings": plan.resolved.explained(),
    }
    return json_reply(explanation, headers=ignored_header(plan.ignored))


@router.post("/compact")
async def compact(request: Request) -> Response:
    data = (await read_body(Wire, request)).wire()
    if "conversation" in data:
        message = "conversation: To compact one, send it a compaction_trigger item through /v1/responses."
        raise ApiError(message, "conversation", "unsupported_parameter")
    body = read(ResponsesBody, {name: data[name] for name in data.keys() & COMPACT_FIELDS})
    turn = replace(body.turn(tenant_of(request)), store=False, only_compacts=True)
    async with service_of(request).open(turn) as reply:
        response = encode_response(*await reply.result())
    assert reply.plan.compaction
    compacted = {
        "id": response["id"],
        "object": "response.compaction",
        "created_at": response["created_at"],
        "output": [*to_stored(reply.plan.compaction.users_messages), *response["output"]],
        "usage": response["usage"],
    }
    ignored = {*reply.plan.ignored, *data.keys() - COMPACT_FIELDS}
    return json_reply(compacted, headers=ignored_header(sorted(ignored)))


@router.get("/{id}")
async def retrieve_response(request: Request, id: str) -> Response:
    query, headers = read_items_query(RetrieveQuery, request)
    response = await store_of(request).response(id)  # First, since an unstored response may have events for a retry.
    if query.stream:
        return EventStream(_stream_run(service_of(request), tenant_of(request), id, query.starting_after, headers))
    return json_reply(response, headers=headers)


@router.delete("/{id}")
async def delete_response(request: Request, id: str) -> Response:
    await store_of(request).delete_response(id)
    return json_reply({"id": id, "object": "response.deleted", "deleted": True})


@router.post("/{id}/cancel")
async def cancel_response(request: Request, id: str) -> Response:
    return json_reply(await store_of(request).cancel(id))


@router.get("/{id}/input_items")
async def list_input_items(request: Request, id: str) -> Response:
    wanted, headers = read_items_query(PageQuery, request)
    page = await store_of(request).input_items(id, wanted)
    return json_reply(page.wire(), headers=headers)


async def _create_run(service: Service, turn: Turn, claim: Idempotency | None, streams: bool) -> Response:
    run = await service.run(turn, claim)
    headers = ignored_header(run.ignored)
    if streams:
        return EventStream(_stream_run(service, turn.tenant, run.id, -1, headers))
    if turn.background:
        return json_reply(run.first_response or await service.store(turn.tenant).response(run.id), headers=headers)
    return json_reply(await service.runs.result(turn.tenant, run.id), headers=headers)


@asynccontextmanager
async def _stream_reply(service: Service, turn: Turn) -> Stream:
    async with service.open(turn, STREAM_START_S) as reply:

        async def frames() -> Frames:
            encoder = ResponseEncoder()
            async for events in reply:
                yield _frame(encoder.encode(events))

        yield frames(), ignored_header(reply.plan.ignored)


@asynccontextmanager
async def _stream_run(service: Service, tenant: str, id: str, after: int, headers: dict[str, str]) -> Stream:
    with service.runs.feeds.follow(tenant, id, streams=True) as feed:

        async def frames() -> Frames:
            async for events in feed.stream(after):
                yield _frame(events) or KEEP_ALIVE_COMMENT

        yield frames(), headers


async def _read_turn(request: Request) -> Turn:
    body = await read_body(ResponsesBody, request)
    return body.turn(tenant_of(request))


def _idempotency(request: Request) -> Idempotency | None:
    key = request.headers.get("idempotency-key")
    if not key:
        return None
    canonical = json.dumps(request.state.json, sort_keys=True)
    return Idempotency(key, hashlib.sha256(canonical.encode()).hexdigest())


def _frame(events: Iterable[JsonDict]) -> bytes:
    return b"".join(b"event: %b\ndata: %b\n\n" % (event["type"].encode(), encode(event)) for event in events)
