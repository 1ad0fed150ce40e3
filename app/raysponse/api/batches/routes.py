"""/v1/batches."""

from typing import Annotated, Literal

from fastapi import APIRouter, Request, Response
from pydantic import BeforeValidator, Field

from raysponse.api.transport.body_limits import read_body
from raysponse.api.transport.http import ignored_header, json_reply, read_query, service_of, tenant_of
from raysponse.core.paging import PageQuery
from raysponse.core.wire import Name, Wire
from raysponse.service.batches.input_file import canonical_endpoint

Endpoint = Annotated[
    Literal["/v1/responses", "/v1/chat/completions", "/v1/completions", "/v1/embeddings"],
    BeforeValidator(lambda url: canonical_endpoint(str(url))),
]

router = APIRouter(prefix="/v1/batches")


class Expiry(Wire):
    anchor: Literal["created_at"] = "created_at"
    seconds: int = Field(ge=3600, le=2_592_000)


class NewBatch(Wire):
    input_file_id: Name
    endpoint: Endpoint
    completion_window: Literal["24h"] = "24h"
    metadata: dict[str, str] | None = None
    output_expires_after: Expiry | None = None


@router.post("")
async def create_batch(request: Request) -> Response:
    body = await read_body(NewBatch, request)
    lifetime_s = body.output_expires_after.seconds if body.output_expires_after else None
    batches = service_of(request).batches
    batch = await batches.create(tenant_of(request), body.endpoint, body.input_file_id, body.metadata, lifetime_s)
    return json_reply(batch, headers=ignored_header(sorted(body.ignored())))


@router.get("")
async def list_batches(request: Request) -> Response:
    wanted, headers = read_query(PageQuery, request)
    page = await service_of(request).batches.page(tenant_of(request), wanted)
    return json_reply(page.wire(), headers=headers)


@router.get("/{id}")
async def retrieve_batch(request: Request, id: str) -> Response:
    return json_reply(await service_of(request).batches.get(tenant_of(request), id))


@router.post("/{id}/cancel")
async def cancel_batch(request: Request, id: str) -> Response:
    return json_reply(await service_of(request).batches.cancel(tenant_of(request), id))
