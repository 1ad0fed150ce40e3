"""POST /v1/responses. A stream frames the reply's events, and a plain reply is what the last one holds."""

import hashlib
import json
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, Field

from raysponse.api.responses.body import ResponsesBody
from raysponse.api.transport.body_limits import read_body
from raysponse.api.transport.http import (
    EventStream,
    encode,
    ignored_header,
    json_reply,
    read_query,
    service_of,
    store_of,
    tenant_of,
)
from raysponse.core.errors import ApiError
from raysponse.core.paging import PageQuery
from raysponse.core.request.turn import Turn
from raysponse.core.wire import Wire, read
from raysponse.service.background import Idempotency
from raysponse.service.reply import Bursts, final
from raysponse.service.state.persistence import to_stored

router = APIRouter()


@router.post("/v1/responses")
async def create_response(request: Request) -> Response:
    service, body = service_of(request), await read_body(ResponsesBody, request)
    turn, claim = body.turn(tenant_of(request)), _idempotency(request)
    run: str | None
    if isinstance(plan := await service.prepare_once(turn, claim), str):
        run, bursts, ignored = plan, service.runs.follow(turn.tenant, plan), sorted(turn.ignored)
    else:
        run = await service.run(plan, claim) if claim or turn.background else None
        bursts = service.runs.follow(turn.tenant, run) if run else service.respond(plan, streams=body.stream)
        ignored = plan.ignored
    if body.stream:
        return await stream(bursts, ignored_header(ignored))
    response = await store_of(request).response(run) if run and turn.background else await final(bursts)
    return json_reply(response, headers=ignored_header(ignored))


@router.post("/v1/responses/input_tokens")
async def count_input_tokens(request: Request) -> Response:
    rendered = await service_of(request).count_tokens(await _turn(request))
    count = {"object": "response.input_tokens", "input_tokens": len(rendered.prompt.tokens)}
    return json_reply(count, headers=ignored_header(rendered.ignored))


@router.post("/v1/responses/explain")
async def explain_response(request: Request) -> Response:
    plan = await service_of(request).prepare(await _turn(request), to_answer=False)
    explanation = {
        "prompt": plan.prompt.text,
        "input_tokens": None if plan.prompt.media else len(plan.prompt.tokens),
        "profile": plan.resolved.profile,
        "ignored": plan.ignored,
        "settings": plan.resolved.explained(),
    }
    return json_reply(explanation, headers=ignored_header(plan.ignored))


async def stream(bursts: Bursts, headers: dict[str, str]) -> Response:
    return await EventStream.open(_frames(bursts), headers)


async def _turn(request: Request) -> Turn:
    return (await read_body(ResponsesBody, request)).turn(tenant_of(request))


def _idempotency(request: Request) -> Idempotency | None:
    if not (key := request.headers.get("idempotency-key")):
        return None
    return Idempotency(key, hashlib.sha256(json.dumps(request.state.json, sort_keys=True).encode()).hexdigest())


async def _frames(bursts: Bursts) -> AsyncGenerator[bytes, None]:
    async with aclosing(bursts):
        async for events in bursts:
            yield b"".join(b"event: %b\ndata: %b\n\n" % (event["type"].encode(), encode(event)) for event in events)


SERVED = {"model", "input", "instructions", "previous_response_id", "tools", "seed"}


@router.post("/v1/responses/compact")
async def compact(request: Request) -> Response:
    service, data = service_of(request), (await read_body(Wire, request)).wire()
    if "conversation" in data:
        message = "conversation: To compact one, send it a compaction_trigger item through /v1/responses."
        raise ApiError(message, "conversation", "unsupported_parameter")
    turn = read(ResponsesBody, {name: data[name] for name in data.keys() & SERVED}).turn(tenant_of(request))
    plan = await service.prepare(replace(turn, store=False, only_compacts=True))
    assert plan.compacting
    response = await final(service.respond(plan))
    compacted = {name: response[name] for name in ("id", "created_at", "usage")} | {
        "object": "response.compaction",
        "output": [*to_stored(plan.compacting.users_messages), *response["output"]],
    }
    return json_reply(compacted, headers=ignored_header(sorted({*plan.ignored, *data.keys() - SERVED})))


class RetrieveQuery(BaseModel):
    stream: bool = False
    starting_after: int = Field(-1, ge=-1, lt=2**31)


@router.get("/v1/responses/{id}")
async def retrieve_response(request: Request, id: str) -> Response:
    archive, (query, headers) = store_of(request), read_query(RetrieveQuery, request)
    response = await archive.response(id)  # First, since an unstored response may have events, kept for a retry.
    if query.stream:
        return await stream(archive.runs.follow(archive.tenant, id, query.starting_after), headers)
    return json_reply(response, headers=headers)


@router.delete("/v1/responses/{id}")
async def delete_response(request: Request, id: str) -> Response:
    await store_of(request).delete_response(id)
    return json_reply({"id": id, "object": "response.deleted", "deleted": True})


@router.post("/v1/responses/{id}/cancel")
async def cancel_response(request: Request, id: str) -> Response:
    return json_reply(await store_of(request).cancel(id))


@router.get("/v1/responses/{id}/input_items")
async def list_input_items(request: Request, id: str) -> Response:
    wanted, headers = read_query(PageQuery, request)
    return json_reply((await store_of(request).input_items(id, wanted)).wire(), headers=headers)
